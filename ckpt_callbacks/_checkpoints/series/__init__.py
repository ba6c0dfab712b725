"""The checkpoints in a run's folder: which they are, their order, and when each is complete."""
