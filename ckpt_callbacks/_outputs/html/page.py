"""Fills the templates, with the styles, scripts and data inlined."""

import base64
import hashlib
from collections.abc import Sequence
from functools import cache
from importlib.resources import files

import jinja2

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.text import collapse, counted, printable
from ckpt_callbacks._outputs.html import summary
from ckpt_callbacks._outputs.html.data import comparison_data, run_data
from ckpt_callbacks._outputs.terminal.layout import number, percent
from ckpt_callbacks._record.history import History, TensorState, short_name

_STYLES = ("page.css", "figures.css")
_SCRIPTS = ("common.js", "grid.js", "heatmap.js", "curves.js", "table.js", "main.js")


def report_html(report: Check) -> str:
    """A whole page for one comparison."""
    return _page(History([report]), history=False)


def history_html(reports: Sequence[Check], skipped: Sequence[str] = ()) -> str:
    """A whole page for a run, in which each report compares a checkpoint with the one before.

    ``skipped`` holds the errors of the checkpoints that could not be compared.
    """
    return _page(History(reports), history=bool(reports), skipped=skipped)


def notebook_html(report: Check) -> str:
    """The verdict, findings and categories, with no script and no style sheet."""
    return _templates().get_template("notebook.html").render(run=History([report]))


def _page(run: History, *, history: bool, skipped: Sequence[str] = ()) -> str:
    style = "\n".join(map(_asset, _STYLES))
    script = "\n".join(map(_asset, _SCRIPTS))
    detailed = run.detailed()
    return (
        _templates()
        .get_template("page.html")
        .render(
            run=run,
            history=history,
            skipped=skipped,
            style=style,
            script=script,
            # Only this very style sheet and script may run, and nothing may be fetched or sent.
            policy=f"default-src 'none'; style-src {_digest(style)}; script-src {_digest(script)}; "
            "img-src data:; base-uri 'none'; form-action 'none'",
            data=run_data(run, detailed, history=history),
            comparisons={index: comparison_data(run, index) for index in detailed},
        )
    )


def _asset(name: str) -> str:
    return files(__package__).joinpath(name).read_text(encoding="utf-8")


def _digest(source: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()}'"


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FunctionLoader(_asset),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        # Plain strings may come from a checkpoint; markup from a macro is a subclass of str.
        finalize=lambda value: printable(value) if type(value) is str else value,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.globals.update(State=TensorState, summary=summary)
    environment.filters.update(
        collapse=collapse,
        counted=counted,
        grouped="{:,}".format,
        number=number,
        percent=percent,
        short_name=short_name,
    )
    return environment
