"""The rule on tensors that stand still with no more specific cause."""

from collections.abc import Iterator
from functools import partial

from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Cause, idle, patience_left
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence, Tensors
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, way_out

NOT_UPDATING = Rule(
    name="not-updating",
    summary="A tensor has a gradient, a rate and an optimizer that steps, and does not move.",
    level="warning at patience_steps, once the rate has stopped rising",
    meaning=(
        "Either something puts the old values back after each step, or the update is too small "
        "to change a value at all."
    ),
    example="optimizer.step()\nmodel.load_state_dict(ema.state_dict())  # undoes the step",
    fix="Look for code that writes to the weights, then at the rate and the gradient's size.",
    switch_off="When a projection pins a tensor, such as a temperature clamped at its limit.",
)


@NOT_UPDATING.judges(RunEvidence)
def not_updating(run: RunEvidence) -> Claims:
    stuck = [t for t in idle(run)[Cause.UNEXPLAINED] if not t.optimizer.rate_rising]
    yield about("warning", filter(run.is_due, stuck), partial(_overwritten, run))
    faint = [tensor for tensor in idle(run)[Cause.FAINT] if _stays_faint(tensor, run)]
    yield about("warning", faint, partial(_too_small, run))


@NOT_UPDATING.due
def _steps_left(run: RunEvidence) -> Iterator[int]:
    return patience_left(run, Cause.UNEXPLAINED, Cause.FAINT, Cause.ROUNDED)


def _overwritten(run: RunEvidence, tensors: Tensors) -> Wording:
    seen = all(tensor.gradient is Gradient.PRESENT for tensor in tensors)
    return _wording(
        tensors,
        run,
        "The gradient and the learning rate are fine." if seen else "Gradients: not checked.",
        "look for code that overwrites them after the step: load_state_dict, an EMA copy, a "
        "clamp or a reset" + ("." if seen else "; then check that they affect the loss."),
    )


def _too_small(run: RunEvidence, tensors: Tensors) -> Wording:
    rate = max(tensor.optimizer.rate for tensor in tensors)
    size = max(tensor.gradient_size for tensor in tensors)
    return _wording(
        tensors,
        run,
        f"With a learning rate of {rate:.1e} and gradients of at most {size:.1e}, an update "
        "is too small to change a value.",
        "the warm-up is not advancing; call scheduler.step() after every optimizer step."
        if all(tensor.optimizer.warming_up for tensor in tensors)
        else "raise the learning rate, or find out why the gradient vanishes.",
    )


def _stays_faint(tensor: TensorEvidence, run: RunEvidence) -> bool:
    if tensor.optimizer.rate_rising:
        return False
    # Gradients behind a zero-initialised gate start faint and grow, so they get more time.
    rate_at_fault = tensor.optimizer.rate < 2 * tensor.resolution
    return run.is_due(tensor) if rate_at_fault else tensor.idle_steps >= run.long_patience


def _wording(tensors: Tensors, run: RunEvidence, detail: str, fix: str) -> Wording:
    steps = counted(min(tensor.idle_steps for tensor in tensors), "step")
    fix = f"{fix} If that is intended, pass {way_out(NOT_UPDATING, tensors, run)}."
    return Wording(f"did not move in {steps}", fix, detail=detail)
