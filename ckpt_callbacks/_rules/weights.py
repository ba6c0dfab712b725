"""Rules on weights that have gone wrong."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from ckpt_callbacks._core.figures import TensorFigures
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.readings import ReplicaReading
from ckpt_callbacks._core.text import counted, listed, printable
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence
from ckpt_callbacks._rules.file_evidence import FileEvidence, PairEvidence, is_broken
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, claim, off_option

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
    off_when="When your own code writes Inf into a parameter: ignore that tensor.",
    shows="other",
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
    off_when="When ranks differ by design, as with an averaging scheme of your own.",
    shows="wrong change",
)

_FIND_THE_NAN = (
    "lower the learning rate or clip the gradients, and check the inputs and the loss for NaN"
)
_GO_BACK = "Resume from a checkpoint made before this step."


class WeightsAtSave(NamedTuple):
    nonfinite: Mapping[str, int]  # for each tensor that is worse off than at the start
    step: int
    is_saved: bool


@NON_FINITE.judges(RunEvidence)
def non_finite(run: RunEvidence) -> Claims:
    if tensors := [tensor for tensor in run.trainable if tensor.nonfinite]:
        fix = _FIND_THE_NAN
        if any(tensor.info.dtype == "float16" for tensor in tensors):
            fix += ". With Adam, keep the weights in float32: its eps rounds to 0 in float16"
        count = counted(sum(tensor.nonfinite for tensor in tensors), "new NaN or Inf value")
        wording = Wording(f"[holds|hold] {count}", f"{fix}. {_GO_BACK}", noun="tensor")
        yield about("error", tensors, wording, once="run")


@NON_FINITE.judges(WeightsAtSave)
def non_finite_save(weights: WeightsAtSave) -> Claims:
    if counts := weights.nonfinite:
        model = "that was just saved now" if weights.is_saved else "that is about to be saved"
        message = (
            f"The model {model} holds {counted(sum(counts.values()), 'NaN or Inf value')}, in "
            f"{counted(len(counts), 'tensor')}:\n{listed(counts)}"
        )
        yield claim("error", counts, message, f"{_FIND_THE_NAN}. {_GO_BACK}")


@NON_FINITE.judges(PairEvidence)
def non_finite_pair(pair: PairEvidence) -> Claims:
    return _in_a_file(pair.diverged, "The later checkpoint")


@NON_FINITE.judges(FileEvidence)
def non_finite_file(file: FileEvidence) -> Claims:
    broken = {n: t for n, t in file.tensors.items() if is_broken(n, t, file.nans.get(n, 0))}
    return _in_a_file(broken, "The checkpoint")


def _in_a_file(tensors: Mapping[str, TensorFigures], subject: str) -> Claims:
    if values := sum(tensor.nonfinite_after for tensor in tensors.values()):
        yield claim(
            "error",
            tensors,
            f"{subject} holds NaN or Inf in {counted(values, 'value')} of "
            f"{counted(len(tensors), 'tensor')}:\n{listed(tensors)}",
            "resume from the last finite checkpoint with a lower learning rate or gradient "
            "clipping, and check the data and the loss for NaN. In float16, use a gradient scaler "
            "or bfloat16.",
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


@RANK_DIVERGENCE.judges(RunEvidence)
def rank_divergence(run: RunEvidence) -> Claims:
    if not run.steps.new or run.steps.earliest != run.steps.latest:
        return
    diverged = [t for t in run.trainable if _has_diverged(t) and not t.nonfinite]
    if not diverged:
        return
    bypassed = "call the DDP wrapper, model(...), and not model.module(...) or the unwrapped model."
    frozen_early = (
        "DDP averages only the tensors that were trainable when it was built. Keep these "
        "trainable until then and freeze them afterwards, or hold them at a rate of 0; "
        "Lightning's BackboneFinetuning freezes too early."
    )
    some_agree = any(tensor.learning and not _has_diverged(tensor) for tensor in run.trainable)
    if run.managed or (some_agree and run.age > 1):
        fix = frozen_early
    else:
        # Adam's first step keeps only the gradients' signs, which can agree by chance.
        fix = f"{bypassed} If you do: {frozen_early}" if some_agree else bypassed
    what = "[differs|differ] between ranks, so each rank is training its own copy"
    fix += f" If ranks should differ, pass {off_option(RANK_DIVERGENCE)}."
    yield about("error", diverged, Wording(what, fix), once="run")


def _has_diverged(tensor: TensorEvidence) -> bool:
    replicas = tensor.readings[ReplicaReading]
    return replicas.replicated and replicas.differs and not replicas.on_purpose
