"""What should not wait for the next check: NaN, and an unfreeze that no optimizer knows of."""

from itertools import islice
from operator import attrgetter

import numpy as np
import torch
from torch import Tensor

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._core.readings import DeltaReading
from ckpt_callbacks._diff.scalars import dense
from ckpt_callbacks._live.distributed.alarm import LOOK_EVERY
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer
from ckpt_callbacks._rules.evidence import RunEvidence, Tensors
from ckpt_callbacks._rules.weights import NON_FINITE

_MOST_OPTIMIZERS, _SENTINEL_VALUES = 4, 1024
_FLAGS_AT_ONCE = 256
_requires_grad = attrgetter("requires_grad")


class NanProbe(Probe):
    """NaN in any weight reaches the loss, and a step later every weight that learns.

    So a few small ones stand for all. Their sum is sent to the host without a wait, and is found
    there once it has arrived.
    """

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._finite: set[TensorEntry] = set()
        self._sentinels: list[TensorEntry] = []
        self._inbox, self._sums, self._steps = torch.zeros(0, device="cpu"), np.zeros(0), 0

    def read(self, occasion: Occasion) -> Found:
        # Pinned memory is what lets a copy go on in the background, and only CUDA has it.
        self._finite = {
            entry
            for entry, values in occasion.values.items()
            if (values.is_cpu or values.is_cuda) and values.numel() and values.is_contiguous()
            if not occasion.readings[entry][DeltaReading].totals[Total.NONFINITE_AFTER]
        }
        yield from ()

    def follow(self, evidence: RunEvidence, suspects: Tensors) -> None:
        self._sentinels = []
        is_off = self.run.options.severity.get(NON_FINITE.name) == "off"
        if is_off or self.run.engine.reported.has(NON_FINITE.name):
            return
        learners: dict[TrackedOptimizer | None, list[TensorEntry]] = {}
        for entry in self.run.index.find(t.name for t in evidence.trainable if t.learning):
            if entry in self._finite:
                group = self.watched.membership.groups.get(entry)
                learners.setdefault(group.tracked if group else None, []).append(entry)
        for entries in islice(learners.values(), _MOST_OPTIMIZERS):
            # Small ones are no tables with idle rows. The two ends may be separate networks.
            small = [entry for entry in entries if entry.info.values <= _SENTINEL_VALUES] or entries
            self._sentinels += dict.fromkeys([small[0], small[-1]])
        is_pinned = any(entry.shard.tensor.is_cuda for entry in self._sentinels)
        self._inbox = torch.zeros(
            len(self._sentinels), dtype=torch.float32, device="cpu", pin_memory=is_pinned
        )
        self._slots, self._sums = self._inbox.unbind(), self._inbox.numpy()

    def after_batch(self, steps: int) -> None:
        if not (steps and self._sentinels):
            return
        self._steps += steps
        if self._steps >= LOOK_EVERY:
            self._steps = 0
            for entry, slot in zip(self._sentinels, self._slots, strict=True):
                if (values := entry.shard.values()) is not None:
                    slot.copy_(_sum_of_some(values), non_blocking=True)
        if (total := sum(self._sums.tolist())) - total:  # NaN, for NaN and for Inf
            self._sentinels = []
            self.run.alarm.sound()

    def close(self) -> None:
        self._finite, self._sentinels = set(), []


def _sum_of_some(values: Tensor) -> Tensor:
    if values.numel() > _SENTINEL_VALUES:
        values = values.reshape(-1)[:_SENTINEL_VALUES]
    return (values if values.dtype is torch.float32 else dense(values).float()).sum()


class UnfreezeProbe(Probe):
    """Goes through the flags of the frozen tensors that no optimizer holds, some at each step."""

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._frozen: list[Tensor] = []
        self._unfrozen: set[int] = set()
        self._next = 0

    def read(self, occasion: Occasion) -> Found:
        watched, entries = self.watched, self.run.index.entries.values()
        excused = watched.ignored | watched.expect_frozen
        unheld = (e for e in entries if e not in watched.membership.groups and not e.info.is_buffer)
        tensors = (entry.shard.tensor for entry in unheld if entry.info.name not in excused)
        self._frozen = [tensor for tensor in tensors if not tensor.requires_grad]
        self._unfrozen, self._next = set(), 0
        yield from ()

    def after_batch(self, steps: int) -> None:
        if not (steps and (self._frozen or self._unfrozen)):
            return
        if self._unfrozen:  # a step ago, which was time enough to add them
            held = {id(p) for tracked in self.run.counter.optimizers for p in tracked.parameters()}
            if self._unfrozen - held:
                self.run.alarm.sound()
            self._unfrozen = set()
        if any(map(_requires_grad, self._frozen[self._next : self._next + _FLAGS_AT_ONCE])):
            self._unfrozen = set(map(id, filter(_requires_grad, self._frozen)))
            self._frozen = [tensor for tensor in self._frozen if not tensor.requires_grad]
        self._next += _FLAGS_AT_ONCE
        if self._next >= len(self._frozen):
            self._next = 0

    def close(self) -> None:
        self._frozen = []
