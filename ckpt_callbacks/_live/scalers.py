"""Count a gradient scaler's skips so that every rank counts the same.

A rank's gradients show only its own overflows, and ranks whose step counts differ never meet
again. The scaler has heard from all of them, so it is asked instead.
"""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ckpt_callbacks._live.instances import live_instances
from ckpt_callbacks._live.scalars import to_floats


class ScalerWatch:
    """Stands in for ``SkipDetector`` between ranks. It too waits only when a step is overdue."""

    def __init__(self) -> None:
        self._levels: dict[Any, Tensor | float] | None = None
        self._gap = self._usual_gap = 0

    def watch_all(self) -> None:
        """Nothing to hook. Scalers are found after the first batch, when they surely exist."""

    def after_step(self) -> int:
        self._levels = {scaler: _level(scaler) for scaler in self._known_levels()}
        self._usual_gap, self._gap = max(self._usual_gap, self._gap), 0
        return 0

    def after_no_step(self) -> int:
        before = self._known_levels()
        self._gap += 1
        if not before or self._gap <= self._usual_gap:
            return 0
        now = self._levels = {scaler: _level(scaler) for scaler in before}
        levels = to_floats([*before.values(), *now.values()])
        if not any(new < old for old, new in zip(levels, levels[len(before) :], strict=False)):
            return 0
        self._gap = 0
        return 1

    def close(self) -> None:
        self._levels = {}

    def _known_levels(self) -> dict[Any, Tensor | float]:
        if self._levels is None:
            self._levels = {scaler: _level_before_first_batch(scaler) for scaler in _scalers()}
        return self._levels


def _scalers() -> list[Any]:
    deepspeed = sys.modules.get("deepspeed.runtime.fp16.loss_scaler")
    found = live_instances(GradScaler, *([deepspeed.DynamicLossScaler] if deepspeed else []))
    return [scaler for scaler in found if getattr(scaler, "_enabled", True)]


def _level_before_first_batch(scaler: Any) -> Tensor | float:
    """A scaler that has been used before must not have its old skips counted."""
    if not isinstance(scaler, GradScaler):
        return 1 if scaler.cur_iter <= 1 else _level(scaler)
    skipped_once = scaler.get_scale() == scaler._init_scale * scaler.get_backoff_factor()
    return scaler._init_scale if skipped_once else _level(scaler)


def _level(scaler: Any) -> Tensor | float:
    """A number that falls when a step is skipped, and at no other time."""
    if not isinstance(scaler, GradScaler):  # DeepSpeed starts this at -1
        return -float(scaler.last_overflow_iter)
    return scaler._init_scale if scaler._scale is None else scaler._scale.clone()
