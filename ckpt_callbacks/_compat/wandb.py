"""Fit the monitor's points into a W&B run without costing the user any of theirs.

W&B has one row counter for everything. Two points in one row overwrite each other, and whatever
the user logs to a row that has been passed is dropped. So a point waits until the user's own next
call shows which rows are free, and carries its step as an axis of its own.
"""

from __future__ import annotations

import atexit
import weakref
from collections.abc import Callable
from typing import Any, ClassVar

from ckpt_callbacks._compat.patching import Patch
from ckpt_callbacks._errors import Failsafe

AXIS = "monitor_step"


class WandbRows:
    """Lasts, with its patches, until the W&B run finishes."""

    _by_tracker: ClassVar[weakref.WeakValueDictionary[int, Any]] = weakref.WeakValueDictionary()

    def __init__(self, tracker: Any) -> None:
        self._run, self._log, self._failsafe = tracker.tracker, tracker.log, Failsafe("wandb")
        self._waiting: dict[int, dict[str, float]] = {}  # by step
        self._sections: set[str] = set()
        self._last_row, self._tracker_id = -1, id(tracker)
        self._hears_user = False
        # wandb.finish() goes around the tracker. A tracker of the user's own may show no run.
        owner = self._run if hasattr(self._run, "finish") else tracker
        self._patches = Patch(tracker, "log", self._users_log), Patch(owner, "finish", self._finish)
        self._by_tracker[id(tracker)] = self
        atexit.register(self._empty)  # it runs before W&B's own, which came earlier

    @classmethod
    def of(cls, tracker: Any) -> WandbRows:
        return cls._by_tracker.get(id(tracker)) or cls(tracker)

    @property
    def _row(self) -> int:
        return int(getattr(self._run, "step", 0))

    def log_at(self, scalars: dict[str, float], step: int) -> None:
        """For a step that is the user's own number for the row."""
        self._log(scalars, step=step, commit=False)

    def log(self, scalars: dict[str, float], step: int) -> None:
        self._waiting.setdefault(step, {}).update(scalars)
        if not self._hears_user and self._row:  # they call wandb.log() directly
            self._send(last_free_row=self._row)

    def _users_log(self, log: Any, values: Any, step: int | None = None, **kwargs: Any) -> Any:
        self._hears_user = True
        with self._failsafe.writing():
            self._send(last_free_row=step)
        return log(values, step=step, **kwargs)

    def _finish(self, finish: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        atexit.unregister(self._empty)
        self._empty()
        del self._by_tracker[self._tracker_id]
        for patch in self._patches:
            patch.undo()
        finish(*args, **kwargs)

    def _empty(self) -> None:
        with self._failsafe.writing():
            self._send(last_free_row=None)

    def _send(self, last_free_row: int | None) -> None:
        """With None, the user leaves the counting to W&B, and every row to come is free."""
        for step in list(self._waiting):
            row = max(self._row, self._last_row + 1)
            if last_free_row is not None:
                row = max(row, min(step, last_free_row))
                if row > last_free_row:
                    return
            scalars, self._last_row = self._waiting.pop(step), row
            for section in {tag.partition("/")[0] for tag in scalars} - self._sections:
                if hasattr(self._run, "define_metric"):
                    self._run.define_metric(f"{section}/*", step_metric=AXIS)
                self._sections.add(section)
            self._log(scalars | {AXIS: step}, step=row, commit=False)
