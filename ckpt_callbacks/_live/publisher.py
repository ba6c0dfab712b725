"""Keep a run's results, and pass them on: to the sinks, the console, warnings and the error."""

import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import Failsafe, ParamUpdateError, warn
from ckpt_callbacks._live.framework import Logging
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._live.sinks import open_sinks
from ckpt_callbacks._live.steps.schedule import Schedule
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._outputs.sinks import Sink
from ckpt_callbacks._rules.engine import Engine
from ckpt_callbacks._rules.live.coverage import MonitorFault


@dataclass
class Results:
    """What outlives the monitor's hooks and snapshots."""

    findings: list[Finding] = field(default_factory=list)
    report: Report | None = None
    device_report: DeviceReport | None = None


class Publisher:
    """Every rank keeps the results and raises. Only the main one writes, prints and warns."""

    def __init__(
        self, options: MonitorOptions, engine: Engine, schedule: Schedule, is_main: bool
    ) -> None:
        self._options, self._engine, self._schedule = options, engine, schedule
        self._is_main, self._console = is_main, Failsafe("the console")
        self._sinks: dict[Sink, Failsafe] = {}
        self._notes: set[str] = set()
        self.results = Results()

    def open(self, logging: Logging) -> str | None:
        """Returns the folder of the TensorBoard events, if this rank writes any."""
        if not self._is_main:
            return None
        sinks, folder = open_sinks(logging, self._options, self.note)
        self._sinks = {sink: Failsafe(sink.name) for sink in sinks}
        return folder

    def close(self) -> None:
        self._sinks = {}

    def say(self, text: str) -> None:
        if self._is_main:
            with self._console.writing():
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
            warn(text)

    def restore(self, findings: list[Finding]) -> None:
        known, kept = self.results.findings, self._engine.restore(findings, self._options.fail_on)
        known[:0] = [finding for finding in kept if finding not in known]

    def keep_device(self, report: DeviceReport) -> None:
        self.results.device_report = report

    def publish_device(self, report: DeviceReport, note: str | None) -> None:
        self.keep_device(report)
        self._write(lambda sink: sink.write_device(report, self._schedule.plotted_step, note))
        self.publish(report.findings, logged=True, may_raise=False)

    def log(self, check: Report, step: int, pending: Sequence[Finding] = ()) -> None:
        """``pending`` findings belong to it, and are published once all ranks can act on them."""
        self.results.report = replace(check, findings=list(self.results.findings))
        check = replace(check, findings=self.results.findings + self._engine.levelled(pending))
        self._write(lambda sink: sink.write_check(check, step))

    def publish(
        self,
        findings: list[Finding],
        check: Report | None = None,
        *,
        logged: bool = False,
        may_raise: bool = True,
    ) -> None:
        results, step = self.results, self._schedule.plotted_step
        findings = self._keep(findings, check)
        fatal = [f for f in findings if may_raise and f.reaches(self._options.fail_on)]
        for note in check.notes if check else ():
            self.note(note)
        if check and (logged or fatal):
            self.log(check, step)
        if logged or findings:
            self._write(lambda sink: sink.write_findings(results.findings, step))
        self._engine.warn_of_failures(self.warn)
        for finding in findings:
            if finding.reaches("warning") and finding not in fatal:
                self.warn(str(finding))
        if fatal:
            raise ParamUpdateError(fatal)

    def switched_off(self, fault: str) -> None:
        self._keep(Engine().judge(MonitorFault(fault, self._schedule.step)), None)
        self.publish([], logged=True)
        self.warn(f"ParamUpdateMonitor has switched itself off; training goes on. {fault}")

    def _keep(self, findings: list[Finding], check: Report | None) -> list[Finding]:
        """Returns the findings at the user's levels."""
        results, findings = self.results, self._engine.accept(findings)
        results.findings += findings
        if check := check or results.report:
            results.report = replace(check, findings=list(results.findings))
        return findings

    def _write(self, write: Callable[[Sink], None]) -> None:
        for sink, failsafe in self._sinks.items():
            with failsafe.writing():
                write(sink)
