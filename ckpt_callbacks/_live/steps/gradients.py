"""Gather evidence on gradients: everyone's at the step before a check, suspects' at every step."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn

from ckpt_callbacks._compat.torch_modules import was_traced
from ckpt_callbacks._compat.torch_tensors import version
from ckpt_callbacks._diff.scalars import largest_magnitudes, to_floats
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.steps.counter import StepCounter
from ckpt_callbacks._live.steps.hooks import TensorHooks
from ckpt_callbacks._live.steps.listeners import StepListener
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer
from ckpt_callbacks._live.steps.schedule import Schedule

# Enough to tell a gradient that is cleared later from one that was zero all along.
_PASSES_MEASURED = 4
_LARGE, _SECTION = 1 << 17, 16
_MOST_COPIED = 16 << 20  # bytes of cross-sections at a time


@dataclass(slots=True)
class GradientTrace:
    """One tensor's gradients since the previous check."""

    followed: bool = False  # looked at in every step
    hooked: bool = False
    steps_seen: int = 0
    steps_present: int = 0
    steps_frozen: int = 0  # requires_grad was off at the step
    renewed: bool = False  # while frozen, its gradient was written to
    until_present: bool = False  # followed only until it has a gradient again
    in_eval: bool = False
    backward_passes: int = 0  # that reached it
    size: float = 0.0
    backward_size: float = 0.0
    unread_size: Tensor | None = None
    unread_backward_size: Tensor | None = None


