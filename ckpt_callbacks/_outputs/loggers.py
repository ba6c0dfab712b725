"""Scalars for a framework's loggers, and the findings as text for those that take it."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress

from ckpt_callbacks._compat.trackers import takes_text, tracker_name, write_text
from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.finding import Finding, apply_severity
from ckpt_callbacks._errors import Failsafe
from ckpt_callbacks._outputs.device import device_scalars
from ckpt_callbacks._outputs.sinks import Sink
from ckpt_callbacks._outputs.tensorboard import finding_counts, report_scalars
from ckpt_callbacks._outputs.terminal.verdict import closing_lines
from ckpt_callbacks._record.verdict import Verdict

Log = Callable[[dict[str, float], int], object]
Loggers = Callable[[], Iterable[tuple[object, Log]]]
# A server that is down may take minutes to say so, so it is tried at doubling intervals.
_FAILURES_UNTIL_DOWN = 3
_UNUSUAL = re.compile(r"[^A-Za-z0-9_./-]+")


class LoggerSink(Sink):
    name = "the loggers"

    def __init__(self, loggers: Loggers, nickname: str) -> None:
        self._loggers, self._nickname = loggers, nickname
        self._known: dict[tuple[int, str], _Logger] = {}
        self._counts, self._findings = finding_counts([]), 0

    def write_device(self, report: DeviceReport, step: int, note: str | None) -> None:
        self._send(device_scalars(report), step)

    def write_check(self, check: Check, step: int) -> None:
        self._counts = finding_counts(check.findings)
        self._send(report_scalars(check) | self._counts, step)

    def write_findings(self, so_far: Sequence[Finding], step: int) -> None:
        # Each call may cost a request or a row, so these two wait for news.
        if (counts := finding_counts(so_far)) != self._counts:
            self._counts = counts
            self._send(counts, step)
        if len(so_far) != self._findings:
            self._findings = len(so_far)
            self._send_text(_paragraphs(so_far))

    def write_verdict(self, verdict: Verdict, step: int) -> None:
        self._send_text([closing_lines(verdict, None), *_paragraphs(verdict.findings)])

    def _send(self, scalars: Mapping[str, float], step: int) -> None:
        prefix = self._nickname and f"{self._nickname}/"
        scalars = {prefix + tag: value for tag, value in scalars.items()}
        for known, _, log in self._each() if scalars else ():
            known.send(log, scalars, step)

    def _send_text(self, paragraphs: list[str]) -> None:
        for known, logger, _ in self._each():
            if takes_text(logger) and not known.is_down:
                with known.writing():
                    write_text(logger, self._nickname, "\n\n".join(paragraphs))

    def _each(self) -> Iterator[tuple["_Logger", object, Log]]:
        for index, (logger, log) in enumerate(self._loggers()):
            name = tracker_name(logger)
            yield self._known.setdefault((index, name), _Logger(name)), logger, log


def _paragraphs(findings: Sequence[Finding]) -> list[str]:
    return [f"{finding.severity}: {finding}" for finding in apply_severity(findings, {})]


class _Logger(Failsafe):
    """One logger. A tag that it rejects is spelt plainly, or else left out."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._spellings: dict[str, str | None] = {}
        self._rejected: list[str] = []
        self._failures = 0

    @property
    def is_down(self) -> bool:
        return self._failures > _FAILURES_UNTIL_DOWN

    def send(self, log: Log, scalars: Mapping[str, float], step: int) -> None:
        self._failures += 1
        if self.is_down and self._failures.bit_count() > 1:
            return
        with self.writing():
            spelt = {self._spellings.get(tag, tag): value for tag, value in scalars.items()}
            try:
                log({tag: value for tag, value in spelt.items() if tag is not None}, step)
            except Exception as error:
                if rejected := self._send_singly(log, scalars, step):
                    self._report(f"leaves {rejected[0]!r} out of {self._name}", error)
            self._failures = 0

    def _send_singly(self, log: Log, scalars: Mapping[str, float], step: int) -> list[str]:
        """Returns the tags that have no accepted spelling."""
        # This one holds no name of the user's. If it fails too, the logger is at fault.
        first, *rest = sorted(scalars, key=lambda tag: not tag.endswith("/all"))
        log({first: scalars[first]}, step)
        sent, rejected = {first}, []
        for tag in rest:
            for spelling in dict.fromkeys([tag, _UNUSUAL.sub("_", tag).rstrip("_")]):
                with suppress(Exception):
                    if spelling not in sent:
                        log({spelling: scalars[tag]}, step)
                    sent.add(spelling)
                    self._spellings[tag] = spelling
                    break
            else:
                if tag in self._rejected:  # once may have been the network
                    self._spellings[tag] = None
                rejected.append(tag)
        self._rejected = rejected
        return rejected
