"""``ckpt-callbacks history``."""

from __future__ import annotations

from contextlib import closing
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._errors import CheckpointError

if TYPE_CHECKING:
    from ckpt_callbacks._outputs.report import Report


def history(
    context: typer.Context,
    folder: flags.RunFolder,
    key: flags.Key = None,
    ignore: flags.Ignore = None,
    categories: flags.CategoryFlags = None,
    threshold: flags.Threshold = 0.0,
    expect_update: flags.ExpectUpdate = None,
    expect_frozen: flags.ExpectFrozen = None,
    severity: flags.Severities = None,
    fail_on: flags.FailLevel = flags.Level.error,
    as_json: flags.AsJson = False,
    html: flags.Html = None,
    log_dir: flags.LogDir = None,
) -> None:
    """Compare every checkpoint of a run with the one before, in step order."""
    with console.refusing_bad_input():
        reports, errors = _compare_all(folder, flags.compare_options(context))
    is_whole = not errors
    outputs = [partial(_show, folder, reports, errors, as_json)]
    outputs += [] if html is None else [partial(_save_page, html, reports, errors)]
    outputs += [] if log_dir is None else [partial(_write_curves, log_dir, reports)]
    for output in outputs:
        try:
            output()
        except OSError as error:  # the other outputs are still wanted
            console.tell(f"Error: {error}")
            is_whole = False
    findings = (finding for report in reports for finding in report.findings)
    raise typer.Exit(
        console.exit_status(findings, fail_on.value) if is_whole else console.BAD_INPUT
    )


def _show(folder: str, reports: list[Report], errors: list[str], as_json: bool) -> None:
    from ckpt_callbacks._outputs.terminal_history import history_lines

    if as_json:
        content = {"reports": [report.to_dict() for report in reports], "errors": errors}
        console.show_json({"schema": 1, "folder": folder, **content})
    else:
        console.show(history_lines(folder, reports, skipped=len(errors)))


def _save_page(path: Path, reports: list[Report], errors: list[str]) -> None:
    from ckpt_callbacks._outputs.html import history_html

    console.save_page(path, history_html(reports, errors))


def _write_curves(log_dir: str, reports: list[Report]) -> None:
    from ckpt_callbacks._cli.curves import Curves

    curves = Curves(log_dir)
    for report in reports:
        curves.add(report)


def _compare_all(folder: str, options: dict[str, Any]) -> tuple[list[Report], list[str]]:
    """The reports, and the errors of the checkpoints that had to be skipped."""
    from ckpt_callbacks._checkpoints import open_checkpoint
    from ckpt_callbacks._checkpoints.folder import list_checkpoints
    from ckpt_callbacks._compare import Series

    reports, errors = [], []
    with closing(Series(**options)) as series, console.ProgressBar("Comparing") as bar:
        saves = list_checkpoints(folder)
        if len(saves) < 2:
            found = f"only one checkpoint, {saves[0].path}" if saves else "no checkpoint"
            raise CheckpointError(f"{folder} holds {found}. A history needs at least two.")
        for pairs_done, saved in enumerate(saves, -1):

            def progress(share: float, done: int = pairs_done) -> None:
                bar((done + share) / (len(saves) - 1))

            try:
                checkpoint = open_checkpoint(saved.path, key=options["key"])
                checkpoint.renumber(saved.step)  # The listing knows which folders are not steps.
                report = series.add(checkpoint, progress)
            except CheckpointError as error:
                bar.clear()
                console.tell(f"Skipped: {error}")
                errors.append(str(error))
            else:
                reports += [] if report is None else [report]
    if not reports:
        raise CheckpointError(f"no two checkpoints in {folder} could be compared")
    return reports, errors
