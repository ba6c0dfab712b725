"""``ckpt-callbacks compare``."""

from typing import Annotated

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._outputs.terminal.report import DEFAULT_TOP, report_lines

_BEFORE = "The earlier checkpoint: a file, a folder, a URL or hf://OWNER/MODEL."


def compare(
    context: typer.Context,
    before: Annotated[str, typer.Argument(help=_BEFORE)],
    after: Annotated[str, typer.Argument(help="The later one.")],
    key: flags.Key = None,
    ignore: flags.Ignore = None,
    categories: flags.CategoryFlags = None,
    threshold: flags.Threshold = 0.0,
    expect_update: flags.ExpectUpdate = None,
    expect_frozen: flags.ExpectFrozen = None,
    severity: flags.Severities = None,
    fail_on: flags.FailLevel = flags.Level.error,
    top: flags.Top = DEFAULT_TOP,
    show: flags.Show = None,
    everything: flags.Everything = False,
    as_json: flags.AsJson = False,
    html: flags.Html = None,
) -> None:
    """Show which weights changed between two checkpoints."""
    with console.refusing_bad_input():
        options = flags.compare_options(context)
        chosen = Patterns(show, "--show")

        from ckpt_callbacks._compare import CompareOptions, compare_sources

        with console.ProgressBar("Comparing") as progress:
            report = compare_sources(before, after, CompareOptions(**options), progress)
        chosen.require_matches([*report.tensors, *report.only_before, *report.only_after])
    is_whole = console.write_each(
        (lambda: console.show_json(report.to_dict()))
        if as_json
        else lambda: console.show(report_lines(report, top=top, show=chosen, full=everything)),
        None if html is None else lambda: console.save_page(html, report.to_html()),
    )
    status = console.exit_status(report.findings, fail_on.value)
    raise typer.Exit(status if is_whole else console.BAD_INPUT)
