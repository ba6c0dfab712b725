"""``ckpt-callbacks history``."""

from contextlib import closing
from typing import Any

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._cli.log_folder import LogFolder
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._outputs.html.page import run_page
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._outputs.terminal.history import history_lines
from ckpt_callbacks._record.history import History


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
        options = flags.compare_options(context)
        reports, errors = _compare_all(folder, options)
    run = History.of(reports, errors, Patterns(expect_frozen))

    def show() -> None:
        if as_json:
            content = {"reports": [report.to_dict() for report in reports], "errors": errors}
            console.show_json({"schema": 1, "folder": folder, **content})
        else:
            console.show(history_lines(run, folder))

    def log(log_dir: str) -> None:
        logs = LogFolder(log_dir, options)
        for report in reports:
            logs.add(report)
        logs.close(errors)

    is_whole = console.write_each(
        show,
        None if html is None else lambda: console.save_page(html, run_page(run).html),
        None if log_dir is None else lambda: log(log_dir),
    )
    status = console.exit_status((f for report in reports for f in report.findings), fail_on.value)
    raise typer.Exit(status if is_whole and not errors else console.BAD_INPUT)


def _compare_all(folder: str, options: dict[str, Any]) -> tuple[list[Report], list[str]]:
    """The reports, and the errors of the checkpoints that had to be skipped."""
    from ckpt_callbacks._checkpoints import open_checkpoint
    from ckpt_callbacks._checkpoints.series.folder import list_checkpoints
    from ckpt_callbacks._compare import CompareOptions, Series

    reports, errors = [], []
    with (
        closing(Series(CompareOptions(**options))) as series,
        console.ProgressBar("Comparing") as bar,
    ):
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
