"""Short-lived forward hooks: did a suspect's module run, with gradients on, under what autocast?"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ckpt_callbacks._compat.torch_modules import HiddenHook, resists_hooks, was_traced
from ckpt_callbacks._core.readings import Forward, ForwardReading, GradientReading
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence, Tensors, names_of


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
    """Hooks on a few modules, until the next ``follow()``."""

    def __init__(self, index: ModelIndex, device_type: str = "") -> None:
        self._index = index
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
        resisting = filter(resists_hooks, self._index.modules())
        untouchable = {id(inner) for module in resisting for inner in module.modules()}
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


class ForwardProbe(Probe):
    tensor_readings = (ForwardReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._hooks, self._has_started = ForwardHooks(run.index), False

    def read(self, occasion: Occasion) -> Found:
        for entry in self.watched.entries:
            in_eval = occasion.readings[entry][GradientReading].in_eval
            if seen := self._hooks.seen(entry.module, in_eval):
                yield entry, ForwardReading(seen)

    def follow(self, evidence: RunEvidence, suspects: Tensors) -> None:
        if self._has_started:  # at the start every tensor is a suspect
            unreached = (t for t in suspects if t.gradient in (Gradient.NONE, Gradient.UNSURE))
            modules = self._modules(t for t in unreached if t.forward is not Forward.RAN)
            running = (t for t in evidence.trainable if modules and t.gradient is Gradient.PRESENT)
            controls = self._modules(running)
            self._hooks.follow(modules, controls[:2] + controls[-2:])
        self._has_started = True

    def close(self) -> None:
        self._hooks.close()

    def _modules(self, tensors: Iterable[TensorEvidence]) -> list[nn.Module]:
        return [entry.module for entry in self.run.index.find(names_of(tensors))]
