"""The sink that keeps the whole run, and knows its verdict."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._core.repeats import Reported
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._outputs.sinks import LOG_FOLDER, Sink
from ckpt_callbacks._record.frames import Frame, FrameMaker, with_frozen_meanwhile
from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.outcome import Activity, Tally
from ckpt_callbacks._record.resume import earlier_record
from ckpt_callbacks._record.storage import Attempt, Ending
from ckpt_callbacks._record.verdict import Verdict
from ckpt_callbacks._record.writer import RecordWriter, new_record_path


class _Earlier(NamedTuple):
    """What the attempts before this one add to the verdict."""

    findings: Sequence[Finding] = ()
    skipped: Sequence[str] = ()
    is_whole: bool = True


class RecordSink(Sink):
    """Nothing is written before the first step, since a checkpoint may be loaded until then."""

    name = LOG_FOLDER

    def __init__(
        self, attempt: Attempt, expect_frozen: Patterns, has_stepped: Callable[[], bool]
    ) -> None:
        self.attempt, self._has_stepped = attempt, has_stepped
        self._earlier = _Earlier()
        self.path: str | None = None
        self._find_folder: Callable[[], str | None] = lambda: None
        self._maker, self._tally = FrameMaker(expect_frozen), Tally()
        self._writer: RecordWriter | None = None
        self._latest: Frame | None = None  # not yet tallied, since a later check may replace it
        self._loaded: tuple[int, str | None] | None = None  # a checkpoint's step and bookmark
        self.has_begun = False

    def open(self, find_folder: Callable[[], str | None], folder: str | None) -> None:
        """``folder`` is given where it is known before the first step."""
        self._find_folder, self.path = find_folder, folder and new_record_path(folder)

    def resume(self, step: int, bookmark: str | None) -> None:
        """It counts once a step follows: a run may load its best checkpoint only to end."""
        self._loaded = step, bookmark
        if step and not self.has_begun:
            self.path = None

    @property
    def bookmark(self) -> str | None:
        """For a checkpoint to keep, so that a resume finds this record."""
        if self._loaded is not None:
            return self._loaded[1]
        return self._writer.bookmark if self._writer else None

    def write_device(self, report: DeviceReport, step: int, note: str | None) -> None:
        self.attempt.device = report
        self.attempt.notes += [note] if note else []

    def write_check(self, check: Check, step: int) -> None:
        self.add(check)

    def write_findings(self, so_far: Sequence[Finding], step: int) -> None:
        self.attempt.findings = list(so_far)
        self.flush()

    def add(self, check: Check, own_findings: Sequence[Finding] = ()) -> None:
        """A live check replaces the one before if it covers the same steps and more."""
        self._begin()
        frame, latest = self._maker.frame(check, own_findings), self._latest
        replaces = bool(
            latest and check.parameters and latest.header.step_before == check.step_before
        )
        if latest and replaces:
            frame = with_frozen_meanwhile(frame, latest)
        else:
            self._tally_latest()
        self._latest = frame
        if self._writer is not None:
            self._writer.add(frame, replaces_last=replaces)
        self.flush()

    def flush(self) -> None:
        if self._has_stepped():
            self._begin()
        if self._writer is not None:
            self._writer.flush()

    def end(self, ending: Ending) -> None:
        if not self.has_begun:
            self._begin()
        self._tally_latest()
        self.attempt.ended, self._find_folder = ending, lambda: None
        if self._writer is not None:
            try:
                self._writer.flush()
            finally:
                self._writer.release()

    def end_unused(self, ending: Ending) -> None:
        """A run that took no step must not pass for the one before it in the same folder."""
        if self.path is not None:
            self.end(ending)
        self._find_folder = lambda: None

    def verdict(self) -> Verdict:
        """Of the whole run, with the attempts before this one. It ends the latest check."""
        self._tally_latest()
        told = Reported()
        for finding in self._earlier.findings:
            told.add(finding)
        own = [f for f in self.attempt.findings if not told.covers(f.rule, f.severity, f.names)]
        return Verdict.of(
            self._tally,
            [*self._earlier.findings, *own],
            is_live=self.attempt.source == "memory",
            ended=self.attempt.ended,
            is_whole=self._earlier.is_whole,
            skipped=len(self._earlier.skipped) + len(self.attempt.skipped),
        )

    def _tally_latest(self) -> None:
        if self._latest is not None:
            self._tally.add(Activity.of(self._latest))
            self._latest = None

    def _begin(self) -> None:
        if self.has_begun and self._loaded is None:
            return
        step, bookmark = self._loaded or (self.attempt.first_step, None)
        if self._writer is not None:  # a checkpoint has been loaded in mid-run
            self.path, bookmark = None, bookmark or self._writer.bookmark
        self.has_begun, self._loaded, self._writer, self._latest = True, None, None, None
        self.attempt = replace(
            self.attempt, first_step=step, follows=None, blocks=0, notes=list(self.attempt.notes)
        )
        self._tally, self._earlier = Tally(), _Earlier()
        if (folder := self._find_folder()) is None:
            return
        if step:
            with suppress(CheckpointError, OSError):
                self._carry_on(folder, bookmark)
        if self._writer is None:
            if step:
                self.attempt.notes.append(f"No record of the first {step:,} steps was found.")
            self._writer = RecordWriter(self.path or new_record_path(folder), self.attempt)
        self.path, self.attempt.started = self._writer.path, time.time()

    def _carry_on(self, folder: str, bookmark: str | None) -> None:
        if (earlier := earlier_record(folder, bookmark, self.attempt)) is not None:
            earlier.take_back_to(self.attempt.first_step)
            before = History(earlier.frames(), earlier)
            self._writer = RecordWriter.carrying_on(earlier, folder, self.attempt)
            self._tally = before.tally
            self._earlier = _Earlier(before.findings, before.skipped, not before.damage)
