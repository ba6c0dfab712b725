"""Whether gradients are cleared between one step and the next."""

from dataclasses import dataclass, field
from typing import Any

from ckpt_callbacks._compat.torch_tensors import local_part, version
from ckpt_callbacks._core.signals import ClearingReading
from ckpt_callbacks._diff.samples import Sample, read, spreads
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.backward import BackwardWatch
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer
from ckpt_callbacks._rules.live.state import STALE_STEPS

_SAMPLED_VALUES = 32
_MOST_SAMPLED_PASSES = 64  # in one step

Mark = tuple[int, int]  # a gradient's identity and version


@dataclass
class _Inquiry:
    """One optimizer's gradients, followed through a few steps for as long as they stay suspect."""

    marks: dict[TensorEntry, Mark]  # as the latest step left them
    steps: int = 0
    passes: int = 0  # since that step, as is the next
    added_to: set[TensorEntry] = field(default_factory=set)
    # What each backward pass found in place. Only values show a clearing through ``.data``.
    found: list[Sample] = field(default_factory=list)


class ClearingProbe(Probe):
    """A loop that sets gradients to None is cleared by two looks, and backward is not watched."""

    tensor_readings = (ClearingReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._open: dict[TrackedOptimizer, _Inquiry] = {}
        self._ended: dict[TrackedOptimizer, _Inquiry] = {}
        self._before: dict[TensorEntry, Mark | None] = {}
        self._backward = BackwardWatch(run.counter.fail, self._before_pass, self._after_pass)

    def after_update(self, tracked: TrackedOptimizer) -> None:
        if tracked in self._ended:
            return
        if (inquiry := self._open.get(tracked)) is None:
            marks = {e: mark for e in self.watched.held_by(tracked) if (mark := _mark(e))}
            self._open[tracked] = _Inquiry(marks)
            return
        inquiry.marks = {
            entry: now
            for entry, then in inquiry.marks.items()
            if (now := _mark(entry)) and now[0] == then[0] and now[1] > then[1]
            if entry in inquiry.added_to or not inquiry.steps
        }
        inquiry.steps, inquiry.passes, inquiry.added_to = inquiry.steps + 1, 0, set()
        if not inquiry.marks or inquiry.steps > STALE_STEPS:
            self._ended[tracked] = self._open.pop(tracked)
        self._backward.switch(any(each.steps for each in self._open.values()))

    def read(self, occasion: Occasion) -> Found:
        flat = (entry for entry in self.watched.trainable if entry.shard.is_flat)
        yield from ((entry, ClearingReading(out_of_sight=True)) for entry in flat)
        stale = [each for each in self._ended.values() if each.marks]
        found = read(*(sample for inquiry in stale for sample in inquiry.found))
        cleared = {entry for each in found for entry, values in each.items() if not values.any()}
        for inquiry in stale:
            yield from ((e, ClearingReading(True)) for e in inquiry.marks if e not in cleared)
            inquiry.marks, inquiry.found = {}, []
        if occasion.logged:
            known = self.run.counter.optimizers
            self._ended, self._open = {}, {t: i for t, i in self._open.items() if t in known}
            self._backward.switch(any(each.steps for each in self._open.values()))

    def close(self) -> None:
        self._open, self._ended, self._before = {}, {}, {}
        self._backward.switch(False)

    def _before_pass(self, _: tuple[Any, ...]) -> None:
        self._before = {}
        for inquiry in (each for each in self._open.values() if each.steps):
            now = {entry: _mark(entry) for entry in inquiry.marks}
            # Before the first pass nothing may have touched it. Later ones only need it there.
            inquiry.marks = {
                entry: mark
                for entry, mark in inquiry.marks.items()
                if (now[entry] if inquiry.passes else now[entry] == mark)
            }
            inquiry.passes += 1
            if inquiry.passes <= _MOST_SAMPLED_PASSES:
                gradients = {entry: entry.shard.gradient() for entry in inquiry.marks}
                inquiry.found.append(spreads(gradients, _SAMPLED_VALUES))
            self._before |= now

    def _after_pass(self, _: tuple[Any, ...]) -> None:
        before, self._before = self._before, {}
        for inquiry in self._open.values():
            inquiry.added_to.update(e for e in inquiry.marks if before.get(e) != _mark(e))


def _mark(entry: TensorEntry) -> Mark | None:
    gradient = None if entry.shard.under_engine else entry.shard.tensor.grad
    if gradient is None:
        return None
    # FSDP2 writes to the shard, and zero_grad() to the tensor around it.
    return id(gradient), version(gradient) + version(local_part(gradient))
