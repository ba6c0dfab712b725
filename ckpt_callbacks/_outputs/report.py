"""The result of a comparison, or of one check of a live model."""

from __future__ import annotations

from dataclasses import dataclass, field

from ckpt_callbacks._diff.figures import GroupFigures, TensorFigures
from ckpt_callbacks._diff.record import Record
from ckpt_callbacks._rules.finding import Finding


@dataclass(frozen=True, kw_only=True, repr=False)
class Report(Record):
    """What moved between two sets of weights. The attributes are the keys of ``to_dict()``."""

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

    def __repr__(self) -> str:
        # Imported here because the renderer imports this module.
        from ckpt_callbacks._outputs.terminal import report_text

        return report_text(self)
