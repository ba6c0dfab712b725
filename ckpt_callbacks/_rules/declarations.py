"""Rules that hold a run to what its user declared."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import partial
from typing import TypeVar

from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._core.model.roles import is_called_a_copy
from ckpt_callbacks._core.text import counted, listed, printable
from ckpt_callbacks._rules.causes import GRACE_STEPS, Cause, cause_of, main_cause
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence, Tensors, names_of
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.rule import Claim, Claims, Rule, Wording, about, claim

_Item = TypeVar("_Item")

EXPECTED_UPDATE = Rule(
    name="expected-update",
    summary="Nothing under an expect_update pattern learns.",
    level=(
        "error: at start if all of it is frozen and it is no copy, else at patience_steps, or five "
        "times that if its optimizer has yet to step. With a step, not before that step. Warning "
        "when it stops after having learned"
    ),
    meaning=(
        "You named a component that the run exists to train, and none of its tensors is "
        "learning. In a live run the finding says why. A copy that takes no gradients, such as an "
        "EMA or a target network, meets the pattern by moving."
    ),
    example='ParamUpdateMonitor(expect_update=["projector"])\nprojector.requires_grad_(False)',
    fix="Remove the cause that the finding names.",
    off_when='When the component starts late: give its step, as in expect_update={"name": 1000}.',
    outranks=True,
    urgent=True,
)

_UPDATE_COPY = (
    "call the copy's update after each optimizer step, and check that it writes in place and that "
    "its decay is not 1. If it is updated rarely, raise patience_steps"
)

EXPECTED_FROZEN = Rule(
    name="expected-frozen",
    summary="A parameter or buffer under an expect_frozen pattern has changed.",
    level="error",
    meaning="You declared a part of the model fixed. Running statistics count as part of it.",
    example='ParamUpdateMonitor(expect_frozen=["teacher"])\noptimizer = SGD(model.parameters())',
    fix="Call requires_grad_(False) on it, and eval() if it has BatchNorm layers.",
    off_when="When only its statistics may move: add them to ignore.",
    shows="wrong change",
)


@EXPECTED_UPDATE.judges(RunEvidence)
def expected_update(run: RunEvidence) -> Claims:
    def wording(pattern: str, tensors: Tensors) -> Wording:
        what = f"under expect_update={pattern!r} [is|are] not learning"
        detail, fix = _explained(tensors, run)
        if deadline := run.deadlines.get(pattern):
            what += f", and had until step {deadline:,} to start"
            fix = fix.replace("before creating the optimizer", "and add them to the optimizer")
        later = "give a later step" if deadline else "give the pattern a step in expect_update"
        fix += f". If they start later, {later}."
        return Wording(what, fix, "tensor", detail)

    for pattern, tensors in run.expect_update.items():
        if run.step < (deadline := run.deadlines.get(pattern, 0)):
            continue
        level = _severity(tensors, run, copies_count=True)
        is_unstarted = not any(t.trainable or t.has_learned or t.moves_frozen for t in tensors)
        if deadline and tensors and is_unstarted and not (level or _is_called_a_copy(tensors)):
            level = "error" if run.age >= min(deadline, run.patience) else None
        # A resumed run does not know what had learned before it.
        if deadline and level == "error" and run.resumed and run.step - run.age >= deadline:
            level = "warning"
        if level:
            yield about(level, tensors, partial(wording, pattern), once="group")


@EXPECTED_UPDATE.due
def _steps_to_deadlines(run: RunEvidence) -> list[int]:
    return [deadline - run.step for deadline in run.deadlines.values()]


def _explained(tensors: Tensors, run: RunEvidence) -> tuple[str, str]:
    """Why they do not learn, and what to do."""
    trainable = [tensor for tensor in tensors if tensor.trainable]
    cause = main_cause(trainable, run)
    is_copy = any(tensor.moves_frozen for tensor in tensors) or _is_called_a_copy(tensors)
    if is_copy and (cause is Cause.NO_GRADIENT or not trainable):
        detail = "They take no gradients, like an averaged copy, and nothing moves them."
        return detail, _UPDATE_COPY
    if trainable:
        fix = "remove that cause; `ckpt-callbacks rules` explains each one"
        return f"They {cause.value}." if cause else "", fix
    fix = "call requires_grad_(True) on them before creating the optimizer"
    if _may_be_a_copy(tensors, run):
        fix += f". If they are a copy of other weights, such as an EMA, {_UPDATE_COPY}"
    return "They are frozen: requires_grad is off.", fix


def _is_called_a_copy(tensors: Tensors) -> bool:
    return all(tensor.info.is_buffer or is_called_a_copy(tensor.name) for tensor in tensors)


def _may_be_a_copy(tensors: Tensors, run: RunEvidence) -> bool:
    """By its name, or because the model has the like of each tensor, and trains some of those."""

    def likeness(tensor: TensorEvidence) -> tuple[str, tuple[int, ...]]:
        return tensor.name.rpartition(".")[2], tensor.info.shape

    names, wanted = {tensor.name for tensor in tensors}, set(map(likeness, tensors))
    twins = [t for t in run.tensors.values() if t.name not in names and likeness(t) in wanted]
    mirrors = set(map(likeness, twins)) == wanted and any(twin.trainable for twin in twins)
    return mirrors or _is_called_a_copy(tensors)


@EXPECTED_UPDATE.judges(RunEvidence)
def critical_components(run: RunEvidence) -> Claims:
    tensors = _joined(run.critical)
    if run.critical and (not tensors or _severity(tensors, run, copies_count=False)):
        fix = "check that they require gradients and are in the optimizer, or choose other "
        fix += "categories."
        yield _none_updating(run.critical, names_of(tensors), fix)


def _none_updating(critical: Iterable[str], names: Sequence[str], fix: str) -> Claim:
    message = f"None of the preset's critical components ({', '.join(critical)}) is updating"
    message += f":\n{listed(names)}" if names else ": no tensor has such a name."
    return claim("warning", names, message, fix, once="run")


def _severity(tensors: Tensors, run: RunEvidence, copies_count: bool) -> Severity | None:
    trainable = [tensor for tensor in tensors if tensor.trainable]
    if not trainable:
        return _when_frozen(tensors, run, copies_count) if tensors else None
    if not all(_is_overdue(tensor, run) for tensor in trainable):
        return None
    proven = all(tensor.waited_steps >= run.patience for tensor in trainable)
    return "error" if proven and not any(tensor.has_learned for tensor in tensors) else "warning"


def _when_frozen(tensors: Tensors, run: RunEvidence, copies_count: bool) -> Severity | None:
    if moving := [tensor for tensor in tensors if tensor.moves_frozen]:
        return "warning" if min(t.still_steps for t in moving) >= run.long_patience else None
    # Until then, neither a copy nor a loop that toggles the flag has shown that it moves.
    is_early = run.age < run.patience
    if any(tensor.has_learned for tensor in tensors):
        return None if is_early else "warning"
    # Where optimizers take turns, the flags may be on only for a turn that has yet to come.
    waits = all(t.optimizer.held and t.optimizer.unstepped_steps >= run.age for t in tensors)
    if waits and run.steps.has_several_optimizers and run.age < run.long_patience and not run.final:
        return None
    if not (copies_count and _may_be_a_copy(tensors, run)):
        return None if is_early and run.age else "error"
    # A copy moves only once its source does, and a slow average rounds a warm-up's steps away.
    is_average = _is_called_a_copy(tensors)
    sources = [t for t in run.trainable if not (t.optimizer.rate_rising and is_average)]
    steps = max((tensor.own_steps for tensor in sources if tensor.has_learned), default=0)
    is_due = steps >= (GRACE_STEPS if run.final else run.patience)
    return "error" if is_due and all(tensor.checked for tensor in tensors) else None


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
        return tensor.waited_steps >= run.patience and not tensor.optimizer.scheduled
    warming_up = tensor.optimizer.warming_up and cause is not Cause.UNEXPLAINED
    # A zero gradient may only be waiting for a gate that the low rate has not yet opened.
    behind_gate = tensor.gradient is Gradient.ZERO and not run.has_learned
    has_gradient = tensor.gradient in (Gradient.PRESENT, Gradient.NOT_CHECKED)
    if (tensor.optimizer.rate_rising or warming_up) and (behind_gate or has_gradient):
        return False
    return run.is_due(tensor) and (tensor.idle_steps > 2 or tensor.idle_steps >= run.patience)


@EXPECTED_UPDATE.judges(PairEvidence)
def expected_update_pair(pair: PairEvidence) -> Claims:
    still: dict[str, Sequence[str]] = {}
    unseen: dict[str, Sequence[str]] = {}
    for pattern, names in pair.expect_update.items():
        if names and not pair.has_learned(names):
            is_new = pair.only_after.keys() >= set(names) or {*names} & {*pair.with_new_rows}
            (unseen if is_new else still)[pattern] = names
    if still:
        names = _joined(still)
        if any(name in pair.decayed for name in names):
            cause = "Only weight decay moved these"
        elif not any(name in pair.tensors or name in pair.factors for name in names):
            cause = "The later checkpoint lacks these"
        else:
            cause = "None of these weights changed"
        yield claim(
            "error",
            names,
            f"Nothing under {_quoted(still)} learned. {cause}:\n{listed(names)}",
            "check that they have requires_grad, are in the optimizer and take part in the loss. "
            "ParamUpdateMonitor in the run names the cause.",
        )
    if unseen:
        yield claim(
            "warning",
            _joined(unseen),
            f"{_quoted(unseen)} cannot be checked, since the earlier checkpoint lacks these, or "
            f"some of their rows:\n{listed(_joined(unseen))}",
            "compare two checkpoints that were both saved after these layers were added.",
        )
    elif pair.critical and not still and not any(map(pair.has_learned, pair.critical.values())):
        fix = "check that the save includes them, or choose categories that suit this model."
        if names := _joined(pair.critical):
            fix = "check that they have requires_grad and are in the optimizer."
        yield _none_updating(pair.critical, names, fix)


def _joined(groups: Mapping[str, Sequence[_Item]]) -> list[_Item]:
    return list(dict.fromkeys(item for group in groups.values() for item in group))


def _quoted(patterns: Collection[str]) -> str:
    return " or ".join(f"'{printable(pattern)}'" for pattern in patterns)


@EXPECTED_FROZEN.judges(RunEvidence)
def expected_frozen(run: RunEvidence) -> Claims:
    yield about("error", (t for t in run.tensors.values() if t.expect_frozen and t.moved), _changed)


def _changed(tensors: Tensors) -> Wording:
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
    return Wording("under expect_frozen [has|have] changed", fix, noun="tensor")


@EXPECTED_FROZEN.judges(PairEvidence)
def expected_frozen_pair(pair: PairEvidence) -> Claims:
    moved = {n: t for n, t in pair.tensors.items() if t.changed and n in pair.expect_frozen}
    if not moved:
        return
    largest = max(tensor.max_delta or 0.0 for tensor in moved.values())
    amount = f", by up to {largest:.2g}" if largest else ""
    yield claim(
        "error",
        moved,
        f"{counted(len(moved), 'tensor')} under expect_frozen changed{amount}:\n{listed(moved)}",
        "call requires_grad_(False) on them before training, and keep them out of the optimizer."
        if any(name in pair.weights for name in moved)
        else "these are running statistics: keep their modules in eval mode while training.",
    )


def declared_names(pair: PairEvidence) -> set[str]:
    """The tensors that a broken declaration already accounts for."""
    claims = (*expected_update_pair(pair), *expected_frozen_pair(pair))
    return {name for each in claims for name in each.names}
