"""What the checkpoint rules know about two sets of weights."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ckpt_callbacks._core.dtypes import rounding_step
from ckpt_callbacks._core.figures import Lineage, TensorFigures, lineage
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import (
    LEAST_TOKENS,
    is_statistic,
    is_store,
    may_hold_inf,
    starts_at_zero,
)

# In a smaller tensor, a healthy update can point straight at zero by chance.
_LEAST_TELLING_VALUES = 8


class ZeroAdapters(NamedTuple):
    zero: list[str]
    matrices: int  # that start at zero


def zero_adapters(tensors: Mapping[str, TensorFigures], step: int | None) -> ZeroAdapters:
    halves = [(n, t) for n, t in tensors.items() if len(t.shape) > 1 and starts_at_zero(n)]
    zero = [n for n, t in halves if t.values and not (t.max_abs_after or t.nonfinite_after)]
    return ZeroAdapters([] if step == 0 else zero, sum(tensor.values > 0 for _, tensor in halves))


@dataclass(frozen=True, kw_only=True)
class FileEvidence:
    """What one checkpoint shows by itself. Each tensor was measured against itself."""

    tensors: Mapping[str, TensorFigures]
    nans: Mapping[str, int] = field(default_factory=dict)
    step: int | None = None


@dataclass(frozen=True, kw_only=True)
class PairEvidence:
    """Figures for an earlier and a later checkpoint, and what the user declared about them."""

    tensors: Mapping[str, TensorFigures]
    only_before: Sequence[str] = ()
    #: Tensors that only the later side holds, each measured against itself.
    only_after: Mapping[str, TensorFigures] = field(default_factory=dict)
    #: The factors of an adapter that was merged into one side, each measured against itself.
    factors: Mapping[str, TensorFigures] = field(default_factory=dict)
    #: One-sided names that repeat a tensor which both sides hold.
    tied: Collection[str] = ()
    #: Tables that gained or lost rows. Their figures are those of the shared rows.
    resized: Collection[str] = ()
    #: Of the rows added to a table, or at the end of one that stood still.
    untrained_rows: Mapping[str, Sequence[int]] = field(default_factory=dict)
    #: Each expert's share of a fused tensor.
    experts: Mapping[str, Sequence[TensorFigures]] = field(default_factory=dict)
    #: NaN values before and after, for the tensors that hold any NaN or Inf.
    nans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: The share of values that differ at all, given where ``threshold`` hides some of them.
    differing: Mapping[str, float] = field(default_factory=dict)
    expect_update: Mapping[str, Sequence[str]] = field(default_factory=dict)
    critical: Mapping[str, Sequence[str]] = field(default_factory=dict)
    expect_frozen: frozenset[str] = frozenset()
    threshold: float = 0.0
    step_before: int | None = None
    step: int | None = None
    #: In a series: the earlier updates had been dying away, as when a schedule ends at 0.
    dying_away: bool = False
    #: In a series: the tensors that have stopped, and the last checkpoint by which each learned.
    stopped: Mapping[str, str] = field(default_factory=dict)

    @property
    def steps(self) -> int | None:
        if self.step is None or self.step_before is None:
            return None
        return max(self.step - self.step_before, 0)

    @cached_property
    def statistics(self) -> dict[str, TensorFigures]:
        """Counters and running statistics, which move without any learning."""
        return {n: t for n, t in self.tensors.items() if is_statistic(n, t, self.tensors)}

    @cached_property
    def lineages(self) -> dict[str, Lineage]:
        """Of the matrices of real weights."""
        return {
            name: own
            for name, tensor in self.weights.items()
            if len(tensor.shape) > 1 and tensor.values >= _LEAST_TELLING_VALUES
            if "float" in tensor.dtype and "float" in tensor.dtype_before and not is_store(name)
            if (own := lineage(tensor))
        }

    @cached_property
    def with_new_rows(self) -> list[str]:
        """The tables that gained rows, of which some may have trained."""
        gains = (
            (n, self.tensors[n].shape[0] - self.tensors[n].shape_before[0]) for n in self.resized
        )
        untrained = self.untrained_rows
        return [name for name, gain in gains if name in untrained and len(untrained[name]) < gain]

    @cached_property
    def _later(self) -> dict[str, TensorFigures]:
        return {**self.tensors, **self.only_after, **self.factors}

    @cached_property
    def weights(self) -> dict[str, TensorFigures]:
        """The tensors that training could have changed: no counters, statistics or empty ones."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if (tensor.values or tensor.changed) and name not in self.statistics
        }

    @cached_property
    def trainable(self) -> dict[str, TensorFigures]:
        """The weights that were not declared frozen."""
        return {n: t for n, t in self.weights.items() if n not in self.expect_frozen}

    @cached_property
    def moved(self) -> dict[str, TensorFigures]:
        return {name: tensor for name, tensor in self.trainable.items() if tensor.changed}

    @cached_property
    def learning(self) -> dict[str, TensorFigures]:
        """The weights that differ at all, and not by decay alone."""
        differ = {n: t for n, t in self.trainable.items() if t.changed or self.differing.get(n)}
        return {name: tensor for name, tensor in differ.items() if name not in self.decayed}

    @cached_property
    def decayed(self) -> dict[str, TensorFigures]:
        """The weights whose only change is that they shrank in proportion."""
        shrunk = {name: tensor for name, tensor in self.moved.items() if has_shrunk(tensor)}
        telling = [name for name, tensor in shrunk.items() if _is_telling(tensor)]
        # A doubtful tensor counts when a sibling, such as a bias's weight, removes the doubt.
        owners = {owner_of(name) for name in telling}
        if telling and len(shrunk) == len(self.moved):
            return shrunk
        return {
            name: tensor
            for name, tensor in shrunk.items()
            if _is_telling(tensor) or ("." in name and owner_of(name) in owners)
        }

    @cached_property
    def diverged(self) -> dict[str, TensorFigures]:
        """The tensors with new NaN or Inf. After that, the size of other changes means nothing."""
        found = {}
        for name, tensor in self._later.items():
            if not tensor.nonfinite_after:
                continue
            nans_before, nans = self.nans.get(name, (0, 0))
            if name not in self.tensors:
                is_new = is_broken(name, tensor, nans)
            elif tensor.nonfinite_before and may_hold_inf(name, tensor):
                is_new = nans > nans_before  # A mask may grow or move.
            else:
                is_new = nans > nans_before or tensor.nonfinite_after > tensor.nonfinite_before
            # A weight that is all NaN on both sides is not "unchanged" in any useful sense.
            if is_new or (nans == tensor.values > 1 and not may_hold_inf(name, tensor)):
                found[name] = tensor
        return found

    @cached_property
    def adapters(self) -> ZeroAdapters:
        later = self._later.items()
        return zero_adapters({n: t for n, t in later if n not in self.expect_frozen}, self.step)

    @property
    def is_dead(self) -> bool:
        """Then no other rule on updates speaks: each cause is reported by its most specific one."""
        return bool(self.diverged) or 0 < len(self.adapters.zero) == self.adapters.matrices

    @property
    def has_real_updates(self) -> bool:
        return not self.is_dead and len(self.decayed) < len(self.moved)

    def is_vocabulary(self, head: str) -> bool:
        """Whether a head has an output for each token, and so is no task's own."""
        rows = next(iter(self._later[head].shape), 0)
        tables = (t for t in self._later.values() if t.kind == "embedding" and len(t.shape) == 2)
        return rows >= LEAST_TOKENS and any(table.shape[0] == rows for table in tables)

    def has_learned(self, names: Sequence[str]) -> bool:
        if factors := [name for name in names if name in self.factors]:
            return not self.is_dead and not set(factors) <= set(self.adapters.zero)
        compared = [name for name in names if name in self.tensors]
        # Running statistics speak for a component only when the pattern asks for nothing else.
        judged = [name for name in compared if name in self.weights] or compared
        return any(self.tensors[name].changed and name not in self.decayed for name in judged)


