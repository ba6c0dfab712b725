"""A whole run in a few lines: what learned, what did not, and since when."""

import shlex
from collections import Counter
from collections.abc import Iterator, Sequence

from rich.text import Text

from ckpt_callbacks._core.finding import Finding, apply_severity
from ckpt_callbacks._core.text import collapse, counted, printable
from ckpt_callbacks._outputs.terminal import layout
from ckpt_callbacks._record.verdict import Verdict

WIDTH = 11  # of a label
_MOST_CATEGORIES = 6
_MOST_FINDINGS = 5
ENDINGS = {
    "stopped": "The monitor stopped the run.",
    "interrupted": "An exception or an interrupt ended the run before its last check.",
    "switched off": "The monitor switched itself off, and saw no later step.",
    None: "The run is still going, was killed, or never closed its monitor.",
}


def headline(verdict: Verdict) -> Text:
    return layout.verdict(verdict.findings, verdict.summary, verdict.level != "inconclusive")


def outcome_lines(verdict: Verdict, most: int) -> list[Text]:
    """``most`` is how many stops, and how many lines of names for each, are shown."""
    return [layout.labelled(label, text, WIDTH) for label, text in _facts(verdict, most)]


def closing_lines(verdict: Verdict, record: str | None) -> str:
    lines = [f"ParamUpdateMonitor: {headline(verdict).plain}"]
    lines += [line.plain for line in outcome_lines(verdict, most=2)]
    findings = apply_severity(verdict.findings, {})
    lines += [f"  {each.severity:<{WIDTH}}{_brief(each)}" for each in findings[:_MOST_FINDINGS]]
    if len(findings) > _MOST_FINDINGS:
        lines.append(
            f"  {'':{WIDTH}}... and {counted(len(findings) - _MOST_FINDINGS, 'more finding')}"
        )
    if record is not None:
        lines.append(f"  {'more':<{WIDTH}}ckpt-callbacks report {printable(shlex.quote(record))}")
    return "\n".join(lines)


def _facts(verdict: Verdict, most: int) -> Iterator[tuple[str, str]]:
    outcome = verdict.outcome
    if outcome.learning:
        yield "learning", _by_category(outcome.learning, verdict)
    for stop in outcome.stopped[:most]:
        yield from _named("stopped", stop.names, f", by {printable(stop.check)}", most)
    if rest := [name for stop in outcome.stopped[most:] for name in stop.names]:
        yield "stopped", f"{counted(len(rest), 'more tensor')}, later"
    never = " never learned" if verdict.is_live else " never learned, perhaps on purpose"
    yield from _named("never", outcome.never_learned, never, most)
    yield from _named("NaN or Inf", outcome.non_finite, " at the last check", most)
    yield from _named("unchecked", outcome.not_checked, " whose values were never compared", most)
    if outcome.frozen and verdict.is_live:
        yield "frozen", _by_category(outcome.frozen, verdict)
    if verdict.skipped:
        yield "skipped", f"{counted(verdict.skipped, 'checkpoint')} could not be compared"
    if not verdict.is_whole:
        yield "damaged", "A part of the record cannot be read."
    if verdict.ended != "finished":
        yield "end", ENDINGS[verdict.ended]


def _named(label: str, names: Sequence[str], what: str, most: int) -> Iterator[tuple[str, str]]:
    if names:
        yield label, f"{counted(len(names), 'tensor')}{what}:"
        lines = collapse(names)
        yield from (("", f"  {printable(line)}") for line in lines[:most])
        if len(lines) > most:
            yield "", f"  ... and {len(lines) - most:,} more like these"


def _by_category(names: Sequence[str], verdict: Verdict) -> str:
    categories = collapse(Counter(verdict.categories[name] for name in names), words=False)
    shown = categories[:_MOST_CATEGORIES] + ["..."] * (len(categories) > _MOST_CATEGORIES)
    return f"{counted(len(names), 'tensor')}: {printable(', '.join(shown))}"


def _brief(finding: Finding) -> str:
    rule = finding.rule if finding.step is None else f"{finding.rule} at step {finding.step:,}"
    return printable(
        f"{rule}, on {counted(len(finding.names), 'tensor')}" if finding.names else rule
    )
