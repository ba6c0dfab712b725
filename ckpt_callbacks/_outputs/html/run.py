"""One or many comparisons, lined up tensor by tensor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from ckpt_callbacks._outputs.html.states import judge

if TYPE_CHECKING:
    from ckpt_callbacks._diff.figures import TensorFigures
    from ckpt_callbacks._outputs.report import Report
    from ckpt_callbacks._rules.finding import Finding

ABSENT = -1

# Together these bound the size of a page, however long the history.
_MOST_TABLE_ROWS = 100_000
_MOST_DETAILED = 120
_FEWEST_DETAILED = 3


@dataclass
class Cause:
    """A finding, and its repeats in later comparisons."""

    first: Finding
    latest: Finding
    seen_in: list[int] = field(default_factory=list)
    names: set[str] = field(default_factory=set)


class Run:
    """The arrays have a row for each report and a column for each tensor."""

    def __init__(self, reports: Sequence[Report]) -> None:
        self.reports = list(reports)
        self.tensors: dict[str, TensorFigures] = {}
        for report in reports:
            self.tensors.update(report.tensors)
        self.column_of = {name: column for column, name in enumerate(self.tensors)}
        self.states = np.full((len(reports), len(self.tensors)), ABSENT, dtype=np.int8)
        self.updates = np.full(self.states.shape, np.nan)
        self.estimated = np.zeros(self.states.shape, dtype=bool)
        for index, report in enumerate(reports):
            columns = self.columns(report)
            self.states[index, columns] = [state for state, _ in judge(report)]
            self.updates[index, columns] = [t.relative_update for t in report.tensors.values()]
            self.estimated[index, columns] = [not t.exact for t in report.tensors.values()]
        steps = [report.step for report in reports if report.step is not None]
        rising = len(steps) == len(reports) and all(a < b for a, b in pairwise(steps))
        self.steps = steps if rising else None
        self.labels = [_label(report, index) for index, report in enumerate(reports)]
        self.causes = _causes(reports)

    def columns(self, report: Report) -> list[int]:
        return [self.column_of[name] for name in report.tensors]

    def detailed(self) -> list[int]:
        """The reports that keep per-tensor figures: the last, where causes began, then a spread."""
        count = len(self.reports)
        room = _MOST_TABLE_ROWS // max(1, len(self.tensors))
        room = min(max(room, _FEWEST_DETAILED), _MOST_DETAILED, count)
        wanted = dict.fromkeys([count - 1, *(cause.seen_in[0] for cause in self.causes)])
        kept = list(wanted)[:room]
        others = [index for index in range(count) if index not in kept]
        spread = np.linspace(0, len(others), room - len(kept), endpoint=False).astype(int)
        return sorted(kept + [others[place] for place in spread])


def short_name(path: str) -> str:
    return re.split(r"[/\\]", path.rstrip("/\\"))[-1]


def _label(report: Report, index: int) -> str:
    if report.step is not None:
        return f"step {report.step:,}"
    return f"#{index + 1} {short_name(report.after)}".strip()


def _causes(reports: Sequence[Report]) -> list[Cause]:
    causes: dict[tuple[str, str, int], Cause] = {}
    for index, report in enumerate(reports):
        for finding in report.findings:
            # One report may hold several findings of a rule, and each keeps its own card.
            key = (finding.rule, finding.severity, 0)
            while key in causes and causes[key].seen_in[-1] == index:
                key = (*key[:2], key[2] + 1)
            cause = causes.setdefault(key, Cause(finding, finding))
            cause.latest = finding
            cause.seen_in.append(index)
            cause.names.update(finding.names)
    return sorted(
        causes.values(),
        key=lambda cause: (not cause.first.reaches("error"), not cause.first.reaches("warning")),
    )
