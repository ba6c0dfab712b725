"""Short-lived forward hooks: did a suspect's module run, with gradients on, under what autocast?"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ckpt_callbacks._compat.torch_modules import HiddenHook, hookable, was_traced
from ckpt_callbacks._compat.torch_tensors import is_constant
from ckpt_callbacks._core.model.roles import is_adapter
from ckpt_callbacks._core.readings import Forward, ForwardReading, GradientReading, Input
from ckpt_callbacks._diff.scalars import largest_magnitudes, to_floats
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.hooks import is_recording
from ckpt_callbacks._rules.causes import GRACE_STEPS
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence, Tensors, names_of

_INPUTS_MEASURED = 4


class _ForwardHook(HiddenHook):
    def __init__(self, module: nn.Module, device_type: str) -> None:
        super().__init__(module)
        self.measures_input = False
        self.input_sizes: list[Tensor | float] = []
        self._device_type = device_type
        # By train mode, so that a validation pass does not speak for training.
        self.seen = dict.fromkeys((True, False), Forward.NEVER_RAN)
        self.autocast: torch.dtype | None = None

    def __call__(self, module: nn.Module, args: Any) -> None:
        if torch.compiler.is_compiling():
            return
        if self.measures_input and torch.is_grad_enabled() and not is_recording():
            is_readable = bool(args) and is_constant(args[0])
            self.input_sizes += largest_magnitudes([args[0]]) if is_readable else [1.0]
            self.measures_input = len(self.input_sizes) < _INPUTS_MEASURED
        if self.seen[module.training] is Forward.RAN:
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
        for module in hookable(self._index.modules(), [*modules, *self._controls]):
            self._hooks[module] = _ForwardHook(module, self._device_type)

    @property
    def is_following(self) -> bool:
        return bool(self._hooks)

    def seen(self, module: nn.Module, in_eval: bool) -> Forward:
        """``in_eval`` is the module's mode when its optimizer steps."""
        if (hook := self._hooks.get(module)) is None:
            return Forward.UNKNOWN
        seen = max(hook.seen.values()) if in_eval else hook.seen[True]
        controls = [self._hooks[control] for control in self._controls if control in self._hooks]
        blind = controls and all(max(c.seen.values()) is Forward.NEVER_RAN for c in controls)
        return Forward.UNKNOWN if blind and seen is Forward.NEVER_RAN else seen

    def measure_inputs(self, modules: Iterable[nn.Module]) -> None:
        for module in filter(self._hooks.__contains__, modules):
            self._hooks[module].measures_input = True

    def inputs(self) -> dict[nn.Module, Input]:
        """With one wait for the device."""
        hooks = {module: hook for module, hook in self._hooks.items() if hook.input_sizes}
        sizes = iter(to_floats([size for hook in hooks.values() for size in hook.input_sizes]))
        largest = {module: max(next(sizes) for _ in hooks[module].input_sizes) for module in hooks}
        return {module: Input.OTHER if largest[module] else Input.ZEROS for module in hooks}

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
        inputs = self._hooks.inputs()
        for entry in self.watched.entries:
            in_eval = occasion.readings[entry][GradientReading].in_eval
            if seen := self._hooks.seen(entry.module, in_eval):
                yield entry, ForwardReading(seen, inputs.get(entry.module, Input.UNKNOWN))

    def follow(self, evidence: RunEvidence, suspects: Tensors) -> None:
        if self._has_started:  # at the start every tensor is a suspect
            unreached = (t for t in suspects if t.gradient in (Gradient.NONE, Gradient.UNSURE))
            modules = self._modules(t for t in unreached if t.forward is not Forward.RAN)
            muted = self._modules(t for t in suspects if _may_have_no_input(t, evidence))
            modules += muted
            running = (t for t in evidence.trainable if modules and t.gradient is Gradient.PRESENT)
            controls = self._modules(running)
            self._hooks.follow(modules, controls[:2] + controls[-2:])
            self._hooks.measure_inputs(muted)
        self._has_started = True

    def close(self) -> None:
        self._hooks.close()

    def _modules(self, tensors: Iterable[TensorEvidence]) -> list[nn.Module]:
        return [entry.module for entry in self.run.index.find(names_of(tensors))]


def _may_have_no_input(tensor: TensorEvidence, run: RunEvidence) -> bool:
    # Zero gradients are the rule in the first steps of adapters and gates.
    if tensor.gradient is not Gradient.ZERO or tensor.has_learned or run.age < GRACE_STEPS:
        return False
    return tensor.input is Input.UNKNOWN and not is_adapter(tensor.name, tensor.info.kind)
