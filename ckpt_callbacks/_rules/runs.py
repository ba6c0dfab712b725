"""Rules on where two runs differ. They treat both alike, so a gate cannot be set up backwards."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpt_callbacks._core.model.roles import expert_layer
from ckpt_callbacks._core.pace import STILL, Pace
from ckpt_callbacks._core.text import counted, listed, printable
from ckpt_callbacks._rules.rule import Claims, Rule, claim

TRAINABLE_DIFFERS = Rule(
    name="trainable-differs",
    summary="Tensors are trainable in one run, and frozen or missing in the other.",
    level="error",
    meaning=(
        "The two runs did not train the same part of the model. Only live runs record what was "
        "trainable. For checkpoints the same fault shows as `learning-differs`."
    ),
    example='LoraConfig(target_modules=["q_proj"])  # the stored run had v_proj too',
    fix="Look for a change to requires_grad or to the adapters. If it is meant, store a new run.",
    off_when="When you compare runs that train different parts on purpose; or `ignore` those.",
    shows="other",
)
LEARNING_DIFFERS = Rule(
    name="learning-differs",
    summary="Tensors learn in one run, and in the other they never do, or stop.",
    level="error; warning for experts",
    meaning=(
        "Over the steps that both runs cover, the tensors kept learning in only one. Which "
        "experts are routed to varies from run to run, so they get a warning."
    ),
    example="hidden = self.encoder(x).detach()  # new since the stored run",
    fix="Read that run's own findings, which name the cause.",
    off_when="When a branch runs so rarely that a short run can miss it; or `ignore` it.",
    shows="other",
)
PACE_DIFFERS = Rule(
    name="pace-differs",
    summary="A layer moves at least twice as far in one run as in the other.",
    level=(
        "warning if the learning rate differs too, if the layer moves 3 times as far for half of "
        "the run, or if it moves 10 times as far; otherwise info"
    ),
    meaning=(
        "A module's pace is the mean change of its values between two checks. One layer that "
        "runs away changes the pace of the others, so a layer whose learning rate differs comes "
        "first, and then those that stand out most."
    ),
    example='AdamW([{"params": body}, {"params": head, "lr": 3e-2}], lr=1e-3)',
    fix="Compare the runs' learning rates, schedules, parameter groups and loss weights.",
    off_when="In a sweep over learning rates.",
    shows="other",
)

_WARNING_RATIO, _BRIEF_RATIO, _LASTING_SHARE = 3.0, 10.0, 0.5
_MOST_LAYERS = 5


class RunSide(NamedTuple):
    """One run, over the steps that both cover."""

    label: str
    names: frozenset[str]
    is_live: bool
    # A check that reaches past the shared steps can excuse a tensor, and is no proof against one.
    trainable: Sequence[str]
    frozen: frozenset[str]
    learned: Mapping[str, int]  # with where the last check in which it did starts
    stopped: Mapping[str, tuple[int, str]]  # with where that check ends, and its label
    idle: frozenset[str]  # frozen, or never learned


@dataclass(frozen=True)
class RunPair:
    first: RunSide
    second: RunSide
    paces: Sequence[Pace] = ()  # worst first

    def both_ways(self) -> Iterator[tuple[RunSide, RunSide]]:
        return iter([(self.first, self.second), (self.second, self.first)])


@TRAINABLE_DIFFERS.judges(RunPair)
def trainable_differs(pair: RunPair) -> Claims:
    for one, other in pair.both_ways():
        alone = _trainable_only_in(one, other)
        frozen = [name for name in alone if name in other.names]
        missing = [name for name in alone if name not in other.names]
        for names, state in ((frozen, "frozen in"), (missing, "missing from")):
            if names:
                message = (
                    f"{counted(len(names), 'tensor')} trainable in {one.label}, but {state} "
                    f"{other.label}:\n{listed(names)}"
                )
                fix = "look for a change to requires_grad or to the model. If it is meant, store "
                yield claim("error", names, message, fix + "a new run, or pass --ignore.")


@LEARNING_DIFFERS.judges(RunPair)
def learning_differs(pair: RunPair) -> Claims:
    for one, other in pair.both_ways():
        explained = set(_trainable_only_in(one, other))
        groups: dict[tuple[str, bool], list[str]] = {}
        for name, since in one.learned.items():
            if name in other.idle and name not in explained:
                what = f"learned in {one.label}, but never in {other.label}"
            elif (
                name in other.stopped
                and name not in one.stopped
                and since >= other.stopped[name][0]
            ):
                what = (
                    f"kept learning in {one.label}, but stopped by {other.stopped[name][1]} "
                    f"in {other.label}"
                )
            else:
                continue
            groups.setdefault((what, expert_layer(name) is not None), []).append(name)
        for (what, are_experts), names in groups.items():
            message = f"{counted(len(names), 'tensor')} {what}:\n{listed(names)}"
            fix = f"look in {other.label} for a detach, a frozen layer or a gap in the optimizer."
            yield claim("warning" if are_experts else "error", names, message, fix)


@PACE_DIFFERS.judges(RunPair)
def pace_differs(pair: RunPair) -> Claims:
    for pace in pair.paces[:_MOST_LAYERS]:
        fast, slow = list(pair.both_ways())[pace.ratio > 1]
        what = f"moves {pace.factor:.3g} times as far in {fast.label} as in {slow.label}"
        if pace.factor >= STILL / 2:
            what = f"moves in {fast.label} while it stands still in {slow.label}"
        when = f"from {pace.since}" + (f" to {pace.until}" if pace.until else " on")
        part = "" if pace.is_whole else "A part of "
        message = f"{part}{printable(pace.layer)} {what}, {when}:\n{listed(pace.names, 3)}"
        fix = "compare the runs' learning rates, schedules and loss weights."
        if rates := pace.learning_rate_ratio:
            high = pair.second if rates > 1 else pair.first
            factor = max(rates, 1 / rates)
            fix = f"check its learning rate, which is {factor:.3g} times as high in {high.label}."
        yield claim("warning" if _is_grave(pace) else "info", pace.names, message, fix)


def _is_grave(pace: Pace) -> bool:
    """Two seeds can differ threefold for a while."""
    needed = _WARNING_RATIO if pace.share >= _LASTING_SHARE else _BRIEF_RATIO
    return pace.factor >= needed or pace.learning_rate_ratio is not None


def _trainable_only_in(one: RunSide, other: RunSide) -> list[str]:
    if not (one.is_live and other.is_live):
        return []
    return [name for name in one.trainable if name in other.frozen or name not in other.names]
