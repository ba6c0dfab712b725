"""Where a run's results go: loggers, TensorBoard, the console, warnings and the error."""

from __future__ import annotations

import itertools
import os
import sys
import time
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import get_args

from torch.utils.tensorboard import SummaryWriter

from ckpt_callbacks._device import DeviceReport
from ckpt_callbacks._diff.text import printable
from ckpt_callbacks._errors import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks._live.host import Host
from ckpt_callbacks._live.options import Options
from ckpt_callbacks._outputs.device import device_scalars
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._outputs.tensorboard import Dashboard, report_scalars
from ckpt_callbacks._rules.device import SLOW_BF16
from ckpt_callbacks._rules.evidence import Said
from ckpt_callbacks._rules.finding import Finding, Severity, apply_severity
from ckpt_callbacks._rules.live import without_repeats

# Room for a whole check, so that training does not wait for the writer's thread.
_MOST_QUEUED = 1000


@dataclass
class Results:
    """What outlives the monitor's hooks and snapshots."""

    findings: list[Finding] = field(default_factory=list)
    report: Report | None = None
    device_report: DeviceReport | None = None


class Publisher:
    """Every rank keeps the results and raises. Only the main one writes, prints and warns."""

    def __init__(self, host: Host, options: Options, results: Results, is_main: bool) -> None:
        self._host, self._options, self._results, self._is_main = host, options, results, is_main
        self.said: set[Said] = set()
        self.fault: Exception | None = None
        self._notes: set[str] = set()
        self._own_writer: SummaryWriter | None = None
        self._dashboard: Dashboard | None = None
        self._is_promised = False

    def open(self) -> str | None:
        """Start the event file. Returns its folder, if this rank has one."""
        host = self._host
        if not self._is_main:
            return None
        if host.promised_log_dir and not (self._options.log_dir or host.writer()):
            self._is_promised = True
            return host.promised_log_dir
        return self._connect()

    def say(self, text: str) -> None:
        if self._is_main:
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)

    def note(self, text: str) -> None:
        """Say something once. Counts in it may change without making it news."""
        gist = "".join(filter(str.isalpha, text)).replace("tensors", "tensor")
        if gist not in self._notes:
            self._notes.add(gist)
            self.say(f"ParamUpdateMonitor: {printable(text)}")

    def warn(self, text: str) -> None:
        if self._is_main:
            # The caller's own line would vary with the framework, and would be echoed.
            warnings.warn_explicit(text, ParamUpdateWarning, "ckpt_callbacks", 0, "ckpt_callbacks")

    def device(self, report: DeviceReport, label: int, note: str | None) -> None:
        with self._writing():
            self._scalars(device_scalars(report), label)
            if self._dashboard:
                self._dashboard.show_device(report, label, note)

    def keep(self, report: Report) -> None:
        self._results.report = replace(report, findings=list(self._results.findings))

    def log(self, report: Report, label: int) -> None:
        with self._writing():
            self._scalars(report_scalars(report), label)
            if self._dashboard:
                self._dashboard.show_report(report, label)

    def remember(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            # A stored finding has the user's level, and does not show which the rule gave it.
            overridden = finding.rule in self._options.severity
            levels = get_args(Severity) if overridden else (finding.severity,)
            self.said.update(itertools.product([finding.rule], levels, ("", *finding.names)))

    def restore(self, findings: list[Finding]) -> None:
        """From a checkpoint. What stopped the run, or concerns the device, must be found afresh."""
        fail_on, known = self._options.fail_on, self._results.findings
        kept = [f for f in findings if not f.reaches(fail_on) and f.rule != SLOW_BF16.name]
        known[:0] = [finding for finding in kept if finding not in known]
        self.remember(kept)

    def is_new(self, finding: Finding) -> bool:
        names = finding.names or [""]
        return any((finding.rule, finding.severity, name) not in self.said for name in names)

    def record(self, findings: list[Finding], label: int) -> list[Finding]:
        """Keep and write findings, at the user's levels. Everything is flushed on return."""
        self.remember(findings)
        findings = without_repeats(apply_severity(findings, self._options.severity))
        self._results.findings += findings
        if findings and self._results.report is not None:
            self.keep(self._results.report)
        with self._writing():
            self._keep_promise()
            if self._dashboard:
                self._dashboard.show_findings(self._results.findings, label)
        return findings

    def stops(self, findings: list[Finding]) -> bool:
        levelled = apply_severity(findings, self._options.severity)
        return any(finding.reaches(self._options.fail_on) for finding in levelled)

    def act(self, findings: list[Finding], *, may_raise: bool = True) -> None:
        fatal = [f for f in findings if may_raise and f.reaches(self._options.fail_on)]
        for finding in findings:
            if finding.reaches("warning") and finding not in fatal:
                self.warn(str(finding))
        if fatal:
            raise ParamUpdateError(fatal)

    def close(self) -> None:
        writer, self._own_writer, self._dashboard = self._own_writer, None, None
        self._is_promised = False
        if writer is not None:
            with self._writing():
                writer.close()

    @contextmanager
    def _writing(self) -> Iterator[None]:
        # Only one rank writes, so a full disk must not keep it from raising with the others.
        try:
            yield
        except Exception as error:
            self.fault = self.fault or error

    def _scalars(self, scalars: dict[str, float], label: int) -> None:
        self._keep_promise()
        if self._is_main and self._host.log_scalars is not None:
            self._host.log_scalars(dict(scalars), label)
        if self._own_writer is not None:
            for tag, value in scalars.items():
                self._own_writer.add_scalar(tag, value, label)

    def _keep_promise(self) -> None:
        if self._is_promised:
            self._is_promised = False
            if (folder := self._connect()) and self._own_writer is not None:
                self.note(f"no tracker has been started, so the curves go to {folder}")

    def _connect(self) -> str | None:
        writer = self._host.writer()
        if (folder := self._own_folder(writer)) is not None:
            try:
                writer = self._own_writer = SummaryWriter(folder, max_queue=_MOST_QUEUED)
            except OSError as error:  # the checks are worth having without the curves
                self.warn(f"ParamUpdateMonitor cannot write events; choose a log_dir. {error}")
        if writer is None:
            return None
        self._dashboard = Dashboard(writer)
        return str(writer.get_logdir())

    def _own_folder(self, writer: SummaryWriter | None) -> str | None:
        if (wanted := self._options.log_dir) is not None:
            theirs = writer and os.path.realpath(writer.get_logdir())
            return None if theirs == os.path.realpath(wanted) else wanted
        if writer is not None or self._host.output_dir is None:
            return None
        stem = f"{self._host.output_dir}/runs/{time.strftime('%Y%m%d-%H%M%S')}".removeprefix("./")
        folders = (stem if count == 1 else f"{stem}-{count}" for count in itertools.count(1))
        return next(folder for folder in folders if not os.path.exists(folder))  # noqa: PTH110
