"""The one word that describes what a tensor did between two checkpoints."""

from __future__ import annotations

from collections import defaultdict
from enum import IntEnum

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.figures import TensorFigures, is_reshaped
from ckpt_callbacks._outputs.terminal_layout import shape
from ckpt_callbacks._rules.checkpoint_drift import decayed
from ckpt_callbacks._rules.checkpoint_evidence import PairEvidence


class State(IntEnum):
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
Judgement = tuple[State, str]

_BARELY_MOVING = 1e-6  # a relative update of a few fp32 rounding steps
_TOWARDS_ZERO = -0.9  # a cosine

# A rule in neither of these sets says that the tensors it names are not learning.
_WRONG_CHANGE = {"expected-frozen", "frozen-moved", "rank-divergence", "checkpoint-stale"}
_SILENT_ON_MOVEMENT = {
    "checkpoint-incomplete",
    "dtype-changed",
    "few-updated",
    "frozen-stats-drift",
    "keys-differ",
    "misspelt-freeze",
    "non-finite",
    "not-watched",
    "shape-changed",
}


def judge(report: Check) -> list[Judgement]:
    """One judgement for each of the report's tensors, in order."""
    named: dict[str, str] = {}
    for finding in report.findings:
        if finding.reaches("warning") and finding.rule not in _SILENT_ON_MOVEMENT:
            for name in finding.names:
                named.setdefault(name, finding.rule)
    shrunk = _only_shrank(report)
    return [_judge(t, named.get(name, ""), name in shrunk) for name, t in report.tensors.items()]


def _only_shrank(report: Check) -> set[str]:
    """The decay rule's test, also where no finding reports it.

    Asking about the few modules that moved towards zero keeps a long history quick.
    """
    modules: dict[str, dict[str, TensorFigures]] = defaultdict(dict)
    for name, tensor in report.tensors.items():
        if tensor.cosine is not None and tensor.cosine < _TOWARDS_ZERO:
            modules[name.rpartition(".")[0]][name] = tensor
    return {name for own in modules.values() for name in decayed(PairEvidence(tensors=own))}


def _judge(tensor: TensorFigures, rule: str, only_shrank: bool) -> Judgement:
    if tensor.nonfinite_after:
        return State.NON_FINITE, (
            f"{tensor.nonfinite_after:,} NaN or Inf, {tensor.nonfinite_before:,} before"
        )
    if is_reshaped(tensor):
        return State.FLAGGED, f"shape was {shape(tensor.shape_before)}"
    if rule in _WRONG_CHANGE:
        return State.FLAGGED, rule
    if not tensor.changed:
        return State.FROZEN, rule
    if rule:
        return State.IDLE, rule
    if tensor.nonfinite_before:
        return State.MOVING, f"{tensor.nonfinite_before:,} NaN or Inf before"
    if only_shrank:
        return State.IDLE, "decay only"
    if tensor.relative_update is not None and tensor.relative_update < _BARELY_MOVING:
        return State.IDLE, "barely moving"
    return State.MOVING, "from zero" if tensor.max_abs_before == 0 else ""
