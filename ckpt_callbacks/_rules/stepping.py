"""Rules on optimizers that do not step, or step with no effect."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Cause, Idle
from ckpt_callbacks._rules.evidence import RunEvidence
from ckpt_callbacks._rules.phrases import about, switch_off
from ckpt_callbacks._rules.rule import Rule

# More batches than anyone accumulates over.
STALL_BATCHES = 1024
# A scaler halves its scale at each skip, so healthy streaks end well before these.
SKIPS_TO_WARN = 25
SKIPS_TO_STOP = 50
# Optimizers that take turns have each had one by this step.
_STEPS_IN_A_ROUND = 6
_MUCH_OF_THE_RUN = 0.2

NEVER_STEPPED = Rule(
    name="never-stepped",
    summary="Batches pass, and an optimizer does not step.",
    level=(
        "warning for one optimizer of several; error when none steps and accumulation cannot "
        "explain it. A hand-written loop warns after 1,024 batches and raises at close()"
    ),
    meaning="optimizer.step() is not called, or sits under a condition that is never true.",
    example="loss.backward()\noptimizer.step  # never called",
    fix="Call step() on every optimizer.",
    switch_off="When an optimizer starts late or optimizers alternate in long phases.",
)

STEPS_SKIPPED = Rule(
    name="steps-skipped",
    summary="The gradient scaler skips step after step.",
    level=f"warning at {SKIPS_TO_WARN} in a row, error at {SKIPS_TO_STOP}",
    meaning=(
        "A scaler skips a step when a gradient is NaN or Inf, and halves its scale. When the "
        "skips go on, the scale is not the cause: the forward or backward pass makes NaN itself."
    ),
    example="loss = (prediction - target).sqrt().mean()  # NaN for every negative error",
    fix="Find the first NaN with torch.autograd.detect_anomaly(), or train in bf16.",
    switch_off="When the scaler starts from a very high scale on purpose.",
)

ZERO_LR = Rule(
    name="zero-lr",
    summary="Every learning rate has been 0 for patience_steps steps.",
    level=(
        "error when nothing has learned yet and there is no scheduler, warning with one. After "
        "learning: warning when over a fifth of the planned run remains, else info"
    ),
    meaning=(
        "The rate was set to 0, a warm-up scheduler is never stepped, or a schedule was planned "
        "for fewer steps than the run has."
    ),
    example="scheduler = get_linear_schedule_with_warmup(optimizer, 100, 1000)  # never stepped",
    fix="Set a positive rate, step the scheduler, or give it the run's real length.",
    switch_off="When the first epoch runs at a rate of 0 on purpose.",
)


def never_stepped(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    tensors = idle[Cause.UNSTEPPED]
    if run.stalled_batches and not run.age:
        if tensors and not run.has_learned:
            yield from _nothing_stepped(run, [tensor.name for tensor in tensors])
        return
    if run.stalled_batches >= STALL_BATCHES and not any(t.moved for t in run.trainable):
        yield from _nothing_stepped(run, [tensor.name for tensor in run.trainable])
        return
    short_run = run.final and run.age >= _STEPS_IN_A_ROUND
    due = [
        tensor
        for tensor in tensors
        if tensor.unstepped_steps >= run.patience
        or (short_run and tensor.unstepped_steps == run.age)
    ]
    if due := run.unsaid(NEVER_STEPPED, "warning", due):
        steps = counted(min(tensor.unstepped_steps for tensor in due), "step")
        yield about(
            NEVER_STEPPED,
            "warning",
            due,
            run,
            f"[is|are] in an optimizer that did not step while the others took {steps}",
            "call step() on it too. Under a gradient scaler, also check its gradients for NaN. If "
            f"it waits on purpose, pass {switch_off(NEVER_STEPPED)}.",
        )


def _nothing_stepped(run: RunEvidence, names: list[str]) -> Iterator[Finding]:
    proven = run.stalled_batches >= run.patience and (run.not_accumulating or run.final)
    severity: Severity = "error" if proven and not run.age else "warning"
    overdue = proven or run.final or run.stalled_batches >= STALL_BATCHES
    if overdue and not run.has_said(NEVER_STEPPED, severity):
        yield NEVER_STEPPED.finding(
            severity,
            names,
            f"No optimizer has stepped in {counted(run.stalled_batches, 'batch')}, and no "
            "weight has moved.",
            "call optimizer.step() after backward(). If it is under a condition, check that the "
            "condition is ever true.",
            run.step,
        )


def steps_skipped(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    severity: Severity = "error" if run.skipped_steps >= SKIPS_TO_STOP else "warning"
    never_ran = run.final and run.skipped_steps > 0 and not run.age
    if (run.skipped_steps >= SKIPS_TO_WARN or never_ran) and not run.has_said(
        STEPS_SKIPPED, severity
    ):
        yield STEPS_SKIPPED.finding(
            severity,
            [tensor.name for tensor in run.trainable],
            f"The gradient scaler has skipped {counted(run.skipped_steps, 'step')} in a row, "
            "because the gradients hold NaN or Inf. No weight has been updated in that time.",
            "find the first NaN with torch.autograd.detect_anomaly(), and check the inputs. If "
            "the forward pass overflows in fp16, train in bf16.",
            run.step,
        )


def zero_lr(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    has_learned = run.has_learned or run.resumed
    spent = run.zero_rate_steps >= run.patience
    if not (spent or (run.final and run.zero_rate_steps > 1 and not has_learned)):
        return
    tensors = [tensor for tensor in run.trainable if tensor.held]
    scheduled = any(tensor.scheduled for tensor in tensors)
    message = f"Every learning rate has been 0 for {counted(run.zero_rate_steps, 'step')}"
    severity: Severity
    if has_learned:
        remaining = 0.0 if run.progress is None else 1 - run.progress
        severity = "warning" if remaining > _MUCH_OF_THE_RUN else "info"
        message += f", with {remaining:.0%} of the run to go." if remaining > 0 else "."
        fix = "give the schedule the run's real number of steps, or end the run here."
    elif scheduled:
        severity = "warning"
        message += ", so nothing has learned yet. A scheduler sets the rate."
        fix = (
            "call scheduler.step() after every optimizer step (in Lightning, return it with "
            '"interval": "step"), and check its peak rate.'
        )
    else:
        severity = "error" if spent else "warning"
        message += ", so nothing has learned. No scheduler is there to raise it."
        fix = f"set a positive lr. If you raise it by hand later, pass {switch_off(ZERO_LR)}."
    if not run.has_said(ZERO_LR, severity):
        yield ZERO_LR.finding(severity, [tensor.name for tensor in tensors], message, fix, run.step)
