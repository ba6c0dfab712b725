"""The words at the top of a report, and its table of categories."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

from ckpt_callbacks._core.figures import GroupFigures
from ckpt_callbacks._core.finding import Finding, levels_counted
from ckpt_callbacks._core.repeats import Episode
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._record.differences import Differences
from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.states import ABSENT, TensorState

_MOST_RULES_NAMED = 3


class Title(NamedTuple):
    level: str  # "error", "warning", "info" or "ok"
    text: str


class CategoryRow(NamedTuple):
    name: str
    figures: GroupFigures
    states: Counter[int]


def title(run: History) -> Title:
    if grave := _grave([cause.first for cause in run.causes]):
        return grave
    # With its rules switched off a broken run has no findings, and still must not look healthy.
    if not run.checks:
        return Title("info", "No weights have been compared")
    if run.damage:
        return Title("info", "No findings in what is left of a damaged record")
    if run.skipped:
        return Title("info", "No findings, but not every checkpoint could be compared")
    if non_finite := int((run.states[-1] == TensorState.NON_FINITE).sum()):
        return Title("info", f"No findings, but NaN or Inf in {counted(non_finite, 'tensor')}")
    if not (run.curves["all"]["changed"] > 0).any():
        return Title("info", "No tensor changed")
    if not (run.states == TensorState.MOVING).any() or run.verdict.level != "ok":
        return Title("info", "No findings, but no tensor is clearly moving")
    outcome = run.verdict.outcome
    if outcome.stopped:
        return Title("info", "No findings, but some tensors have stopped learning")
    if outcome.never_learned and run.is_live:
        return Title("info", "No findings, but some trainable tensors have not learned")
    if run.verdict.ended == "interrupted":
        return Title("info", "No findings before the run was interrupted")
    return Title("ok", "The weights are updating")


def differences_title(found: Differences) -> Title:
    level = "info" if found.doubt else "ok"
    return _grave(found.findings) or Title(level, found.summary[0].upper() + found.summary[1:])


def _grave(gravest_first: Sequence[Finding]) -> Title | None:
    if not (grave := [finding for finding in gravest_first if finding.reaches("warning")]):
        return None
    rules = list(dict.fromkeys(finding.rule for finding in grave))
    named = ", ".join(rules[:_MOST_RULES_NAMED]) + " and more" * (len(rules) > _MOST_RULES_NAMED)
    return Title(grave[0].severity, f"{levels_counted(grave)}: {named}")


def category_rows(run: History, index: int) -> list[CategoryRow]:
    """``all`` first, then the check's categories."""
    check, tallies = run.activity[index], defaultdict[str, Counter[int]](Counter)
    pairs = Counter(zip(check.table.category, check.state.tolist(), strict=True))
    for (category, state), count in pairs.items():
        for name in (category, "all") if state != ABSENT else ():
            tallies[name][state] += count
    return [CategoryRow(name, group, tallies[name]) for name, group in run.groups(index).items()]


def when(run: History, cause: Episode, *, history: bool) -> str:
    first, last, step = cause.seen_in[0], cause.seen_in[-1], cause.first.step
    if first != last:
        share = f"{len(cause.seen_in):,} of {counted(len(run.checks), run.noun)}"
        return f"from {run.labels[first]} to {run.labels[last]}, in {share}"
    if history and run.checks and not run.is_live:
        return f"at {run.labels[first]}"
    return "" if step is None else f"at step {step:,}"


def paragraphs(message: str) -> list[tuple[bool, list[str]]]:
    """A message's runs of lines, each with whether it is code: names and code are indented."""
    runs = groupby(message.split("\n"), key=lambda line: line.startswith(" "))
    return [(code, list(lines)) for code, lines in runs]
