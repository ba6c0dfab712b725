"""A run's reports in a terminal: a line for each pair of checkpoints, and each cause once."""

from collections.abc import Sequence
from pathlib import Path, PurePath

from rich.text import Text

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.repeats import Episode, Reported, episodes_of
from ckpt_callbacks._core.text import counted, printable
from ckpt_callbacks._outputs.terminal import layout
from ckpt_callbacks._outputs.terminal.layout import Cell, heading, number, percent, row, table

_HEADER = ("step", "tensors changed", "values", "max delta", "relative", "checkpoint")
_ALIGN = ">>>>><"
# A watch cannot know its later rows, so its columns have fixed widths.
_WIDTHS = (9, 15, 6, 9, 8, 0)


def history_lines(folder: str, reports: Sequence[Check], skipped: int = 0) -> list[Text]:
    first, last = reports[0], reports[-1]
    causes = episodes_of(reports)
    moved = sum(report.summary.changed > 0 for report in reports)
    outcome = f"tensors changed in {moved:,} of {counted(len(reports), 'comparison')}"
    if first.step_before is not None and last.step is not None:
        outcome += f", from step {first.step_before:,} to {last.step:,}"
    headline = [layout.verdict([each.first for each in causes], outcome)]
    if skipped:
        headline.append(Text(f"  {counted(skipped, 'checkpoint')} could not be compared", "red"))
    notes = dict.fromkeys(note for report in reports for note in report.notes)
    start: list[Cell] = [_step(first.step_before), *[""] * 4, _relative(first.before, folder)]
    return layout.spaced(
        [
            [*headline, *layout.note_lines(notes)],
            *(_cause_lines(each, reports, folder) for each in causes),
            [
                heading("Checkpoints", "(each against the one before)"),
                *table(_HEADER, [start, *(_cells(report, folder) for report in reports)], _ALIGN),
            ],
            _categories(reports),
        ]
    )


def _cause_lines(cause: Episode, reports: Sequence[Check], folder: str) -> list[Text]:
    report, repeats = reports[cause.seen_in[0]], len(cause.seen_in) - 1
    place = _relative(report.after, folder) if report.step is None else f"step {report.step:,}"
    again = f", and {counted(repeats, 'more time')}" if repeats else ""
    return layout.finding_lines(cause.first, f"at {place}{again}")


def _categories(reports: Sequence[Check]) -> list[Text]:
    rows: list[list[Cell]] = []
    for name in dict.fromkeys(name for report in reports for name in report.categories):
        groups = [report.categories[name] for report in reports if name in report.categories]
        moved = sum(group.changed > 0 for group in groups)
        style = "dim" if not moved else "green" if moved == len(groups) else "yellow"
        first, last = groups[0], groups[-1]
        rows.append(
            [
                printable(name),
                Text(f"{moved:,} of {len(groups):,}", style),
                f"{percent(first.update_rate)} -> {percent(last.update_rate)}",
                f"{number(first.max_delta)} -> {number(last.max_delta)}",
            ]
        )
    header = ("category", "changed in", "update rate", "max delta")
    return [heading("Categories", "(first comparison -> last)"), *table(header, rows, "<>>>")]


class WatchLog:
    """The same lines for reports that arrive one at a time."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._reported = Reported()
        self._notes: set[str] = set()
        self._needs_header = True

    def lines(self, report: Check) -> list[Text]:
        lines = [row(_HEADER, _WIDTHS, _ALIGN, "dim")] if self._needs_header else []
        lines.append(row(_cells(report, self._folder), _WIDTHS, _ALIGN))
        news = list(map(layout.finding_lines, self._reported.take_news(report.findings)))
        notes = layout.note_lines(note for note in report.notes if note not in self._notes)
        self._notes.update(report.notes)
        self._needs_header = bool(news or notes)
        return [*layout.spaced([lines, *news, notes]), *[Text()] * self._needs_header]


def _cells(report: Check, folder: str) -> list[Cell]:
    summary = report.summary
    name = Text(_relative(report.after, folder))
    for rule, severity in dict.fromkeys((f.rule, f.severity) for f in report.findings):
        name.append(f"  {rule}", layout.SEVERITY_STYLES[severity])
    return [
        _step(report.step),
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
