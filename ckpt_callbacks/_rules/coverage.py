"""The rule that accounts for what the monitor does not see."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Iterator

from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Idle
from ckpt_callbacks._rules.evidence import NO_TENSOR, RunEvidence, TensorEvidence, Unread
from ckpt_callbacks._rules.phrases import about, switch_off
from ckpt_callbacks._rules.rule import Rule
from ckpt_callbacks._rules.stepping import STALL_BATCHES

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
    switch_off="When you know of the gap and accept it.",
)

_WHY = {
    Unread.NO_MEMORY: "there is no memory left for even a fingerprint",
    Unread.ELSEWHERE: "the values are offloaded, or on the meta device",
    Unread.LAYOUT: "the values are sparse, nested or quantised",
    Unread.SUBCLASS: "a tensor subclass keeps the values in a form of its own",
}
_NEGLIGIBLE_SHARE = 0.01
_ACCEPT = f"To accept the gap, pass {switch_off(NOT_WATCHED)}."


def unreadable(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    by_reason: dict[Unread, list[TensorEvidence]] = defaultdict(list)
    for tensor in run.unsaid(NOT_WATCHED, "warning", run.tensors.values()):
        # One check proves nothing: a snapshot that ran out of memory is taken again at the next.
        is_lasting = tensor.unread_checks > (0 if run.final else 1)
        if is_lasting and tensor.info.values and (tensor.trainable or tensor.expect_frozen):
            by_reason[tensor.unread].append(tensor)
    for reason, tensors in by_reason.items():
        yield about(
            NOT_WATCHED,
            "warning",
            tensors,
            run,
            f"[is|are] not watched, because {_WHY[reason]}",
            f"check them with `ckpt-callbacks compare` on two saves. {_ACCEPT}",
            noun="tensor",
        )


def outside_the_model(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    watched = sum(tensor.info.values for tensor in run.trainable)
    share = run.unwatched_values / max(watched + run.unwatched_values, 1)
    severity: Severity = "warning" if share >= _NEGLIGIBLE_SHARE else "info"
    if share and not run.has_said(NOT_WATCHED, severity, NO_TENSOR):
        yield NOT_WATCHED.finding(
            severity,
            [],
            f"The optimizer trains {counted(run.unwatched_values, 'value')} ({share:.1%} of all "
            "that train) in tensors that are not part of the model, so they are not watched.",
            "give the monitor every module that trains, as in "
            '{"model": model, "loss": criterion}. Under a Trainer, make it a submodule of the '
            f"model. {_ACCEPT}",
            run.step,
        )


def uncounted_steps(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    # When most tensors move like this, batches are counted instead and nothing is missed.
    is_long = run.stalled_batches >= (run.patience if run.final else STALL_BATCHES)
    if not is_long or run.new_steps or not (run.age or run.has_learned):
        return
    moved = [tensor for tensor in run.trainable if tensor.moved and tensor.held]
    if tensors := run.unsaid(NOT_WATCHED, "warning", moved):
        yield about(
            NOT_WATCHED,
            "warning",
            tensors,
            run,
            f"moved during {counted(run.stalled_batches, 'batch')} in which no optimizer was seen "
            "to step, while most others stood still",
            "pass None as the optimizer, so that every batch counts as a step.",
            detail="With no steps to count, nothing is logged or judged in that time.",
        )


def switched_off(fault: str, step: int) -> Finding:
    return NOT_WATCHED.finding(
        "warning",
        [],
        "The monitor has switched itself off, and nothing after this step is checked.\n"
        + textwrap.indent(fault, "  "),
        "report this as a bug in ckpt-callbacks, with the text above.",
        step,
    )
