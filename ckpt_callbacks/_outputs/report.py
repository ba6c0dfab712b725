"""The result of a comparison, or of one check of a live model."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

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

    # The renderers are imported late because they import this module.

    def to_html(self, path: str | os.PathLike[str] | None = None) -> str:
        """One self-contained page, which is also written to ``path`` if that is given."""
        from ckpt_callbacks._outputs.html import report_html

        page = report_html(self)
        if path is not None:
            write_page(path, page)
        return page

    def _repr_html_(self) -> str:
        from ckpt_callbacks._outputs.html import notebook_html

        return notebook_html(self)

    def __repr__(self) -> str:
        from ckpt_callbacks._outputs.terminal import report_text

        return report_text(self)


def write_page(path: str | os.PathLike[str], page: str) -> None:
    target = Path(path).expanduser()
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_text(page, encoding="utf-8", errors="backslashreplace")
