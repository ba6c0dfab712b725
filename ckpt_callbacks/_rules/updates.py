"""Rules on tensors, or whole runs, that stand still with no more specific cause."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Cause, Idle, cause_of, main_cause
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence
from ckpt_callbacks._rules.phrases import about, switch_off, way_out
from ckpt_callbacks._rules.rule import Rule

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

NOTHING_LEARNING = Rule(
    name="nothing-learning",
    summary="No tensor has learned since the run began.",
    level=(
        "error after 5 x patience_steps, unless a schedule is still raising the rate or holds it "
        "at 0, or LBFGS has converged"
    ),
    meaning=(
        "The last line of defence: whatever the cause, this run is making no progress. Movement "
        "from weight decay alone does not count. The finding names the cause that it found."
    ),
    example="loss = 0 * criterion(output, target)",
    fix="Fix the cause that the finding names.",
    switch_off="When the run is meant to change nothing, as when timing a training loop.",
)


def not_updating(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    stuck = [t for t in idle[Cause.UNEXPLAINED] if run.is_due(t) and not t.rate_rising]
    if tensors := run.unsaid(NOT_UPDATING, "warning", stuck):
        seen = all(tensor.gradient is Gradient.PRESENT for tensor in tensors)
        yield _finding(
            tensors,
            run,
            "The gradient and the learning rate are fine." if seen else "Gradients: not checked.",
            "look for code that overwrites them after the step: load_state_dict, an EMA copy, a "
            "clamp or a reset" + ("." if seen else "; then check that they affect the loss."),
        )
    faint = [tensor for tensor in idle[Cause.FAINT] if _stays_faint(tensor, run)]
    if tensors := run.unsaid(NOT_UPDATING, "warning", faint):
        rate = max(tensor.rate for tensor in tensors)
        size = max(tensor.gradient_size for tensor in tensors)
        yield _finding(
            tensors,
            run,
            f"With a learning rate of {rate:.1e} and gradients of at most {size:.1e}, an update "
            "is too small to change a value.",
            "the warm-up is not advancing; call scheduler.step() after every optimizer step."
            if all(tensor.warming_up for tensor in tensors)
            else "raise the learning rate, or find out why the gradient vanishes.",
        )


def _stays_faint(tensor: TensorEvidence, run: RunEvidence) -> bool:
    if tensor.rate_rising:
        return False
    # Gradients behind a zero-initialised gate start faint and grow, so they get more time.
    rate_at_fault = tensor.rate < 2 * tensor.resolution
    return run.is_due(tensor) if rate_at_fault else tensor.idle_steps >= run.long_patience


def _finding(tensors: list[TensorEvidence], run: RunEvidence, detail: str, fix: str) -> Finding:
    steps = counted(min(tensor.idle_steps for tensor in tensors), "step")
    fix = f"{fix} If that is intended, pass {way_out(NOT_UPDATING, tensors, run)}."
    return about(
        NOT_UPDATING, "warning", tensors, run, f"did not move in {steps}", fix, detail=detail
    )


def nothing_learning(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    if run.has_learned or run.age < run.long_patience or run.has_said(NOTHING_LEARNING, "error"):
        return
    tensors = [tensor for tensor in run.trainable if not tensor.expect_frozen]
    if not tensors or any(_is_excused(tensor, run) for tensor in tensors):
        return
    message = f"No tensor has learned in {counted(run.age, 'step')}."
    fix = "check that the loss depends on the model and that the optimizer holds its parameters."
    if cause := main_cause(tensors, run):
        message += f" They {cause.value}."
        fix = "remove that cause; `ckpt-callbacks rules` explains each one."
    yield NOTHING_LEARNING.finding(
        "error",
        [tensor.name for tensor in tensors],
        message,
        f"{fix} If nothing is meant to learn, pass {switch_off(NOTHING_LEARNING)}.",
        run.step,
    )


def _is_excused(tensor: TensorEvidence, run: RunEvidence) -> bool:
    unseen = not tensor.checked or tensor.nonfinite > 0 or tensor.waited_steps < run.patience
    held_back = tensor.rate == 0 and run.zero_rate_steps > 0 and (tensor.scheduled or run.resumed)
    warming_up = tensor.warming_up and cause_of(tensor, run) in (Cause.FAINT, Cause.ROUNDED)
    return unseen or held_back or warming_up or tensor.rate_rising or tensor.line_search
