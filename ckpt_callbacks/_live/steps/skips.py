"""Tell a step that a gradient scaler skipped from a batch that only accumulated.

Neither fires an optimizer hook. The device is read only when a step is overdue, so a healthy run
never waits for it.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt_callbacks._compat.optimizers import level_before_first_batch, live_scalers, scaler_level
from ckpt_callbacks._compat.torch_tensors import local_part
from ckpt_callbacks._diff.scalars import largest_magnitudes, to_floats
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.steps.hooks import TensorHooks

_SENTINEL_VALUES = 1 << 14
# Without a skip for this many overdue batches, no scaler is at work.
_MOST_LOOKS = 1024


class SkipDetector:
    """A skip is a gradient that was not finite and has since been cleared.

    That needs no scaler at hand, so it also sees a loop that skips steps by itself.
    """

    def __init__(self, index: ModelIndex) -> None:
        self._index = index
        self._hooks, self._clearing_hook = TensorHooks(), TensorHooks()
        self._arrivals: dict[Tensor, Tensor] = {}  # in this batch: each gradient's sum
        self._watching_all = False
        self._gap = self._usual_gap = 0
        self._poisoned = False
        self._before_backward: Tensor | float | None = None

    def watch_all(self) -> None:
        self._hook(self._parameters(), watching_all=True)

    def after_step(self) -> int:
        """Call after a batch that stepped. Returns the skips that only now became visible."""
        skips = self._cleared_since_last_batch() if self._poisoned else 0
        if self._watching_all:
            self._keep_one_sentinel()
        if not skips:
            self._usual_gap = max(self._usual_gap, self._gap)
        self._gap = 0
        self._arrivals.clear()
        return skips

    def after_no_step(self) -> int:
        """Call after a batch that did not step. Returns how many steps were skipped."""
        self._gap += 1
        skips = self._look() if self._usual_gap < self._gap <= _MOST_LOOKS else 0
        self._arrivals.clear()
        if self._gap == _MOST_LOOKS:
            self.close()
        return skips

    def close(self) -> None:
        self._hook([], watching_all=False)
        self._cleared_since_last_batch()

    def _parameters(self) -> list[Tensor]:
        trainable = (parameter for parameter in self._index.parameters() if parameter.requires_grad)
        return [parameter for parameter in trainable if not nn.parameter.is_lazy(parameter)]

    def _look(self) -> int:
        was_poisoned = self._poisoned
        if skips := self._cleared_since_last_batch():
            self._gap = 1  # this batch began the next step
        holders = {p: local_part(p.grad) for p in self._parameters() if p.grad is not None}
        sizes = to_floats(largest_magnitudes(list(holders.values())))
        overflowed = any(map(math.isinf, to_floats(list(self._arrivals.values()))))
        if poisoned := [p for p, size in zip(holders, sizes, strict=True) if math.isinf(size)]:
            self._watch_for_clearing(poisoned[0])
        elif overflowed or (was_poisoned and not skips):
            skips, self._gap = skips + 1, 0
        if not self._watching_all and (skips or poisoned or not any(sizes)):
            self.watch_all()
        return skips

    def _watch_for_clearing(self, parameter: Tensor) -> None:
        """Loops that call zero_grad() first clear a skipped gradient in the next batch."""

        def before_accumulating(_: Tensor) -> None:
            if self._before_backward is None:
                held = parameter.grad
                self._before_backward = (
                    0.0 if held is None else largest_magnitudes([local_part(held)])[0]
                )

        self._clearing_hook.add(parameter.register_hook, before_accumulating)
        self._poisoned = True

    def _cleared_since_last_batch(self) -> int:
        seen, self._before_backward = self._before_backward, None
        self._clearing_hook.clear()
        self._poisoned = False
        return int(seen is not None and math.isfinite(to_floats([seen])[0]))

    def _keep_one_sentinel(self) -> None:
        # An overflow spreads towards the input, where backward arrives last.
        arrived = [parameter for parameter in reversed(self._arrivals) if parameter.requires_grad]
        small = [parameter for parameter in arrived if parameter.numel() <= _SENTINEL_VALUES]
        self._hook(small[:1] or sorted(arrived, key=Tensor.numel)[:1], watching_all=False)

    def _hook(self, parameters: Sequence[Tensor], watching_all: bool) -> None:
        self._hooks.clear()
        for parameter in parameters:
            self._hooks.add(parameter.register_post_accumulate_grad_hook, self._arrived)
        self._watching_all = watching_all

    def _arrived(self, parameter: Tensor) -> None:
        if (gradient := parameter.grad) is not None:
            values = local_part(gradient).data
            # A sum in half precision would overflow on finite values.
            wide = torch.float32 if values.itemsize < 4 else None
            self._arrivals[parameter] = values.sum(dtype=wide).real


class ScalerSkipDetector:
    """Asks the scalers instead, so that every rank counts the same.

    A rank's gradients show only its own overflows, and ranks whose counts differ never meet again.
    """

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
