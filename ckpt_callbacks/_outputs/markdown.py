"""Markdown for TensorBoard's text tab, in which names stay text."""

import re
from collections.abc import Iterable, Sequence

from ckpt_callbacks._core.text import printable


def code(text: str) -> str:
    """Inline code, which is safe in a table cell too."""
    text = printable(text)
    ticks = _ticks(text, least=1)
    return f"{ticks} {text} {ticks}"


def code_block(text: str) -> str:
    text = "\n".join(map(printable, text.split("\n")))
    ticks = _ticks(text, least=3)
    return f"{ticks}\n{text}\n{ticks}"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """The cells are Markdown: pass anything that a user named through ``code``."""
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _ticks(text: str, least: int) -> str:
    """More backticks than any run in the text, so that it cannot close its own span."""
    return "`" * max([least, *(len(run) + 1 for run in re.findall("`+", text))])
