"""What ``trace_gradients`` shows: where a spike or a NaN first appeared."""

import math

from ckpt_callbacks._core.signals import OnsetReading, TracingReading
from ckpt_callbacks._core.text import counted, listed, printable
from ckpt_callbacks._rules.evidence import RunEvidence, Tensors, names_of
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, off_option

SPIKE_RATIO = 50
_MOST_UNREAD_STEPS = 250  # their norms wait on the device
TRACE_HINT = "To see the step and the tensors where it begins, run with trace_gradients=True."

GRADIENT_SPIKE = Rule(
    name="gradient-spike",
    summary="The gradient's norm jumped far above its usual size.",
    level="warning at the next check, and only with trace_gradients=True",
    meaning=(
        f"Before any clipping, the norm of all gradients was {SPIKE_RATIO} times its median over "
        "the last 50 steps, and 10 times their largest. The finding gives the step, and the "
        "tensors whose own gradient jumped."
    ),
    example="loss = mse_loss(model(x), y)  # one batch has a target of 1e6",
    fix="Look at that step's batch, and at the operations just after the last tensor named.",
    off_when="When clipping is there for such batches.",
    shows="other",
    urgent=True,
)


@GRADIENT_SPIKE.judges(RunEvidence)
def gradient_spike(run: RunEvidence) -> Claims:
    step = min((t.readings[OnsetReading].spike_at for t in run.trainable), default=math.inf)
    if step < math.inf:
        tensors = [t for t in run.trainable if t.readings[OnsetReading].spike_at == step]
        worst = max(tensors, key=lambda tensor: tensor.readings[OnsetReading].spike_ratio)
        wording = Wording(
            f"got a spike in [its|their] gradient at step {step:,.0f}, before any clipping",
            f"{_where(tensors, run)} If clipping is there for such batches, pass "
            f"{off_option(GRADIENT_SPIKE)}.",
            detail=f"The largest jump, to {worst.readings[OnsetReading].spike_ratio:.2g} times "
            f"the usual norm, was in {printable(worst.name)}.",
        )
        yield about("warning", tensors, wording, once="group")


@GRADIENT_SPIKE.due
def _room_left(run: RunEvidence) -> list[int]:
    return [_MOST_UNREAD_STEPS] if run.readings[TracingReading].is_on else []


def first_nonfinite(run: RunEvidence) -> tuple[Tensors, str, str]:
    """The tensors whose gradients were the first, a sentence on them, and where to look."""
    if not run.readings[TracingReading].is_on:
        return [], "", TRACE_HINT
    step = min((t.readings[OnsetReading].nonfinite_since for t in run.trainable), default=math.inf)
    if step == math.inf:
        return [], "No gradient in sight was NaN or Inf, so look at the update itself.", ""
    tensors = [t for t in run.trainable if t.readings[OnsetReading].nonfinite_since == step]
    some = counted(len(tensors), "tensor")
    text = (
        f"NaN or Inf first appeared at step {step:,.0f}, before any clipping, in the gradient of "
    )
    return tensors, f"{text}{some}:\n{listed(names_of(tensors))}", _where(tensors, run).capitalize()


def _where(tensors: Tensors, run: RunEvidence) -> str:
    fed = [tensor for tensor in run.trainable if tensor.highest_gradient]
    if set(tensors) >= set(fed):
        return (
            "every gradient had it at once, so look at that step's batch and loss, and at the "
            "update just before it."
        )
    return "backward carries it towards the input, so look just after the last of these layers."
