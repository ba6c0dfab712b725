"""Rules about weights that change between two checkpoints without learning much."""

from __future__ import annotations

import math
from collections.abc import Collection

from ckpt_callbacks._core.dtypes import HALF_PRECISION, rounding_step
from ckpt_callbacks._core.figures import TensorFigures, is_recast
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.lora import zero_partners
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.checkpoint_evidence import PairEvidence
from ckpt_callbacks._rules.precision import PRECISION_LOSS
from ckpt_callbacks._rules.rule import Rule

# Weights with a spread of 0.02 in bfloat16 register Adam's steps of 2e-5 in 30% of their values.
_FEW_VALUES = 1 / 3
# In a smaller tensor, a healthy update can point straight at zero by chance.
_LEAST_TELLING_VALUES = 8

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


def decayed(evidence: PairEvidence) -> dict[str, TensorFigures]:
    """The weights whose only change is that they shrank in proportion."""
    shrunk = {name: tensor for name, tensor in evidence.moved.items() if _shrank(tensor)}
    telling = [name for name, tensor in shrunk.items() if _is_telling(tensor)]
    # A doubtful tensor counts when a sibling, such as a bias's weight, removes the doubt.
    owners = {name.rpartition(".")[0] for name in telling}
    if telling and len(shrunk) == len(evidence.moved):
        return shrunk
    return {
        name: tensor
        for name, tensor in shrunk.items()
        if _is_telling(tensor) or ("." in name and name.rpartition(".")[0] in owners)
    }


def _shrank(tensor: TensorFigures) -> bool:
    cosine, shrink = tensor.cosine, tensor.relative_update
    if cosine is None or shrink is None or cosine > -0.9 or shrink > 0.999:
        return False
    rounding = max(rounding_step(tensor.dtype), rounding_step(tensor.dtype_before or ""))
    sideways = shrink * math.sqrt(max(0.0, 1 - cosine**2))
    # A decay of 1e-7 a step is one or two float32 rounding steps, and that never averages out.
    in_line = cosine < (-0.95 if shrink < 1e-3 else -0.999) or sideways <= rounding / 2
    # A few embedding rows that did learn hide in the norm, but not in the largest delta.
    largest_possible = (1.5 * shrink + rounding) * (tensor.max_abs_before or 0.0)
    return in_line and (tensor.max_delta or 0.0) <= largest_possible


def _is_telling(tensor: TensorFigures) -> bool:
    # Adam moves a fresh norm's equal weights by equal amounts, which looks just like decay.
    varied = (tensor.mean_abs_before or 0.0) < 0.9 * (tensor.max_abs_before or 0.0)
    return varied and tensor.values >= _LEAST_TELLING_VALUES


def decay_only(
    evidence: PairEvidence, shrunk: Collection[str], explained: Collection[str]
) -> Finding | None:
    partners = zero_partners(evidence.tensors).items()
    waiting = {name for name, partner in partners if evidence.tensors[partner].max_abs_before == 0}
    names = [name for name in shrunk if name not in explained and name not in waiting]
    if not names:
        return None
    tensors = [evidence.tensors[name] for name in names]
    most = max(tensor.relative_update or 0.0 for tensor in tensors)
    only_experts = all(t.kind == "moe" for t in tensors) and len(shrunk) < len(evidence.moved)
    return DECAY_ONLY.finding(
        "info" if only_experts else "warning",
        names,
        f"{counted(len(names), 'tensor')} only shrank in proportion, by up to {100 * most:.2g}%, "
        f"as weight decay does without a gradient:\n{listed(names)}",
        "find out why their gradient is zero: masked labels, a loss weight of 0, a closed gate, "
        "or data that never reaches them.",
    )


def precision_loss(evidence: PairEvidence) -> Finding | None:
    half = {
        name: tensor
        for name, tensor in evidence.moved.items()
        if tensor.dtype in HALF_PRECISION and not is_recast(tensor)
    }
    shares = {n: evidence.differing.get(n, t.value_update_rate or 0.0) for n, t in half.items()}
    stuck = {name: tensor for name, tensor in half.items() if _rounds_away(tensor, shares[name])}
    values = sum(tensor.values for tensor in stuck.values())
    # A healthy run has some such tensors too, like norm weights near 1. Tables are left out of
    # the vote, since most of their rows stand still anyway.
    voters = [t for n, t in half.items() if n in stuck or shares[n] >= _FEW_VALUES]
    if 2 * values <= sum(tensor.values for tensor in voters):
        return None
    share = sum(shares[name] * tensor.values for name, tensor in stuck.items()) / values
    dtypes = " and ".join(sorted({tensor.dtype for tensor in stuck.values()}))
    return PRECISION_LOSS.finding(
        "warning",
        stuck,
        f"In {counted(len(stuck), f'{dtypes} tensor')}, {1 - share:.1%} of the values stand still "
        f"and the rest moved by about one rounding step:\n{listed(stuck, 4)}",
        "keep the weights in float32 and use mixed precision, or raise the learning rate. If "
        "they already are and only the saves are rounded, compare checkpoints further apart.",
    )


def _rounds_away(tensor: TensorFigures, share: float) -> bool:
    if not 0 < share < _FEW_VALUES or not tensor.mean_delta or not tensor.max_delta:
        return False
    step = 2 * rounding_step(tensor.dtype)
    typical_fits = tensor.mean_delta / share <= step * (tensor.mean_abs_before or 0.0)
    return typical_fits and tensor.max_delta <= step * (tensor.max_abs_before or 0.0)
