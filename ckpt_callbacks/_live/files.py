"""``source="checkpoints"``: diff each new checkpoint against the one before."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from ckpt_callbacks._checkpoints import Checkpoint
from ckpt_callbacks._compare import Series
from ckpt_callbacks._diff.names import Pattern, Patterns
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._live.clock import Clock
from ckpt_callbacks._live.optimizers import groups_of
from ckpt_callbacks._live.options import Options
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._rules.weights import NON_FINITE


class FileCheck:
    def __init__(self, options: Options, clock: Clock) -> None:
        self._options, self._clock = options, clock
        self._series: Series | None = None
        self.reports = 0

    def check(
        self, arrivals: Sequence[Checkpoint | CheckpointError], step: int
    ) -> Iterator[Report | str]:
        """A report for each checkpoint that is compared, and a note for what cannot be."""
        for arrival in arrivals:
            if isinstance(arrival, CheckpointError):
                yield f"ParamUpdateMonitor skips a checkpoint: {arrival}"
                continue
            if arrival.step is None:
                arrival.step = step
            if self._series is None:
                self._series = self._start(arrival)
                if absent := _split(self._options.expect_update, arrival)[1]:
                    yield f"Not checked: no name in the checkpoints matches expect_update={absent}."
            try:
                report = self._series.add(arrival)
            except CheckpointError as error:
                yield f"ParamUpdateMonitor skips a checkpoint: {error}"
                continue
            if report is not None:
                self.reports += 1
                yield self._excused(report) if self._held_at_zero() else report

    def close(self) -> None:
        if self._series is not None:
            self._series.close()

    def _start(self, first: Checkpoint) -> Series:
        # The patterns fit the model, but a file may rightly hold only a part of it.
        return Series(
            min_steps=self._options.every_n_steps,
            threshold=self._options.threshold,
            categories=self._options.categories,
            ignore=self._options.ignore,
            expect_update=_split(self._options.expect_update, first)[0],
            expect_frozen=_split(self._options.expect_frozen, first)[0],
        )

    def _held_at_zero(self) -> bool:
        self._clock.settle()
        groups = [group for stepper in self._clock.steppers for group in groups_of(stepper)]
        return self._clock.zero_rate_steps > 0 and any(group.scheduled for group in groups)

    @staticmethod
    def _excused(report: Report) -> Report:
        """Files cannot show that a schedule holds the rate at 0, but the run can."""
        findings = [
            replace(finding, severity="warning")
            if finding.severity == "error" and finding.rule != NON_FINITE.name
            else finding
            for finding in report.findings
        ]
        return replace(report, findings=findings)


def _split(patterns: Patterns, checkpoint: Checkpoint) -> tuple[list[Pattern], list[Pattern]]:
    """Into those that match a stored name and those that do not."""
    present = [p for p in patterns.given if any(map(Patterns(p).matches, checkpoint.tensors))]
    return present, [pattern for pattern in patterns.given if pattern not in present]
