"""The evidence in checkpoint files, and the rules that judge nothing else."""
