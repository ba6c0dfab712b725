"""What the run held when a save was made: its step, and a few values of each tensor."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor

from ckpt_callbacks._live.model.walk import TensorEntry

_SAMPLED_VALUES = 64


@dataclass(frozen=True)
class SavePoint:
    step: int
    plotted_step: int
    learned: Collection[str] = ()
    samples: Mapping[str, Tensor] = field(default_factory=dict)
    sampled_step: int = 0  # earlier than ``step`` for a save that nobody announced


def sampled_range(values: int) -> tuple[int, int]:
    """One run of neighbours, so that a file gives it in one read."""
    start = max(0, (values - _SAMPLED_VALUES) // 2)
    return start, min(values, start + _SAMPLED_VALUES)


def take_samples(entries: Iterable[TensorEntry], *, may_wait: bool = True) -> dict[str, Tensor]:
    """Copies from the tensors that this rank holds whole, with one wait per device and dtype.

    Unless it ``may_wait``, they stay on the device.
    """
    batches: dict[tuple[torch.device, torch.dtype], dict[str, Tensor]] = defaultdict(dict)
    for entry in entries:
        values = entry.shard.values()
        if values is not None and values.numel() == entry.info.values:
            batches[values.device, values.dtype][entry.info.name] = _sample(values)
    samples: dict[str, Tensor] = {}
    for batch in batches.values():
        joined = torch.cat(list(batch.values()))
        joined = joined.cpu() if may_wait else joined
        samples.update(zip(batch, joined.split([s.numel() for s in batch.values()]), strict=True))
    return samples


def _sample(values: Tensor) -> Tensor:
    start, stop = sampled_range(values.numel())
    if values.is_contiguous():
        return values.view(-1)[start:stop]
    return values.take(torch.arange(start, stop, device=values.device))
