"""Rules about two checkpoints whose names, shapes or dtypes differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckpt_callbacks._core.dtypes import rounding_step
from ckpt_callbacks._core.figures import TensorFigures, is_recast, is_reshaped
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import is_constant, is_head
from ckpt_callbacks._core.text import counted, listed, ranges
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.rule import Claims, Rule, claim

_MOST_GROUPS = 3
_NEW_TASK = "none needed for a fine-tune on a new task."

KEYS_DIFFER = Rule(
    name="keys-differ",
    summary="Some tensors are in only one of the two checkpoints.",
    level="warning; info for a new head, and for buffers that a model works out for itself",
    meaning=(
        "A layer was added, removed or renamed, or one save left something out. The tensors that "
        "both sides hold are still compared. Prefixes, older spellings and fused experts are "
        "matched up first, and a tied weight that only one saver wrote out is not reported."
    ),
    example="model.head = model.classifier; del model.classifier  # between two saves",
    fix="Check that both files come from the same model, and that the save is complete.",
    off_when="When the model was changed on purpose; `ignore` leaves out just those names.",
    shows="other",
)

SHAPE_CHANGED = Rule(
    name="shape-changed",
    summary="A tensor has another shape in the later checkpoint.",
    level="warning; info for a resized embedding, and for a head with other outputs",
    meaning=(
        "Values of different shapes cannot be paired, so the tensor counts as changed and has no "
        "deltas. A table that gained or lost rows is compared in those that both sides have, and "
        "the finding says whether the new ones trained. A shape of `[0]` usually means that a "
        "sharded model was saved without gathering."
    ),
    example="config.intermediate_size *= 2  # between two saves",
    fix="Compare two checkpoints from the same side of the resize, or gather before saving.",
    off_when="When the layer was resized on purpose.",
    shows="other",
)

DTYPE_CHANGED = Rule(
    name="dtype-changed",
    summary="A tensor is stored in another dtype in the later checkpoint.",
    level="warning",
    meaning=(
        "The values are still compared, but rounding alone changes nearly all of them, so "
        "'changed' no longer shows that they were trained. The finding says when the differences "
        "are no larger than that rounding."
    ),
    example="model.to(torch.bfloat16).save_pretrained('export')  # against a float32 checkpoint",
    fix="Save both sides in one dtype, or set `threshold` above the rounding error.",
    off_when="When you compare an export with its source and expect the cast.",
    shows="other",
)


def new_head(pair: PairEvidence) -> list[str]:
    """A head for the vocabulary that appears by itself is a tie that has come undone."""
    heads = [name for name in pair.only_after if is_head(name) and name not in pair.tied]
    return [] if all(map(pair.is_vocabulary, heads)) else heads


@KEYS_DIFFER.judges(PairEvidence)
def keys_differ(pair: PairEvidence) -> Claims:
    spare = [name for name in (*pair.only_before, *pair.only_after) if name not in pair.tied]
    constants = set(filter(is_constant, spare))
    # A head that is lost with none in its place was left out of the save.
    heads = set(filter(is_head, spare)) - constants if new_head(pair) else set()
    if names := [name for name in spare if name not in heads and name not in constants]:
        yield claim(
            "warning",
            names,
            _by_side(pair, names),
            "check that both come from the same model and that neither save left layers out. "
            "If the difference is intended, ignore these names.",
        )
    for ordinary, what, fix in (
        (heads, "The later checkpoint has a new head.", _NEW_TASK),
        (constants, "Only some versions of a library save these buffers.", "none needed."),
    ):
        if names := [name for name in spare if name in ordinary]:
            yield claim("info", names, f"{what}\n{_by_side(pair, names)}", fix)


def _by_side(pair: PairEvidence, names: Sequence[str]) -> str:
    sides = {
        "earlier": [name for name in names if name not in pair.only_after],
        "later": [name for name in names if name in pair.only_after],
    }
    return "\n".join(
        f"Only the {side} checkpoint holds {counted(len(own), 'tensor')}:\n{listed(own, 4)}"
        for side, own in sides.items()
        if own
    )


@SHAPE_CHANGED.judges(PairEvidence)
def shape_changed(pair: PairEvidence) -> Claims:
    reshaped = {n: t for n, t in pair.tensors.items() if is_reshaped(t) and n not in pair.resized}
    changes = {n: f"{list(t.shape_before)} -> {list(t.shape)}" for n, t in reshaped.items()}
    emptied = any(0 in (*t.shape, *t.shape_before) for t in reshaped.values())
    if reshaped and not emptied and _is_another_head(reshaped):
        message = "The head has other outputs, so its values cannot be compared."
        yield claim("info", reshaped, f"{message}\n{_grouped(changes)}", _NEW_TASK)
    elif reshaped:
        yield claim(
            "warning",
            reshaped,
            f"{counted(len(reshaped), 'tensor')} changed shape, so the values cannot be compared.\n"
            + _grouped(changes),
            "gather sharded weights before saving: a tensor with no values is what ZeRO-3 leaves."
            if emptied
            else "compare checkpoints from the same side of the resize, or ignore these names.",
        )
    if pair.resized:
        yield claim(
            "info",
            pair.resized,
            f"{counted(len(pair.resized), 'tensor')} changed in length, and the rows that both "
            "sides have were compared.\n"
            + _grouped({name: _resize(pair, name) for name in pair.resized}),
            "none needed if the vocabulary was changed on purpose.",
        )


def _is_another_head(reshaped: Mapping[str, TensorFigures]) -> bool:
    """By name, or as the one layer with other outputs: no later layer's inputs followed suit."""
    if all(map(is_head, reshaped)):
        return True
    is_one_layer = len(reshaped) == 2 and len(set(map(owner_of, reshaped))) == 1
    is_linear = {len(tensor.shape) for tensor in reshaped.values()} == {1, 2}
    same_inputs = all(t.shape[1:] == t.shape_before[1:] for t in reshaped.values())
    return is_one_layer and is_linear and same_inputs


