"""``--log-dir``: a run's reports as TensorBoard curves."""

from __future__ import annotations

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._outputs.events import EventFile
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._outputs.tensorboard import Dashboard, report_scalars
from ckpt_callbacks._outputs.terminal_history import cause


class Curves:
    def __init__(self, log_dir: str) -> None:
        try:
            self._writer = EventFile(log_dir)
        except OSError as error:
            raise OSError(
                f"cannot write TensorBoard events to {log_dir}: {error.strerror}"
            ) from None
        self._dashboard = Dashboard(self._writer)
        self._findings: dict[tuple[str, ...], Finding] = {}
        self._step = 0

    def add(self, report: Report) -> None:
        self._step = self._step + 1 if report.step is None else report.step
        for tag, value in report_scalars(report).items():
            self._writer.add_scalar(tag, value, self._step)
        self._dashboard.show_report(report, self._step)
        for finding in report.findings:
            self._findings.setdefault(cause(finding), finding)
        if self._findings:
            self._dashboard.show_findings(list(self._findings.values()), self._step)
        self._writer.flush()
