"""A whole run in a terminal: the verdict, each cause once, then its checks and its layers."""

from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PurePath

import numpy as np
from rich.text import Text

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.figures import GroupFigures
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.repeats import Episode, Reported
from ckpt_callbacks._core.text import counted, printable
from ckpt_callbacks._outputs.device import device_line
from ckpt_callbacks._outputs.terminal import layout, verdict
from ckpt_callbacks._outputs.terminal.layout import Cell, heading, number, percent, row, table
from ckpt_callbacks._record.history import History

_HEADER = ("step", "tensors changed", "values", "max delta", "relative", "checkpoint")
_ALIGN = ">>>>><"
# A watch cannot know its later rows, so its columns have fixed widths.
_WIDTHS = (9, 15, 6, 9, 8, 0)
_MOST_NAME_LINES = 6
_MOST_NOTES = 10


def history_lines(run: History, folder: str = "", most_checks: int | None = None) -> list[Text]:
    """Checkpoints are named from ``folder`` on, or else from the one that they share."""
    if not (folder or run.is_live) and run.checks:
        paths = [run.checks[0].before, *(check.after for check in run.checks)]
        levels = zip(*(path.split("/")[:-1] for path in paths), strict=False)
        folder = "/".join(level[0] for level in takewhile(lambda each: len(set(each)) == 1, levels))
    sections = [_opening(run), *(_cause_lines(cause, run, folder) for cause in run.causes)]
    if run.checks:
        sections += [_checks(run, folder, most_checks), _categories(run), _layers(run)]
    return layout.spaced(sections)


def _opening(run: History) -> list[Text]:
    lines = [verdict.headline(run.verdict), *verdict.outcome_lines(run.verdict, _MOST_NAME_LINES)]
    if run.record and (latest := run.record.latest):
        resumes = run.resumes
        facts = {
            "resumed": resumes and f"from step {', '.join(f'{step:,}' for step in resumes)}",
            "device": latest.device and device_line(latest.device),
            "record": printable(run.record.path),
        }
        lines += layout.fact_lines(
            {label: text for label, text in facts.items() if text}, verdict.WIDTH
        )
    notes = [*run.notes, *run.dated_notes[:_MOST_NOTES]]
    damage = layout.note_lines(run.damage[:_MOST_NOTES], "cause", verdict.WIDTH)
    return [*lines, *damage, *layout.note_lines(notes, width=verdict.WIDTH)]


def _cause_lines(cause: Episode, run: History, folder: str) -> list[Text]:
    step, repeats, place = cause.first.step, len(cause.seen_in) - 1, ""
    if step is None and run.checks and not run.is_live:
        check = run.checks[cause.seen_in[0]]
        step, place = check.step, f"at {_relative(check.after, folder)}"
    again = f", and {counted(repeats, 'more time')}" if repeats else ""
    return layout.finding_lines(
        cause.first, (place if step is None else f"at step {step:,}") + again
    )


def _checks(run: History, folder: str, most: int | None) -> list[Text]:
    count, found = len(run.checks), {index: list[Finding]() for index in range(len(run.checks))}
    for cause in run.causes:
        for index in cause.seen_in:
            found[index].append(cause.first)
    spread = np.linspace(0, count - 1, min(most or count, count)).round().astype(int).tolist()
    shown = sorted({*spread, *(cause.seen_in[0] for cause in run.causes)})
    rows = [
        _cells(
            run.checks[i].step,
            run.summary(i),
            found[i],
            "" if run.is_live else _relative(run.checks[i].after, folder),
        )
        for i in shown
    ]
    moved = int((run.curves["all"]["changed"] > 0).sum())
    aside = f"tensors changed in {moved:,} of {counted(count, run.noun)}"
    aside += f"; {len(shown):,} shown" if len(shown) < count else ""
    if run.is_live:
        return [heading("Checks", f"({aside})"), *table([*_HEADER[:-1], ""], rows, _ALIGN)]
    first = run.checks[0]
    start: list[Cell] = [_step(first.step_before), *[""] * 4, _relative(first.before, folder)]
    return [heading("Checkpoints", f"({aside})"), *table(_HEADER, [start, *rows], _ALIGN)]


