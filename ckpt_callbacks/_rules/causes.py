"""Give each idle tensor its most specific cause. The rules decide when to speak, and how loudly."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Mapping
from enum import Enum

from ckpt_callbacks._core.dtypes import HALF_PRECISION
from ckpt_callbacks._core.model.roles import weight_names
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence

_NOISE_RATIO = 1e-4
_CONVERGED_RATIO = 1e-3


class Cause(Enum):
    """The value completes the sentence "They ..."."""

    LEFT_OUT = "are in no optimizer (not-in-optimizer)"
    SKIPPED = "wait on a gradient scaler that skips its steps (steps-skipped)"
    UNSTEPPED = "are in an optimizer that does not step (never-stepped)"
    NO_GRADIENT = "get no gradient (no-gradient)"
    DISCARDED = "lose their gradient before the step (gradient-discarded)"
    ZERO_RATE = "have a learning rate of 0 (zero-lr)"
    ZERO_GRADIENT = "get a gradient of exactly zero (zero-gradient)"
    ROUNDED = "lose their updates to half-precision rounding (precision-loss)"
    FAINT = "get updates too small to change a value (not-updating)"
    UNEXPLAINED = "do not move although their optimizer steps (not-updating)"


Idle = Mapping[Cause, list[TensorEvidence]]


def idle_by_cause(run: RunEvidence) -> Idle:
    idle = defaultdict(list)
    for tensor in run.tensors.values():
        if cause := cause_of(tensor, run):
            idle[cause].append(tensor)
    return idle


def cause_of(tensor: TensorEvidence, run: RunEvidence) -> Cause | None:
    """Why a tensor is not learning, or None when it is, should not, or cannot be judged yet."""
    if not (tensor.trainable and tensor.checked and tensor.info.values):
        return None
    if tensor.learning or tensor.expect_frozen or tensor.nonfinite:
        return None
    if run.has_optimizer and not tensor.held:
        return _cause_outside_the_optimizer(tensor)
    if run.skipped_steps and not tensor.own_steps:
        return Cause.SKIPPED
    if tensor.unstepped_steps >= min(run.patience, run.age):
        return Cause.UNSTEPPED
    if tensor.gradient is Gradient.NONE:
        return Cause.NO_GRADIENT
    if tensor.gradient is Gradient.DISCARDED:
        return Cause.DISCARDED
    if tensor.rate == 0:
        return Cause.ZERO_RATE
    if tensor.gradient is Gradient.UNSURE or tensor.line_search or is_noise(tensor, run):
        return None
    if tensor.gradient is Gradient.ZERO:
        return Cause.ZERO_GRADIENT
    if rounds_away(tensor, tensor.highest_rate) and is_half_precision(tensor):
        return Cause.ROUNDED
    if rounds_away(tensor, tensor.rate):
        # A schedule's tail and a converged run both end here, in good health.
        return None if tensor.has_learned or tensor.mastered else Cause.FAINT
    converged = tensor.gradient_size < _CONVERGED_RATIO * tensor.highest_gradient
    return None if converged and tensor.has_learned else Cause.UNEXPLAINED


def _cause_outside_the_optimizer(tensor: TensorEvidence) -> Cause | None:
    if tensor.gradient in (Gradient.PRESENT, Gradient.ZERO):
        return Cause.LEFT_OUT
    # A plain list is the usual way to keep a teacher or an encoder out of training.
    if tensor.gradient is Gradient.NONE and not tensor.info.unregistered:
        return Cause.NO_GRADIENT
    return None


def is_noise(tensor: TensorEvidence, run: RunEvidence) -> bool:
    """A bias that cannot affect the loss, such as a key bias or one before BatchNorm."""
    siblings = map(run.tensors.get, weight_names(tensor.name))
    return any(tensor.gradient_size < _NOISE_RATIO * w.gradient_size for w in siblings if w)


def is_half_precision(tensor: TensorEvidence) -> bool:
    return tensor.info.dtype in HALF_PRECISION and not tensor.mastered


def rounds_away(tensor: TensorEvidence, rate: float) -> bool:
    # Rounding takes half a gap; the rest is margin, since the step is only an estimate. Unused
    # rows stand still in a healthy embedding, so there the estimate alone has to prove it.
    margin = 0.5 if tensor.info.kind == "embedding" and tensor.moved else 2.0
    return rate * tensor.update_per_rate < margin * tensor.resolution


def loses_precision(tensor: TensorEvidence, run: RunEvidence) -> bool:
    """Most of its values stand still, and half-precision rounding explains it."""
    return (
        is_half_precision(tensor)
        and tensor.trainable
        and tensor.checked
        and tensor.held
        and tensor.gradient is Gradient.PRESENT
        and tensor.rate > 0
        and tensor.moved_share < 0.5
        and not (tensor.expect_frozen or tensor.nonfinite or is_noise(tensor, run))
        and rounds_away(tensor, tensor.highest_rate)
    )


def split_by_intent(
    tensors: Iterable[TensorEvidence], run: RunEvidence
) -> tuple[list[TensorEvidence], list[TensorEvidence]]:
    """Into (accidental, intended). Intent shows as eval mode while the learning modules train."""
    others_train = any(
        tensor.held and tensor.gradient is Gradient.PRESENT and not tensor.in_eval
        for tensor in run.tensors.values()
    )
    groups: tuple[list[TensorEvidence], list[TensorEvidence]] = ([], [])
    for tensor in tensors:
        groups[others_train and tensor.in_eval].append(tensor)
    return groups


def main_cause(tensors: Iterable[TensorEvidence], run: RunEvidence) -> Cause | None:
    """The cause that holds most values. Zero gradients often follow from another, so go last."""
    values: dict[Cause, int] = defaultdict(int)
    for tensor in tensors:
        if cause := cause_of(tensor, run):
            values[cause] += tensor.info.values if cause is not Cause.ZERO_GRADIENT else 0
    return max(values, key=lambda cause: values[cause], default=None)
