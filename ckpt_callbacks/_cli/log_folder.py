"""``--log-dir``: what a live run leaves, its curves and its record, from a run's checkpoints."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.repeats import Reported
from ckpt_callbacks._files.paths import as_text
from ckpt_callbacks._outputs.record import RecordSink
from ckpt_callbacks._record.storage import Attempt


class LogFolder:
    def __init__(self, log_dir: str, options: dict[str, Any]) -> None:
        from ckpt_callbacks._compare import CompareOptions  # these load torch
        from ckpt_callbacks._outputs.events import EventFile
        from ckpt_callbacks._outputs.tensorboard import TensorBoardSink

        self._folder, checked = as_text(log_dir), CompareOptions(**options)
        with self._writing():
            events = EventFile(self._folder)
        self._board, self._reported, self._step = TensorBoardSink(lambda: events), Reported(), 0
        self._findings: list[Finding] = []
        attempt = Attempt(source="checkpoints", started=time.time(), options=checked.described())
        self._record = RecordSink(attempt, checked.expect_frozen, has_stepped=lambda: False)
        self._record.open(lambda: self._folder, self._folder)

    def add(self, check: Check) -> None:
        self._step = self._step + 1 if check.step is None else check.step
        self._findings += self._reported.take_news(check.findings)
        self._record.attempt.findings = list(self._findings)
        with self._writing():
            try:
                self._record.add(check, check.findings)
            finally:
                self._board.write_check(check, self._step)
                self._board.write_findings(self._findings, self._step)

    def close(self, skipped: list[str]) -> None:
        if self._record.has_begun:
            self._record.attempt.skipped = skipped
            with self._writing():
                self._record.end("finished")
                self._board.write_verdict(self._record.verdict(), self._step)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise OSError(
                f"cannot write TensorBoard events to {self._folder}: {error.strerror}"
            ) from None
