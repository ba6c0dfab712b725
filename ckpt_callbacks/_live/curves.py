"""A run's scalars and texts, sent to the framework's loggers and to TensorBoard."""

from __future__ import annotations

import itertools
import os
import time
from collections.abc import Callable, Sequence

from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._errors import warn
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._outputs.device import device_scalars
from ckpt_callbacks._outputs.events import EventFile
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._outputs.sinks import LoggerSink, Sink
from ckpt_callbacks._outputs.tensorboard import Dashboard, report_scalars


class Curves:
    """Nothing that fails in here keeps another output, or a check, from going on."""

    def __init__(
        self, framework: Framework, log_dir: str | None, note: Callable[[str], None]
    ) -> None:
        self._framework, self._log_dir, self._note = framework, log_dir, note
        self._board = Sink("TensorBoard")
        self._loggers: dict[tuple[int, str], LoggerSink] = {}
        self._own_file: EventFile | None = None
        self._dashboard: Dashboard | None = None
        self._is_promised = False

    def open(self) -> str | None:
        """Start the event file. Returns its folder, if there is one."""
        with self._board.writing():
            if self._framework.promised_log_dir and not (self._log_dir or self._framework.writer()):
                self._is_promised = True
                return self._framework.promised_log_dir
            return self._connect()
        return None

    def show_device(self, report: DeviceReport, label: int, note: str | None) -> None:
        self._send(device_scalars(report), label)
        self._show(lambda dashboard: dashboard.show_device(report, label, note))

    def show_report(self, report: Report, label: int) -> None:
        self._send(report_scalars(report), label)
        self._show(lambda dashboard: dashboard.show_report(report, label))
        self.flush()

    def show_findings(self, findings: Sequence[Finding], label: int) -> None:
        self._keep_promise()
        self._show(lambda dashboard: dashboard.show_findings(findings, label))

    def flush(self) -> None:
        if self._own_file is not None:
            with self._board.writing():
                self._own_file.flush()

    def _show(self, write: Callable[[Dashboard], None]) -> None:
        if self._dashboard is not None:
            with self._board.writing():
                write(self._dashboard)

    def _send(self, scalars: dict[str, float], label: int) -> None:
        self._keep_promise()
        if self._own_file is not None:
            for tag, value in scalars.items():
                self._own_file.add_scalar(tag, value, label)
        if nickname := self._framework.nickname:
            scalars = {f"{nickname}/{tag}": value for tag, value in scalars.items()}
        for index, (name, log) in enumerate(self._framework.loggers() if scalars else ()):
            sink = self._loggers.setdefault((index, name), LoggerSink(name))
            sink.send(log, scalars, label)

    def _keep_promise(self) -> None:
        if self._is_promised:
            self._is_promised = False
            with self._board.writing():
                if (folder := self._connect()) and self._own_file is not None:
                    self._note(f"no tracker has been started, so the curves go to {folder}")

    def _connect(self) -> str | None:
        theirs = self._framework.writer()
        if (folder := self._own_folder(str(theirs.get_logdir()) if theirs else None)) is not None:
            try:
                self._own_file = EventFile(folder)
            except OSError as error:  # the checks are worth having without the curves
                warn(f"ParamUpdateMonitor cannot write events; choose a log_dir. {error}")
        if (writer := self._own_file or theirs) is None:
            return None
        self._dashboard = Dashboard(writer)
        return str(writer.get_logdir())

    def _own_folder(self, theirs: str | None) -> str | None:
        framework, wanted = self._framework, self._log_dir
        if wanted is not None and not (
            theirs and os.path.realpath(theirs) == os.path.realpath(wanted)
        ):
            return wanted
        if theirs is not None:
            return f"{theirs}/{framework.nickname}" if framework.nickname else None
        if framework.output_dir is None:
            return None
        stem = f"{framework.output_dir}/runs/{time.strftime('%Y%m%d-%H%M%S')}".removeprefix("./")
        folders = (stem if count == 1 else f"{stem}-{count}" for count in itertools.count(1))
        return next(folder for folder in folders if not os.path.exists(folder))  # noqa: PTH110
