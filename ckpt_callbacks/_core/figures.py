"""Totals that add up across pieces, tensors and ranks, and the figures that follow from them."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import lru_cache
from operator import ne, or_
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ckpt_callbacks._core.dictlike import DictLike
from ckpt_callbacks._core.dtypes import dtype_name


class Total(IntEnum):
    """The columns of a row of totals: sums first, then maxima. A row of zeros is neutral."""

    VALUES = 0
    DIFFERENT = 1  # differ at all, whatever the threshold
    CHANGED = 2  # differ by more than the threshold
    NONFINITE_BEFORE = 3
    NONFINITE_AFTER = 4
    FINITE_BEFORE = 5
    FINITE_AFTER = 6
    ABS_BEFORE = 7
    ABS_AFTER = 8
    FINITE_BOTH = 9  # the values that the next four sums and MAX_DELTA cover
    ABS_DELTA = 10
    SQUARED_DELTA = 11
    SQUARED_BEFORE = 12
    DELTA_DOT_BEFORE = 13
    MAX_DELTA = 14
    MAX_BEFORE = 15
    MAX_AFTER = 16


SUMS = slice(0, Total.MAX_DELTA)
MAXIMA = slice(Total.MAX_DELTA, len(Total))
Totals = NDArray[np.float64]

_BEFORE_SIDE = [Total.NONFINITE_BEFORE, Total.FINITE_BEFORE, Total.ABS_BEFORE, Total.MAX_BEFORE]
_AFTER_SIDE = [Total.NONFINITE_AFTER, Total.FINITE_AFTER, Total.ABS_AFTER, Total.MAX_AFTER]
# Below this a float64 sum of squares has lost its digits to underflow.
_LEAST_SQUARES = 1e-300


class Shaped(Protocol):
    @property
    def shape(self) -> Sequence[int]: ...
    @property
    def dtype(self) -> object: ...


class Fingerprint(NamedTuple):
    digest: int
    nonfinite: int


@dataclass(frozen=True, kw_only=True)
class _Figures(DictLike):
    values: int
    value_update_rate: float | None
    max_delta: float | None
    mean_delta: float | None
    relative_update: float | None
    cosine: float | None
    nonfinite_before: int
    nonfinite_after: int
    mean_abs_before: float | None
    mean_abs_after: float | None
    max_abs_before: float | None
    max_abs_after: float | None
    exact: bool


@dataclass(frozen=True, kw_only=True)
class TensorFigures(_Figures):
    """How one tensor moved. A figure that is undefined is ``None``."""

    changed: bool
    shape: tuple[int, ...]
    shape_before: tuple[int, ...]
    dtype: str
    dtype_before: str
    category: str
    kind: str


def tensor_figures(
    rows: Totals,
    olds: Sequence[Shaped],
    news: Sequence[Shaped],
    *,
    category: Iterable[str],
    kind: Iterable[str],
    exact: Iterable[bool],
) -> list[TensorFigures]:
    """The figures of each row. They are made a column at a time, as a model may have 100,000."""
    rows = rows.reshape(-1, len(Total))
    shapes, shapes_before = ([_shape(each.shape) for each in side] for side in (news, olds))
    differs = (rows[:, Total.CHANGED] > 0).tolist()
    columns = _value_figures(rows) | {
        "exact": exact,
        "changed": map(or_, differs, map(ne, shapes, shapes_before)),
        "shape": shapes,
        "shape_before": shapes_before,
        "dtype": [dtype_name(each.dtype) for each in news],
        "dtype_before": [dtype_name(each.dtype) for each in olds],
        "category": category,
        "kind": kind,
    }
    found = [object.__new__(TensorFigures) for _ in differs]
    # A frozen dataclass's own __init__ would take longer than measuring a small tensor does.
    for figures, values in zip(found, zip(*columns.values(), strict=True), strict=True):
        vars(figures).update(zip(columns, values))  # noqa: B905
    return found


@lru_cache(maxsize=1024)
def _shape(shape: Sequence[int]) -> tuple[int, ...]:
    return tuple(shape)


@dataclass(frozen=True, kw_only=True)
class GroupFigures(_Figures):
    """How a category, or the whole model, moved. ``changed`` counts tensors."""

    tensors: int
    changed: int
    update_rate: float | None
    trainable_fraction: float | None = None
    learning_fraction: float | None = None
    # Live, for the one step before the check.
    gradient_norm: float | None = None
    step_update: float | None = None
    adam_step: float | None = None
    # Live, where it has experts.
    idle_experts: float | None = None
    weakest_expert: float | None = None

    @classmethod
    def of(cls, rows: Totals, tensors: Sequence[TensorFigures]) -> "GroupFigures":
        changed = sum([tensor.changed for tensor in tensors])
        figures = {name: value for name, (value,) in _value_figures(merge(rows)[None]).items()}
        return cls(
            tensors=len(tensors),
            changed=changed,
            update_rate=changed / len(tensors) if tensors else None,
            exact=all(tensor.exact for tensor in tensors),
            **figures,
        )


def is_reshaped(tensor: TensorFigures) -> bool:
    return tensor.shape_before != tensor.shape


def is_recast(tensor: TensorFigures) -> bool:
    return tensor.dtype_before != tensor.dtype


class Lineage(NamedTuple):
    """How a tensor's later values stand to its earlier ones."""

    kept: float  # the multiple of the earlier values that they contain
    growth: float  # of the norm

    @property
    def correlation(self) -> float:
        """About zero, not about the mean, which is as good for a matrix of weights."""
        return self.kept / self.growth if self.growth else 0.0


