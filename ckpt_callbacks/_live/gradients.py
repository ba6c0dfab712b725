"""Gather evidence on gradients: everyone's at the step before a check, suspects' at every step."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ckpt_callbacks._live.hooks import TensorHooks
from ckpt_callbacks._live.inventory import Entry
from ckpt_callbacks._live.optimizers import Stepper
from ckpt_callbacks._live.scalars import largest_magnitudes, to_floats

# Enough to tell a gradient that is cleared later from one that was zero all along.
_ARRIVALS_MEASURED = 4
_LARGE, _SECTION = 1 << 17, 16


@dataclass(slots=True)
class Trace:
    """One tensor's gradients since the previous check."""

    followed: bool = False  # looked at in every step
    hooked: bool = False
    looks: int = 0
    present: int = 0
    frozen_looks: int = 0  # requires_grad was off at the step
    renewed: bool = False  # while frozen, its gradient was written to
    until_present: bool = False  # followed only until it has a gradient again
    in_eval: bool = False
    arrivals: int = 0  # in backward
    size: float = 0.0
    arrival_size: float = 0.0
    unread_size: Tensor | None = None
    unread_arrival_size: Tensor | None = None


class GradientWatch:
    def __init__(self) -> None:
        self.check_is_next = True
        self.fault: Exception | None = None
        self.outsiders_with_gradient: set[int] = set()
        self._by_tensor: dict[int, list[Entry]] = {}
        self._unheld: list[Entry] = []
        self._suspects: dict[Stepper | None, list[Entry]] = {}
        self._traces: dict[Entry, Trace] = defaultdict(Trace)
        self._looked: set[Stepper] = set()
        self._looked_before_check: set[Stepper] = set()
        self._regular: set[Stepper] = set()
        self._frozen_gradients: dict[Entry, tuple[Tensor, int]] = {}
        # Modules that get fresh gradients although their flags are off when they are stepped.
        self.toggled: set[nn.Module] = set()
        self._had_gradient: set[Entry] = set()
        self._resting: set[Entry] = set()
        self._versions: dict[Entry, int] = {}
        self._hooks = TensorHooks()

    def follow(
        self,
        entries: Iterable[Entry],
        owners: Mapping[Entry, Stepper],
        suspects: Iterable[Entry],
    ) -> None:
        """Begin an interval. A suspect with no owner is looked at whichever optimizer steps."""
        self.close()
        self._by_tensor, self._unheld = defaultdict(list), []
        for entry in entries:
            self._by_tensor[id(entry.shard.tensor)].append(entry)
            if entry not in owners and entry.shard.tensor.requires_grad:
                self._unheld.append(entry)
        for entry in suspects:
            self._suspects.setdefault(owners.get(entry), []).append(entry)
            trace, tensor = self._traces[entry], entry.shard.tensor
            trace.followed, trace.until_present = True, entry in self._resting
            if entry.shard.reports_arrival and tensor.requires_grad and tensor.is_leaf:
                trace.hooked = True
                hook = partial(self._arrived, entry, trace)
                self._hooks.add(tensor.register_post_accumulate_grad_hook, hook)
        self._frozen_gradients = {
            e: g for e, g in self._frozen_gradients.items() if e in self._traces
        }

    def at_step(self, stepper: Stepper) -> None:
        # An optimizer that sat out the step before the last check may well do so again.
        if self.check_is_next or not (stepper in self._regular or stepper in self._looked):
            self._look(self._everything_in(stepper))
            self._looked.add(stepper)
            if self.check_is_next:
                self._looked_before_check.add(stepper)
        elif self._suspects:
            self._look([*self._suspects.get(stepper, ()), *self._suspects.get(None, ())])
        if self._resting and stepper in self._suspects:
            self._suspects[stepper] = list(filter(self._is_still_suspect, self._suspects[stepper]))

    def collect(self) -> Mapping[Entry, Trace]:
        """End an interval, with one wait for the device."""
        if self.fault is not None:
            raise self.fault
        traces, self._traces = self._traces, defaultdict(Trace)
        self._regular, self._looked_before_check = self._looked_before_check, set()
        self._looked.clear()
        unread = [size for t in traces.values() for size in (t.unread_size, t.unread_arrival_size)]
        sizes = iter(to_floats(unread))
        for entry, trace in traces.items():
            trace.size = next(sizes)
            trace.arrival_size = max(trace.arrival_size, next(sizes))
            if trace.renewed and trace.size:
                self.toggled.add(entry.module)
        self._had_gradient = {e for e, t in traces.items() if t.size or e in self._had_gradient}
        self._resting = {entry for entry in self._had_gradient if not traces[entry].present}
        return traces

    def have_grown(self, entries: Iterable[Entry]) -> bool:
        """Whether backward has added to a gradient since the last call. A replay has not."""
        before = self._versions
        self._versions = {e: g._version for e in entries if (g := e.shard.gradient()) is not None}
        return any(
            version > before.get(entry, version) for entry, version in self._versions.items()
        )

    def close(self) -> None:
        self._hooks.clear()
        self._suspects = {}

    def _is_still_suspect(self, entry: Entry) -> bool:
        """Under layer drop or routing, one gradient is enough to clear a tensor."""
        trace = self._traces[entry]
        trace.followed = not (trace.until_present and trace.present)
        return trace.followed

    def _everything_in(self, stepper: Stepper) -> list[Entry]:
        entries = list(self._unheld)
        for parameter in stepper.parameters():
            if (own := self._by_tensor.get(id(parameter))) is not None:
                entries += own
            elif parameter.grad is not None:
                self.outsiders_with_gradient.add(id(parameter))
        return entries

    def _look(self, entries: list[Entry]) -> None:
        traces, gradients = [], []
        for entry in entries:
            trace, gradient = self._traces[entry], entry.shard.gradient()
            trace.looks += 1
            trace.in_eval = not entry.module.training
            frozen = not entry.shard.tensor.requires_grad
            trace.frozen_looks += frozen
            if gradient is None:
                continue
            trace.present += 1
            traces.append(trace)
            gradients.append(gradient if trace.followed else _cross_section(gradient))
            if frozen:
                earlier, version = self._frozen_gradients.get(entry, (gradient, gradient._version))
                trace.renewed |= earlier is not gradient or version != gradient._version
                self._frozen_gradients[entry] = gradient, gradient._version
                if earlier is not gradient and entry.shard.tensor.grad is gradient:
                    self.toggled.add(entry.module)
        for trace, size in zip(traces, largest_magnitudes(gradients), strict=True):
            trace.unread_size = _larger(trace.unread_size, size)

    def _arrived(self, entry: Entry, trace: Trace, _: Tensor) -> None:
        trace.arrivals += 1
        if trace.arrivals > _ARRIVALS_MEASURED:
            return
        try:
            if (gradient := entry.shard.gradient()) is None:  # an earlier hook has used it up
                trace.arrival_size = math.inf
            else:
                size = largest_magnitudes([gradient])[0]
                trace.unread_arrival_size = _larger(trace.unread_arrival_size, size)
        except Exception as error:  # raised at the check, never inside the user's backward
            self.fault = error


def _cross_section(gradient: Tensor) -> Tensor:
    """Part of every row and of every column of a large gradient, which a CPU is slow to read.

    Should all of that be zero, the tensor becomes a suspect and is read in full.
    """
    if gradient.numel() < _LARGE or not gradient.is_cpu or gradient.layout != torch.strided:
        return gradient
    if gradient.dim() < 2 or not gradient.is_contiguous():
        return gradient
    wide = gradient.shape[-1] >= 4 * _SECTION
    rows = gradient.detach().flatten(0, -2) if wide else gradient.detach().flatten(1)
    return torch.cat([rows[:, :_SECTION].flatten(), rows[:_SECTION].flatten()])


def _larger(earlier: Tensor | None, size: Tensor) -> Tensor:
    return size if earlier is None else torch.maximum(earlier.to(size.device), size)
