"""``ckpt-callbacks inspect``."""

from typing import Annotated

import typer

from ckpt_callbacks._cli import console
from ckpt_callbacks._cli import options as flags
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._outputs.terminal.contents import contents_lines


def inspect(
    context: typer.Context,
    path: Annotated[str, typer.Argument(metavar="FILE", help="A checkpoint: file, folder or URL.")],
    key: flags.Key = None,
    ignore: flags.Ignore = None,
    categories: flags.CategoryFlags = None,
    severity: flags.Severities = None,
    fail_on: flags.FailLevel = flags.Level.error,
    show: flags.Show = None,
    everything: flags.Everything = False,
    as_json: flags.AsJson = False,
) -> None:
    """Show what one checkpoint holds: dtypes, categories, NaN and untrained adapters."""
    with console.refusing_bad_input():
        options = flags.compare_options(context)
        chosen = Patterns(show, "--show")

        from ckpt_callbacks._compare import CompareOptions, inspect_checkpoint

        with console.ProgressBar("Reading") as progress:
            contents = inspect_checkpoint(path, CompareOptions(**options), progress)
        chosen.require_matches(contents.tensors)
        if as_json:
            console.show_json(contents.to_dict())
        else:
            console.show(contents_lines(contents, show=chosen, full=everything))
    raise typer.Exit(console.exit_status(contents.findings, fail_on.value))
