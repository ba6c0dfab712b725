"""One or many comparisons, lined up tensor by tensor."""

from __future__ import annotations

import re
from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.figures import TensorFigures
from ckpt_callbacks._core.repeats import episodes_of
from ckpt_callbacks._record.states import tensor_states

ABSENT = -1

# Together these bound the size of a page, however long the history.
_MOST_TABLE_ROWS = 100_000
_MOST_DETAILED = 120
_FEWEST_DETAILED = 3


class History:
    """The arrays have a row for each report and a column for each tensor."""

    def __init__(self, reports: Sequence[Check]) -> None:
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
            self.states[index, columns] = [state for state, _ in tensor_states(report)]
            self.updates[index, columns] = [t.relative_update for t in report.tensors.values()]
            self.estimated[index, columns] = [not t.exact for t in report.tensors.values()]
        steps = [report.step for report in reports if report.step is not None]
        rising = len(steps) == len(reports) and all(a < b for a, b in pairwise(steps))
        self.steps = steps if rising else None
        self.labels = [_label(report, index) for index, report in enumerate(reports)]
        self.causes = sorted(
            episodes_of(reports),
            key=lambda cause: (
                not cause.first.reaches("error"),
                not cause.first.reaches("warning"),
            ),
        )

    def columns(self, report: Check) -> list[int]:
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


def _label(report: Check, index: int) -> str:
    if report.step is not None:
        return f"step {report.step:,}"
    return f"#{index + 1} {short_name(report.after)}".strip()
