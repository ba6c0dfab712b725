"""A path in, named tensors out, read on demand. No code from a file ever runs."""

from ckpt_callbacks._checkpoints.checkpoint import Checkpoint, open_checkpoint
from ckpt_callbacks._checkpoints.tensors import StoredTensor

__all__ = ["Checkpoint", "StoredTensor", "open_checkpoint"]
