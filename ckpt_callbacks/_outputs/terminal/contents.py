"""One checkpoint's contents as they appear in a terminal."""

from collections.abc import Mapping
from heapq import nlargest

from rich.filesize import decimal
from rich.text import Text

from ckpt_callbacks._core.contents import CheckpointContents, GroupContents, TensorContents
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._core.text import counted, printable, shape
from ckpt_callbacks._outputs.terminal import layout
from ckpt_callbacks._outputs.terminal.layout import Cell, heading, number, table

_LARGEST = 5


def contents_lines(contents: CheckpointContents, *, show: Patterns, full: bool) -> list[Text]:
    summary, tensors = contents.summary, contents.tensors
    outcome = (
        f"{counted(summary.tensors, 'tensor')}, {counted(summary.values, 'value')}, "
        f"{decimal(summary.bytes)}, " + (_nonfinite(summary) or "all finite")
    )
    facts = {
        "path": layout.located(contents.path, contents.step),
        "key": printable(contents.key or ""),
    }
    headline = [layout.verdict(contents.findings, outcome), *layout.fact_lines(facts)]
    if show:
        title, chosen = "Chosen tensors", [name for name in tensors if show.matches(name)]
    elif full:
        title, chosen = "All tensors", list(tensors)
    else:
        title = "Largest magnitudes"
        # Integers are indices or packed values, whose size says nothing.
        real = [name for name, t in tensors.items() if t.is_weight and "int" not in t.dtype]
        chosen = nlargest(_LARGEST, real or tensors, key=lambda name: tensors[name].max_abs or 0.0)
    return layout.spaced(
        [
            [*headline, *layout.note_lines(contents.notes)],
            *map(layout.finding_lines, contents.findings),
            [heading("Dtypes"), *_groups("dtype", contents.dtypes)],
            [heading("Categories"), *_groups("category", contents.categories)],
            [heading(title), *_tensors({name: tensors[name] for name in chosen})],
        ]
    )


def _groups(label: str, groups: Mapping[str, GroupContents]) -> list[Text]:
    rows: list[list[Cell]] = [
        [
            printable(name),
            f"{group.tensors:,}",
            f"{group.values:,}",
            decimal(group.bytes),
            number(group.mean_abs),
            number(group.max_abs),
            Text(f"{group.all_zero:,}", "yellow" if group.all_zero else "dim"),
            Text(f"{group.nonfinite:,}", "bold red" if group.nonfinite else "dim"),
        ]
        for name, group in groups.items()
    ]
    header = (label, "tensors", "values", "size", "mean |w|", "max |w|", "all zero", "NaN or Inf")
    return table(header, rows, "<>>>>>>>")


def _tensors(tensors: Mapping[str, TensorContents]) -> list[Text]:
    rows: list[list[Cell]] = []
    for name, tensor in tensors.items():
        label = Text(printable(name))
        label.append(f"  {_nonfinite(tensor)}", "bold red")
        magnitudes = number(tensor.mean_abs), number(tensor.max_abs)
        rows.append([*magnitudes, tensor.dtype, shape(tensor.shape), label])
    return table(("mean |w|", "max |w|", "dtype", "shape", "tensor"), rows, ">><<<")


def _nonfinite(contents: GroupContents | TensorContents) -> str:
    counts = {"NaN": contents.nans, "Inf": contents.nonfinite - contents.nans}
    return ", ".join(f"{count:,} {what}" for what, count in counts.items() if count)
