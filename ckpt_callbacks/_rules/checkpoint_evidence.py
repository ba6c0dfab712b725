"""What the checkpoint rules know about two sets of weights."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_callbacks._core.figures import TensorFigures
from ckpt_callbacks._core.model.roles import is_statistic


@dataclass(frozen=True, kw_only=True)
class PairEvidence:
    """Figures for an earlier and a later checkpoint, and what the user declared about them."""

    tensors: Mapping[str, TensorFigures]
    only_before: Sequence[str] = ()
    #: Tensors that only the later side holds, each measured against itself.
    only_after: Mapping[str, TensorFigures] = field(default_factory=dict)
    #: One-sided names that repeat a tensor which both sides hold.
    tied: Collection[str] = ()
    #: NaN values before and after, for the tensors that hold any NaN or Inf.
    nans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: The share of values that differ at all, given where ``threshold`` hides some of them.
    differing: Mapping[str, float] = field(default_factory=dict)
    expect_update: Mapping[str, Sequence[str]] = field(default_factory=dict)
    critical: Mapping[str, Sequence[str]] = field(default_factory=dict)
    expect_frozen: frozenset[str] = frozenset()
    threshold: float = 0.0
    step: int | None = None

    @cached_property
    def weights(self) -> dict[str, TensorFigures]:
        """The tensors that training could have changed: no counters, statistics or empty ones."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if (tensor.values or tensor.changed) and not is_statistic(name, tensor, self.tensors)
        }

    @cached_property
    def trainable(self) -> dict[str, TensorFigures]:
        """The weights that were not declared frozen."""
        return {n: t for n, t in self.weights.items() if n not in self.expect_frozen}

    @cached_property
    def moved(self) -> dict[str, TensorFigures]:
        return {name: tensor for name, tensor in self.trainable.items() if tensor.changed}
