"""``--log-dir``: a run's reports as TensorBoard curves."""

from __future__ import annotations

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.repeats import Reported
from ckpt_callbacks._outputs.events import EventFile
from ckpt_callbacks._outputs.tensorboard import TensorBoardSink


class Curves:
    def __init__(self, log_dir: str) -> None:
        try:
            events = EventFile(log_dir)
        except OSError as error:
            raise OSError(
                f"cannot write TensorBoard events to {log_dir}: {error.strerror}"
            ) from None
        self._sink, self._reported, self._step = TensorBoardSink(lambda: events), Reported(), 0
        self._findings: list[Finding] = []

    def add(self, check: Check) -> None:
        self._step = self._step + 1 if check.step is None else check.step
        self._findings += self._reported.take_news(check.findings)
        self._sink.write_check(check, self._step)
        if self._findings:
            self._sink.write_findings(self._findings, self._step)
