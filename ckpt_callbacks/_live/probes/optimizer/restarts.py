"""Optimizer state that is thrown away, or that does not fit the run which it was loaded into."""

import math
import weakref
from collections import Counter
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from ckpt_callbacks._compat.optimizers import has_state, state_of, trace_of_gradients
from ckpt_callbacks._compat.torch_shards import plain_values
from ckpt_callbacks._compat.torch_tensors import local_part, version
from ckpt_callbacks._core.dtypes import HALF_PRECISION
from ckpt_callbacks._core.model.roles import starts_at_zero
from ckpt_callbacks._core.signals import RestartReading
from ckpt_callbacks._diff.samples import Sample, read, spreads
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer
from ckpt_callbacks._rules.causes import GRACE_STEPS

_SAMPLED_VALUES = 256


@dataclass
class _Start:
    """An optimizer just before its first step under this monitor, or after a checkpoint's load."""

    entries: list[TensorEntry]
    had_state: bool
    steps: Sample  # as its state counts them
    # Of the tensors whose values show whether they were loaded.
    values: Sample
    traces: Sample
    rates: list[float] = field(default_factory=list)


class RestartProbe(Probe):
    tensor_readings = (RestartReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._starts: dict[TrackedOptimizer, _Start] | None = {}  # None once they have been read
        self._witnesses = weakref.WeakKeyDictionary[TrackedOptimizer, Tensor | None]()
        self._versions: dict[int, int] = {}  # of each witness, after its latest step
        self._stateful: dict[int, int] = {}  # by witness, the size of the optimizer with state
        self._restarts: Counter[int] = Counter()
        # A write through ``.data`` leaves the version alone, so after one restart values decide.
        self._values: dict[int, Sample] = {}
        self._doubtful: list[tuple[int, Sample, Sample]] = []

    def before_first_step(self) -> None:
        self._starts = {}

    def before_step(self, tracked: TrackedOptimizer) -> None:
        if self._starts is not None:
            if tracked not in self._starts:
                self._starts[tracked] = self._start_of(tracked)
            rate = tracked.groups[0].get("lr") if tracked.groups else None
            self._starts[tracked].rates += [rate] if isinstance(rate, float) else []
        if self._stateful and not has_state(tracked.optimizer()):
            witness = self._witness(tracked)
            size = self._stateful.pop(key := id(witness), None)
            # Weights that were written to meanwhile, as in a new fold, do need a new optimizer.
            if witness is None or size != _size(tracked) or self._versions[key] != version(witness):
                return
            if key in self._values:
                self._doubtful.append((key, self._values[key], _glimpse(witness)))
            else:
                self._restarts[key] = 1

    def after_update(self, tracked: TrackedOptimizer) -> None:
        if (witness := self._witness(tracked)) is not None:
            self._versions[key := id(witness)] = version(witness)
            if key in self._restarts:
                self._values[key] = _glimpse(witness)
            if key not in self._stateful and has_state(tracked.optimizer()):
                self._stateful[key] = _size(tracked)

    def read(self, occasion: Occasion) -> Found:
        if self._starts and self.run.learning.evidence.age + occasion.new_steps >= GRACE_STEPS:
            starts, self._starts = self._starts, None
            for tracked, start in starts.items():
                yield from _readings(tracked, start)
        doubtful, self._doubtful = self._doubtful, []
        values = read(*(sample for _, *both in doubtful for sample in both))
        for (key, _, _), then, now in zip(doubtful, values[::2], values[1::2], strict=True):
            self._restarts[key] += all(map(np.array_equal, then.values(), now.values()))
        for entry, group in self.watched.membership.groups.items() if self._restarts else ():
            restarts = self._restarts[id(self._witness(group.tracked))]
            if restarts and not group.reading.line_search:
                yield entry, RestartReading(restarts)

    def close(self) -> None:
        self._starts, self._values, self._doubtful = None, {}, []
        self._witnesses.clear()

    def _witness(self, tracked: TrackedOptimizer) -> Tensor | None:
        """One tensor, by which an optimizer is known again when it has been built anew."""
        if tracked not in self._witnesses:
            trainable = (tensor for tensor in tracked.parameters() if tensor.requires_grad)
            self._witnesses[tracked] = next(trainable, None)
        return self._witnesses[tracked]

    def _start_of(self, tracked: TrackedOptimizer) -> _Start:
        optimizer, entries = tracked.optimizer(), self.watched.held_by(tracked)
        states = {e: state for e in entries if (state := state_of(optimizer, e.shard.tensor))}
        steps = {e: state["step"] for e, state in states.items() if "step" in state}
        traces = {
            entry: entry.shard.part_of(trace)
            for entry, state in states.items()
            if _starts_constant(entry) and (trace := trace_of_gradients(state)) is not None
        }
        return _Start(
            entries,
            has_state(optimizer),
            Sample({e: local_part(torch.as_tensor(step)) for e, step in steps.items()}),
            spreads({entry: entry.shard.values() for entry in traces}, _SAMPLED_VALUES),
            spreads(traces, _SAMPLED_VALUES),
        )


def _readings(tracked: TrackedOptimizer, start: _Start) -> Found:
    if not start.had_state:
        if has_state(tracked.optimizer()):
            yield from ((entry, RestartReading(state_lost=True)) for entry in start.entries)
        return
    # The first step may still have the saved rate, and a longer schedule only jumps once.
    old, new = start.rates[1:3] if len(start.rates) > 2 else (1, 1)
    jump = new / old if old else math.inf if new else 1.0
    steps, values, traces = read(start.steps, start.values, start.traces)
    for entry in start.entries:
        may_show = entry in values and entry in traces and bool(traces[entry].any())
        is_fresh = may_show and bool(not values[entry].any() or (values[entry] == 1).all())
        count = int(np.nan_to_num(steps[entry]).max(initial=0)) if entry in steps else 0
        yield entry, RestartReading(0, True, False, count, is_fresh, may_show, jump)


def _glimpse(witness: Tensor) -> Sample:
    return spreads({"values": plain_values(local_part(witness))}, _SAMPLED_VALUES)


def _size(tracked: TrackedOptimizer) -> int:
    return sum(len(group["params"]) for group in tracked.groups)


def _starts_constant(entry: TensorEntry) -> bool:
    """In half precision, a norm's weight can stay at 1 through a whole healthy run."""
    info = entry.info
    is_norm = info.kind == "norm" and len(info.shape) == 1 and not info.name.endswith("bias")
    return starts_at_zero(info.name) or (is_norm and info.dtype not in HALF_PRECISION)
