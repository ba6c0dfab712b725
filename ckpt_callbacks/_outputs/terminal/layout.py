"""Lines of styled text. They are plain ASCII but for names, and a name is never cut or wrapped."""

import math
import textwrap
from collections.abc import Iterable, Mapping, Sequence

from rich.cells import cell_len
from rich.text import Text

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.text import listed, printable

Cell = str | Text
SEVERITY_STYLES = {"error": "bold red", "warning": "bold yellow", "info": "bold cyan"}
_NOTE_WIDTH = 88
_LABEL_WIDTH = 8
_GAP = "  "


def spaced(sections: Iterable[Sequence[Text]]) -> list[Text]:
    """The sections that have any lines, with a blank line between them."""
    return [line for section in sections if section for line in (Text(), *section)][1:]


def number(value: float | None) -> str:
    """One form for every magnitude, so that a column compares at a glance."""
    if value is None or math.isnan(value):
        return "-"
    return f"{value:.2e}" if value else "0"


def percent(share: float | None) -> str:
    """Only nothing reads 0%, and only everything reads 100%."""
    if share is None or math.isnan(share):
        return "-"
    if share in (0, 1):
        return f"{share:.0%}"
    return "<0.1%" if share < 0.001 else ">99.9%" if share > 0.999 else f"{share:.1%}"


def span(values: Iterable[float | None]) -> str:
    known = [value for value in values if value is not None]
    low, high = number(min(known, default=None)), number(max(known, default=None))
    return low if low == high else f"{low} .. {high}"


def heading(title: str, aside: str = "") -> Text:
    return Text.assemble((title, "bold"), (f" {aside}" if aside else "", "dim"))


def row(cells: Sequence[Cell], widths: Sequence[int], align: str, style: str = "") -> Text:
    """One table line. ``align`` holds a ``<`` or ``>`` for each column."""
    line = Text(style=style)
    for cell, width, side in zip(cells, widths, align, strict=True):
        padding = " " * (width - cell_len(str(cell)))
        line.append(_GAP + (padding if side == ">" else ""))
        line.append(cell)
        line.append(padding if side == "<" else "")
    line.rstrip()
    return line


def table(header: Sequence[str], rows: Sequence[Sequence[Cell]], align: str) -> list[Text]:
    """Rich's own tables fit the terminal by cutting or folding names, which then cannot be used."""
    widths = [
        max(cell_len(str(cell)) for cell in column) for column in zip(header, *rows, strict=True)
    ]
    if align.endswith("<"):
        widths[-1] = 0
    return [row(header, widths, align, "dim"), *(row(cells, widths, align) for cells in rows)]


def name_lines(title: str, names: Sequence[str], most: int | None) -> list[Text]:
    """Names collapsed to ``most`` lines, or every name in full."""
    if not names:
        return []
    lines = (
        [f"  {printable(name)}" for name in names]
        if most is None
        else listed(names, most).splitlines()
    )
    return [heading(title, f"({len(names):,})"), *map(Text, lines)]


def verdict(findings: Sequence[Finding], outcome: str, is_conclusive: bool = True) -> Text:
    """The first line: the gravest level, the rules that reached it, and what was seen."""
    for level in ("error", "warning"):
        if rules := dict.fromkeys(f.rule for f in findings if f.severity == level):
            label = f"{level.upper()} ({printable(', '.join(rules))})", SEVERITY_STYLES[level]
            break
    else:
        label = ("OK", "bold green") if is_conclusive else ("INCONCLUSIVE", "bold cyan")
    return Text.assemble(label, (f": {outcome}", "bold"))


def located(label: str, step: int | None) -> str:
    if step is None:
        return printable(label)
    return f"{printable(label)} (step {step:,})" if label else f"step {step:,}"


def fact_lines(facts: Mapping[str, str], width: int = _LABEL_WIDTH) -> list[Text]:
    return [labelled(label, fact, width) for label, fact in facts.items() if fact]


def finding_lines(finding: Finding, where: str = "") -> list[Text]:
    title = Text.assemble(
        (f"{finding.severity}: {printable(finding.rule)}", SEVERITY_STYLES[finding.severity]),
        (f" ({where})" if where else "", "dim"),
    )
    body = [Text(printable(line)) for line in str(finding).splitlines()[1:]]
    for line in body:
        if line.plain.startswith("  Fix:"):
            line.stylize("bold green", 2, 6)
        elif line.plain.startswith("   "):
            line.stylize("cyan")
    return [title, *body]


def note_lines(notes: Iterable[str], label: str = "note", width: int = _LABEL_WIDTH) -> list[Text]:
    lines = []
    for note in notes:
        parts = textwrap.wrap(
            printable(note), _NOTE_WIDTH, break_long_words=False, break_on_hyphens=False
        )
        lines += [labelled("" if index else label, part, width) for index, part in enumerate(parts)]
    return lines


def labelled(label: str, text: str, width: int) -> Text:
    return Text.assemble((f"  {label:<{width}}", "dim"), text)
