"""The findings of a run's reports, with the repeats of each folded into it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.finding import Finding


@dataclass
class Cause:
    """A finding, and its repeats in later comparisons."""

    first: Finding
    latest: Finding
    seen_in: list[int] = field(default_factory=list)
    names: set[str] = field(default_factory=set)

    def is_repeated_by(self, finding: Finding) -> bool:
        if (finding.rule, finding.severity) != (self.first.rule, self.first.severity):
            return False
        # A warning on wholly different tensors is news. Idle experts differ every time.
        apart = self.names and finding.names and self.names.isdisjoint(finding.names)
        return not (apart and finding.reaches("warning"))


def causes_of(reports: Sequence[Check]) -> list[Cause]:
    """In order of appearance. Several findings of one rule in one report stay apart."""
    causes: list[Cause] = []
    for index, report in enumerate(reports):
        for finding in report.findings:
            earlier = (c for c in causes if c.seen_in[-1] < index and c.is_repeated_by(finding))
            if (cause := next(earlier, None)) is None:
                causes.append(cause := Cause(finding, finding))
            cause.latest = finding
            cause.seen_in.append(index)
            cause.names.update(finding.names)
    return causes
