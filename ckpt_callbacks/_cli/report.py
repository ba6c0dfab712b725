"""``ckpt-callbacks report``. It loads no torch."""

from pathlib import Path
from typing import Annotated

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._outputs.html.page import differences_html, history_html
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
        typer.Argument(metavar="[OTHER]", help="A second run, to hold against the first."),
    ] = None,
    ignore: flags.Ignore = None,
    severity: flags.Severities = None,
    fail_on: flags.FailLevel = flags.Level.error,
    as_json: flags.AsJson = False,
    html: flags.Html = None,
) -> None:
    """Show a whole run from its record, or where two runs differ."""
    with console.refusing_bad_input():
        if other is None and (ignore or severity):
            raise ValueError(
                "--ignore and --severity are for two runs. One run has been judged already."
            )
        first = History.read(*open_record(run))
        if other is None:
            findings, damage, is_written = first.findings, first.damage, _one(first, as_json, html)
        else:
            runs, levels = (first, History.read(*open_record(other))), flags.severities(severity)
            own = [finding.rule for each in runs for finding in each.findings]
            found = Differences(
                runs, (run, other), Patterns(ignore, "--ignore"), checked_severity(levels, own)
            )
            findings, damage, is_written = found.findings, found.damage, _two(found, as_json, html)
    status = console.exit_status(findings, fail_on.value)
    if damage:
        console.tell(f"Error: a record is damaged, and only what is whole is shown: {damage[0]}")
    elif not (status or first.checks):
        console.tell("Error: the record holds no check, so nothing is known of the run.")
    is_whole = is_written and not damage and (status or first.checks)
    raise typer.Exit(status if is_whole else console.BAD_INPUT)


def _one(run: History, as_json: bool, html: Path | None) -> bool:
    def show() -> None:
        if as_json:
            console.show_json(run_json(run), one_line=len(run.checks) > _MOST_CHECKS_INDENTED)
        else:
            console.show(history_lines(run, most_checks=_MOST_CHECKS_SHOWN))

    return console.write_each(show, html and (lambda: console.save_page(html, history_html(run))))


def _two(found: Differences, as_json: bool, html: Path | None) -> bool:
    def show() -> None:
        if as_json:
            console.show_json(differences_json(found))
        else:
            console.show(differences_lines(found))

    return console.write_each(
        show, html and (lambda: console.save_page(html, differences_html(found)))
    )
