"""A whole run in a few facts: what the closing lines, the report and the page all start from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._record.outcome import Outcome, Tally
from ckpt_callbacks._record.storage import Ending

Level = Literal["error", "warning", "inconclusive", "ok"]


@dataclass(frozen=True, kw_only=True)
class Verdict:
    findings: Sequence[Finding]
    outcome: Outcome
    categories: Mapping[str, str]  # by tensor
    learned: int
    checks: int
    first_step: int | None
    step: int | None
    is_live: bool  # files do not show what was meant to train
    ended: Ending | None
    is_whole: bool
    skipped: int  # checkpoints that could not be compared

    @classmethod
    def of(
        cls,
        tally: Tally,
        findings: Sequence[Finding],
        *,
        is_live: bool,
        ended: Ending | None,
        is_whole: bool,
        skipped: int,
    ) -> "Verdict":
        return cls(
            findings=list(findings),
            outcome=tally.outcome(),
            categories=tally.categories,
            learned=tally.learned,
            checks=tally.checks,
            first_step=tally.first_step,
            step=tally.step,
            is_live=is_live,
            ended=ended,
            is_whole=is_whole,
            skipped=skipped,
        )

    @property
    def level(self) -> Level:
        """With its rules switched off a broken run has no findings, and still is not OK."""
        levels = {finding.severity for finding in self.findings}
        if levels - {"info"}:
            return "error" if "error" in levels else "warning"
        has_looked = self.is_whole and not self.skipped and self.ended != "switched off"
        return (
            "ok" if has_looked and self.learned and not self.outcome.non_finite else "inconclusive"
        )

    @property
    def summary(self) -> str:
        if not self.checks:
            return "no weights were compared"
        outcome = self.outcome
        total = len(self.categories) - len(outcome.frozen)
        noun = "trainable tensor" if self.is_live else "tensor"
        # NaN within the first window hides whatever was learned before it.
        is_hidden = bool(outcome.non_finite) and not self.learned
        text = f"{self.learned:,} of {counted(total, noun)} learned"
        if is_hidden:
            text = f"{len(outcome.non_finite):,} of {counted(total, noun)} turned NaN or Inf"
        if self.first_step is not None and self.step is not None:
            text += f" in steps {self.first_step:,} to {self.step:,}"
        if stopped := len(outcome.stopped_names):
            text += f"; {stopped:,} then stopped"
        if outcome.non_finite and not is_hidden:
            text += f"; {len(outcome.non_finite):,} ended with NaN or Inf"
        return text
