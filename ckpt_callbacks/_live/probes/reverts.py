"""Notice steps that are undone after the monitor has looked, such as at the next batch's start.

At a check such a tensor seems to have moved, by one step. A checksum taken just before that step
shows that each step starts from the same place.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ckpt_callbacks._diff.scalars import to_floats
from ckpt_callbacks._live.model.walk import TensorEntry

_SAMPLED_VALUES = 2048
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class RevertDetector:
    def __init__(self) -> None:
        self._before_step: dict[TensorEntry, Tensor] = {}
        self._if_undone: dict[TensorEntry, float] = {}
        self.found = False  # at the latest check

    def before_step(self, entries: Iterable[TensorEntry]) -> None:
        """Call before the step that a check follows. It does not wait for the device."""
        if not self._before_step:
            self._before_step = _checksums({entry: entry.shard.values() for entry in entries})

    def reverted(self, values: Mapping[TensorEntry, Tensor]) -> set[TensorEntry]:
        """The tensors whose step before the previous check has since been undone."""
        before, self._before_step = self._before_step, {}
        after = _checksums({entry: values.get(entry) for entry in before})
        sums = to_floats([total for entry in after for total in (before[entry], after[entry])])
        starts, ends = (dict(zip(after, sums[side::2], strict=True)) for side in (0, 1))
        reverted = {entry for entry in after if self._if_undone.get(entry) == starts[entry]}
        self._if_undone = {entry: starts[entry] for entry in after if starts[entry] != ends[entry]}
        self.found = bool(reverted)
        return reverted


def _checksums(values: Mapping[TensorEntry, Tensor | None]) -> dict[TensorEntry, Tensor]:
    """The sum of a spread of the values' bits, which one rounding step is enough to change."""
    checksums = {}
    for entry, tensor in values.items():
        if tensor is not None and tensor.is_contiguous() and tensor.itemsize in _WORDS:
            spread = tensor.view(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1]
            checksums[entry] = spread.view(_WORDS[tensor.itemsize]).sum()
    return checksums
