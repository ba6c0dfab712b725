"""A saved LoRA adapter as the change that it makes to its base."""
