"""What one checkpoint holds."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpt_callbacks._core.dictlike import DictLike
from ckpt_callbacks._core.finding import Finding


@dataclass(frozen=True, kw_only=True)
class _Contents(DictLike):
    values: int
    bytes: int
    nonfinite: int
    nans: int
    mean_abs: float | None
    max_abs: float | None


@dataclass(frozen=True, kw_only=True)
class TensorContents(_Contents):
    shape: tuple[int, ...]
    dtype: str
    category: str
    kind: str
    is_weight: bool  # and no counter, running statistic or mask


@dataclass(frozen=True, kw_only=True)
class GroupContents(_Contents):
    tensors: int
    all_zero: int  # a count of tensors

    @classmethod
    def of(cls, tensors: Sequence[TensorContents]) -> GroupContents:
        """A counter would dwarf the weights, so its size counts only in a group without any."""
        sized = [t for t in tensors if t.is_weight] or tensors
        finite = sum(t.values - t.nonfinite for t in sized)
        magnitude = sum((t.mean_abs or 0.0) * (t.values - t.nonfinite) for t in sized)
        return cls(
            tensors=len(tensors),
            all_zero=sum(t.max_abs == 0 and not t.nonfinite for t in tensors),
            values=sum(t.values for t in tensors),
            bytes=sum(t.bytes for t in tensors),
            nonfinite=sum(t.nonfinite for t in tensors),
            nans=sum(t.nans for t in tensors),
            mean_abs=magnitude / finite if finite else None,
            max_abs=max(t.max_abs or 0.0 for t in sized) if finite else None,
        )


@dataclass(frozen=True, kw_only=True)
class CheckpointContents(DictLike):
    schema: int = 1
    path: str
    step: int | None
    key: str | None
    other_keys: list[str]
    summary: GroupContents
    dtypes: dict[str, GroupContents]
    categories: dict[str, GroupContents]
    tensors: dict[str, TensorContents]
    findings: list[Finding]
    notes: list[str]
