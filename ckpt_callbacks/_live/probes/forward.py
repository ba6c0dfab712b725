"""Short-lived forward hooks: did a suspect's module run, with gradients on, under what autocast?"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ckpt_callbacks._compat.pytorch.modules import HiddenHook, resists_hooks, was_traced
from ckpt_callbacks._rules.evidence import Forward


class _ForwardHook(HiddenHook):
    def __init__(self, module: nn.Module, device_type: str) -> None:
        super().__init__(module)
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


class ForwardHooks:
    def __init__(self, models: Iterable[nn.Module], device_type: str = "") -> None:
        self._models = list(models)
        self._device_type = (
            device_type if device_type and torch.amp.is_autocast_available(device_type) else ""
        )
        self._hooks: dict[nn.Module, _ForwardHook] = {}
        self._controls: list[nn.Module] = []

    def follow(self, modules: Iterable[nn.Module], controls: Iterable[nn.Module] = ()) -> None:
        """``controls`` are known to run. If none is seen to, hooks cannot be trusted."""
        self.close()
        if not (modules := list(modules)):
            return
        self._controls = list(controls)
        if any(map(was_traced, self._controls)):
            return
        untouchable = self._untouchable()
        for module in dict.fromkeys([*modules, *self._controls]):
            if id(module) not in untouchable and not was_traced(module):
                self._hooks[module] = _ForwardHook(module, self._device_type)

    def seen(self, module: nn.Module, in_eval: bool) -> Forward:
        """``in_eval`` is the module's mode when its optimizer steps."""
        if (hook := self._hooks.get(module)) is None:
            return Forward.UNKNOWN
        seen = max(hook.seen.values()) if in_eval else hook.seen[True]
        controls = [self._hooks[control] for control in self._controls if control in self._hooks]
        blind = controls and all(max(c.seen.values()) is Forward.NEVER_RAN for c in controls)
        return Forward.UNKNOWN if blind and seen is Forward.NEVER_RAN else seen

    def autocast(self) -> torch.dtype | None:
        return next((hook.autocast for hook in self._hooks.values() if hook.autocast), None)

    def close(self) -> None:
        while self._hooks:
            self._hooks.popitem()[1].remove()

    def _untouchable(self) -> set[int]:
        return {
            id(inner)
            for model in self._models
            for module in model.modules()
            if resists_hooks(module)
            for inner in module.modules()
        }