def is_broken(name: str, tensor: TensorFigures, nans: int) -> bool:
    return nans > 0 or (tensor.nonfinite_after > 0 and not may_hold_inf(name, tensor))


def has_shrunk(tensor: TensorFigures) -> bool:
    cosine, shrink = tensor.cosine, tensor.relative_update
    if cosine is None or shrink is None or cosine > -0.9 or shrink > 0.999:
        return False
    rounding = max(rounding_step(tensor.dtype), rounding_step(tensor.dtype_before or ""))
    sideways = shrink * math.sqrt(max(0.0, 1 - cosine**2))
    # A decay of 1e-7 a step is one or two float32 rounding steps, and that never averages out.
    in_line = cosine < (-0.95 if shrink < 1e-3 else -0.999) or sideways <= rounding / 2
    # Any large shrink points at zero. After decay, what is left is still the earlier values.
    left = 1 + cosine * shrink
    in_line &= sideways <= min((0.01 + rounding) * left + 5e-4, 0.2 * left)
    # A few embedding rows that did learn hide in the norm, but not in the largest delta.
    largest_possible = (1.5 * shrink + rounding) * (tensor.max_abs_before or 0.0)
    return in_line and (tensor.max_delta or 0.0) <= largest_possible


def _is_telling(tensor: TensorFigures) -> bool:
    # Adam moves a fresh norm's equal weights by equal amounts, which looks just like decay.
    varied = (tensor.mean_abs_before or 0.0) < 0.9 * (tensor.max_abs_before or 0.0)
    return varied and tensor.values >= _LEAST_TELLING_VALUES
