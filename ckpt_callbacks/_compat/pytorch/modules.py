"""What a module holds, and forward hooks that leave no mark on it."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor, nn

from ckpt_callbacks._compat.instances import is_a
from ckpt_callbacks._compat.pytorch.tensors import is_flattened


def own_tensors(module: nn.Module) -> Iterator[tuple[str, Tensor, bool]]:
    """Each (attribute, tensor, is_buffer) that the module itself saves, unless FSDP has it."""
    for attribute, parameter in module._parameters.items():
        if parameter is not None and not is_flattened(parameter):
            yield attribute, parameter, False
    for attribute, buffer in module._buffers.items():
        if buffer is not None and attribute not in module._non_persistent_buffers_set:
            yield attribute, buffer, True


def children_of(module: nn.Module) -> Mapping[str, nn.Module | None]:
    """Unlike ``named_children()``, a shared child comes under each of its names."""
    return module._modules


class HiddenHook:
    """A forward pre-hook that copies, pickles and TorchScript do not see.

    Those read a module's hooks through ``__reduce_ex__`` and ``values``; a call uses ``items``.
    """

    def __init__(self, module: nn.Module) -> None:
        hooks = self._hooks = module._forward_pre_hooks

        def others() -> list[tuple[int, Any]]:
            return [(key, hook) for key, hook in hooks.items() if not isinstance(hook, HiddenHook)]

        vars(hooks)["__reduce_ex__"] = lambda _: (OrderedDict, (), None, None, iter(others()))
        vars(hooks)["values"] = lambda: [hook for _, hook in others()]
        self._module, self._handle = module, module.register_forward_pre_hook(self)

    def __call__(self, module: nn.Module, args: Any) -> None:
        raise NotImplementedError

    def remove(self) -> None:
        # Taking a hook out of compiled code recompiles it. Left in, it does nothing there.
        if not was_traced(self._module):
            self._handle.remove()
            if not any(isinstance(hook, HiddenHook) for _, hook in self._hooks.items()):
                vars(self._hooks).clear()


def was_traced(module: nn.Module) -> bool:
    """Dynamo marks the parameters that it meets, which shows a compiled function around a model."""
    return any(hasattr(p, "_dynamo_static_input_type") for p in module._parameters.values())


def resists_hooks(module: nn.Module) -> bool:
    if is_a(module, "OptimizedModule", "ScriptModule"):
        return True
    if vars(module).get("_compiled_call_impl") or vars(module).get("_compiler_ctx"):
        return True
    # A hook turns off this layer's fused inference path, whose results differ in the last bits.
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training
