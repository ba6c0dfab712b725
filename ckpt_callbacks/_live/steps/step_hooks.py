"""One process-wide pair of optimizer hooks, shared by all monitors.

Hooks on every optimizer, rather than on those that the user named, also see one that is rebuilt
mid-run or hidden in a wrapper. They leave nothing on the optimizer to be pickled.
"""

from __future__ import annotations

import weakref
from typing import Any, Protocol

from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.hooks import RemovableHandle

from ckpt_callbacks._live.steps.hooks import is_capturing, uncompiled


class HookListener(Protocol):
    def fail(self, error: Exception) -> None: ...

    def before_step(self, optimizer: Optimizer, has_closure: bool) -> None: ...

    def after_step(self, optimizer: Optimizer) -> None: ...


# Weak, so that a monitor that is dropped without close() can be collected.
_listeners: list[weakref.ref[HookListener]] = []
_handles: list[RemovableHandle] = []


def subscribe(listener: HookListener) -> None:
    _listeners[:] = [*(ref for ref in _listeners if ref() is not None), weakref.ref(listener)]
    if not _handles:
        _handles.append(register_optimizer_step_pre_hook(_before))
        _handles.append(register_optimizer_step_post_hook(_after))


def unsubscribe(listener: HookListener) -> None:
    _listeners[:] = [ref for ref in _listeners if ref() not in (None, listener)]
    while _handles and not _listeners:
        _handles.pop().remove()


@uncompiled
def _before(optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    has_closure = callable(args[1] if len(args) > 1 else kwargs.get("closure"))
    for ref in () if is_capturing() else _listeners:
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
