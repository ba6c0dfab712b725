"""The words at the top of a report, and its table of categories."""

from collections import Counter, defaultdict
from itertools import groupby
from typing import NamedTuple

import numpy as np

from ckpt_callbacks._core.figures import GroupFigures
from ckpt_callbacks._core.repeats import Episode
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._record.history import History, TensorState

_MOST_RULES_NAMED = 3


class Verdict(NamedTuple):
    level: str  # "error", "warning", "info" or "ok"
    title: str


class CategoryRow(NamedTuple):
    name: str
    figures: GroupFigures
    states: Counter[int]


def verdict(run: History) -> Verdict:
    grave = [cause.first for cause in run.episodes if cause.first.reaches("warning")]
    if grave:
        levels = Counter(finding.severity for finding in grave)
        rules = list(dict.fromkeys(finding.rule for finding in grave))
        more = " and more" if len(rules) > _MOST_RULES_NAMED else ""
        counts = " and ".join(counted(count, level) for level, count in levels.items())
        return Verdict(grave[0].severity, f"{counts}: {', '.join(rules[:_MOST_RULES_NAMED])}{more}")
    # With its rules switched off a broken run has no findings, and still must not look healthy.
    if not run.reports:
        return Verdict("info", "Nothing to compare: a history needs two checkpoints")
    last = run.reports[-1]
    if non_finite := int((run.states[-1] == TensorState.NON_FINITE).sum()):
        return Verdict("info", f"No findings, but NaN or Inf in {counted(non_finite, 'tensor')}")
    if not last.summary.changed:
        return Verdict("info", "No tensor changed")
    if not (run.states[-1] == TensorState.MOVING).any():
        return Verdict("info", "No findings, but no tensor is clearly moving")
    if stopped(run):
        return Verdict("info", "The weights are updating, but not all that did before")
    return Verdict("ok", "The weights are updating")


def stopped(run: History) -> str:
    """Every tensor that has stopped, also where that is no reason for a finding."""
    moving = run.states == TensorState.MOVING
    ended = moving.any(0) & np.isin(run.states[-1], (TensorState.FROZEN, TensorState.IDLE))
    if not ended.any():
        return ""
    earliest = len(moving) - 1 - int(moving[::-1, ended].argmax(0).max())
    count = counted(int(ended.sum()), "tensor")
    return f"{count} stopped moving during the run, the first after {run.labels[earliest]}."


def category_rows(run: History, index: int) -> list[CategoryRow]:
    """``all`` first, then the report's categories."""
    report = run.reports[index]
    states = run.states[index, run.columns(report)].tolist()
    tallies: dict[str, Counter[int]] = defaultdict(Counter)
    for tensor, state in zip(report.tensors.values(), states, strict=True):
        tallies[tensor.category][state] += 1
    return [
        CategoryRow("all", report.summary, Counter(states)),
        *(CategoryRow(name, group, tallies[name]) for name, group in report.categories.items()),
    ]


def when(run: History, cause: Episode) -> str:
    first, last = cause.seen_in[0], cause.seen_in[-1]
    if first == last:
        return f"at {run.labels[first]}"
    share = f"{len(cause.seen_in):,} of {len(run.reports):,} comparisons"
    return f"from {run.labels[first]} to {run.labels[last]}, in {share}"


def paragraphs(message: str) -> list[tuple[bool, list[str]]]:
    """A message's runs of lines, each with whether it is code: names and code are indented."""
    runs = groupby(message.split("\n"), key=lambda line: line.startswith(" "))
    return [(code, list(lines)) for code, lines in runs]
