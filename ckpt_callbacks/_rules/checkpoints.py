"""Judge two checkpoints, or one. Each cause is reported once, by its most specific rule."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace

from ckpt_callbacks._core.figures import TensorFigures
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.roles import may_hold_inf
from ckpt_callbacks._core.text import counted, listed, printable
from ckpt_callbacks._rules.checkpoint_drift import decay_only, decayed, precision_loss
from ckpt_callbacks._rules.checkpoint_evidence import PairEvidence
from ckpt_callbacks._rules.checkpoint_layout import (
    layout_findings,
)
from ckpt_callbacks._rules.checkpoint_updates import (
    adapter_untrained,
    few_updated,
    nothing_updated,
    tiny_updates,
)
from ckpt_callbacks._rules.declarations import EXPECTED_FROZEN, EXPECTED_UPDATE
from ckpt_callbacks._rules.weights import NON_FINITE


def judge_pair(evidence: PairEvidence) -> list[Finding]:
    shrunk = decayed(evidence)
    declared = [
        *(list(_expected_update(evidence, shrunk)) or _critical_components(evidence, shrunk)),
        *_expected_frozen(evidence),
    ]
    explained = {name for finding in declared for name in finding.names}
    findings = [*_update_findings(evidence, explained, shrunk), *declared]
    findings += layout_findings(evidence)
    return [replace(finding, step=evidence.step) for finding in findings]


def judge_single(
    tensors: Mapping[str, TensorFigures], nans: Mapping[str, int], step: int | None
) -> list[Finding]:
    """What one checkpoint shows by itself. Each tensor was measured against itself."""
    broken = {n: t for n, t in tensors.items() if _is_broken(n, t, nans.get(n, 0))}
    findings = [_non_finite(broken, "The checkpoint"), adapter_untrained(tensors, step)]
    return [replace(finding, step=step) for finding in findings if finding is not None]


def components(evidence: PairEvidence) -> dict[str, bool]:
    """For each expected pattern and each critical component that exists: did it learn?"""
    shrunk = decayed(evidence)
    return {
        label: _learned(names, evidence, shrunk)
        for label, names in {**evidence.critical, **evidence.expect_update}.items()
        if names
    }


def _update_findings(
    evidence: PairEvidence, explained: Collection[str], shrunk: Collection[str]
) -> list[Finding]:
    # After a divergence, the size of the other changes means nothing.
    if diverged := _non_finite(_diverged(evidence), "The later checkpoint"):
        return [diverged]
    later = {**evidence.tensors, **evidence.only_after}
    unfrozen = {n: t for n, t in later.items() if n not in evidence.expect_frozen}
    untrained = adapter_untrained(unfrozen, evidence.step)
    if untrained is not None and untrained.severity == "error":
        return [untrained]
    if nothing := nothing_updated(evidence):
        return [nothing]
    decay = decay_only(evidence, shrunk, explained)
    if evidence.moved and len(shrunk) == len(evidence.moved):
        found = [untrained, decay]
    elif rounded := precision_loss(evidence):
        found = [untrained, decay, rounded]
    else:
        few = few_updated(evidence, explained) if untrained is None else None
        found = [untrained, decay, tiny_updates(evidence) or few]
    return [finding for finding in found if finding is not None]


def _is_broken(name: str, tensor: TensorFigures, nans: int) -> bool:
    return nans > 0 or (tensor.nonfinite_after > 0 and not may_hold_inf(name, tensor))


def _diverged(evidence: PairEvidence) -> dict[str, TensorFigures]:
    found = {}
    for name, tensor in {**evidence.tensors, **evidence.only_after}.items():
        if not tensor.nonfinite_after:
            continue
        nans_before, nans = evidence.nans.get(name, (0, 0))
        if name in evidence.only_after:
            is_new = _is_broken(name, tensor, nans)
        elif tensor.nonfinite_before and may_hold_inf(name, tensor):
            is_new = nans > nans_before  # A mask may grow or move.
        else:
            is_new = nans > nans_before or tensor.nonfinite_after > tensor.nonfinite_before
        # A weight that is all NaN on both sides is not "unchanged" in any useful sense.
        if is_new or (nans == tensor.values > 1 and not may_hold_inf(name, tensor)):
            found[name] = tensor
    return found


def _non_finite(tensors: Mapping[str, TensorFigures], subject: str) -> Finding | None:
    if not tensors:
        return None
    values = sum(tensor.nonfinite_after for tensor in tensors.values())
    return NON_FINITE.finding(
        "error",
        tensors,
        f"{subject} holds NaN or Inf in {counted(values, 'value')} of "
        f"{counted(len(tensors), 'tensor')}:\n{listed(tensors)}",
        "resume from the last finite checkpoint with a lower learning rate or gradient clipping, "
        "and check the data and the loss for NaN. In float16, use a gradient scaler or bfloat16.",
    )


def _learned(names: Sequence[str], evidence: PairEvidence, shrunk: Collection[str]) -> bool:
    compared = [name for name in names if name in evidence.tensors]
    # Running statistics speak for a component only when the pattern asks for nothing else.
    judged = [name for name in compared if name in evidence.weights] or compared
    return any(evidence.tensors[name].changed and name not in shrunk for name in judged)


def _expected_update(evidence: PairEvidence, shrunk: Collection[str]) -> Iterator[Finding]:
    idle, unseen = {}, {}
    for pattern, names in evidence.expect_update.items():
        if not names or _learned(names, evidence, shrunk):
            continue
        if all(name in evidence.only_after for name in names):
            unseen[pattern] = names
        else:
            idle[pattern] = names
    if idle:
        names = _joined(idle)
        if any(name in shrunk for name in names):
            cause = "Only weight decay moved these"
        elif not any(name in evidence.tensors for name in names):
            cause = "The later checkpoint lacks these"
        else:
            cause = "None of these weights changed"
        yield EXPECTED_UPDATE.finding(
            "error",
            names,
            f"Nothing under {_quoted(idle)} learned. {cause}:\n{listed(names)}",
            "check that they have requires_grad, are in the optimizer and take part in the loss. "
            "ParamUpdateMonitor in the run names the cause.",
        )
    if unseen:
        yield EXPECTED_UPDATE.finding(
            "warning",
            _joined(unseen),
            f"{_quoted(unseen)} cannot be checked, since the earlier checkpoint lacks these:\n"
            + listed(_joined(unseen)),
            "compare two checkpoints that were both saved after these layers were added.",
        )


def _expected_frozen(evidence: PairEvidence) -> Iterator[Finding]:
    moved = {n: t for n, t in evidence.tensors.items() if t.changed and n in evidence.expect_frozen}
    if not moved:
        return
    largest = max(tensor.max_delta or 0.0 for tensor in moved.values())
    amount = f", by up to {largest:.2g}" if largest else ""
    yield EXPECTED_FROZEN.finding(
        "error",
        moved,
        f"{counted(len(moved), 'tensor')} under expect_frozen changed{amount}:\n{listed(moved)}",
        "call requires_grad_(False) on them before training, and keep them out of the optimizer."
        if any(name in evidence.weights for name in moved)
        else "these are running statistics: keep their modules in eval mode while training.",
    )


def _critical_components(evidence: PairEvidence, shrunk: Collection[str]) -> Iterator[Finding]:
    critical = evidence.critical
    if not critical or any(_learned(names, evidence, shrunk) for names in critical.values()):
        return
    names = _joined(critical)
    message = f"None of the preset's critical components ({', '.join(critical)}) is updating"
    yield EXPECTED_UPDATE.finding(
        "warning",
        names,
        f"{message}:\n{listed(names)}" if names else f"{message}: no tensor has such a name.",
        "check that they have requires_grad and are in the optimizer."
        if names
        else "check that the save includes them, or choose categories that suit this model.",
    )


def _joined(groups: Mapping[str, Sequence[str]]) -> list[str]:
    return list(dict.fromkeys(name for names in groups.values() for name in names))


def _quoted(patterns: Collection[str]) -> str:
    return " or ".join(f"'{printable(pattern)}'" for pattern in patterns)
