"""The rule on updates that half precision rounds away."""

from __future__ import annotations

from collections.abc import Iterator
from statistics import median

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._rules.causes import Idle, loses_precision
from ckpt_callbacks._rules.evidence import RunEvidence
from ckpt_callbacks._rules.phrases import about, switch_off
from ckpt_callbacks._rules.rule import Rule

PRECISION_LOSS = Rule(
    name="precision-loss",
    summary="Updates round away in bf16 or fp16 weights: most values stand still.",
    level="one warning for all the tensors affected",
    meaning=(
        "bf16 keeps 8 significant bits, so adding 1e-5 to a weight of 0.02 gives 0.02 again. The "
        "few values near zero do move, which makes each tensor count as changed. In checkpoints "
        "it shows as few changed values, each by about one rounding step."
    ),
    example="model = model.to(torch.bfloat16)\noptimizer = AdamW(model.parameters(), lr=1e-5)",
    fix=(
        "Keep the trainable weights in float32 and compute under autocast (bf16-mixed), or use "
        "an optimizer with master weights, Kahan summation or stochastic rounding."
    ),
    switch_off="When only norm weights are named and you accept that they stay where they are.",
)


def precision_loss(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    if run.has_said(PRECISION_LOSS, "warning"):
        return
    steps_needed = 1 if run.final and run.age < 2 * run.patience else run.patience
    tensors = [
        tensor
        for tensor in run.tensors.values()
        if tensor.own_steps >= steps_needed
        and not tensor.rate_rising
        and loses_precision(tensor, run)
    ]
    if not tensors:
        return
    values = sum(tensor.info.values for tensor in tensors)
    lost = 1 - sum(tensor.moved_share * tensor.info.values for tensor in tensors) / values
    dtypes = " and ".join(sorted({tensor.info.dtype for tensor in tensors}))
    # A step registers once it passes half the gap to the next value.
    needed = median(tensor.resolution / 2 / tensor.update_per_rate for tensor in tensors)
    rate = median(tensor.rate for tensor in tensors)
    yield about(
        PRECISION_LOSS,
        "warning",
        tensors,
        run,
        f"[loses|lose] most updates to {dtypes} rounding",
        "keep the trainable weights in float32 and compute under autocast (bf16-mixed), or use "
        "an optimizer with master weights or stochastic rounding. To accept the loss, pass "
        f"{switch_off(PRECISION_LOSS)}.",
        detail=f"{lost:.0%} of these values stood still. The learning rate is {rate:.1e}; a "
        f"typical update would register from about {max(needed, 2 * rate):.0e}.",
    )
