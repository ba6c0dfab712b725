"""A run's checks lined up tensor by tensor, with one word for what each tensor did."""

import re
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise

import numpy as np

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.figures import TensorFigures, is_reshaped
from ckpt_callbacks._core.finding import LEVELS
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.repeats import episodes_of
from ckpt_callbacks._core.text import shape
from ckpt_callbacks._rules.catalog import RULES
from ckpt_callbacks._rules.file_evidence import PairEvidence

ABSENT = -1

# Together these bound the size of a page, however long the history.
_MOST_TABLE_ROWS = 100_000
_MOST_DETAILED = 120
_FEWEST_DETAILED = 3


class TensorState(IntEnum):
    """Gravest first."""

    NON_FINITE = 0
    FLAGGED = 1
    IDLE = 2
    FROZEN = 3
    MOVING = 4

    @property
    def word(self) -> str:
        return self.name.lower().replace("_", "-")


# A state, and why the tensor is in it.
Judgement = tuple[TensorState, str]

_BARELY_MOVING = 1e-6  # a relative update of a few fp32 rounding steps
_TOWARDS_ZERO = -0.9  # a cosine


def tensor_states(report: Check) -> list[Judgement]:
    """One judgement for each of the report's tensors, in order."""
    named: dict[str, str] = {}
    for finding in report.findings:
        if finding.reaches("warning") and _shows(finding.rule) != "other":
            for name in finding.names:
                named.setdefault(name, finding.rule)
    shrunk = _only_shrank(report)
    return [_judge(t, named.get(name, ""), name in shrunk) for name, t in report.tensors.items()]


def _shows(rule: str) -> str:
    return RULES[rule].shows if rule in RULES else "wrong change"  # a user's rule flags them


def _only_shrank(report: Check) -> set[str]:
    """The decay rule's test, also where no finding reports it.

    Asking about the few modules that moved towards zero keeps a long history quick.
    """
    modules: dict[str, dict[str, TensorFigures]] = defaultdict(dict)
    for name, tensor in report.tensors.items():
        if tensor.cosine is not None and tensor.cosine < _TOWARDS_ZERO:
            modules[owner_of(name)][name] = tensor
    return {name for own in modules.values() for name in PairEvidence(tensors=own).decayed}


def _judge(tensor: TensorFigures, rule: str, only_shrank: bool) -> Judgement:
    if tensor.nonfinite_after:
        return TensorState.NON_FINITE, (
            f"{tensor.nonfinite_after:,} NaN or Inf, {tensor.nonfinite_before:,} before"
        )
    if is_reshaped(tensor):
        return TensorState.FLAGGED, f"shape was {shape(tensor.shape_before)}"
    if rule and _shows(rule) == "wrong change" and (tensor.changed or rule in RULES):
        return TensorState.FLAGGED, rule
    if not tensor.changed:
        return TensorState.FROZEN, rule
    if rule:
        return TensorState.IDLE, rule
    if tensor.nonfinite_before:
        return TensorState.MOVING, f"{tensor.nonfinite_before:,} NaN or Inf before"
    if only_shrank:
        return TensorState.IDLE, "decay only"
    if tensor.relative_update is not None and tensor.relative_update < _BARELY_MOVING:
        return TensorState.IDLE, "barely moving"
    return TensorState.MOVING, "from zero" if tensor.max_abs_before == 0 else ""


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
        self.episodes = sorted(episodes_of(reports), key=lambda e: -LEVELS.index(e.first.severity))

    def columns(self, report: Check) -> list[int]:
        return [self.column_of[name] for name in report.tensors]

    def detailed(self) -> list[int]:
        """The reports that keep per-tensor figures: the last, where causes began, then a spread."""
        count = len(self.reports)
        room = _MOST_TABLE_ROWS // max(1, len(self.tensors))
        room = min(max(room, _FEWEST_DETAILED), _MOST_DETAILED, count)
        wanted = dict.fromkeys([count - 1, *(cause.seen_in[0] for cause in self.episodes)])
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
