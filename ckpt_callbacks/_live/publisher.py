"""Keep a run's results, and pass them on: to the curves, the console, warnings and the error."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import get_args

from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.finding import Finding, Severity, apply_severity
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import ParamUpdateError, warn
from ckpt_callbacks._live.curves import Curves
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._outputs.sinks import Sink
from ckpt_callbacks._rules.coverage import NOT_WATCHED, switched_off
from ckpt_callbacks._rules.device import SLOW_BF16
from ckpt_callbacks._rules.evidence import NO_TENSOR, Said
from ckpt_callbacks._rules.live import without_repeats

_FOUND_AFRESH = (SLOW_BF16.name, NOT_WATCHED.name)


@dataclass
class Results:
    """What outlives the monitor's hooks and snapshots."""

    findings: list[Finding] = field(default_factory=list)
    report: Report | None = None
    device_report: DeviceReport | None = None


class Publisher:
    """Every rank keeps the results and raises. Only the main one writes, prints and warns."""

    def __init__(
        self, framework: Framework, options: MonitorOptions, results: Results, is_main: bool
    ) -> None:
        self._options, self._results, self._is_main = options, results, is_main
        self.said: set[Said] = set()
        self._notes: set[str] = set()
        self._console = Sink("the console")
        self._curves = Curves(framework, options.log_dir, self.note) if is_main else None

    def open(self) -> str | None:
        """Start the event file. Returns its folder, if this rank has one."""
        return self._curves.open() if self._curves else None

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

    def device(self, report: DeviceReport, label: int, note: str | None) -> None:
        if self._curves:
            self._curves.show_device(report, label, note)
        self._record([], label)

    def keep(self, report: Report) -> None:
        self._results.report = replace(report, findings=list(self._results.findings))

    def log(self, report: Report, label: int) -> None:
        if self._curves:
            self._curves.show_report(report, label)

    def switched_off(self, fault: str, step: int, label: int) -> None:
        self._record([switched_off(fault, step)], label)
        self.warn(f"ParamUpdateMonitor has switched itself off; training goes on. {fault}")

    def remember(self, findings: Iterable[Finding]) -> None:
        for finding in findings:
            # A stored finding has the user's level, and does not show which the rule gave it.
            overridden = finding.rule in self._options.severity
            levels = get_args(Severity) if overridden else (finding.severity,)
            names = finding.names or [NO_TENSOR]
            self.said.update(itertools.product([finding.rule], levels, ("", *names)))

    def restore(self, findings: list[Finding]) -> None:
        """From a checkpoint. What stopped the run, or concerns this process, is found afresh."""
        fail_on, known = self._options.fail_on, self._results.findings
        kept = [f for f in findings if not f.reaches(fail_on) and f.rule not in _FOUND_AFRESH]
        known[:0] = [finding for finding in kept if finding not in known]
        self.remember(kept)

    def has_said(self, rule: str) -> bool:
        return any((rule, level, "") in self.said for level in get_args(Severity))

    def is_new(self, finding: Finding) -> bool:
        names = finding.names or [""]
        return any((finding.rule, finding.severity, name) not in self.said for name in names)

    def _record(self, findings: list[Finding], label: int) -> list[Finding]:
        """Keep and write findings, at the user's levels. Everything is flushed on return."""
        self.remember(findings)
        findings = without_repeats(apply_severity(findings, self._options.severity))
        self._results.findings += findings
        if findings and self._results.report is not None:
            self.keep(self._results.report)
        if self._curves:
            self._curves.show_findings(self._results.findings, label)
        return findings

    def stops(self, findings: list[Finding]) -> bool:
        levelled = apply_severity(findings, self._options.severity)
        return any(finding.reaches(self._options.fail_on) for finding in levelled)

    def publish_check(
        self, report: Report | None, findings: list[Finding], label: int, *, logged: bool
    ) -> None:
        if report is not None:
            self.keep(report)
            for note in report.notes:
                self.note(note)
            if logged or self.stops(findings):
                self.log(report, label)
        if logged and not findings:
            self._record([], label)
        self.publish(findings, label)

    def publish(self, findings: list[Finding], label: int, *, may_raise: bool = True) -> None:
        findings = self._record(findings, label) if findings else []
        fatal = [f for f in findings if may_raise and f.reaches(self._options.fail_on)]
        for finding in findings:
            if finding.reaches("warning") and finding not in fatal:
                self.warn(str(finding))
        if fatal:
            raise ParamUpdateError(fatal)

    def close(self) -> None:
        curves, self._curves = self._curves, None
        if curves is not None:
            curves.flush()
