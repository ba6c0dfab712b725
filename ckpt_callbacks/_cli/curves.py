"""``--log-dir``: a run's reports as TensorBoard curves."""

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.repeats import Reported


class Curves:
    def __init__(self, log_dir: str) -> None:
        from ckpt_callbacks._outputs.events import EventFile  # loads torch
        from ckpt_callbacks._outputs.tensorboard import TensorBoardSink

        try:
            events = EventFile(log_dir)
        except OSError as error:
            raise OSError(
                f"cannot write TensorBoard events to {log_dir}: {error.strerror}"
            ) from None
        self._sink, self._reported, self._step = TensorBoardSink(lambda: events), Reported(), 0
        self._findings: list[Finding] = []

    def add(self, *checks: Check) -> None:
        for check in checks:
            self._step = self._step + 1 if check.step is None else check.step
            self._findings += self._reported.take_news(check.findings)
            self._sink.write_check(check, self._step)
            if self._findings:
                self._sink.write_findings(self._findings, self._step)
