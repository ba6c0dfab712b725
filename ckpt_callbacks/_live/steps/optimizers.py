"""What one optimizer holds, and how its learning rates have moved."""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from ckpt_callbacks._compat.instances import is_a

# A rate still counts as rising for this many steps, since not every warm-up moves at every step.
_RISING_STEPS = 5


@dataclass(slots=True)
class RateHistory:
    """One parameter group's learning rate at its real steps."""

    rate: float = 0.0
    highest: float = 0.0
    steps_since_rise: float = math.inf
    has_fallen: bool = False
    started: bool = False

    def add(self, rate: float) -> None:
        self.steps_since_rise = (
            0 if self.started and rate > self.rate else self.steps_since_rise + 1
        )
        self.has_fallen |= rate < self.rate
        self.rate, self.highest, self.started = rate, max(rate, self.highest), True

    @property
    def rising(self) -> bool:
        return self.steps_since_rise < _RISING_STEPS


class TrackedOptimizer:
    """An optimizer as the monitor knows it."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = weakref.ref(optimizer)
        # Held only until it has stepped: one that the user drops must free its state.
        self._kept_alive: Optimizer | None = optimizer
        self.line_search = is_a(optimizer, "LBFGS")
        self.averages_periodically = is_a(optimizer, "PostLocalSGDOptimizer")
        self.last_real_step = 0
        self.histories: dict[int, RateHistory] = defaultdict(RateHistory)
        self.positive_steps: Counter[int] = Counter()  # by group, since the previous check

    @property
    def groups(self) -> Sequence[Mapping[str, Any]]:
        optimizer = self.optimizer()
        return [] if optimizer is None else optimizer.param_groups

    def parameters(self) -> Iterator[Tensor]:
        return (parameter for group in self.groups for parameter in group["params"])

    def let_go(self) -> None:
        self._kept_alive = None

    def begin_interval(self) -> None:
        self.positive_steps.clear()

    def add_step(self, step: int, rates: Sequence[float]) -> None:
        self.last_real_step = step
        for group, rate in enumerate(rates[: len(self.groups)]):
            self.histories[group].add(rate)
            self.positive_steps[group] += rate > 0

    def includes(self, inner: Optimizer) -> bool:
        """Whether its groups are those of optimizers inside it, such as this one."""
        return any(group is own for group in inner.param_groups[:1] for own in self.groups)


@dataclass(frozen=True, slots=True)
class ParamGroup:
    """A parameter group at the time of a check."""

    tracked: TrackedOptimizer
    settings: Mapping[str, Any]
    history: RateHistory
    positive_steps: int

    @property
    def scheduled(self) -> bool:
        return "initial_lr" in self.settings

    @property
    def warming_up(self) -> bool:
        peak = self.settings.get("max_lr", self.settings.get("initial_lr"))
        return isinstance(peak, float) and not self.history.has_fallen and self.history.rate < peak

    def update_per_rate(self, gradient_size: float) -> float:
        """Roughly, a typical value's step at a rate of 1. Infinite where there is no telling."""
        if self.settings.get("lr") is None or not 0 < gradient_size < math.inf:
            return math.inf
        epsilon = self.settings.get("eps")
        if epsilon is None and "betas" not in self.settings:
            return gradient_size / 4  # SGD, with a typical value well under the largest
        return gradient_size / (gradient_size + (epsilon if isinstance(epsilon, float) else 0.0))


def groups_of(tracked: TrackedOptimizer) -> list[ParamGroup]:
    return [
        ParamGroup(tracked, group, tracked.histories[i], tracked.positive_steps[i])
        for i, group in enumerate(tracked.groups)
    ]
