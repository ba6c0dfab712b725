"""Short-lived forward hooks: did a suspect's module run, with gradients on, under what autocast?"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.utils.hooks import RemovableHandle

from ckpt_callbacks._live.shards import is_a
from ckpt_callbacks._rules.evidence import Forward


class _Probe:
    def __init__(self, device_type: str) -> None:
        self._device_type = device_type
        # By train mode, so that a validation pass does not speak for training.
        self.seen = dict.fromkeys((True, False), Forward.NEVER_RAN)
        self.autocast: torch.dtype | None = None

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling() or self.seen[module.training] is Forward.RAN:
            return
        with_gradients = torch.is_grad_enabled()
        self.seen[module.training] = (
            Forward.RAN if with_gradients else Forward.RAN_WITHOUT_GRADIENTS
        )
        if self._device_type and torch.is_autocast_enabled(self._device_type):
            self.autocast = torch.get_autocast_dtype(self._device_type)


def _attach(module: nn.Module, probe: _Probe) -> RemovableHandle:
    """Add a hook that copies, pickles and TorchScript do not see.

    Those read a module's hooks through ``__reduce_ex__`` and ``values``; a call uses ``items``.
    """
    hooks = module._forward_pre_hooks

    def others() -> list[tuple[int, Any]]:
        return [(key, hook) for key, hook in hooks.items() if not isinstance(hook, _Probe)]

    vars(hooks)["__reduce_ex__"] = lambda _: (OrderedDict, (), None, None, iter(others()))
    vars(hooks)["values"] = lambda: [hook for _, hook in others()]
    return module.register_forward_pre_hook(probe)


def _detach(module: nn.Module, handle: RemovableHandle) -> None:
    handle.remove()
    hooks = module._forward_pre_hooks
    if not any(isinstance(hook, _Probe) for _, hook in hooks.items()):
        vars(hooks).clear()


class ForwardWatch:
    def __init__(self, models: Iterable[nn.Module], device_type: str = "") -> None:
        self._models = list(models)
        self._device_type = (
            device_type if device_type and torch.amp.is_autocast_available(device_type) else ""
        )
        self._probes: dict[nn.Module, _Probe] = {}
        self._controls: list[nn.Module] = []
        self._handles: dict[nn.Module, RemovableHandle] = {}

    def follow(self, modules: Iterable[nn.Module], controls: Iterable[nn.Module] = ()) -> None:
        """``controls`` are known to run. If none is seen to, hooks cannot be trusted."""
        self.close()
        if not (modules := list(modules)):
            return
        self._controls = list(controls)
        if any(map(_was_traced, self._controls)):
            return
        untouchable = self._untouchable()
        for module in dict.fromkeys([*modules, *self._controls]):
            if id(module) not in untouchable and not _was_traced(module):
                self._probes[module] = _Probe(self._device_type)
                self._handles[module] = _attach(module, self._probes[module])

    def seen(self, module: nn.Module, in_eval: bool) -> Forward:
        """``in_eval`` is the module's mode when its optimizer steps."""
        if (probe := self._probes.get(module)) is None:
            return Forward.UNKNOWN
        seen = max(probe.seen.values()) if in_eval else probe.seen[True]
        controls = [self._probes[control] for control in self._controls if control in self._probes]
        blind = controls and all(max(c.seen.values()) is Forward.NEVER_RAN for c in controls)
        return Forward.UNKNOWN if blind and seen is Forward.NEVER_RAN else seen

    def autocast(self) -> torch.dtype | None:
        return next((probe.autocast for probe in self._probes.values() if probe.autocast), None)

    def close(self) -> None:
        for module, handle in self._handles.items():
            # Taking a hook out of compiled code recompiles it. Left in, it does nothing there.
            if not _was_traced(module):
                _detach(module, handle)
        self._probes, self._handles = {}, {}

    def _untouchable(self) -> set[int]:
        return {
            id(inner)
            for model in self._models
            for module in model.modules()
            if _resists_hooks(module)
            for inner in module.modules()
        }


def _was_traced(module: nn.Module) -> bool:
    """Dynamo marks the parameters that it meets, which shows a compiled function around a model."""
    return any(hasattr(p, "_dynamo_static_input_type") for p in module._parameters.values())


def _resists_hooks(module: nn.Module) -> bool:
    if is_a(module, "OptimizedModule", "ScriptModule"):
        return True
    if vars(module).get("_compiled_call_impl") or vars(module).get("_compiler_ctx"):
        return True
    # A hook turns off this layer's fused inference path, whose results differ in the last bits.
    return isinstance(module, nn.TransformerEncoderLayer) and not module.training
