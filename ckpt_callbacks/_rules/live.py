"""All the live rules, run together."""

from __future__ import annotations

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._rules import (
    coverage,
    declarations,
    freezing,
    gradients,
    membership,
    precision,
    stepping,
    updates,
    weights,
)
from ckpt_callbacks._rules.causes import Cause, cause_of, idle_by_cause, loses_precision
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence

_RULES = (
    freezing.nothing_trainable,
    weights.non_finite,
    weights.rank_divergence,
    membership.left_out,
    stepping.steps_skipped,
    stepping.never_stepped,
    stepping.zero_lr,
    gradients.no_gradient,
    gradients.gradient_discarded,
    gradients.zero_gradient,
    precision.precision_loss,
    updates.not_updating,
    freezing.frozen_moved,
    freezing.frozen_mid_run,
    freezing.misspelt_freeze,
    freezing.frozen_stats_drift,
    declarations.expected_update,
    declarations.critical_components,
    declarations.expected_frozen,
    updates.nothing_learning,
    coverage.unreadable,
    coverage.outside_the_model,
    coverage.uncounted_steps,
)
_FOLLOWED_CAUSES = (Cause.LEFT_OUT, Cause.NO_GRADIENT, Cause.DISCARDED, Cause.ZERO_GRADIENT)
_CLOSING_RULES = (
    membership.NOT_IN_OPTIMIZER,
    membership.STALE_OPTIMIZER,
    membership.UNREGISTERED_PARAMETER,
    gradients.NO_GRADIENT,
    gradients.GRADIENT_DISCARDED,
    gradients.ZERO_GRADIENT,
)


def diagnose(run: RunEvidence) -> list[Finding]:
    """The findings that the evidence supports and that have not been reported yet."""
    idle = idle_by_cause(run)
    return [finding for rule in _RULES for finding in rule(run, idle)]


def without_repeats(findings: list[Finding]) -> list[Finding]:
    """A broken declaration names its cause, so a milder finding on the same tensors can go."""
    declared = {
        name
        for finding in findings
        if finding.rule == declarations.EXPECTED_UPDATE.name and finding.severity == "error"
        for name in finding.names
    }
    return [f for f in findings if f.severity == "error" or not f.names or set(f.names) - declared]


def is_suspect(tensor: TensorEvidence, run: RunEvidence) -> bool:
    """Whether its gradient must be followed at every step until the next check."""
    if not (tensor.trainable and tensor.checked) or tensor.expect_frozen:
        return False
    if tensor.gradient is Gradient.UNSURE:
        return True
    cause = cause_of(tensor, run)
    if cause in _FOLLOWED_CAUSES:
        return not any(run.has_said(rule, "info", tensor.name) for rule in _CLOSING_RULES)
    return cause is not None and tensor.gradient is Gradient.ZERO


def awaits_stillness(tensor: TensorEvidence, run: RunEvidence) -> bool:
    """Whether a frozen tensor must be fingerprinted, to tell a freeze from a toggled flag."""
    return bool(tensor.frozen_between) and not run.has_said(
        freezing.FROZEN_MID_RUN, "info", tensor.name
    )


def steps_to_next_verdict(run: RunEvidence) -> int | None:
    """How soon a check could settle something that is still open, if anything is."""
    waits = [
        limit - run.skipped_steps
        for limit in (stepping.SKIPS_TO_WARN, stepping.SKIPS_TO_STOP)
        if run.skipped_steps
    ]
    # Later on the regular checks are soon enough, and extra ones would wait for the device.
    if run.age < run.long_patience:
        waits += [membership.GRACE_STEPS - run.age, run.patience - run.age]
        if not run.has_learned:
            waits.append(run.long_patience - run.age)
        if run.opening and run.age >= run.patience:
            waits.append(membership.GRACE_STEPS)
        if run.zero_rate_steps:
            waits.append(run.patience - run.zero_rate_steps)
        waits += [_wait(tensor, run) for tensor in run.trainable]
    return min((wait for wait in waits if wait > 0), default=None)


def _wait(tensor: TensorEvidence, run: RunEvidence) -> int:
    cause = cause_of(tensor, run)
    if cause is Cause.LEFT_OUT:
        return membership.GRACE_STEPS - tensor.waited_steps
    if cause is Cause.UNSTEPPED:
        return run.patience - tensor.unstepped_steps
    if loses_precision(tensor, run):
        return run.patience - tensor.own_steps
    # Layer drop and routing keep some tensor idle at all times, which is not worth extra checks.
    resting = tensor.has_learned and cause is not Cause.UNEXPLAINED
    if resting or cause in (None, Cause.ZERO_RATE, Cause.SKIPPED):
        return 0
    return run.patience - tensor.idle_steps
