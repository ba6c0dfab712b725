"""Rules that hold a pair of checkpoints against the pairs before it."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Collection, Iterator
from dataclasses import replace
from statistics import fmean, median

from ckpt_callbacks._core.dtypes import rounding_step
from ckpt_callbacks._core.figures import TensorFigures
from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._core.model.roles import expert_layer
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.checkpoint_drift import DECAY_ONLY, decayed
from ckpt_callbacks._rules.checkpoint_evidence import PairEvidence
from ckpt_callbacks._rules.checkpoint_updates import NOTHING_UPDATED, TINY_UPDATES
from ckpt_callbacks._rules.declarations import EXPECTED_UPDATE
from ckpt_callbacks._rules.rule import Rule
from ckpt_callbacks._rules.weights import NON_FINITE

STOPPED_LEARNING = Rule(
    name="stopped-learning",
    summary="Tensors that changed between a run's earlier checkpoints now stand still.",
    level="warning; info for single experts whose neighbours go on",
    meaning=(
        "Part of the model was frozen, detached or dropped from the optimizer in mid-run, while "
        "the rest went on learning. Tensors whose updates only fell below their dtype's rounding, "
        "as at the end of a schedule, are not reported. It needs at least three checkpoints."
    ),
    example="optimizer = AdamW(model.head.parameters())  # rebuilt at a resume, without the body",
    fix="Look at what changed in the run at the step that the finding names.",
    switch_off="When layers are frozen in stages, or trained in turns; or `ignore` them.",
)

_ASSUMED_STEPS = 1000
# A matrix has values near zero that register any update. This many cannot all stop by chance.
_TELLING_VALUES = 100
# A branch that runs rarely can sit out the few steps before a run's last save.
_FEW_STEPS = 20
_AT_A_SCHEDULES_END: dict[str, Severity] = {
    NOTHING_UPDATED.name: "warning",
    TINY_UPDATES.name: "info",
}


class Trend:
    """What a run's earlier comparisons have shown."""

    def __init__(self) -> None:
        self._learning: dict[str, TensorFigures] = {}  # in the last comparison where any did
        self._until, self._steps = "", 0  # that comparison's end and length
        self._stopped: dict[str, str] = {}  # the last checkpoint by which each had learned
        self._speeds: deque[float] = deque(maxlen=3)  # each comparison's mean change per step

    def review(
        self, evidence: PairEvidence, findings: list[Finding], end: str, steps: int | None
    ) -> list[Finding]:
        """A pair's findings in the light of the earlier pairs. ``end`` names its later side."""
        if any(finding.rule == NON_FINITE.name for finding in findings):
            return findings
        if self._is_dying_away():
            findings = list(map(_excused, findings))
        learning, steps = _learning(evidence), steps or _ASSUMED_STEPS
        self._speeds.append(fmean([t.mean_delta or 0.0 for t in learning.values()] or [0]) / steps)
        if not learning:
            return findings
        idle = [name for name in evidence.trainable if name not in learning]
        self._stopped = {name: self._stopped[name] for name in idle if name in self._stopped}
        if steps >= min(_FEW_STEPS, self._steps / 4):
            self._stopped |= dict.fromkeys(self._halted(idle, learning, steps), self._until)
            self._learning, self._until, self._steps = learning, end, steps
        explained = {
            name
            for finding in findings
            if finding.rule in (DECAY_ONLY.name, EXPECTED_UPDATE.name)
            and finding.severity != "info"
            for name in finding.names
        }
        return [*findings, *self._findings(learning, explained, evidence.step)]

    def _is_dying_away(self) -> bool:
        if len(self._speeds) < 3:
            return False
        first, second, third = self._speeds
        # Towards zero each fall is steeper than the last, unlike drops by a constant factor.
        return 0 < 2 * third <= second <= 0.85 * first and third / second < 0.8 * second / first

    def _halted(self, idle: list[str], learning: dict[str, TensorFigures], steps: int) -> list[str]:
        """The idle tensors that learned last time, unless rounding can explain them all."""
        before = self._learning
        ratios = [
            (tensor.mean_delta or 0.0) / earlier
            for name, tensor in learning.items()
            if name in before and (earlier := before[name].mean_delta)
        ]
        pace = min(median(ratios or [1.0]), 1.0)
        halted = [name for name in idle if name in before]
        return halted if any(_would_have_moved(before[n], pace, steps) for n in halted) else []

    def _findings(
        self, learning: Collection[str], explained: Collection[str], step: int | None
    ) -> Iterator[Finding]:
        routed = set(map(expert_layer, learning)) - {None}
        by_end: dict[str, list[str]] = defaultdict(list)
        experts: list[str] = []
        for name, end in self._stopped.items():
            if name not in explained:
                (experts if expert_layer(name) in routed else by_end[end]).append(name)
        for end, names in by_end.items():
            yield STOPPED_LEARNING.finding(
                "warning",
                names,
                f"{counted(len(names), 'tensor')} stopped learning by {end}, while others went "
                f"on:\n{listed(names)}",
                "look at what changed in the run before then: requires_grad, a detach, a rebuilt "
                "optimizer or a resume. If they were frozen on purpose, ignore them (--ignore).",
                step,
            )
        if experts:
            yield STOPPED_LEARNING.finding(
                "info",
                experts,
                f"{counted(len(experts), 'expert tensor')} stood still, while other experts of the "
                f"same layers learned:\n{listed(experts)}",
                "none needed if routing is sparse. If it lasts, check the load-balancing loss.",
                step,
            )


def _learning(evidence: PairEvidence) -> dict[str, TensorFigures]:
    shrunk = decayed(evidence)
    return {
        name: tensor
        for name, tensor in evidence.trainable.items()
        if (tensor.changed or evidence.differing.get(name)) and name not in shrunk
    }


def _would_have_moved(before: TensorFigures, pace: float, steps: int) -> bool:
    """Whether it must show a change, had its updates only shrunk at the others' ``pace``."""
    # Flags and indices are set once, and so is a new shape or dtype.
    if "float" not in before.dtype or before.dtype != before.dtype_before or not before.mean_delta:
        return False
    resolution = rounding_step(before.dtype) * (before.mean_abs_after or 0)
    if before.mean_delta * pace > steps * resolution:
        return True
    changed = (before.value_update_rate or 0.0) * before.values
    return sum(size > 1 for size in before.shape) > 1 and changed * pace >= _TELLING_VALUES


def _excused(finding: Finding) -> Finding:
    if (level := _AT_A_SCHEDULES_END.get(finding.rule)) is None:
        return finding
    cause = "The updates had been dying away, as they do when a schedule ends at 0."
    return replace(finding, severity=level, message=f"{finding.message}\n{cause}")
