"""What every framework's ``ParamUpdateMonitor`` has in common."""

from __future__ import annotations

import operator
import os
import sys
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import TYPE_CHECKING, Any

import torch

from ckpt_callbacks._checkpoints.layout import is_weights_name
from ckpt_callbacks._checkpoints.links import can_link
from ckpt_callbacks._checkpoints.paths import as_text
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._errors import ParamUpdateWarning
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._live.misuse import NotForFabric, NotForLightning, NotForTransformers
from ckpt_callbacks._live.monitor import Monitor
from ckpt_callbacks._live.options import Configured, Folder
from ckpt_callbacks._live.publisher import Results
from ckpt_callbacks._live.saves.saves import watches_saves
from ckpt_callbacks._live.state import SavedState, read_state
from ckpt_callbacks._live.steps.counter import BatchOutcome
from ckpt_callbacks._live.steps.hooks import uncompiled
from ckpt_callbacks._outputs.report import Report

if TYPE_CHECKING:
    from typing_extensions import Self

AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# More steps of one optimizer than a batch plausibly holds.
_STEPS_UNTIL_FORGOTTEN = 20
_FORGOTTEN = (
    "The optimizer steps, but monitor.step() is not called, so nothing is checked. "
    "Call it once per batch."
)


class Adapter(Configured, NotForFabric):
    _monitor: Monitor | None = None  # kept after the run, to check the saves that follow it
    _is_running = False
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

    def check_save(self, path: Folder) -> None:
        """Check that a checkpoint just saved holds what has learned, during the run or after it."""
        if self._monitor is None:
            raise RuntimeError(
                "check_save() needs a monitor that has watched a run in this process"
            )
        self._monitor.check_save(as_text(path))

    def _require_saves(self, framework_saves: bool) -> None:
        options = self._options
        if options.source == "checkpoints" and not (framework_saves or options.checkpoint_dir):
            raise ValueError(
                'source="checkpoints" has nothing to compare: the Trainer saves no checkpoints. '
                "Turn them on, or pass checkpoint_dir if you save them yourself."
            )

    def _start(self, framework: Framework, state: SavedState | None = None) -> Monitor:
        if self._options.source == "checkpoints" and not watches_saves(framework, self._options):
            raise ValueError(
                'source="checkpoints" needs checkpoint_dir: the folder that you save to'
            )
        self._abort()
        self._results = Results()
        self._monitor, self._is_running = Monitor(framework, self._options, self._results), True
        self._monitor.start(framework, state)
        return self._monitor

    def _before_save(self, path: object, *, collective: bool, rotates: bool = False) -> None:
        """``collective`` says that every rank is known to make this call."""
        if self._monitor is not None:
            replaces = rotates or (not self._is_running and _holds_a_save(path))
            self._monitor.before_save(replaces=replaces, collective=collective)

    def _announce_save(self, path: Folder) -> None:
        if self._monitor is not None:
            self._monitor.on_save(as_text(path))

    def _after_save(self, *, at_once: bool = False) -> None:
        # While the run goes on, its next batch collects the save, and any written beside it.
        if self._monitor is not None and (at_once or not self._is_running):
            self._monitor.collect_saves()

    def _cannot_keep(self, path: Folder) -> bool:
        """Whether a save must be compared before the framework deletes the one before it."""
        return self._options.source == "checkpoints" and not can_link(path)

    def _close(self) -> None:
        if self._monitor is not None and self._is_running:
            self._is_running = False
            self._monitor.close()

    def _abort(self) -> None:
        if self._monitor is not None and self._is_running:
            self._is_running = False
            self._monitor.abort()

    def __getstate__(self) -> dict[str, Any]:
        # Hooks, writers and snapshots belong to this process.
        return {**vars(self), "_monitor": None}


def _holds_a_save(path: object) -> bool:
    if not isinstance(path, str | os.PathLike):  # such as an open file
        return False
    return Path(path).is_file() or any(is_weights_name(each.name) for each in Path(path).glob("*"))


class LoopAdapter(Adapter, NotForLightning, NotForTransformers):
    """For loops that the user writes, and that call ``step()`` themselves."""

    _is_clocked = _has_warned = False
    _steps_unseen = 0  # before the first step()
    _outer_error_id = id(None)

    @uncompiled
    def step(self, step: int | None = None) -> None:
        """Call once per batch, after the optimizer. ``step`` is your own number for the plots."""
        if (monitor := self._monitor) is None:
            return
        if not self._is_clocked:
            self._is_clocked, monitor.counter.on_step_without_batch = True, None
        monitor.on_batch(self._batch(), None if step is None else operator.index(step))

    def close(self) -> None:
        """Run the last check, remove every hook and flush the logs."""
        if id(sys.exc_info()[1]) not in (id(None), self._outer_error_id):
            self._abort()  # from a `finally` block: let the user's error through
        elif self._is_clocked or not self._steps_unseen:
            self._close()
        elif self._is_running:
            self._abort()
            self._warn_forgotten()

    def state_dict(self) -> dict[str, Any]:
        """The step count and the findings, as primitives to save with a checkpoint."""
        return (
            self._monitor.state() if self._monitor else SavedState(findings=self.findings)
        ).to_dict()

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
        if error is not None:
            self._abort()
        self.close()

    def _start_loop(self, framework: Framework) -> None:
        self._outer_error_id = id(sys.exc_info()[1])  # a retry may train inside an `except` block
        self._start(framework).counter.on_step_without_batch = self._count_unseen_step

    def _batch(self) -> BatchOutcome:
        return BatchOutcome.UNKNOWN

    def _count_unseen_step(self) -> None:
        self._steps_unseen += 1
        rounds, rest = divmod(self._steps_unseen, _STEPS_UNTIL_FORGOTTEN)
        if (
            not rest
            and self._monitor is not None
            and rounds >= len(self._monitor.counter.optimizers)
        ):
            self._warn_forgotten()

    def _warn_forgotten(self) -> None:
        if not self._has_warned:
            # As an error, this is lost inside an optimizer hook. Then close() raises it again.
            warnings.warn(_FORGOTTEN, ParamUpdateWarning, stacklevel=3)
            self._has_warned = True
