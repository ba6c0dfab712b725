"""Tell a second file of the same moment, such as ``last.ckpt``, from a new save."""

import hashlib

import torch

from ckpt_callbacks._checkpoints.checkpoint import Checkpoint
from ckpt_callbacks._checkpoints.series.discovery import Saved
from ckpt_callbacks._files import paths


class Taken:
    """The saves so far."""

    def __init__(self) -> None:
        self._by_step: dict[int, list[tuple[Saved, bytes | None]]] = {}
        self._by_sample: dict[bytes | None, Saved] = {}

    def add(self, saved: Saved, sample: bytes | None) -> bool:
        """Record a save, unless it repeats one. Returns whether it was new."""
        twin = self._by_sample.get(sample) if sample else None
        if twin and twin.path != saved.path and (saved.may_be_copy or twin.may_be_copy):
            return False
        if saved.step is not None:
            others = self._by_step.setdefault(saved.step, [])
            for other, its_sample in others:
                is_rewrite = other.path == saved.path and its_sample != sample
                if not is_rewrite and not _named_apart(saved, other):
                    return False
            others.append((saved, sample))
        self._by_sample[sample] = saved
        return True


def _named_apart(a: Saved, b: Saved) -> bool:
    """Some loops store a `step` that restarts with each epoch."""
    labels = ((a.epoch, b.epoch), (a.named_step, b.named_step))
    return any(None not in pair and pair[0] != pair[1] for pair in labels)


def sample_of(checkpoint: Checkpoint) -> bytes:
    """A digest of a few values from tensors all through the model."""
    names = sorted(checkpoint.tensors)
    most = 16 if paths.is_remote(checkpoint.path) else 1024
    digest = hashlib.sha256()
    for name in names[:: -(len(names) // most + 1)]:
        tensor = checkpoint.tensors[name]
        digest.update(tensor.read(0, min(tensor.numel, 1024)).view(torch.uint8).numpy().data)
    return digest.digest()
