"""Notice steps that are undone after the monitor has looked, such as at the next batch's start.

At a check such a tensor seems to have moved, by one step. A few of its values, read just before
that step, show that each step starts from the same place.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from ckpt_callbacks._live.inventory import Entry

_SAMPLED_VALUES = 16


class RevertWatch:
    def __init__(self) -> None:
        self._before_step: list[tuple[list[Entry], Tensor]] = []
        self._undone_would_be: dict[Entry, bytes] = {}
        self.suspects: set[Entry] = set()  # those found at the latest check

    def before_step(self, entries: Iterable[Entry]) -> None:
        """Call before the step that a check follows. It does not wait for the device."""
        if not self._before_step:
            self._before_step = _samples(
                {e: t for e in entries if (t := e.shard.values()) is not None}
            )

    def reverted(self, values: Mapping[Entry, Tensor]) -> set[Entry]:
        """The tensors whose step before the previous check has since been undone."""
        before, self._before_step = _on_host(self._before_step), []
        after = _on_host(_samples({entry: values[entry] for entry in before if entry in values}))
        self.suspects = {
            e for e, sample in before.items() if self._undone_would_be.get(e) == sample
        }
        self._undone_would_be = {
            e: sample for e, sample in before.items() if after.get(e) != sample
        }
        return self.suspects


def _samples(values: Mapping[Entry, Tensor]) -> list[tuple[list[Entry], Tensor]]:
    batches: dict[tuple[object, ...], dict[Entry, Tensor]] = defaultdict(dict)
    for entry, tensor in values.items():
        if tensor.numel() and tensor.is_contiguous():
            sample = tensor.view(-1)[:_SAMPLED_VALUES]
            batches[tensor.device, tensor.dtype, sample.numel()][entry] = sample
    return [
        (list(batch), torch.stack(list(batch.values())).view(torch.uint8))
        for batch in batches.values()
    ]


def _on_host(batches: list[tuple[list[Entry], Tensor]]) -> dict[Entry, bytes]:
    return {
        entry: row.tobytes()
        for entries, rows in batches
        for entry, row in zip(entries, rows.cpu().numpy(), strict=True)
    }
