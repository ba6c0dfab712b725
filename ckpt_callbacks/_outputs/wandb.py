"""Fit the monitor's points into a W&B run without costing the user any of theirs.

W&B has one row counter for everything. Two points in one row overwrite each other, and whatever
the user logs to a row that has been passed is dropped. So a point waits until the user's own next
call shows which rows are free, and carries its step as an axis of its own.
"""

from __future__ import annotations

import atexit
from collections.abc import Callable
from functools import partial
from typing import Any

from ckpt_callbacks._outputs.sinks import Sink

AXIS = "monitor_step"


class WandbRows:
    def __init__(self, tracker: Any) -> None:
        self._run, self._log, self._sink = tracker.tracker, tracker.log, Sink("wandb")
        self._waiting: dict[int, dict[str, float]] = {}  # by step
        self._sections: set[str] = set()
        self._last_row = -1
        self._hears_user = False
        tracker.log = self._users_log
        # wandb.finish() goes around the tracker. A tracker of the user's own may show no run.
        owner = self._run if hasattr(self._run, "finish") else tracker
        owner.finish = partial(self._finish, owner.finish)
        atexit.register(self._empty)  # it runs before W&B's own, which came earlier

    @classmethod
    def of(cls, tracker: Any) -> WandbRows:
        rows = getattr(tracker.log, "__self__", None)
        return rows if isinstance(rows, cls) else cls(tracker)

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

    def _users_log(self, values: Any, step: int | None = None, **kwargs: Any) -> Any:
        self._hears_user = True
        with self._sink.writing():
            self._send(last_free_row=step)
        return self._log(values, step=step, **kwargs)

    def _finish(self, finish: Callable[..., None], *args: Any, **kwargs: Any) -> None:
        atexit.unregister(self._empty)
        self._empty()
        finish(*args, **kwargs)

    def _empty(self) -> None:
        with self._sink.writing():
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
