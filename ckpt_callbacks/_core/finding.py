"""Findings, and their levels."""

import textwrap
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from ckpt_callbacks._core.dictlike import DictLike
from ckpt_callbacks._core.text import counted

Severity = Literal["error", "warning", "info"]
Override = Literal["error", "warning", "info", "off"]
FailOn = Literal["error", "warning", "never"]

LEVELS = ("info", "warning", "error", "never")


@dataclass(frozen=True)
class Finding(DictLike):
    """One cause, the tensors that it affects, and what to do about it."""

    rule: str
    severity: Severity
    names: list[str]
    step: int | None
    message: str
    fix: str

    def __hash__(self) -> int:
        return hash((self.rule, self.step, self.message))

    def reaches(self, level: Severity | FailOn) -> bool:
        return LEVELS.index(self.severity) >= LEVELS.index(level)

    def __str__(self) -> str:
        title = self.rule if self.step is None else f"step {self.step}: {self.rule}"
        lines = [*self.message.splitlines(), *(self.fix and f"Fix: {self.fix}").splitlines()]
        return "\n".join([title, *(f"  {part}" for line in lines for part in _wrapped(line))])


def _wrapped(line: str) -> list[str]:
    # Indented lines hold names or code, which must stay whole to be pasted.
    if line.startswith(" "):
        return [line]
    return textwrap.wrap(line, 96, break_long_words=False, break_on_hyphens=False)


def levels_counted(findings: Iterable[Finding]) -> str:
    """``1 error and 2 warnings``."""
    counts = Counter(finding.severity for finding in findings)
    return " and ".join(
        counted(counts[each], each) for each in ("error", "warning") if counts[each]
    )


def apply_severity(findings: Iterable[Finding], severity: Mapping[str, Override]) -> list[Finding]:
    """Apply the user's levels, and put the gravest findings first."""
    kept = [
        replace(finding, severity=level)
        for finding in findings
        if (level := severity.get(finding.rule, finding.severity)) != "off"
    ]
    return sorted(kept, key=lambda finding: -LEVELS.index(finding.severity))
