"""``ckpt-callbacks report``. It loads no torch."""

from typing import Annotated

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._outputs.html.page import Page, differences_page, run_page
from ckpt_callbacks._outputs.json_report import differences_json, run_json
from ckpt_callbacks._outputs.terminal.differences import differences_lines
from ckpt_callbacks._outputs.terminal.history import history_lines
from ckpt_callbacks._record.differences import Differences
from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.reader import open_record
from ckpt_callbacks._rules.catalog import checked_severity

_RUN = "A run's record, or a log folder that holds one. It may be a URL."
_MOST_CHECKS_SHOWN = 12
_MOST_CHECKS_INDENTED = 100  # indenting is several times slower


def report(
    run: Annotated[str, typer.Argument(metavar="RUN", help=_RUN)],
    other: Annotated[
        str | None,
        typer.Argument(metavar="OTHER", help="A second run, to hold against the first."),
    ] = None,
    ignore: flags.Ignore = None,
    severity: flags.Severities = None,
    fail_on: flags.FailLevel = flags.Level.error,
    as_json: flags.AsJson = False,
    html: flags.Html = None,
) -> None:
    """Show a whole run from its record, or where two runs differ.

    --ignore and --severity apply only to two runs.
    """
    with console.refusing_bad_input():
        if other is None and (ignore or severity):
            raise ValueError("--ignore and --severity apply only when two runs are compared")
        first = History.read(*open_record(run))
        result: History | Differences = first
        if other is not None:
            runs = first, History.read(*open_record(other))
            own = [finding.rule for each in runs for finding in each.findings]
            levels = checked_severity(flags.severities(severity), own)
            result = Differences(runs, (run, other), Patterns(ignore, "--ignore"), levels)
        is_written = console.write_each(
            lambda: _show(result, as_json),
            None if html is None else lambda: console.save_page(html, _page(result).html),
        )
    status = console.exit_status(result.findings, fail_on.value)
    if problem := _problem(result, has_failed=bool(status)):
        console.tell(f"Error: {problem}")
    raise typer.Exit(status if is_written and not problem else console.BAD_INPUT)


def _problem(result: History | Differences, *, has_failed: bool) -> str:
    """Why the result must not pass a gate, whatever its findings."""
    if result.damage:
        return f"a record is damaged; what is whole is shown. {result.damage[0]}"
    if isinstance(result, Differences):
        return "" if has_failed else result.doubt
    if result.skipped:
        return f"a checkpoint could not be compared. {result.skipped[0]}"
    return "" if has_failed or result.checks else "the record holds no check of the weights."


def _show(result: History | Differences, as_json: bool) -> bool:
    if isinstance(result, Differences):
        if as_json:
            return console.show_json(differences_json(result))
        return console.show(differences_lines(result))
    if as_json:
        is_long = len(result.checks) > _MOST_CHECKS_INDENTED
        return console.show_json(run_json(result), one_line=is_long)
    return console.show(history_lines(result, most_checks=_MOST_CHECKS_SHOWN))


def _page(result: History | Differences) -> Page:
    return differences_page(result) if isinstance(result, Differences) else run_page(result)
