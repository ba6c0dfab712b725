"""Count a gradient scaler's skips so that every rank counts the same.

A rank's gradients show only its own overflows, and ranks whose step counts differ never meet
again. The scaler has heard from all of them, so it is asked instead.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor

from ckpt_callbacks._compat.pytorch.scalers import (
    level_before_first_batch,
    live_scalers,
    scaler_level,
)
from ckpt_callbacks._diff.scalars import to_floats


class ScalerSkipDetector:
    """Stands in for ``SkipDetector`` between ranks. It too waits only when a step is overdue."""

    def __init__(self) -> None:
        self._levels: dict[Any, Tensor | float] | None = None
        self._gap = self._usual_gap = 0

    def watch_all(self) -> None:
        """Nothing to hook. Scalers are found after the first batch, when they surely exist."""

    def after_step(self) -> int:
        self._levels = {scaler: scaler_level(scaler) for scaler in self._known_levels()}
        self._usual_gap, self._gap = max(self._usual_gap, self._gap), 0
        return 0

    def after_no_step(self) -> int:
        before = self._known_levels()
        self._gap += 1
        if not before or self._gap <= self._usual_gap:
            return 0
        now = self._levels = {scaler: scaler_level(scaler) for scaler in before}
        levels = to_floats([*before.values(), *now.values()])
        if not any(new < old for old, new in zip(levels, levels[len(before) :], strict=False)):
            return 0
        self._gap = 0
        return 1

    def close(self) -> None:
        self._levels = {}

    def _known_levels(self) -> dict[Any, Tensor | float]:
        if self._levels is None:
            self._levels = {scaler: level_before_first_batch(scaler) for scaler in live_scalers()}
        return self._levels