class GradientTracer(StepListener):
    """Keeps a trace of each gradient that it looks at, on the device, until the next check."""

    def __init__(self, schedule: Schedule, counter: StepCounter, starts_late: bool) -> None:
        self._starts_late = starts_late
        self._schedule, self._counter = schedule, counter
        self.outsiders_with_gradient: set[int] = set()
        self._by_tensor: dict[int, list[TensorEntry]] = {}
        self._unheld: list[TensorEntry] = []
        self._suspects: dict[TrackedOptimizer | None, list[TensorEntry]] = {}
        self._traces: dict[TensorEntry, GradientTrace] = defaultdict(GradientTrace)
        self._looked: set[TrackedOptimizer] = set()
        self._looked_before_check: set[TrackedOptimizer] = set()
        self._regular: set[TrackedOptimizer] = set()
        self._frozen_gradients: dict[TensorEntry, tuple[Tensor, int]] = {}
        # Modules that get fresh gradients although their flags are off when they are stepped.
        self.toggled: set[nn.Module] = set()
        self._had_gradient: set[TensorEntry] = set()
        self._resting: set[TensorEntry] = set()
        self._versions: dict[TensorEntry, int] = {}
        self._hooks = TensorHooks()

    def follow(
        self,
        entries: Iterable[TensorEntry],
        owners: Mapping[TensorEntry, TrackedOptimizer],
        suspects: Iterable[TensorEntry],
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
                trace.hooked = bool(self._counter.batches) or not self._starts_late
                hook = partial(self._arrived, entry, trace)
                self._hooks.add(tensor.register_post_accumulate_grad_hook, hook)
        self._frozen_gradients = {
            e: g for e, g in self._frozen_gradients.items() if e in self._traces
        }

    def at_gradients(self, tracked: TrackedOptimizer) -> None:
        check_is_next = self._schedule.check_is_next
        # An optimizer that sat out the step before the last check may well do so again.
        if check_is_next or not (tracked in self._regular or tracked in self._looked):
            self._look(self._everything_in(tracked))
            self._looked.add(tracked)
            if check_is_next:
                self._looked_before_check.add(tracked)
        elif self._suspects:
            self._look([*self._suspects.get(tracked, ()), *self._suspects.get(None, ())])
        if self._resting and tracked in self._suspects:
            self._suspects[tracked] = list(filter(self._is_still_suspect, self._suspects[tracked]))

    def collect(self) -> Mapping[TensorEntry, GradientTrace]:
        """End an interval, with one wait for the device."""
        traces, self._traces = self._traces, defaultdict(GradientTrace)
        self._regular, self._looked_before_check = self._looked_before_check, set()
        self._looked.clear()
        unread = [size for t in traces.values() for size in (t.unread_size, t.unread_backward_size)]
        sizes = iter(to_floats(unread))
        for entry, trace in traces.items():
            trace.size = next(sizes)
            trace.backward_size = max(trace.backward_size, next(sizes))
            if trace.renewed and trace.size:
                self.toggled.add(entry.module)
        self._had_gradient = {e for e, t in traces.items() if t.size or e in self._had_gradient}
        self._resting = {entry for entry in self._had_gradient if not traces[entry].steps_present}
        return traces

    def has_gradient(self, entry: TensorEntry) -> bool:
        """At any step since the previous check. It does not wait for the device."""
        return entry in self._traces and self._traces[entry].steps_present > 0

    def have_grown(self, entries: Iterable[TensorEntry]) -> bool:
        """Whether backward has added to a gradient since the last call. A replay has not."""
        before = self._versions
        self._versions = {e: version(g) for e in entries if (g := e.shard.gradient()) is not None}
        return any(now > before.get(entry, now) for entry, now in self._versions.items())

    def close(self) -> None:
        self._hooks.clear()
        self._suspects = {}

    def _is_still_suspect(self, entry: TensorEntry) -> bool:
        """Under layer drop or routing, one gradient is enough to clear a tensor."""
        trace = self._traces[entry]
        trace.followed = not (trace.until_present and trace.steps_present)
        return trace.followed

    def _everything_in(self, tracked: TrackedOptimizer) -> list[TensorEntry]:
        entries = list(self._unheld)
        for parameter in tracked.parameters():
            if (own := self._by_tensor.get(id(parameter))) is not None:
                entries += own
            elif parameter.grad is not None:
                self.outsiders_with_gradient.add(id(parameter))
        return entries

    def _look(self, entries: list[TensorEntry]) -> None:
        seen: list[tuple[GradientTrace, Tensor]] = []
        copied = 0
        for entry in entries:
            trace, gradient = self._traces[entry], entry.shard.gradient()
            trace.steps_seen += 1
            trace.in_eval = not entry.module.training
            frozen = not entry.shard.tensor.requires_grad
            trace.steps_frozen += frozen
            if gradient is None:
                continue
            trace.steps_present += 1
            part = gradient if trace.followed else _cross_section(gradient)
            seen.append((trace, part))
            copied += 0 if part is gradient else part.nbytes
            if copied > _MOST_COPIED:
                _note_sizes(seen)
                seen, copied = [], 0
            if frozen:
                earlier, then = self._frozen_gradients.get(entry, (gradient, version(gradient)))
                trace.renewed |= earlier is not gradient or then != version(gradient)
                self._frozen_gradients[entry] = gradient, version(gradient)
                if earlier is not gradient and entry.shard.tensor.grad is gradient:
                    self.toggled.add(entry.module)
        _note_sizes(seen)

    def _arrived(self, entry: TensorEntry, trace: GradientTrace, _: Tensor) -> None:
        # A compiled graph also calls this for a tensor that it has no gradient for.
        if entry.shard.tensor.grad is None and was_traced(entry.module):
            return
        trace.backward_passes += 1
        if trace.backward_passes > _PASSES_MEASURED:
            return
        try:
            if (gradient := entry.shard.gradient()) is None:  # an earlier hook has used it up
                trace.backward_size = math.inf
            else:
                size = largest_magnitudes([gradient])[0]
                trace.unread_backward_size = _larger(trace.unread_backward_size, size)
        except Exception as error:
            self._counter.fail(error)


def _note_sizes(seen: list[tuple[GradientTrace, Tensor]]) -> None:
    sizes = largest_magnitudes([gradient for _, gradient in seen])
    for (trace, _), size in zip(seen, sizes, strict=True):
        trace.unread_size = _larger(trace.unread_size, size)


def _cross_section(gradient: Tensor) -> Tensor:
    """Part of every row and of every column of a large gradient, to spare a read of it all.

    Should all of that be zero, the tensor becomes a suspect and is read in full.
    """
    if gradient.numel() < _LARGE or gradient.layout != torch.strided:
        return gradient
    if gradient.dim() < 2 or not gradient.is_contiguous():
        return gradient
    wide = gradient.shape[-1] >= 4 * _SECTION
    rows = gradient.detach().flatten(0, -2) if wide else gradient.detach().flatten(1)
    copied = _SECTION * sum(rows.shape)
    if copied * gradient.itemsize > _MOST_COPIED or 2 * copied > gradient.numel():
        return gradient  # which is read where it lies
    return torch.cat([rows[:, :_SECTION].flatten(), rows[:_SECTION].flatten()])


def _larger(earlier: Tensor | None, size: Tensor) -> Tensor:
    return size if earlier is None else torch.maximum(earlier.to(size.device), size)