def _categories(run: History) -> list[Text]:
    curves = {name: curve for name, curve in run.curves.items() if name != "all"}
    if curves.keys() <= set(run.layers.labels):
        return []  # the next table has them
    rows: list[list[Cell]] = []
    for name, curve in curves.items():
        present = np.flatnonzero(curve["tensors"][: run.last_full + 1] > 0)
        if not present.size:
            continue
        changed = curve["changed"][curve["tensors"] > 0] > 0
        style = "dim" if not changed.any() else "green" if changed.all() else "yellow"
        rates, *sizes = (
            curve[each][present[[0, -1]]]
            for each in ("update_rate", "relative_update", "max_delta")
        )
        rows.append(
            [
                printable(name),
                Text(f"{changed.sum():,} of {changed.size:,}", style),
                " -> ".join(map(percent, rates)),
                *(" -> ".join(map(number, each)) for each in sizes),
            ]
        )
    header = ("category", "changed in", "update rate", "relative", "max delta")
    return (
        [heading("Categories", _first_to_last(run)), *table(header, rows, "<>>>>")] if rows else []
    )


def _layers(run: History) -> list[Text]:
    outcome, labels = run.verdict.outcome, run.layers.labels
    groups = {
        ("learning", "green"): outcome.learning,
        **{
            (f"stopped by {printable(stop.check)}", "yellow"): stop.names
            for stop in outcome.stopped
        },
        ("never learned", "yellow"): outcome.never_learned,
        ("NaN or Inf", "bold red"): outcome.non_finite,
        ("unchecked", "yellow"): outcome.not_checked,
        ("frozen", "dim"): outcome.frozen if run.is_live else [],
    }
    texts: list[list[Text]] = [[] for _ in labels]
    for (word, style), names in groups.items():
        counts = np.bincount([run.layers.row_of[name] for name in names] or [len(labels)])
        for layer in np.flatnonzero(counts[: len(labels)]).tolist():
            texts[layer].append(Text(f"{counts[layer]:,} {word}", style))
    ends = [0, run.last_full]
    updates = np.where(run.learning[ends], run.figure("relative_update")[ends], np.nan)
    rows: list[list[Cell]] = []
    for layer, label in enumerate(labels):
        own = [each[np.isfinite(each)] for each in updates[:, run.layer_rows == layer]]
        medians = [number(float(np.median(each)) if each.size else None) for each in own]
        rows.append(
            [
                printable(label),
                " -> ".join(f"{m:>8}" for m in medians),
                Text(", ").join(texts[layer]),
            ]
        )
    header = (
        printable(f"{run.layers.prefix}.") if run.layers.prefix else "layer",
        "median relative",
        "tensors",
    )
    return [heading("Layers", _first_to_last(run)), *table(header, rows, "<><")]


def _first_to_last(run: History) -> str:
    return printable(f"({run.labels[0]} -> {run.labels[run.last_full]})")


class WatchLog:
    """The same lines for reports that arrive one at a time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._reported = Reported()
        self._notes: set[str] = set()
        self._needs_header = True

    def lines(self, report: Check) -> list[Text]:
        lines = [row(_HEADER, _WIDTHS, _ALIGN, "dim")] if self._needs_header else []
        cells = _cells(
            report.step, report.summary, report.findings, _relative(report.after, self._folder)
        )
        lines.append(row(cells, _WIDTHS, _ALIGN))
        news = list(map(layout.finding_lines, self._reported.take_news(report.findings)))
        notes = layout.note_lines(note for note in report.notes if note not in self._notes)
        self._notes.update(report.notes)
        self._needs_header = bool(news or notes)
        return [*layout.spaced([lines, *news, notes]), *[Text()] * self._needs_header]


def _cells(
    step: int | None, summary: GroupFigures, findings: Sequence[Finding], label: str
) -> list[Cell]:
    name = Text(label)
    for rule, severity in dict.fromkeys((f.rule, f.severity) for f in findings):
        name.append(f"{'  ' * bool(name)}{printable(rule)}", layout.SEVERITY_STYLES[severity])
    return [
        _step(step),
        f"{summary.changed:,} of {summary.tensors:,}",
        percent(summary.value_update_rate),
        number(summary.max_delta),
        number(summary.relative_update),
        name,
    ]


def _step(step: int | None) -> str:
    return "-" if step is None else f"{step:,}"


def _relative(path: str, folder: str) -> str:
    for root in (PurePath(folder), Path(folder).absolute()):
        if PurePath(path).is_relative_to(root):
            return printable(str(PurePath(path).relative_to(root)))
    return printable(path)
