"""Places that results go to. One that fails loses its own output and nothing else."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import ParamUpdateWarning, warn

Log = Callable[[dict[str, float], int], object]

# A server that is down may take minutes to say so, so it is tried at doubling intervals.
_FAILURES_UNTIL_DOWN = 3
_UNUSUAL = re.compile(r"[^A-Za-z0-9_./-]+")


def _warn(text: str) -> None:
    warn(f"ParamUpdateMonitor {text}")


class Sink:
    def __init__(self, name: str, warn: Callable[[str], None] = _warn) -> None:
        self._name, self._warn = name, warn
        self._has_warned = False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A failure is reported once. The next write is tried, since a full disk may clear."""
        try:
            yield
        except ParamUpdateWarning:  # one of ours, which the user has made an error
            raise
        except Exception as error:
            self._report(f"cannot write to {self._name}", error)

    def _report(self, what: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(printable(f"{what}; the checks go on. {type(error).__name__}: {error}"))


class LoggerSink(Sink):
    """A framework's logger. A tag that it rejects is spelt plainly, or else left out."""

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
