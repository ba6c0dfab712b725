"""A report as it appears in a terminal: the verdict first, then ever finer detail."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from rich.text import Text

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.figures import GroupFigures, TensorFigures, is_reshaped
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.layers import find_layers
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._core.model.roles import is_statistic
from ckpt_callbacks._core.text import counted, printable, shape
from ckpt_callbacks._outputs.terminal import layout
from ckpt_callbacks._outputs.terminal.layout import Cell, heading, number, percent, span, table

Named = tuple[str, TensorFigures]

DEFAULT_TOP = 5
_LORA_LAYERS = 10
_MOST_CATEGORIES = 12
_MOST_NAME_LINES = 3
_ESTIMATED = "Figures marked ~ are estimated from a sample. Whether a tensor changed is exact."


def report_lines(
    report: Check, *, top: int = DEFAULT_TOP, show: Patterns | None = None, full: bool = False
) -> list[Text]:
    """``show`` picks the layers to detail, and ``full`` leaves nothing out."""
    ranked = _by_change(report.tensors)
    chosen = [item for item in ranked if show.matches(item[0])] if show else ranked
    moved = sorted((item for item in chosen if item[1].changed), key=lambda i: not _diverged(i[1]))
    named = [item for item in report.tensors.items() if show and show.matches(item[0])]
    detail = _magnitudes("Chosen layers", named) if show else _lora_layers(ranked, full)
    notes = [*report.notes, *([] if report.summary.exact else [_ESTIMATED])]
    return layout.spaced(
        [
            [*_headline(report), *layout.note_lines(notes)],
            *(_finding_lines(finding, report.step) for finding in report.findings),
            _components(report.components),
            _categories(report, full),
            _largest(ranked),
            _ranking("All tensors", chosen, "by max delta")
            if full
            else _ranking(f"Top {min(top, len(moved))}", moved[:top], f"of {len(moved):,} changed"),
            detail,
            *_leftovers(report, full),
        ]
    )


def _by_change(tensors: Mapping[str, TensorFigures]) -> list[Named]:
    """Counters and running statistics come after the weights, whose deltas they would dwarf."""

    def rank(item: Named) -> tuple[bool, bool, float]:
        name, tensor = item
        return not tensor.changed, is_statistic(name, tensor, tensors), -(tensor.max_delta or 0.0)

    return sorted(tensors.items(), key=rank)


def _diverged(tensor: TensorFigures) -> bool:
    return tensor.nonfinite_after > tensor.nonfinite_before


def _headline(report: Check) -> list[Text]:
    summary = report.summary
    unchanged = summary.tensors - summary.changed
    if summary.tensors:
        outcome = (
            f"{summary.changed:,} of {counted(summary.tensors, 'tensor')} changed "
            f"({percent(summary.changed / summary.tensors)}), "
            f"{unchanged:,} unchanged ({percent(unchanged / summary.tensors)})"
        )
    else:
        outcome = "no tensors were compared"
    sides = {"before": (report.before, report.step_before), "after": (report.after, report.step)}
    # Weights in memory are labelled only "before" and "after".
    facts = {
        key: layout.located("" if label == key else label, step)
        for key, (label, step) in sides.items()
    }
    if summary.values:
        rate = _marked(percent(summary.value_update_rate), summary.exact)
        facts["values"] = f"{rate} of {summary.values:,} changed"
        if summary.relative_update:
            facts["values"] += f", relative update {number(summary.relative_update)}"
    if summary.trainable_fraction is not None:
        facts["model"] = (
            f"{percent(summary.trainable_fraction)} trainable; the figures cover that part"
        )
    return [layout.verdict(report.findings, outcome), *layout.fact_lines(facts)]


def _finding_lines(finding: Finding, step: int | None) -> list[Text]:
    is_earlier = finding.step not in (None, step)
    return layout.finding_lines(finding, f"step {finding.step:,}" if is_earlier else "")


def _components(components: Mapping[str, bool]) -> list[Text]:
    if not components:
        return []
    lines = [heading("Critical components")]
    for name, moved in components.items():
        state = ("  updating      ", "green") if moved else ("  NOT updating  ", "bold red")
        lines.append(Text.assemble(state, printable(name)))
    return lines


def _categories(report: Check, full: bool) -> list[Text]:
    members: dict[str, list[TensorFigures]] = defaultdict(list)
    statistics: dict[str, list[TensorFigures]] = defaultdict(list)
    for name, tensor in report.tensors.items():
        home = statistics if is_statistic(name, tensor, report.tensors) else members
        home[tensor.category].append(tensor)
    members = defaultdict(list, statistics | members)
    is_live = report.summary.learning_fraction is not None
    shown = list(report.categories.items())
    if len(shown) > _MOST_CATEGORIES and not (full or _is_by_layer(report)):
        del shown[_MOST_CATEGORIES:]
    rows = [
        cells for name, group in shown for cells in _category(name, group, members[name], is_live)
    ]
    if not rows:
        return []
    header = [
        "category",
        "changed",
        "unchanged",
        "rate",
        *["learning"] * is_live,
        "values",
        "relative",
    ]
    lines = table([*header, "max delta", "mean delta"], rows, "<" + ">" * (len(header) - 1) + "<<")
    if hidden := len(report.categories) - len(shown):
        lines.append(Text(f"  ... and {hidden:,} more", "dim"))
    return [heading("Categories", "(deltas range over the changed tensors)"), *lines]


def _is_by_layer(report: Check) -> bool:
    """Then the one row that matters may be any, and there are never too many."""
    kinds = {name: each.kind for name, each in (report.parameters or report.tensors).items()}
    return report.categories.keys() <= set(find_layers(kinds).labels)


def _category(
    name: str, group: GroupFigures, tensors: Sequence[TensorFigures], is_live: bool
) -> list[list[Cell]]:
    moved = [tensor for tensor in tensors if tensor.changed]
    still = [tensor for tensor in tensors if not tensor.changed]
    style = "dim" if not group.changed else "yellow" if group.changed < group.tensors else "green"
    counts: list[Cell] = [
        printable(name),
        f"{group.changed:,}",
        f"{group.tensors - group.changed:,}",
        Text(percent(group.update_rate) if group.tensors else "frozen", style),
        *[percent(group.learning_fraction)] * is_live,
        _marked(percent(group.value_update_rate), group.exact),
        _marked(number(group.relative_update), group.exact),
    ]
    # Without a threshold, an unchanged tensor's deltas are all 0.
    if not any(tensor.max_delta for tensor in still):
        return [[*counts, *_ranges(moved or still)]]
    blanks = [""] * (len(counts) - 1)
    return [[*counts, *_ranges(moved)], [Text("  unchanged", "dim"), *blanks, *_ranges(still)]]


def _ranges(tensors: Sequence[TensorFigures]) -> list[str]:
    return [span(t.max_delta for t in tensors), span(t.mean_delta for t in tensors)]


def _largest(ranked: Sequence[Named]) -> list[Text]:
    measured = [item for item in ranked if item[1].max_delta]
    if not measured:
        return []
    name, tensor = measured[0]
    title = heading("Largest change")
    title.append(f" {_marked(number(tensor.max_delta), tensor.exact)} in {printable(name)}")
    mean, largest = _before_and_after(tensor)
    return [title, Text.assemble(("  mean |w| ", "dim"), mean, ("    max |w| ", "dim"), largest)]


def _before_and_after(tensor: TensorFigures) -> list[str]:
    return [
        f"{number(tensor.mean_abs_before)} -> {number(tensor.mean_abs_after)}",
        f"{number(tensor.max_abs_before)} -> {number(tensor.max_abs_after)}",
    ]


def _ranking(title: str, items: Sequence[Named], aside: str) -> list[Text]:
    if not items:
        return []
    rows: list[list[Cell]] = [
        [
            _marked(number(tensor.max_delta), tensor.exact),
            number(tensor.mean_delta),
            number(tensor.relative_update),
            percent(tensor.value_update_rate),
            shape(tensor.shape),
            _name(name, tensor),
        ]
        for name, tensor in items
    ]
    header = ["max delta", "mean delta", "relative", "values", "shape", "tensor"]
    return [heading(title, f"({aside})"), *table(header, rows, ">>>><<")]


def _lora_layers(ranked: Sequence[Named], full: bool) -> list[Text]:
    layers = [item for item in ranked if item[1].kind == "lora_b"]
    if not full:
        layers = [item for item in layers if item[1].changed][:_LORA_LAYERS]
    return _magnitudes("lora_B layers that moved most", layers)


def _magnitudes(title: str, items: Sequence[Named]) -> list[Text]:
    if not items:
        return []
    rows: list[list[Cell]] = [
        [_marked(number(t.max_delta), t.exact), *_before_and_after(t), _name(name, t)]
        for name, t in items
    ]
    header = ["max delta", "mean |w|", "max |w|", "tensor"]
    return [heading(title, "(before -> after)"), *table(header, rows, ">>><")]


def _name(name: str, tensor: TensorFigures) -> Text:
    text = Text(printable(name), "" if tensor.changed else "dim")
    if tensor.nonfinite_after:
        style = "bold red" if _diverged(tensor) else "dim"
        text.append(f"  {tensor.nonfinite_after:,} NaN or Inf", style)
    if is_reshaped(tensor):
        text.append(f"  was {shape(tensor.shape_before)}", "yellow")
    return text


def _leftovers(report: Check, full: bool) -> list[list[Text]]:
    groups = {
        "Unchanged": [] if full else [n for n, t in report.tensors.items() if not t.changed],
        "Only in before": report.only_before,
        "Only in after": report.only_after,
    }
    # Names that a finding has just listed are not repeated.
    told = set() if full else {name for finding in report.findings for name in finding.names}
    return [
        layout.name_lines(title, names, None if full else _MOST_NAME_LINES)
        for title, names in groups.items()
        if not told.issuperset(names)
    ]


def _marked(figure: str, exact: bool) -> str:
    return figure if exact else f"~{figure}"
