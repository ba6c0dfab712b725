"""What optimizers and their gradient scalers keep inside, whichever library they are from."""

import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor
from torch._compile import _disable_dynamo
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer

from ckpt_callbacks._compat.instances import live_instances
from ckpt_callbacks._compat.patching import FunctionPatch
from ckpt_callbacks._core.code import callers, frames, place, users_callers

_COMPENSATION_KEYS = ("master", "kahan", "compensation", "shift", "fp32")
_STEP_WRAPPER = Optimizer.profile_hook_step(lambda: None).__code__

# The line that built each, while construction is being watched.
built_at: weakref.WeakKeyDictionary[Optimizer, str] = weakref.WeakKeyDictionary()
_rates_when_built = weakref.WeakKeyDictionary[Optimizer, list[object]]()


def around_construction(listener: Callable[[Optimizer], None]) -> FunctionPatch:
    @_disable_dynamo
    def note(optimizer: Optimizer) -> None:
        outside = (frame for frame in callers() if frame.f_code.co_name != "__init__")
        frame = next((f for f in users_callers() if not _builds(f, optimizer)), None)
        built_at[optimizer] = place(frame or next(outside, None))
        _rates_when_built[optimizer] = [group.get("lr") for group in optimizer.param_groups]
        listener(optimizer)

    def build(init: Callable[..., None], optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        init(optimizer, *args, **kwargs)
        note(optimizer)

    return FunctionPatch(Optimizer, "__init__", build)


def first_rates(optimizer: Optimizer | None) -> list[object] | None:
    """Each group's, if its construction was watched."""
    return None if optimizer is None else _rates_when_built.get(optimizer)


def _builds(frame: Any, optimizer: Optimizer) -> bool:
    """Whether the frame is the ``__init__`` of one of the optimizer's own classes."""
    inits = (vars(cls).get("__init__") for cls in type(optimizer).__mro__)
    return any(getattr(init, "__code__", None) is frame.f_code for init in inits)


def live_optimizers() -> list[Optimizer]:
    """Without wrappers that only borrow the class, and whose steps fire no hook."""
    found = live_instances(Optimizer)
    return [o for o in found if {"_optimizer_step_pre_hooks", "param_groups"} <= vars(o).keys()]


def steps_under_way() -> int:
    """The calls of an optimizer's ``step()`` that this thread is inside."""
    return sum(frame.f_code is _STEP_WRAPPER for frame in frames())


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
    state = state_of(optimizer, parameter)
    return any(word in str(key) for key in state for word in _COMPENSATION_KEYS)


def state_of(optimizer: Optimizer | None, parameter: Tensor) -> Mapping[Any, Any]:
    # Indexing the state would insert an entry that reaches the checkpoint.
    state = getattr(optimizer, "state", {}).get(parameter)
    return state if isinstance(state, Mapping) else {}


def has_state(optimizer: Optimizer | None) -> bool:
    for state in getattr(optimizer, "state", {}).values():  # at each step, so no generator
        if (type(state) is dict or isinstance(state, Mapping)) and state:
            return True
    return False


def adam_moments(
    state: Mapping[Any, Any], settings: Mapping[str, Any]
) -> tuple[Tensor, Tensor, Tensor | float] | None:
    """The two moments and the step, where an optimizer keeps them as Adam does."""
    first, second = state.get("exp_avg"), state.get("exp_avg_sq")
    step = state.get("step", settings.get("step"))
    if not (isinstance(first, Tensor) and isinstance(second, Tensor) and _is_adam(settings)):
        return None
    is_readable = all(each.is_floating_point() and each.itemsize > 1 for each in (first, second))
    is_readable &= first.shape == second.shape
    return (first, second, step) if is_readable and isinstance(step, Tensor | int | float) else None


def hides_state(state: Mapping[Any, Any], settings: Mapping[str, Any]) -> bool:
    """Whether an Adam whose moments cannot be read has them quantised, or keeps them elsewhere."""
    return _is_adam(settings) and (
        not state or "state2" in state or {"exp_avg", "exp_avg_sq"} <= state.keys()
    )


def _is_adam(settings: Mapping[str, Any]) -> bool:
    betas = settings.get("betas")
    is_pair = isinstance(betas, tuple | list) and len(betas) == 2
    return (
        is_pair
        and isinstance(settings.get("eps"), float)
        and all(isinstance(b, int | float) for b in settings["betas"])
    )


def trace_of_gradients(state: Mapping[Any, Any]) -> Tensor | None:
    """State that is all zeros until the tensor has had a gradient."""
    names = "exp_avg", "momentum_buffer", "square_avg", "sum", "variance"
    trace = next((state[name] for name in names if name in state), None)
    return trace if isinstance(trace, Tensor) and trace.is_floating_point() else None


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
