"""What every framework's ``ParamUpdateMonitor`` has in common."""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Mapping
from types import TracebackType
from typing import TYPE_CHECKING, Any, NoReturn

import torch

from ckpt_callbacks._device import DeviceReport
from ckpt_callbacks._errors import ParamUpdateWarning
from ckpt_callbacks._live.clock import Batch
from ckpt_callbacks._live.host import Host
from ckpt_callbacks._live.monitor import Monitor
from ckpt_callbacks._live.options import Configured, Folder
from ckpt_callbacks._live.publisher import Results
from ckpt_callbacks._live.state import State, read_state
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._rules.finding import Finding

if TYPE_CHECKING:
    from typing_extensions import Self

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# More optimizer steps than one batch plausibly holds.
_STEPS_UNTIL_FORGOTTEN = 100


def wrong_import(framework: str) -> NoReturn:
    raise TypeError(
        f"This ParamUpdateMonitor is not the one for the {framework} Trainer. Use:\n"
        f"    from ckpt_callbacks.{framework.lower()} import ParamUpdateMonitor"
    )


class Adapter(Configured):
    _monitor: Monitor | None = None
    _results = Results()  # each run gets its own

    @property
    def findings(self) -> list[Finding]:
        """Everything found so far."""
        return list(self._results.findings)

    @property
    def report(self) -> Report | None:
        """The latest report, or None before the first check."""
        return self._results.report

    @property
    def device_report(self) -> DeviceReport | None:
        """The result of the start-up check, or None when it has not run."""
        return self._results.device_report

    def _start(self, host: Host, state: State | None = None) -> Monitor:
        self._abort()
        self._results = Results()
        self._monitor = Monitor(host, self._options, self._results)
        self._monitor.start(state)
        return self._monitor

    def _abort(self) -> None:
        if self._monitor is not None:
            self._monitor.abort()

    def __getstate__(self) -> dict[str, Any]:
        # Hooks, writers and snapshots belong to this process.
        return {**vars(self), "_monitor": None}

    # The first hook that each Trainer calls. The adapter for that Trainer overrides it.
    def setup(self, *args: Any, **kwargs: Any) -> None:
        wrong_import("Lightning")

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        wrong_import("transformers")


class LoopAdapter(Adapter):
    """For loops that the user writes, and that call ``step()`` themselves."""

    _steps_unseen: int | None = 0  # None once step() has been called

    def step(self, step: int | None = None) -> None:
        """Call once per batch, after the optimizer. ``step`` is your own number for the plots."""
        if (monitor := self._monitor) is None:
            return
        if self._steps_unseen is not None:
            self._steps_unseen = monitor.clock.on_step_without_batch = None
        monitor.on_batch(self._batch(), None if step is None else operator.index(step))

    def check_save(self, path: Folder) -> None:
        """Check that a checkpoint just saved holds what has learned. It works after close() too."""
        if self._monitor is not None:
            self._monitor.check_save(os.fspath(path))

    def close(self) -> None:
        """Run the last check, remove every hook and flush the logs."""
        if self._monitor is None:
            return
        if sys.exc_info()[1] is not None:  # from a `finally` block: let the user's error through
            self._abort()
        elif self._steps_unseen:
            self._abort()
            if self._steps_unseen < _STEPS_UNTIL_FORGOTTEN:
                self._steps_unseen = None
                _warn_forgotten()
        else:
            self._monitor.close()

    def state_dict(self) -> dict[str, Any]:
        """The step count and the findings, as primitives to save with a checkpoint."""
        return (self._monitor.state() if self._monitor else State(findings=self.findings)).to_dict()

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        if self._monitor is not None:
            self._monitor.restore(read_state(state_dict))

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _start_loop(self, host: Host) -> None:
        self._start(host).clock.on_step_without_batch = self._count_unseen_step

    def _batch(self) -> Batch:
        return Batch.UNKNOWN

    def _count_unseen_step(self) -> None:
        if self._steps_unseen is not None:
            self._steps_unseen += 1
            if self._steps_unseen == _STEPS_UNTIL_FORGOTTEN:
                _warn_forgotten()


def _warn_forgotten() -> None:
    message = "The optimizer steps, but monitor.step() is never called, so nothing is checked."
    warnings.warn(f"{message} Call it once per batch.", ParamUpdateWarning, stacklevel=3)