def lineage(tensor: TensorFigures) -> Lineage | None:
    if (update := tensor.relative_update) is None:
        return None
    along = (tensor.cosine or 0.0) * update
    return Lineage(1 + along, math.sqrt(max(0.0, 1 + 2 * along + update * update)))


def merge(rows: Totals) -> Totals:
    """One row for the pieces of a tensor, or for the tensors of a category."""
    rows = np.asarray(rows, dtype=np.float64).reshape(-1, len(Total))
    with np.errstate(over="ignore", invalid="ignore"):
        return np.concatenate([rows[:, SUMS].sum(axis=0), rows[:, MAXIMA].max(axis=0, initial=0)])


def merge_by_owner(rows: Totals, owners: NDArray[np.int64], count: int) -> Totals:
    """``count`` rows, where row ``i`` merges those whose owner is ``i``."""
    merged = np.zeros((count, len(Total)))
    with np.errstate(over="ignore", invalid="ignore"):
        for column in Total:
            combine = np.add if column < SUMS.stop else np.maximum
            combine.at(merged[:, column], owners, rows[:, column])
    return merged


def reshaped(before_row: Totals, after_row: Totals) -> Totals:
    """The row of a tensor whose shape changed, from each side measured against itself."""
    row = np.zeros(len(Total))
    row[[Total.VALUES, Total.DIFFERENT, Total.CHANGED]] = after_row[Total.VALUES]
    row[_BEFORE_SIDE] = before_row[_BEFORE_SIDE]
    row[_AFTER_SIDE] = after_row[_AFTER_SIDE]
    return row


def resized(shared_row: Totals, extra_row: Totals, *, has_grown: bool) -> Totals:
    """The row of a table's shared rows, with the magnitudes and NaN of those that one side has."""
    extra, side = np.zeros(len(Total)), _AFTER_SIDE if has_grown else _BEFORE_SIDE
    extra[side] = extra_row[side]
    return merge(np.stack([shared_row, extra]))


def without_sizes(rows: Totals) -> Totals:
    """Rows that count in a group's rates and its NaN, but not in its magnitudes and deltas."""
    counts = rows.copy()
    counts[:, Total.FINITE_BEFORE :] = 0
    return counts


def extrapolate(
    sample: Totals, values: int, before: Fingerprint, after: Fingerprint, threshold: float
) -> Totals:
    """Scale a sample's row to a whole tensor, and put in what its fingerprints prove."""
    row, changed = np.array(sample, dtype=np.float64), before != after
    if row[Total.VALUES]:
        row[SUMS] *= values / row[Total.VALUES]
    row[Total.VALUES] = values
    row[Total.NONFINITE_BEFORE] = before.nonfinite
    row[Total.NONFINITE_AFTER] = after.nonfinite
    # A value that became or stopped being finite has changed at any threshold.
    proven = abs(after.nonfinite - before.nonfinite)
    row[Total.CHANGED] = max(row[Total.CHANGED], proven, changed and threshold == 0)
    row[Total.DIFFERENT] = max(row[Total.DIFFERENT], proven, changed)
    return row


def _value_figures(rows: Totals) -> dict[str, Iterable[Any]]:
    """A column for each figure."""
    total = rows.T
    delta_norm, before_norm = _norm(total[Total.SQUARED_DELTA]), _norm(total[Total.SQUARED_BEFORE])

    def count(column: Total) -> list[int]:
        return list(map(int, total[column].round().tolist()))

    def largest(column: Total, over: Total) -> list[float | None]:
        return _where(total[over] != 0, total[column])

    with np.errstate(all="ignore"):
        ratios = {
            "value_update_rate": total[Total.CHANGED] / total[Total.VALUES],
            "mean_delta": total[Total.ABS_DELTA] / total[Total.FINITE_BOTH],
            "relative_update": np.where(total[Total.MAX_DELTA], delta_norm, 0) / before_norm,
            "cosine": total[Total.DELTA_DOT_BEFORE] / (delta_norm * before_norm),
            "mean_abs_before": total[Total.ABS_BEFORE] / total[Total.FINITE_BEFORE],
            "mean_abs_after": total[Total.ABS_AFTER] / total[Total.FINITE_AFTER],
        }
    is_defined = {name: np.isfinite(ratio) for name, ratio in ratios.items()}
    ratios["cosine"] = ratios["cosine"].clip(-1, 1)
    return {
        "values": count(Total.VALUES),
        "nonfinite_before": count(Total.NONFINITE_BEFORE),
        "nonfinite_after": count(Total.NONFINITE_AFTER),
        "max_delta": largest(Total.MAX_DELTA, Total.FINITE_BOTH),
        "max_abs_before": largest(Total.MAX_BEFORE, Total.FINITE_BEFORE),
        "max_abs_after": largest(Total.MAX_AFTER, Total.FINITE_AFTER),
        **{name: _where(is_defined[name], ratio) for name, ratio in ratios.items()},
    }


def _norm(squares: Totals) -> Totals:
    """NaN where the norm cannot be used in a ratio."""
    return np.sqrt(np.where((squares >= _LEAST_SQUARES) & (squares < math.inf), squares, math.nan))


def _where(is_defined: NDArray[np.bool_], values: Totals) -> list[float | None]:
    column: list[float | None] = values.tolist()
    for index in np.flatnonzero(~is_defined).tolist():
        column[index] = None
    return column
