"""Scalars for a framework's loggers."""

import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress

from ckpt_callbacks._core.check import Check
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._errors import Failsafe
from ckpt_callbacks._outputs.device import device_scalars
from ckpt_callbacks._outputs.sinks import Sink
from ckpt_callbacks._outputs.tensorboard import report_scalars

Log = Callable[[dict[str, float], int], object]
# A server that is down may take minutes to say so, so it is tried at doubling intervals.
_FAILURES_UNTIL_DOWN = 3
_UNUSUAL = re.compile(r"[^A-Za-z0-9_./-]+")


class LoggerSink(Sink):
    name = "the loggers"

    def __init__(self, loggers: Callable[[], Iterable[tuple[str, Log]]], prefix: str) -> None:
        self._loggers, self._prefix = loggers, prefix and f"{prefix}/"
        self._known: dict[tuple[int, str], _Logger] = {}

    def write_device(self, report: DeviceReport, step: int, note: str | None) -> None:
        self._send(device_scalars(report), step)

    def write_check(self, check: Check, step: int) -> None:
        self._send(report_scalars(check), step)

    def _send(self, scalars: Mapping[str, float], step: int) -> None:
        scalars = {self._prefix + tag: value for tag, value in scalars.items()}
        for index, (name, log) in enumerate(self._loggers() if scalars else ()):
            self._known.setdefault((index, name), _Logger(name)).send(log, scalars, step)


class _Logger(Failsafe):
    """One logger. A tag that it rejects is spelt plainly, or else left out."""

    def __init__(self, name: str) -> None:
        super().__init__(name)
        self._spellings: dict[str, str | None] = {}
        self._rejected: list[str] = []
        self._failures = 0

    def send(self, log: Log, scalars: Mapping[str, float], step: int) -> None:
        self._failures += 1
        is_down = self._failures > _FAILURES_UNTIL_DOWN
        if is_down and self._failures.bit_count() > 1:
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
