"""Rules that hold a pair of checkpoints against the pairs before it."""

from collections import defaultdict, deque
from dataclasses import replace
from statistics import fmean, median

from ckpt_callbacks._core.dtypes import rounding_step
from ckpt_callbacks._core.figures import TensorFigures
from ckpt_callbacks._core.model.roles import expert_layer
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.declarations import expected_update_pair
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.files.inside import idle_experts_pair
from ckpt_callbacks._rules.files.unchanged import decay_only
from ckpt_callbacks._rules.rule import SPARSE_ROUTING_FIX, Claims, Rule, claim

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
    off_when="When layers are frozen in stages, or trained in turns; or `ignore` them.",
)

_ASSUMED_STEPS = 1000
# A matrix has values near zero that register any update. This many cannot all stop by chance.
_TELLING_VALUES = 100
# A branch that runs rarely can sit out the few steps before a run's last save.
_FEW_STEPS = 20


class Trend:
    """What a run's earlier comparisons have shown."""

    def __init__(self) -> None:
        self._learning: dict[str, TensorFigures] = {}  # in the last comparison where any did
        self._until, self._steps = "", 0  # that comparison's end and length
        self._stopped: dict[str, str] = {}  # the last checkpoint by which each had learned
        self._speeds: deque[float] = deque(maxlen=3)  # each comparison's mean change per step

    def add(self, pair: PairEvidence, end: str, steps: int | None) -> PairEvidence:
        """The pair in the light of the earlier ones. ``end`` names its later side."""
        if pair.diverged:
            return pair
        dying_away, learning, steps = self._is_dying_away(), pair.learning, steps or _ASSUMED_STEPS
        self._speeds.append(fmean([t.mean_delta or 0.0 for t in learning.values()] or [0]) / steps)
        if not learning:
            return replace(pair, dying_away=dying_away)
        idle = [name for name in pair.trainable if name not in learning]
        self._stopped = {name: self._stopped[name] for name in idle if name in self._stopped}
        if steps >= min(_FEW_STEPS, self._steps / 4):
            self._stopped |= dict.fromkeys(self._halted(idle, learning, steps), self._until)
            self._learning, self._until, self._steps = learning, end, steps
        return replace(pair, dying_away=dying_away, stopped=self._stopped)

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


@STOPPED_LEARNING.judges(PairEvidence)
def stopped_learning(pair: PairEvidence) -> Claims:
    if not pair.stopped:
        return
    others = (*decay_only(pair), *expected_update_pair(pair), *idle_experts_pair(pair))
    explained = {name for other in others if other.level != "info" for name in other.names}
    routed = set(map(expert_layer, pair.learning)) - {None}
    by_end: dict[str, list[str]] = defaultdict(list)
    experts: list[str] = []
    for name, end in pair.stopped.items():
        if name not in explained:
            (experts if expert_layer(name) in routed else by_end[end]).append(name)
    for end, names in by_end.items():
        yield claim(
            "warning",
            names,
            f"{counted(len(names), 'tensor')} stopped learning by {end}, while others went "
            f"on:\n{listed(names)}",
            "look at what changed in the run before then: requires_grad, a detach, a rebuilt "
            "optimizer or a resume. If they were frozen on purpose, ignore them (--ignore).",
        )
    if experts:
        message = (
            f"{counted(len(experts), 'expert tensor')} stood still, while other experts of the "
            f"same layers learned:\n{listed(experts)}"
        )
        yield claim("info", experts, message, SPARSE_ROUTING_FIX)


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
