"""The result of a comparison, or of one check of a live model."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckpt_callbacks._core.dictlike import DictLike
from ckpt_callbacks._core.figures import GroupFigures, TensorFigures
from ckpt_callbacks._core.finding import Finding


@dataclass(frozen=True, kw_only=True, repr=False)
class Check(DictLike):
    """What moved between two sets of weights, and the findings. The same live and in files."""

    schema: int = 1
    summary: GroupFigures
    categories: dict[str, GroupFigures]
    tensors: dict[str, TensorFigures]
    only_before: list[str] = field(default_factory=list)
    only_after: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Each expect_update pattern and each critical component of the preset: did it move?
    components: dict[str, bool] = field(default_factory=dict)
    before: str = "before"
    after: str = "after"
    step_before: int | None = None
    step: int | None = None
    notes: list[str] = field(default_factory=list)
