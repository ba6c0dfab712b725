"""The rule on weights that only shrink between two checkpoints."""

from __future__ import annotations

from ckpt_callbacks._core.model.lora import zero_partners
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.expected_frozen import expected_frozen_pair
from ckpt_callbacks._rules.expected_update import expected_update_pair
from ckpt_callbacks._rules.files.evidence import PairEvidence
from ckpt_callbacks._rules.files.unchanged import has_updates
from ckpt_callbacks._rules.rule import Claims, Rule, claim

DECAY_ONLY = Rule(
    name="decay-only",
    summary="Tensors only shrank in proportion between two checkpoints.",
    level="warning; info for experts, which may simply not have been routed to",
    meaning=(
        "Every value was multiplied by the same factor just under 1, which is what weight decay "
        "does when the gradient is zero. Such tensors count as changed, but learned nothing. "
        "LoRA's A in the first step, while B is still zero, is not reported."
    ),
    example="labels[:] = -100  # every label masked, so AdamW only applies its decay",
    fix="Find out why the gradient is zero: masked labels, a loss weight of 0 or a closed gate.",
    switch_off="For layers that your data rarely reaches; or `ignore` them.",
)


@DECAY_ONLY.judges(PairEvidence)
def decay_only(pair: PairEvidence) -> Claims:
    if not (pair.decayed and has_updates(pair)):
        return
    shrunk, explained = pair.decayed, declared_names(pair)
    # A has no gradient while its B is zero, which is healthy at first and reported after.
    partners = zero_partners(pair.tensors).items()
    waiting = {name for name, partner in partners if pair.tensors[partner].max_abs_before == 0}
    names = [name for name in shrunk if name not in explained and name not in waiting]
    if not names:
        return
    tensors = [pair.tensors[name] for name in names]
    most = max(tensor.relative_update or 0.0 for tensor in tensors)
    only_experts = all(t.kind == "moe" for t in tensors) and len(shrunk) < len(pair.moved)
    yield claim(
        "info" if only_experts else "warning",
        names,
        f"{counted(len(names), 'tensor')} only shrank in proportion, by up to {100 * most:.2g}%, "
        f"as weight decay does without a gradient:\n{listed(names)}",
        "find out why their gradient is zero: masked labels, a loss weight of 0, a closed gate, "
        "or data that never reaches them.",
    )


def declared_names(pair: PairEvidence) -> set[str]:
    """The tensors that a broken declaration already accounts for."""
    claims = (*expected_update_pair(pair), *expected_frozen_pair(pair))
    return {name for each in claims for name in each.names}
