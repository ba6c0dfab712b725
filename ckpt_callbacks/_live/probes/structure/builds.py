"""Layers that are built anew in every forward pass."""

import weakref
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import pairwise

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.hooks import unserializable_hook

from ckpt_callbacks._compat.torch_tensors import is_plain
from ckpt_callbacks._core.code import callers, frames, place, variables_of
from ckpt_callbacks._core.signals import BuildLines, BuildReading
from ckpt_callbacks._diff.samples import spread
from ckpt_callbacks._diff.scalars import to_floats
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.hooks import is_capturing, uncompiled
from ckpt_callbacks._rules.causes import GRACE_STEPS

_MOST_BUILT = 256


@dataclass
class _Built:
    builder: int  # the id of the module whose method built it
    line: str
    batch: int
    passes: int = 0  # that reached it
    checksum: Tensor | None = None


class BuildProbe(Probe):
    """Listens to torch's registration of parameters in the first steps. Healthy ones have none."""

    tensor_readings = (BuildReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._built: list[_Built] = []
        hook = partial(_registered, weakref.ref(self))
        self._unhook = weakref.finalize(
            self, register_module_parameter_registration_hook(hook).remove
        )

    def note(self, layer: nn.Module, parameter: Tensor) -> None:
        if len(self._built) >= _MOST_BUILT or not parameter.requires_grad or parameter.dim() < 2:
            return
        # FSDP and offloading also set parameters in each pass, but not from a constructor.
        building = (frame for frame in frames() if frame.f_code.co_name == "__init__")
        if not any(variables_of(frame).get("self") is layer for frame in building):
            return
        ours = set(map(id, self.run.index.modules()))
        for frame in callers():
            if id(builder := variables_of(frame).get("self")) in ours:
                self._built.append(
                    built := _Built(id(builder), place(frame), self.run.counter.batches)
                )
                parameter.register_post_accumulate_grad_hook(
                    unserializable_hook(partial(_reached, built))
                )
                return

    def read(self, occasion: Occasion) -> Found:
        if self.run.counter.real_steps < GRACE_STEPS or not self._unhook.alive:
            return
        # One that several passes reach is trained by an inner loop.
        once = [each for each in self._built if each.passes == 1]
        by_place: dict[tuple[int, str], dict[int, float]] = defaultdict(dict)
        for each, checksum in zip(once, to_floats([b.checksum for b in once]), strict=True):
            by_place[each.builder, each.line].setdefault(each.batch, checksum)
        self.close()
        # One with the same values each time is a fixed filter.
        places = [
            p for p, sums in by_place.items() if any(a != b for a, b in pairwise(sums.values()))
        ]
        builders = [m for m in self.run.index.modules() if any(id(m) == p[0] for p in places)]
        inside = {module for builder in builders for module in builder.modules()}
        if places:
            yield None, BuildLines(tuple(dict.fromkeys(line for _, line in places)))
            entries = [entry for entry in self.watched.entries if entry.module in inside]
            yield from ((entry, BuildReading(True)) for entry in entries or self.watched.entries)

    def close(self) -> None:
        self._built = []
        self._unhook()


def _registered(probe: weakref.ref[BuildProbe], layer: nn.Module, _: str, value: object) -> None:
    if not torch.compiler.is_compiling():  # where a call that is not compiled breaks the graph
        _note(probe, layer, value)


@uncompiled
def _note(probe: weakref.ref[BuildProbe], layer: nn.Module, value: object) -> None:
    if (alive := probe()) is not None and is_plain(value):
        try:
            alive.note(layer, value)
        except Exception as error:
            alive.run.counter.fail(error)


@uncompiled
def _reached(built: _Built, parameter: Tensor) -> None:
    built.passes += 1
    if built.passes == 1 and not is_capturing():
        built.checksum = spread(parameter, 64).float().sum()
