"""What other libraries' optimizers keep inside."""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.optim import Optimizer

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
