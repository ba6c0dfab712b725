"""What optimizers and their gradient scalers keep inside, whichever library they are from."""

import sys
from typing import Any

from torch import Tensor
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ckpt_callbacks._compat.instances import live_instances

_COMPENSATION_KEYS = ("master", "kahan", "compensation", "shift", "fp32")


def innermost(optimizer: Any) -> Optimizer:
    """The torch optimizer inside the wrappers of Accelerate, Lightning, Fabric and DeepSpeed."""
    while True:
        inner = getattr(optimizer, "optimizer", None)
        if inner is optimizer or not hasattr(inner, "param_groups"):
            break
        optimizer = inner
    if not hasattr(optimizer, "param_groups"):
        raise TypeError(f"optimizer must be a torch optimizer, not {type(optimizer).__name__}")
    return optimizer  # type: ignore[no-any-return]


def offloaded_copies(optimizer: Optimizer | None) -> dict[int, Tensor]:
    """The copies that an offloading optimizer steps, by the id of the model's tensor."""
    return {
        id(original): copy
        for table in getattr(optimizer, "__dict__", {}).values()
        if isinstance(table, dict) and isinstance(next(iter(table.values()), None), Tensor)
        for original, copy in table.items()
        if isinstance(original, Tensor)
    }


def compensates(optimizer: Optimizer | None, parameter: Tensor) -> bool:
    """Whether it keeps the bits that a half-precision weight cannot hold."""
    # Indexing the state would insert an entry that reaches the checkpoint.
    state = getattr(optimizer, "state", {}).get(parameter, ())
    return any(word in str(key) for key in state for word in _COMPENSATION_KEYS)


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
