"""Rules about two checkpoints whose names, shapes or dtypes differ."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from ckpt_callbacks._core.dtypes import rounding_step
from ckpt_callbacks._core.figures import TensorFigures, is_recast, is_reshaped
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.rule import Claims, Rule, claim

_MOST_GROUPS = 3

KEYS_DIFFER = Rule(
    name="keys-differ",
    summary="Some tensors are in only one of the two checkpoints.",
    level="warning",
    meaning=(
        "A layer was added, removed or renamed, or one save left something out. The tensors that "
        "both sides hold are still compared. Wrapper prefixes such as `module.` are matched up "
        "first, and a tied weight that only one saver wrote out is not reported."
    ),
    example="model.head = model.classifier; del model.classifier  # between two saves",
    fix="Check that both files come from the same model, and that the save is complete.",
    off_when="When the model was changed on purpose; `ignore` leaves out just those names.",
    shows="other",
)

SHAPE_CHANGED = Rule(
    name="shape-changed",
    summary="A tensor has another shape in the later checkpoint.",
    level="warning",
    meaning=(
        "Values of different shapes cannot be paired, so the tensor counts as changed and has no "
        "deltas. A shape of `[0]` usually means that a sharded model was saved without gathering."
    ),
    example="model.resize_token_embeddings(len(tokenizer))  # between two saves",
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


@KEYS_DIFFER.judges(PairEvidence)
def keys_differ(pair: PairEvidence) -> Claims:
    sides = {
        "earlier": [name for name in pair.only_before if name not in pair.tied],
        "later": [name for name in pair.only_after if name not in pair.tied],
    }
    parts = [
        f"Only the {side} checkpoint holds {counted(len(names), 'tensor')}:\n{listed(names, 4)}"
        for side, names in sides.items()
        if names
    ]
    if parts:
        yield claim(
            "warning",
            [*sides["earlier"], *sides["later"]],
            "\n".join(parts),
            "check that both come from the same model and that neither save left layers out. "
            "If the difference is intended, ignore these names.",
        )


@SHAPE_CHANGED.judges(PairEvidence)
def shape_changed(pair: PairEvidence) -> Claims:
    reshaped = {name: tensor for name, tensor in pair.tensors.items() if is_reshaped(tensor)}
    if not reshaped:
        return
    changes = {n: f"{list(t.shape_before or ())} -> {list(t.shape)}" for n, t in reshaped.items()}
    emptied = any(0 in (*t.shape, *(t.shape_before or ())) for t in reshaped.values())
    yield claim(
        "warning",
        reshaped,
        f"{counted(len(reshaped), 'tensor')} changed shape, so the values cannot be compared.\n"
        + _grouped(changes),
        "gather sharded weights before saving: a tensor with no values is what ZeRO-3 leaves."
        if emptied
        else "compare checkpoints from the same side of the resize, or ignore these names.",
    )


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
