"""The one word that describes what a tensor did between two checkpoints."""

from __future__ import annotations

from collections import defaultdict
from enum import IntEnum

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.figures import TensorFigures, is_reshaped
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.text import shape
from ckpt_callbacks._rules.catalog import RULES
from ckpt_callbacks._rules.files.evidence import PairEvidence


class TensorState(IntEnum):
    """Gravest first."""

    NON_FINITE = 0
    FLAGGED = 1
    IDLE = 2
    FROZEN = 3
    MOVING = 4

    @property
    def word(self) -> str:
        return self.name.lower().replace("_", "-")


# A state, and why the tensor is in it.
Judgement = tuple[TensorState, str]

_BARELY_MOVING = 1e-6  # a relative update of a few fp32 rounding steps
_TOWARDS_ZERO = -0.9  # a cosine


def tensor_states(report: Check) -> list[Judgement]:
    """One judgement for each of the report's tensors, in order."""
    named: dict[str, str] = {}
    for finding in report.findings:
        if finding.reaches("warning") and _shows(finding.rule) != "other":
            for name in finding.names:
                named.setdefault(name, finding.rule)
    shrunk = _only_shrank(report)
    return [_judge(t, named.get(name, ""), name in shrunk) for name, t in report.tensors.items()]


def _shows(rule: str) -> str:
    return RULES[rule].shows if rule in RULES else "wrong change"  # a user's rule flags them


def _only_shrank(report: Check) -> set[str]:
    """The decay rule's test, also where no finding reports it.

    Asking about the few modules that moved towards zero keeps a long history quick.
    """
    modules: dict[str, dict[str, TensorFigures]] = defaultdict(dict)
    for name, tensor in report.tensors.items():
        if tensor.cosine is not None and tensor.cosine < _TOWARDS_ZERO:
            modules[owner_of(name)][name] = tensor
    return {name for own in modules.values() for name in PairEvidence(tensors=own).decayed}


def _judge(tensor: TensorFigures, rule: str, only_shrank: bool) -> Judgement:
    if tensor.nonfinite_after:
        return TensorState.NON_FINITE, (
            f"{tensor.nonfinite_after:,} NaN or Inf, {tensor.nonfinite_before:,} before"
        )
    if is_reshaped(tensor):
        return TensorState.FLAGGED, f"shape was {shape(tensor.shape_before)}"
    if rule and _shows(rule) == "wrong change":
        return TensorState.FLAGGED, rule
    if not tensor.changed:
        return TensorState.FROZEN, rule
    if rule:
        return TensorState.IDLE, rule
    if tensor.nonfinite_before:
        return TensorState.MOVING, f"{tensor.nonfinite_before:,} NaN or Inf before"
    if only_shrank:
        return TensorState.IDLE, "decay only"
    if tensor.relative_update is not None and tensor.relative_update < _BARELY_MOVING:
        return TensorState.IDLE, "barely moving"
    return TensorState.MOVING, "from zero" if tensor.max_abs_before == 0 else ""
