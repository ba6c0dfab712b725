"""Gradient hooks that keep nothing alive, and that neither a compiler nor a CUDA graph records."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle, unserializable_hook

_Function = TypeVar("_Function", bound=Callable[..., Any])


def uncompiled(function: _Function) -> _Function:
    """For what compiled code may call. Traced, it would recompile as our state changes."""
    return cast(_Function, torch.compiler.disable(function))


def is_capturing() -> bool:
    """While a CUDA graph is captured, a read-back is an error and other work would be replayed."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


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
