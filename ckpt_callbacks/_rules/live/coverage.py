"""The rule that accounts for what the monitor does not see."""

import textwrap
from collections import defaultdict
from typing import NamedTuple

from ckpt_callbacks._core.readings import OutsiderReading, Unread
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.evidence import RunEvidence, Tensors
from ckpt_callbacks._rules.live.stepping import STALL_BATCHES
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, claim, off_option

NOT_WATCHED = Rule(
    name="not-watched",
    summary="Part of the run is out of the monitor's sight, so its silence there means nothing.",
    level="warning; info for tensors outside the model that hold under 1% of what trains",
    meaning=(
        "An optimizer trains tensors that are not in the model, a tensor's values cannot be read, "
        "weights move without any step that can be counted, or the monitor has switched itself "
        "off after a fault of its own. The finding says which."
    ),
    example="optimizer = AdamW([*model.parameters(), *critic.parameters()])\n"
    "ParamUpdateMonitor(model, optimizer)  # without the critic",
    fix="Give the monitor every module that trains. Check the rest by comparing two checkpoints.",
    off_when="When you know of the gap and accept it.",
    shows="other",
    per_process=True,
)

_WHY = {
    Unread.NO_MEMORY: "there is no memory left for even a fingerprint",
    Unread.ELSEWHERE: "the values are offloaded, or on the meta device",
    Unread.LAYOUT: "the values are sparse, nested or quantised",
    Unread.SUBCLASS: "a tensor subclass keeps the values in a form of its own",
}
_NEGLIGIBLE_SHARE = 0.01
_ACCEPT = f"To accept the gap, pass {off_option(NOT_WATCHED)}."


class MonitorFault(NamedTuple):
    text: str
    step: int


@NOT_WATCHED.judges(RunEvidence)
def unreadable(run: RunEvidence) -> Claims:
    by_reason: dict[Unread, Tensors] = defaultdict(list)
    for tensor in run.tensors.values():
        # One check proves nothing: a snapshot that ran out of memory is taken again at the next.
        is_lasting = tensor.unread_checks > (0 if run.final else 1)
        if is_lasting and tensor.info.values and (tensor.trainable or tensor.expect_frozen):
            by_reason[tensor.movement.unread].append(tensor)
    for reason, tensors in by_reason.items():
        what = f"[is|are] not watched, because {_WHY[reason]}"
        fix = f"check them with `ckpt-callbacks compare` on two saves. {_ACCEPT}"
        yield about("warning", tensors, Wording(what, fix, noun="tensor"))


@NOT_WATCHED.judges(RunEvidence)
def outside_the_model(run: RunEvidence) -> Claims:
    if unwatched := run.readings[OutsiderReading].unwatched_values:
        share = unwatched / (unwatched + sum(tensor.info.values for tensor in run.trainable))
        yield claim(
            "warning" if share >= _NEGLIGIBLE_SHARE else "info",
            [],
            f"The optimizer trains {counted(unwatched, 'value')} ({share:.1%} of all "
            "that train) in tensors that are not part of the model, so they are not watched.",
            "give the monitor every module that trains, as in "
            '{"model": model, "loss": criterion}. Under a Trainer, make it a submodule of the '
            f"model. {_ACCEPT}",
        )


@NOT_WATCHED.judges(RunEvidence)
def uncounted_steps(run: RunEvidence) -> Claims:
    # When most tensors move like this, batches are counted instead and nothing is missed.
    stalled = run.steps.stalled_batches
    is_long = stalled >= (run.patience if run.final else STALL_BATCHES)
    if is_long and not run.steps.new and (run.age or run.has_learned):
        wording = Wording(
            f"moved during {counted(stalled, 'batch')} in which no optimizer was seen to step, "
            "while most others stood still",
            "pass None as the optimizer, so that every batch counts as a step.",
            detail="With no steps to count, nothing is logged or judged in that time.",
        )
        yield about("warning", (t for t in run.trainable if t.moved and t.optimizer.held), wording)


@NOT_WATCHED.judges(MonitorFault)
def switched_off(fault: MonitorFault) -> Claims:
    message = "The monitor has switched itself off, and nothing after this step is checked.\n"
    fix = "report this as a bug in ckpt-callbacks, with the text above."
    yield claim("warning", [], message + textwrap.indent(fault.text, "  "), fix)
