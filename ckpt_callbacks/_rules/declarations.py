"""Rules that hold the run to what its user declared."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt_callbacks._diff.text import listed
from ckpt_callbacks._rules.causes import Cause, Idle, cause_of, main_cause
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence
from ckpt_callbacks._rules.finding import Finding, Rule, Severity
from ckpt_callbacks._rules.phrases import about

EXPECTED_UPDATE = Rule(
    name="expected-update",
    summary="Nothing under an expect_update pattern learns.",
    level=(
        "error: at start if all of it is frozen, else at patience_steps, or five times that if "
        "its optimizer has yet to step. Warning when it stops after having learned"
    ),
    meaning=(
        "You named a component that the run exists to train, and none of its tensors is "
        "learning. In a live run the finding says why."
    ),
    example='ParamUpdateMonitor(expect_update=["projector"])\nprojector.requires_grad_(False)',
    fix="Remove the cause that the finding names.",
    switch_off="When the component starts late: take it out of expect_update.",
)

EXPECTED_FROZEN = Rule(
    name="expected-frozen",
    summary="A parameter or buffer under an expect_frozen pattern has changed.",
    level="error",
    meaning="You declared a part of the model fixed. Running statistics count as part of it.",
    example='ParamUpdateMonitor(expect_frozen=["teacher"])\noptimizer = SGD(model.parameters())',
    fix="Call requires_grad_(False) on it, and eval() if it has BatchNorm layers.",
    switch_off="When only its statistics may move: add them to ignore.",
)


def expected_update(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    for pattern, tensors in run.expect_update.items():
        severity = _severity(tensors, run)
        if severity is None or not run.unsaid(EXPECTED_UPDATE, severity, tensors):
            continue
        if trainable := [tensor for tensor in tensors if tensor.trainable]:
            cause = main_cause(trainable, run)
            detail = f"They {cause.value}." if cause else ""
            fix = "remove that cause; `ckpt-callbacks rules` explains each one"
        else:
            detail = "They are frozen: requires_grad is off."
            fix = "call requires_grad_(True) on them before creating the optimizer"
        yield about(
            EXPECTED_UPDATE,
            severity,
            tensors,
            run,
            f"under expect_update={pattern!r} [is|are] not learning",
            f"{fix}. If they start later, take the pattern out of expect_update.",
            noun="tensor",
            detail=detail,
        )


def critical_components(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    tensors = list({t.name: t for under in run.critical.values() for t in under}.values())
    if not run.critical or run.has_said(EXPECTED_UPDATE, "warning"):
        return
    if tensors and _severity(tensors, run) is None:
        return
    yield EXPECTED_UPDATE.finding(
        "warning",
        [tensor.name for tensor in tensors],
        f"None of the preset's critical components ({', '.join(run.critical)}) is updating"
        + (f":\n{listed(t.name for t in tensors)}" if tensors else ": no tensor has such a name."),
        "check that they require gradients and are in the optimizer, or choose other categories.",
        run.step,
    )


def _severity(tensors: list[TensorEvidence], run: RunEvidence) -> Severity | None:
    trainable = [tensor for tensor in tensors if tensor.trainable]
    if not trainable:
        # In between, a loop that toggles the flag has not yet shown that it does.
        if not tensors or 0 < run.age < run.patience:
            return None
        return "warning" if any(tensor.has_learned for tensor in tensors) else "error"
    if not all(_is_overdue(tensor, run) for tensor in trainable):
        return None
    proven = all(tensor.waited_steps >= run.patience for tensor in trainable)
    return "error" if proven and not any(tensor.has_learned for tensor in tensors) else "warning"


def _is_overdue(tensor: TensorEvidence, run: RunEvidence) -> bool:
    if tensor.learning or tensor.nonfinite or not tensor.checked or run.opening:
        return False
    cause = cause_of(tensor, run)
    if tensor.has_learned and cause in (None, Cause.ZERO_RATE):
        return False
    if cause is Cause.UNSTEPPED:  # a generator may step once in dozens of batches
        return tensor.waited_steps >= (run.patience if run.final else run.long_patience)
    if cause is Cause.LEFT_OUT:
        return tensor.waited_steps >= run.patience
    if cause is Cause.ZERO_RATE:
        return tensor.waited_steps >= run.patience and not tensor.scheduled
    rate_too_low = tensor.rate_rising or (tensor.warming_up and cause is not Cause.UNEXPLAINED)
    # A zero gradient may only be waiting for a gate that the low rate has not yet opened.
    behind_gate = tensor.gradient is Gradient.ZERO and not run.has_learned
    if rate_too_low and (
        behind_gate or tensor.gradient in (Gradient.PRESENT, Gradient.NOT_CHECKED)
    ):
        return False
    return run.is_due(tensor) and (tensor.idle_steps > 2 or tensor.idle_steps >= run.patience)


def expected_frozen(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    moved = [tensor for tensor in run.tensors.values() if tensor.expect_frozen and tensor.moved]
    if not (tensors := run.unsaid(EXPECTED_FROZEN, "error", moved)):
        return
    if any(tensor.trainable for tensor in tensors):
        fix = "call requires_grad_(False) on them, or leave them out of the optimizer."
    elif all(tensor.info.beside_statistics and tensor.info.is_buffer for tensor in tensors):
        fix = (
            "call .eval() on the frozen part after every model.train(). If its statistics may "
            'move, pass ignore=["running_*","num_batches_tracked"].'
        )
    else:
        fix = (
            "look for code that writes to them, or for an old .grad that the optimizer still uses."
        )
    claim = "under expect_frozen [has|have] changed"
    yield about(EXPECTED_FROZEN, "error", tensors, run, claim, fix, noun="tensor")
