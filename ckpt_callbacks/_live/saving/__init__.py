"""The run's saves: notice them, verify them, and with ``source="checkpoints"`` diff them."""

from ckpt_callbacks._live.saving.watch import SaveWatch, watches_saves

__all__ = ["SaveWatch", "watches_saves"]
