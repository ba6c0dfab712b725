"""The parts that the live rules' messages share."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Sequence

from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._core.model.lora import lora_pattern
from ckpt_callbacks._core.patterns import Patterns
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence
from ckpt_callbacks._rules.rule import Rule

_MOST_PATTERNS = 5
_VERB_FORMS = re.compile(r"\[(\w+)\|(\w+)\]")


def about(
    rule: Rule,
    severity: Severity,
    tensors: Sequence[TensorEvidence],
    run: RunEvidence,
    claim: str,
    fix: str,
    *,
    noun: str = "trainable tensor",
    detail: str = "",
) -> Finding:
    """A finding on tensors. ``claim`` follows their count, with ``[singular|plural]`` words."""
    names = [tensor.name for tensor in tensors]
    values = sum(tensor.info.values for tensor in tensors)
    claim = _VERB_FORMS.sub(r"\1" if len(names) == 1 else r"\2", claim)
    lines = [f"{counted(len(names), noun)} ({counted(values, 'value')}) {claim}:", listed(names)]
    return rule.finding(severity, names, "\n".join([*lines, detail]).rstrip(), fix, run.step)


def switch_off(rule: Rule) -> str:
    return f'severity={{"{rule.name}":"off"}}'


def way_out(
    rule: Rule, tensors: Sequence[TensorEvidence], run: RunEvidence, for_good: bool = False
) -> str:
    """The option to paste when these tensors are idle on purpose, ``for_good`` or for a while."""
    patterns = _covering_patterns([tensor.name for tensor in tensors], run)
    if patterns is None:
        return switch_off(rule)
    # expect_frozen would go on to object to a late start, weight decay or running statistics.
    fixed = for_good and not any(t.moved or t.info.beside_statistics for t in tensors)
    return f"{'expect_frozen' if fixed else 'ignore'}={json.dumps(patterns, separators=(',', ':'))}"


def _covering_patterns(names: list[str], run: RunEvidence) -> list[str] | None:
    """A few patterns that match all of ``names`` and no other trainable tensor."""
    others = {tensor.name for tensor in run.trainable}.difference(names)
    chosen: list[str] = []
    while names and len(chosen) < _MOST_PATTERNS:
        for text in _candidates(names[0]):
            pattern = Patterns(text)
            if pattern.matches(names[0]) and not any(map(pattern.matches, others)):
                break
        else:
            return None
        chosen.append(text)
        names = [name for name in names if not pattern.matches(name)]
    return None if names else chosen


def _candidates(name: str) -> Iterator[str]:
    """From the widest pattern to the name itself."""
    if adapters := lora_pattern(name):
        yield adapters
    segments = name.split(".")
    if not all(segments):
        return
    for depth in range(1, len(segments) + 1):
        prefix = segments[:depth]
        if not prefix[-1].isdigit():
            yield ".".join("*" if segment.isdigit() else segment for segment in prefix)
        yield ".".join(prefix)
