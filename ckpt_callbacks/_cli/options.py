"""The flags that several commands share, and their translation to ``compare()``'s options."""

from enum import Enum
from pathlib import Path
from typing import Annotated, Any

import typer

_TENSORS, _CHECKS, _OUTPUT = "Tensors", "Checks", "Output"


class Level(str, Enum):
    error = "error"
    warning = "warning"
    never = "never"


def output_flag(*names: str, **settings: Any) -> Any:
    return typer.Option(*names, rich_help_panel=_OUTPUT, **settings)


def _repeated(metavar: str, panel: str, text: str) -> Any:
    return typer.Option(metavar=metavar, rich_help_panel=panel, help=text, show_default=False)


Key = Annotated[
    str | None,
    typer.Option(
        "--key",
        metavar="KEY",
        rich_help_panel=_TENSORS,
        help="Which model to read from a checkpoint that holds several, such as ema.",
    ),
]
Ignore = Annotated[
    list[str] | None, _repeated("PATTERN", _TENSORS, "Leave these tensors out. Repeatable.")
]
CategoryFlags = Annotated[
    list[str] | None,
    _repeated(
        "SPEC",
        _TENSORS,
        "A preset (kind, modules, framepack), or NAME=PATTERN,PATTERN once for each category.",
    ),
]
Threshold = Annotated[
    float,
    typer.Option(
        metavar="X",
        rich_help_panel=_CHECKS,
        help="A value has changed when it moved by more than this.",
    ),
]
ExpectUpdate = Annotated[
    list[str] | None, _repeated("PATTERN", _CHECKS, "Something here must learn. Repeatable.")
]
ExpectFrozen = Annotated[
    list[str] | None, _repeated("PATTERN", _CHECKS, "Nothing here may change. Repeatable.")
]
Severities = Annotated[
    list[str] | None,
    _repeated("RULE=LEVEL", _CHECKS, "Set a rule to error, warning, info or off. Repeatable."),
]
FailLevel = Annotated[
    Level,
    typer.Option(rich_help_panel=_CHECKS, help="The lowest level of finding that exits with 1."),
]
AsJson = Annotated[bool, output_flag("--json", help="Print JSON instead.")]
Everything = Annotated[bool, output_flag("--all", help="List every tensor.")]
Show = Annotated[
    list[str] | None, _repeated("PATTERN", _OUTPUT, "Give detail for these tensors. Repeatable.")
]
Html = Annotated[Path | None, output_flag(metavar="FILE", help="Also write an HTML report.")]
LogDir = Annotated[
    str | None, output_flag(metavar="DIR", help="Also write the curves there, for TensorBoard.")
]
RunFolder = Annotated[
    str, typer.Argument(metavar="DIR", help="The run's folder of checkpoints, or its URL.")
]


def compare_options(context: typer.Context) -> dict[str, Any]:
    """The keyword arguments of ``compare()``, from those flags that the command has."""
    flags = context.params
    options: dict[str, Any] = {"threshold": flags.get("threshold", 0.0), "key": flags["key"]}
    for name in ("ignore", "expect_update", "expect_frozen"):
        options[name] = flags.get(name)
    options["severity"] = dict(
        _pair(text, "--severity RULE=LEVEL") for text in flags["severity"] or ()
    )
    options["categories"] = _categories(flags["categories"])
    return options


def _categories(specs: list[str] | None) -> str | dict[str, list[str]] | None:
    if not specs:
        return None
    if len(specs) == 1 and "=" not in specs[0]:
        return specs[0]
    categories: dict[str, list[str]] = {}
    for spec in specs:
        name, text = _pair(spec, "one preset, or --categories NAME=PATTERN for each category")
        texts = [text] if text.startswith("re:") else text.split(",")
        categories.setdefault(name, []).extend(texts)
    return categories


def _pair(text: str, form: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not equals:
        raise ValueError(f"{text!r} has no '='. Write {form}.")
    return name.strip(), value.strip()
