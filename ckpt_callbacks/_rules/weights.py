"""Rules on weights that have gone wrong."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.text import counted, listed, printable
from ckpt_callbacks._rules.causes import Idle
from ckpt_callbacks._rules.evidence import RunEvidence
from ckpt_callbacks._rules.phrases import about, switch_off
from ckpt_callbacks._rules.rule import Rule

NON_FINITE = Rule(
    name="non-finite",
    summary="NaN or Inf has appeared in the weights.",
    level="error, at the next check or before the next save",
    meaning=(
        "A weight that is NaN stays NaN and spreads. A run is stopped before such a model is "
        "saved, and the finding names the last good save. Values that were Inf from the start, "
        "as in masks and quantisation observers, do not count."
    ),
    example="optimizer = SGD(model.parameters(), lr=1e6)",
    fix=(
        "Go back to the last good checkpoint. Lower the rate, clip the gradients, and keep Adam "
        "away from fp16 weights, where its eps rounds to 0."
    ),
    switch_off="When your own code writes Inf into a parameter: ignore that tensor.",
)

RANK_DIVERGENCE = Rule(
    name="rank-divergence",
    summary="Replicas that data parallelism should keep equal differ between ranks.",
    level="error",
    meaning=(
        "Each rank trains a model of its own, and only rank 0's is saved. DDP averages gradients "
        "only when the forward pass goes through the wrapper, and only for tensors that were "
        "trainable when it was built. Local SGD and parameters that DDP ignores are left alone."
    ),
    example="loss = model.module(batch)  # goes around DistributedDataParallel",
    fix="Call the wrapper, and keep whatever you will unfreeze trainable until it is built.",
    switch_off="When ranks differ by design, as with an averaging scheme of your own.",
)


_FIND_THE_NAN = (
    "lower the learning rate or clip the gradients, and check the inputs and the loss for NaN"
)
_GO_BACK = "Resume from a checkpoint made before this step."


def non_finite(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    tensors = [tensor for tensor in run.trainable if tensor.nonfinite]
    if not tensors or run.has_said(NON_FINITE, "error"):
        return
    fix = _FIND_THE_NAN
    if any(tensor.info.dtype == "float16" for tensor in tensors):
        fix += ". With Adam, keep the weights in float32: its eps rounds to 0 in float16"
    count = counted(sum(tensor.nonfinite for tensor in tensors), "new NaN or Inf value")
    fix = f"{fix}. {_GO_BACK}"
    yield about(NON_FINITE, "error", tensors, run, f"[holds|hold] {count}", fix, noun="tensor")


def non_finite_save(counts: Mapping[str, int], step: int, *, is_saved: bool) -> Finding:
    """``counts`` gives the NaN and Inf in each tensor, at the time of a save."""
    model = "that was just saved now" if is_saved else "that is about to be saved"
    return NON_FINITE.finding(
        "error",
        counts,
        f"The model {model} holds {counted(sum(counts.values()), 'NaN or Inf value')}, in "
        f"{counted(len(counts), 'tensor')}:\n{listed(counts)}",
        f"{_FIND_THE_NAN}. {_GO_BACK}",
        step,
    )


def naming_good_save(finding: Finding, paths: Sequence[str], step: int | None) -> Finding:
    if finding.rule != NON_FINITE.name:
        return finding
    when = "this run resumed from" if step is None else f"from step {step:,}"
    lines = [finding.message, f"The last good save is the one {when}:"]
    return replace(
        finding,
        message="\n".join([*lines, *(f"  {printable(path)}" for path in paths)]),
        fix=finding.fix.replace(_GO_BACK, "Then resume from that save."),
    )


def rank_divergence(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    diverged = [tensor for tensor in run.trainable if tensor.diverged and not tensor.nonfinite]
    if not diverged or run.has_said(RANK_DIVERGENCE, "error"):
        return
    bypassed = "call the DDP wrapper, model(...), and not model.module(...) or the unwrapped model."
    frozen_early = (
        "DDP averages only the tensors that were trainable when it was built. Keep these "
        "trainable until then and freeze them afterwards, or hold them at a rate of 0; "
        "Lightning's BackboneFinetuning freezes too early."
    )
    some_agree = any(tensor.learning and not tensor.diverged for tensor in run.trainable)
    if run.managed or (some_agree and run.age > 1):
        fix = frozen_early
    else:
        # Adam's first step keeps only the gradients' signs, which can agree by chance.
        fix = f"{bypassed} If you do: {frozen_early}" if some_agree else bypassed
    yield about(
        RANK_DIVERGENCE,
        "error",
        diverged,
        run,
        "[differs|differ] between ranks, so each rank is training its own copy",
        f"{fix} If ranks should differ, pass {switch_off(RANK_DIVERGENCE)}.",
    )
