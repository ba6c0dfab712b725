"""The run's saves: guard them, verify them, and with ``source="checkpoints"`` diff them."""
