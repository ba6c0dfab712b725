"""Where two runs differ, in a terminal."""

from rich.text import Text

from ckpt_callbacks._core.pace import Pace
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._outputs.terminal import layout
from ckpt_callbacks._record.differences import LABELS, Differences

_MOST_LAYERS = 30


def differences_lines(found: Differences) -> list[Text]:
    runs = zip(LABELS, found.paths, found.runs, strict=True)
    facts = {label: f"{printable(path)}: {run.verdict.summary}" for label, path, run in runs}
    headline = layout.verdict(found.findings, found.summary, is_conclusive=not found.doubt)
    notes = [*layout.note_lines(found.damage, "damaged"), *layout.note_lines(found.notes)]
    return layout.spaced(
        [
            [headline, *layout.fact_lines(facts), *notes],
            *map(layout.finding_lines, found.findings),
            _paces(found.paces.worst_first),
        ]
    )


def _paces(paces: list[Pace]) -> list[Text]:
    if not paces:
        return []
    rows = [
        [
            pace.in_words,
            "-" if pace.learning_rate_ratio is None else f"x{pace.learning_rate_ratio:.3g}",
            pace.since,
            pace.until or "the end",
            f"{len(pace.names):,}",
            printable(pace.layer),
        ]
        for pace in paces[:_MOST_LAYERS]
    ]
    header = ("B against A", "learning rate", "from", "to", "tensors", "layer")
    lines = [
        layout.heading("Pace by layer", "(worst first)"),
        *layout.table(header, rows, ">>>>><"),
    ]
    if len(paces) > _MOST_LAYERS:
        lines.append(Text(f"  ... and {len(paces) - _MOST_LAYERS:,} more", "dim"))
    return lines
