"""Gradient scalers: torch's, and DeepSpeed's."""

from __future__ import annotations

import sys
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler

from ckpt_callbacks._compat.instances import live_instances


def live_scalers() -> list[Any]:
    deepspeed = sys.modules.get("deepspeed.runtime.fp16.loss_scaler")
    found = live_instances(GradScaler, *([deepspeed.DynamicLossScaler] if deepspeed else []))
    return [scaler for scaler in found if getattr(scaler, "_enabled", True)]


def level_before_first_batch(scaler: Any) -> Tensor | float:
    """A scaler that has been used before must not have its old skips counted."""
    if not isinstance(scaler, GradScaler):
        return 1 if scaler.cur_iter <= 1 else scaler_level(scaler)
    skipped_once = scaler.get_scale() == scaler._init_scale * scaler.get_backoff_factor()
    return scaler._init_scale if skipped_once else scaler_level(scaler)


def scaler_level(scaler: Any) -> Tensor | float:
    """A number that falls when a step is skipped, and at no other time."""
    if not isinstance(scaler, GradScaler):  # DeepSpeed starts this at -1
        return -float(scaler.last_overflow_iter)
    return scaler._init_scale if scaler._scale is None else scaler._scale.clone()
