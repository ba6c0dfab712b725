"""Parameter groups: tensors that are listed twice, and rates that have lost their ratio."""

import weakref
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from ckpt_callbacks._compat.optimizers import first_rates
from ckpt_callbacks._compat.torch_tensors import version
from ckpt_callbacks._core.signals import Flattening, GroupReading
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer
from ckpt_callbacks._rules.causes import GRACE_STEPS

_DISTINCT = 2.0  # the least ratio of two rates that somebody chose to differ


@dataclass
class _Rates:
    latest: Sequence[object]  # that were all positive
    steps: int = 0
    flattening: Flattening = Flattening.NONE
    former: Sequence[float] = ()
    flat_steps: int = 0
    warm_up_rate: float = 0.0  # a common one below them all, for as long as it has not changed

    def add(self, rates: list[float], is_scheduled: bool) -> None:
        before, self.latest = [rate for rate in self.latest if isinstance(rate, float)], rates
        self.steps += 1
        if min(rates) != max(rates):
            self.flattening, self.flat_steps = Flattening.NONE, 0
        elif len(before) == len(rates) and 0 < _DISTINCT * min(before) <= max(before):
            # Later on, a floor that all groups reach and a group that catches up are usual.
            is_wilful = self.steps <= GRACE_STEPS or min(before) < rates[0] != max(before)
            sudden = Flattening.MAY_BE_MEANT if is_scheduled else Flattening.SUDDEN
            self.flattening, self.former = sudden if is_wilful else Flattening.NONE, before
            self.warm_up_rate = rates[0] if rates[0] < min(before) else 0.0
        elif rates[0] != self.warm_up_rate:
            self.warm_up_rate = 0.0
        self.flat_steps += self.flattening is not Flattening.NONE


class GroupProbe(Probe):
    tensor_readings = (GroupReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._rates = weakref.WeakKeyDictionary[TrackedOptimizer, _Rates]()
        for tracked in run.counter.optimizers:
            declared = [group.get("lr") for group in tracked.groups]
            self._rates[tracked] = _Rates(first_rates(tracked.optimizer()) or declared)
        self._held_twice: list[TensorEntry] = []
        self._stepped_on: dict[TensorEntry, tuple[TrackedOptimizer, weakref.ref[Tensor], int]] = {}
        self._shared: set[TensorEntry] = set()

    def at_gradients(self, tracked: TrackedOptimizer) -> None:
        if len(groups := tracked.groups) > 1:
            rates = [group.get("lr", 0) for group in groups]
            if all(isinstance(rate, float) and rate > 0 for rate in rates):
                known = self._rates.get(tracked) or self._rates.setdefault(tracked, _Rates(rates))
                known.add(rates, "initial_lr" in groups[0] or self.run.traits.managed)
        is_own_step = self._held_twice and not self.run.counter.is_nested(tracked)
        if is_own_step and self.run.schedule.check_is_next:
            self._compare_gradients(tracked)

    def read(self, occasion: Occasion) -> Found:
        listings: dict[int, int] = {}
        holders: Counter[int] = Counter()
        for tracked in self.run.counter.optimizers:
            own = Counter(map(id, tracked.parameters()))
            listings |= own
            holders.update(own.keys())
        groups, shared = self.watched.membership.groups, self._shared
        self._held_twice = [entry for entry in groups if holders[id(entry.shard.tensor)] > 1]
        self._stepped_on, self._shared = {}, set()
        enough = self.run.options.patience_steps // 2
        flat = {t: r for t, r in self._rates.items() if r.flattening and r.flat_steps >= enough}
        for entry, group in groups.items():
            reading = GroupReading(listings.get(id(entry.shard.tensor), 1), entry in shared)
            if (rates := flat.get(group.tracked)) and group.number < len(rates.former):
                ratio = max(rates.former) / rates.former[group.number]
                how = Flattening.MAY_BE_MEANT if rates.warm_up_rate else rates.flattening
                reading = reading._replace(flattening=how, former_ratio=ratio)
            if reading != (1, False, Flattening.NONE, 1):
                yield entry, reading

    def close(self) -> None:
        self._held_twice, self._stepped_on, self._shared = [], {}, set()

    def _compare_gradients(self, tracked: TrackedOptimizer) -> None:
        """Two optimizers may well share a tensor, if each brings a gradient of its own."""
        held = set(map(id, tracked.parameters()))
        for entry in self._held_twice:
            gradient = entry.shard.tensor.grad
            if id(entry.shard.tensor) not in held or gradient is None:
                continue
            now = tracked, weakref.ref(gradient), version(gradient)
            if (earlier := self._stepped_on.get(entry)) and earlier[0] is not tracked:
                is_same = earlier[2] == now[2] and earlier[1]() is gradient
                self._shared.update([entry] * is_same)
            self._stepped_on[entry] = now
