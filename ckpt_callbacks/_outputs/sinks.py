"""What a sink is: a place that a run's checks go to."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any

from ckpt_callbacks._core.check import Check, read_only
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._errors import warn
from ckpt_callbacks._record.verdict import Verdict

LOG_FOLDER = "TensorBoard's folder"


class Sink:
    """Takes results on the main rank, and judges nothing. ``step`` is the one to plot against."""

    name: str  # in the warning when it fails

    def write_device(self, report: DeviceReport, step: int, note: str | None) -> None:
        """Once, after the first batch. ``note`` says how the ranks differ."""

    def write_check(self, check: Check, step: int) -> None:
        """Each logged check, and one that stops the run."""

    def write_findings(self, so_far: Sequence[Finding], step: int) -> None:
        """After each of the above, and whenever there are new findings."""

    def write_verdict(self, verdict: Verdict, step: int) -> None:
        """Once, unless an exception of the user's ends the run."""


class CallbackSink(Sink):
    name = "on_check"

    def __init__(self, callback: Callable[[Any], object] | None) -> None:
        self._callback = callback
        self._last: tuple[int | None, ...] = ()

    def write_check(self, check: Check, step: int) -> None:
        # close() after an error checks the same steps again.
        earlier, self._last = self._last, (check.step_before, check.step)
        try:
            if self._callback is not None and earlier != self._last:
                self._callback(read_only(check))
        except Exception:
            self._callback = None
            failure = traceback.format_exc().rstrip()
            warn(f"on_check raised, and is dropped; the checks go on.\n{failure}")
