"""One word for what a tensor did between two checks."""

from collections import defaultdict
from enum import IntEnum
from typing import NamedTuple

from ckpt_callbacks._core.check import Check, ParameterState
from ckpt_callbacks._core.figures import TensorFigures, is_reshaped
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.text import shape
from ckpt_callbacks._rules.catalog import RULES
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.precision import PRECISION_LOSS

ABSENT = -1  # in place of a state: it was not there, or could not be read
_BARELY_MOVING = 1e-6  # a relative update of a few fp32 rounding steps
_TOWARDS_ZERO = -0.9  # a cosine
_GRADIENTS = {"none": "no gradient", "zero": "zero gradient", "discarded": "gradient discarded"}


class TensorState(IntEnum):
    """Gravest first. Records store these numbers."""

    NON_FINITE = 0
    FLAGGED = 1
    IDLE = 2
    FROZEN = 3
    MOVING = 4

    @property
    def word(self) -> str:
        return self.name.lower().replace("_", "-")


class Judgement(NamedTuple):
    state: TensorState
    reason: str
    learning: bool


def judge_tensors(check: Check) -> list[Judgement]:
    """One for each of the check's tensors, in order."""
    idle, flagged, lasting = _named(check)
    shrunk = set() if check.parameters else _only_shrank(check)
    judgements = []
    for name, tensor in check.tensors.items():
        learning, cause = tensor.changed, ""
        if (live := check.parameters.get(name)) is not None:
            learning, cause = _is_learning(live, tensor), _GRADIENTS.get(live.gradient or "", "")
        elif name in shrunk:
            learning, cause = False, "decay only"
        # An old finding is no longer true of a tensor that learns again.
        rule = lasting.get(name, "") if learning else idle.get(name, "")
        state, reason = _state(tensor, flagged.get(name, ""), rule or ("" if learning else cause))
        if state is TensorState.MOVING and not learning:
            state, reason = TensorState.IDLE, "moved, with no gradient seen"
        learning &= tensor.nonfinite_after <= tensor.nonfinite_before
        judgements.append(Judgement(state, reason, learning))
    return judgements


def _is_learning(live: ParameterState, tensor: TensorFigures) -> bool:
    # An optimizer leaves a tensor without a gradient alone, so other code is training this one.
    return live.learning or (tensor.changed and live.gradient == "none" and not live.idle_steps)


def _named(check: Check) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """Name -> rule: as not learning, as wrongly changed, and as not learning although it moves."""
    idle: dict[str, str] = {}
    flagged: dict[str, str] = {}
    lasting: dict[str, str] = {}
    for finding in reversed([each for each in check.findings if each.reaches("warning")]):
        rule, names = RULES.get(finding.rule), dict.fromkeys(finding.names, finding.rule)
        is_new = finding.step is None or finding.step > (check.step_before or -1)
        if rule is None:  # a user's, which judged one check
            idle |= names if is_new else {}
            flagged |= names if is_new else {}
        elif rule.shows == "wrong change":
            flagged |= names
        elif rule.shows == "not learning":
            idle |= names
            lasting |= names if is_new or rule is PRECISION_LOSS else {}
    return idle, flagged, lasting


def _only_shrank(check: Check) -> set[str]:
    """The decay rule's test, also where no finding reports it.

    Asking about the few modules that moved towards zero keeps a long history quick.
    """
    modules: dict[str, dict[str, TensorFigures]] = defaultdict(dict)
    for name, tensor in check.tensors.items():
        if tensor.cosine is not None and tensor.cosine < _TOWARDS_ZERO:
            modules[owner_of(name)][name] = tensor
    return {name for own in modules.values() for name in PairEvidence(tensors=own).decayed}


def _state(tensor: TensorFigures, flagged_by: str, idle_cause: str) -> tuple[TensorState, str]:
    if tensor.nonfinite_after:
        return TensorState.NON_FINITE, (
            f"{tensor.nonfinite_after:,} NaN or Inf, {tensor.nonfinite_before:,} before"
        )
    if is_reshaped(tensor):
        return TensorState.FLAGGED, f"shape was {shape(tensor.shape_before)}"
    if flagged_by and tensor.changed:
        return TensorState.FLAGGED, flagged_by
    is_zero = tensor.max_abs_after == 0 and tensor.exact
    if not tensor.changed:
        return TensorState.FROZEN, ", ".join(filter(None, [idle_cause, is_zero * "all zero"]))
    if idle_cause:
        return TensorState.IDLE, idle_cause
    if tensor.nonfinite_before:
        return TensorState.MOVING, f"{tensor.nonfinite_before:,} NaN or Inf before"
    if tensor.relative_update is not None and tensor.relative_update < _BARELY_MOVING:
        return TensorState.IDLE, "barely moving"
    if is_zero:
        return TensorState.FLAGGED, "now all zero"
    return TensorState.MOVING, "from zero" if tensor.max_abs_before == 0 else ""
