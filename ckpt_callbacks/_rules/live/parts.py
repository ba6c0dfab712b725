"""Rules on what stands idle inside a tensor that learns: experts, slices and rows."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ckpt_callbacks._core.experts import ExpertLayer, over_median
from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import fused_slices, is_adapter, numbered_expert
from ckpt_callbacks._core.signals import PartReading, RowReading, Use
from ckpt_callbacks._core.text import collapse, counted, listed, printable, ranges
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence, Tensors, names_of
from ckpt_callbacks._rules.rule import Claims, Rule, claim, off_option

_REAL_SHARE = 0.25
_MOST_LINES = 8
SUCH_A_ROW = "Such a row is zero or just like its neighbours, as an added or reserved token's is."
TRAIN_THE_ROWS = (
    "let those rows train. With peft, add trainable_token_indices for them, or put the embedding "
    "and the head in modules_to_save"
)

IDLE_EXPERTS = Rule(
    name="idle-experts",
    summary="A quarter or more of a layer's experts have long had no gradient.",
    level=(
        "warning once they have been idle for 5 x patience_steps. Half of that is enough if they "
        "have never had a gradient, and 2 x patience_steps when the run ends. In files, a warning "
        "if they stood still or only decayed. A single expert is not reported"
    ),
    meaning=(
        "The router sends them no tokens, so the layer is smaller than it looks. Experts may be "
        "separate modules or one fused tensor, which weight decay keeps moving as a whole."
    ),
    example="loss = output.loss  # with output_router_logits=False, nothing balances the load",
    fix="Add or raise the load-balancing loss, and check the router's initialisation and bias.",
    off_when="When narrow data uses only some experts of a pretrained model.",
    shows="other",
)

IDLE_SLICE = Rule(
    name="idle-slice",
    summary="One slice of a fused projection, such as the keys of a qkv, gets no gradient.",
    level="warning at patience_steps; info for queries and keys together",
    meaning=(
        "The rest of the tensor learns and hides it. Queries and keys are idle together when "
        "attention has one position to choose from, which is sometimes meant."
    ),
    example="q, k, v = self.qkv(x).chunk(3, -1)\nout = attention(q, k.detach(), v)",
    fix="Follow that slice from the split to the loss.",
    off_when="When a slice is masked on purpose.",
    shows="other",
)

UNTRAINED_ROWS = Rule(
    name="untrained-rows",
    summary="Tokens are used whose rows were never trained, and cannot learn.",
    level=(
        "warning within 5 x patience_steps; info for rows of zeros in a model without a head. In "
        "files, a warning if no row that a table gained has trained, and info for untrained rows "
        "at the end of a frozen table"
    ),
    meaning=(
        "Added and reserved tokens have rows that are zero or all alike. While those stay frozen, "
        "the model cannot tell the tokens apart, and may never learn to end its turn. Padding, "
        "and rows that no token uses, do not count in a live run. Files do not show which are used."
    ),
    example=(
        "model.resize_token_embeddings(len(tokenizer))\n"
        'model = get_peft_model(model, LoraConfig(target_modules="all-linear"))'
    ),
    fix=(
        "Train the embedding and the head. With peft, pass trainable_token_indices or "
        "modules_to_save."
    ),
    off_when="When unknown words share one fixed vector on purpose.",
    shows="other",
)


@lru_cache(maxsize=1)  # the report asks too
def expert_layers(run: RunEvidence) -> dict[str, ExpertLayer]:
    """Each layer with experts that train, whether they are fused or separate."""
    found: dict[str, dict[int, tuple[float, float]]] = defaultdict(dict)
    for tensor in run.trainable:
        if (parts := tensor.readings[PartReading]).are_experts:
            layer, first = numbered_expert(tensor.name) or (owner_of(tensor.name), 0)
            sizes = parts.size if parts.size.size else np.zeros(len(parts.idle_steps))
            pairs = enumerate(zip(parts.idle_steps.tolist(), sizes.tolist(), strict=True), first)
            found[layer] |= {number: pair for number, pair in pairs if pair[0] < np.inf}
    members: dict[str, list[str]] = defaultdict(list)
    for tensor in run.trainable if found else ():
        layer, _ = numbered_expert(tensor.name) or (owner_of(tensor.name), None)
        if numbered_expert(tensor.name) or len(tensor.info.shape) > 2:
            members[layer].append(tensor.name)
    return {
        layer: ExpertLayer(
            tuple(members[layer]),
            numbers := tuple(sorted(experts)),
            tuple(int(experts[number][0]) for number in numbers),
            over_median([experts[number][1] for number in numbers]),
        )
        for layer, experts in found.items()
        if len(experts) > 1
    }


class IdleExperts(NamedTuple):
    numbers: list[int]
    of: int
    names: list[str]
    what: str


@IDLE_EXPERTS.judges(RunEvidence)
def idle_experts(run: RunEvidence) -> Claims:
    found = {}
    for name, layer in expert_layers(run).items():
        enough = min(max(run.age, run.long_patience // 2), run.long_patience)
        idle = layer.idle_for(2 * run.patience if run.final else enough)
        # With no expert at work, the fault is not in the routing.
        if idle and min(layer.idle_steps) < run.patience:
            steps = min(layer.idle_steps[layer.numbers.index(number)] for number in idle)
            names = [n for n in layer.tensors if (numbered_expert(n) or (0, idle[0]))[1] in idle]
            what = f"have had no gradient since step {max(run.step - steps, 0):,}"
            found[name] = IdleExperts(idle, len(layer.numbers), names, what)
    return starved(found)


def starved(layers: Mapping[str, IdleExperts]) -> Claims:
    lines, names = [], []
    for layer, idle in layers.items():
        if len(idle.numbers) >= max(2, _REAL_SHARE * idle.of):
            experts = f"experts {ranges(idle.numbers)} of {idle.of}"
            lines.append(f"{printable(layer) or 'the model'}: {experts} {idle.what}")
            names += idle.names
    if lines:
        yield claim(
            "warning",
            names,
            f"The router sends nothing to some experts of {counted(len(lines), 'layer')}:\n"
            + _indented(lines),
            "add or raise the load-balancing loss (in transformers, output_router_logits=True and "
            "router_aux_loss_coef), and check the router's initialisation and bias. If your data "
            f"needs only some experts, pass {off_option(IDLE_EXPERTS)}.",
        )


@IDLE_SLICE.judges(RunEvidence)
def idle_slice(run: RunEvidence) -> Claims:
    groups: dict[str, Tensors] = defaultdict(list)
    for tensor in run.trainable:
        parts = tensor.readings[PartReading]
        if tensor.learning and not parts.are_experts and parts.idle_steps.size:
            is_idle = (parts.idle_steps >= run.patience) & (parts.idle_steps < np.inf)
            # A few dead units are no slice.
            if 16 * is_idle.sum() > len(is_idle) and not is_idle.all():
                groups[_slices(tensor, is_idle.tolist())].append(tensor)
    for slices, tensors in groups.items():
        level: Severity = "warning"
        fix = "follow that slice from the split to the loss: look for a detach(), a factor of 0, "
        fix += (
            f"or another slice used in its place. If it is masked, pass {off_option(IDLE_SLICE)}."
        )
        if slices == "query and key slices":
            level = "info"
            fix = "none needed if attention has one position to choose from by design. Otherwise "
            fix += "check batch_first, and the shape of its input."
        if slices:
            steps = min(int(t.readings[PartReading].idle_steps.max()) for t in tensors)
            message = f"The {slices} of {counted(len(tensors), 'tensor')} had no gradient in the "
            message += f"last {counted(min(steps, run.age), 'step')}, while the rest learned:\n"
            yield claim(level, names_of(tensors), message + listed(names_of(tensors)), fix)


def _slices(tensor: TensorEvidence, is_idle: list[bool]) -> str:
    """By name where the bands fit equal slices. Empty where the idle ones are scattered."""
    words, bands = fused_slices(tensor.name), len(is_idle)
    width = bands // len(words)
    if not bands % len(words):
        for slices in (
            [is_idle[i * width : (i + 1) * width] for i in range(len(words))],
            [is_idle[i :: len(words)] for i in range(len(words))],  # interleaved by head
        ):
            if all(all(each) or not any(each) for each in slices):
                idle = [word for word, each in zip(words, slices, strict=True) if each[0]]
                return f"{' and '.join(idle)} slice{'s' * (len(idle) > 1)}"
    first, count = is_idle.index(True), sum(is_idle)
    if not all(is_idle[first : first + count]):
        return ""
    return f"outputs from {first / bands:.0%} to {(first + count) / bands:.0%}"


@UNTRAINED_ROWS.judges(RunEvidence)
def untrained_rows(run: RunEvidence) -> Claims:
    by_size: dict[int, Tensors] = defaultdict(list)
    for tensor in run.tensors.values():
        if size := len(tensor.readings[RowReading].stuck):
            by_size[size].append(tensor)
    for tables in by_size.values():
        found = dict(_stuck_rows(tables, run))
        if not found or not run.has_learned:
            continue
        rows = sorted({row for own in found.values() for row in own})
        are_zero = all((t.readings[RowReading].stuck[own] == 2).all() for t, own in found.items())
        has_head = any(table.readings[RowReading].is_head for table in tables)
        state = "do not learn" if any(table.trainable for table in found) else "frozen"
        subject = f"Rows {ranges(rows)} are" if rows[1:] else f"Row {rows[0]} is"
        fix = TRAIN_THE_ROWS
        if state != "frozen":
            state = state if rows[1:] else "does not learn"
            fix = "look for a mask or a reset that covers them, or for padding_idx"
        yield claim(
            "info" if are_zero and not has_head else "warning",
            names_of(found),
            f"{subject} used, untrained and {state} in {counted(len(found), 'tensor')}:\n"
            f"{listed(names_of(found))}\n{SUCH_A_ROW}",
            f"{fix}. If that is intended, pass {off_option(UNTRAINED_ROWS)}.",
        )


def _stuck_rows(tables: Tensors, run: RunEvidence) -> Iterator[tuple[TensorEvidence, list[int]]]:
    readings = [table.readings[RowReading] for table in tables]
    if not (uses := [reading.used for reading in readings if reading.used.size]):
        return
    heads = [reading.stuck > 0 for reading in readings if reading.is_head]
    for table, reading in zip(tables, readings, strict=True):
        if (table.trainable and not table.learning) or _is_adapted(table, run):
            continue
        used = reading.used if reading.used.size else np.max(uses, axis=0)
        is_stuck = (reading.stuck > 0) & (used != Use.AS_PADDING)
        is_stuck &= used >= (Use.AT_THE_END if reading.is_head else Use.WITHIN)
        # Where texts are packed, a token that ends one has no gradient but through the head.
        for head in heads if table.trainable else ():
            is_stuck &= head
        if is_stuck.any():
            yield table, np.flatnonzero(is_stuck).tolist()


def _is_adapted(table: TensorEvidence, run: RunEvidence) -> bool:
    """An adapter around it has values of its own for each row."""
    around = (owner_of(owner_of(name)) + "." for name in (table.name, *table.info.aliases))
    homes = tuple(around)
    return any(
        tensor.name.startswith(homes)
        and (
            "trainable_tokens" in tensor.name
            or (is_adapter(tensor.name, tensor.info.kind) and _is_for_each_row(tensor, table))
        )
        for tensor in run.trainable
    )


def _is_for_each_row(adapter: TensorEvidence, table: TensorEvidence) -> bool:
    return table.info.shape[0] in adapter.info.shape and ".base_layer." in table.name


def _indented(lines: Iterable[str]) -> str:
    lines = collapse(lines, words=False)
    more = [f"... and {len(lines) - _MOST_LINES:,} more like these"] * (len(lines) > _MOST_LINES)
    return "\n".join(f"  {line}" for line in (*lines[:_MOST_LINES], *more))
