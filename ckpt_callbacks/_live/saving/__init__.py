"""The run's saves: guard them, verify them, and with ``source="checkpoints"`` diff them."""

from ckpt_callbacks._live.saving.saves import Saves, watches_saves

__all__ = ["Saves", "watches_saves"]
