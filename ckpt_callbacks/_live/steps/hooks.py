"""Hooks on gradients and optimizers. They keep nothing alive, and no compiler records them."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Protocol, TypeVar, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle, unserializable_hook

from ckpt_callbacks._compat.torch_tensors import is_transforming

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """For what compiled code may call. Traced, it would recompile as our state changes."""
    return cast(_Function, torch.compiler.disable(function))


def is_capturing() -> bool:
    """While a CUDA graph is captured, a read-back is an error and other work would be replayed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def is_recording() -> bool:
    """Whether a forward hook's arithmetic would end up in the user's graph or transform."""
    return is_transforming() or is_capturing()


class TensorHooks:
    """The garbage collector cannot see through a tensor's hooks, so these refer to nothing."""

    def __init__(self) -> None:
        self._handles: list[RemovableHandle] = []
        self._methods = _Methods()
        weakref.finalize(self, _remove, self._handles)

    def add(self, register: Callable[..., RemovableHandle], hook: Callable[[Tensor], None]) -> None:
        """``register`` is one of a tensor's methods for registering hooks."""
        self._methods.append(hook)
        call = partial(_call, weakref.ref(self._methods), len(self._methods) - 1)
        self._handles.append(register(unserializable_hook(call)))

    def clear(self) -> None:
        _remove(self._handles)
        self._methods = _Methods()


class _Methods(list[Callable[[Tensor], None]]):
    """A list to which there can be a weak reference."""


@uncompiled
def _call(methods: weakref.ref[Any], index: int, tensor: Tensor) -> None:
    if (alive := methods()) is not None and not is_capturing():
        alive[index](tensor)


def _remove(handles: list[RemovableHandle]) -> None:
    while handles:
        handles.pop().remove()


class HookListener(Protocol):
    def fail(self, error: Exception) -> None: ...
    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


class Driver(Protocol):
    """Calls monitors where a script does not. It hears of a step first and last, and may raise."""

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...
    def after_step(self, optimizer: Optimizer) -> None: ...


_drivers: list[Driver] = []
# Weak, so that a monitor that is dropped without close() can be collected.
_listeners: list[weakref.ref[HookListener]] = []
_handles: list[RemovableHandle] = []


def subscribe(listener: HookListener) -> None:
    """To one process-wide pair of optimizer hooks.

    These also see an optimizer that is rebuilt mid-run or hidden in a wrapper, and leave nothing
    on it to be pickled.
    """
    _listeners[:] = [*(ref for ref in _listeners if ref() is not None), weakref.ref(listener)]
    _register_as_needed()


def unsubscribe(listener: HookListener) -> None:
    _listeners[:] = [ref for ref in _listeners if ref() not in (None, listener)]
    _register_as_needed()


def drive(driver: Driver | None) -> None:
    _drivers[:] = filter(None, [driver])
    _register_as_needed()


def _register_as_needed() -> None:
    if not (_listeners or _drivers):
        _remove(_handles)
    elif not _handles:
        _handles.append(register_optimizer_step_pre_hook(_before))
        _handles.append(register_optimizer_step_post_hook(_after))


@uncompiled
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
    if is_capturing():
        return
    for driver in _drivers:
        driver.before_step(optimizer, has_closure)
    for ref in _listeners:
        if (listener := ref()) is not None:
            try:
                listener.before_step(optimizer, has_closure)
            except Exception as error:
                listener.fail(error)


@uncompiled
def _after(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    for ref in _listeners:
        if (listener := ref()) is not None:
            try:
                listener.after_step(optimizer)
            except Exception as error:
                listener.fail(error)
    for driver in _drivers:
        if not is_capturing():
            driver.after_step(optimizer)