def _resize(pair: PairEvidence, name: str) -> str:
    before, after = pair.tensors[name].shape_before[0], pair.tensors[name].shape[0]
    lengths, untrained = f"{before:,} -> {after:,} rows", pair.untrained_rows.get(name)
    if untrained is None:
        return lengths
    if len(untrained) == after - before:
        return f"{lengths}; the new ones were not trained"
    if untrained:
        return f"{lengths}; the new ones trained, except {ranges(untrained)}"
    if name in pair.learning:
        return f"{lengths}; the new ones trained, unless they were drawn at random"
    return f"{lengths}; the old ones stood still, and the new trained alone or are a random start"


@DTYPE_CHANGED.judges(PairEvidence)
def dtype_changed(pair: PairEvidence) -> Claims:
    recast = {name: tensor for name, tensor in pair.tensors.items() if is_recast(tensor)}
    if not recast:
        return
    if not any(tensor.changed for tensor in recast.values()):
        effect = "The values are the same"
    elif all(map(_is_only_rounded, recast.values())):
        effect = "The differences are no larger than that rounding, so they do not show training"
    else:
        effect = "The differences include that rounding"
    changes = {name: f"{t.dtype_before} -> {t.dtype}" for name, t in recast.items()}
    yield claim(
        "warning",
        recast,
        f"{counted(len(recast), 'tensor')} changed dtype. {effect}.\n{_grouped(changes)}",
        "save both sides in one dtype, or set the threshold above the rounding error.",
    )


def _is_only_rounded(tensor: TensorFigures) -> bool:
    step = max(rounding_step(tensor.dtype), rounding_step(tensor.dtype_before or ""))
    update = tensor.relative_update
    return not tensor.changed or (update is not None and update <= step / 2)


def _grouped(changes: Mapping[str, str]) -> str:
    groups: dict[str, list[str]] = defaultdict(list)
    for name, change in changes.items():
        groups[change].append(name)
    shown: Sequence[str] = list(groups)[:_MOST_GROUPS]
    lines = [f"{change}:\n{listed(groups[change], 3)}" for change in shown]
    if len(groups) > len(shown):
        lines.append(f"... and {counted(len(groups) - len(shown), 'other change')}")
    return "\n".join(lines)
