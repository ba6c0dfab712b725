"""Fold each check's sighting into the run's evidence. Every rank keeps the same ledger."""

from __future__ import annotations

import math
from collections.abc import Iterable, Set

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._core.model.tensors import TensorInfo, expected_names
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._live.sighting import Sighting, TensorSighting
from ckpt_callbacks._rules.evidence import (
    Forward,
    Gradient,
    RunEvidence,
    Said,
    TensorEvidence,
    Unread,
)
from ckpt_callbacks._rules.membership import GRACE_STEPS

_ABSENT = (Gradient.NONE, Gradient.DISCARDED, Gradient.ZERO)


class Ledger:
    def __init__(self, options: MonitorOptions, *, managed: bool, resumed: bool) -> None:
        self._options, self._managed = options, managed
        self.resumed = resumed
        self._learners: set[str] = set()  # the tensors that show that training has an effect
        self.tensors: dict[str, TensorEvidence] = {}
        # Moved with a gradient since the last logged check.
        self.learned_in_window: set[str] = set()
        self._age = 0
        self._last_step = self._last_age = 0  # at the previous check
        self._opening = self._toggles = False
        self._infos: tuple[TensorInfo, ...] = ()
        self._expected: dict[str, list[str]] = {}
        self._critical: dict[str, list[str]] = {}

    @property
    def has_learned(self) -> bool:
        return bool(self._learners)

    def update(
        self, sighting: Sighting, *, step: int, final: bool, progress: float | None, said: Set[Said]
    ) -> RunEvidence:
        run, earlier, self.tensors = sighting.run, self.tensors, {}
        real_steps = int(run.real_steps)
        self._age += real_steps
        self._opening &= not real_steps
        dead = []
        for info, seen, totals in zip(
            sighting.infos, sighting.tensors, sighting.totals, strict=True
        ):
            if seen.ignored:
                continue
            tensor = earlier.get(info.name)
            if tensor is None or tensor.trainable != bool(seen.trainable):
                tensor = self._afresh(info, seen, tensor, step)
            elif seen.new and not seen.unreadable:
                tensor = self._afresh(info, seen, None, step)
            elif seen.guarded:
                self._advance_frozen(tensor, seen, real_steps)
            self.tensors[info.name], tensor.info = tensor, info
            if seen.trainable or seen.guarded or tensor.moved:
                _describe(tensor, seen)
                has_begun = self._age > 0 or run.stalled_batches >= self._options.patience_steps
                tensor.unread_checks = tensor.unread_checks + has_begun if seen.unreadable else 0
            tensor.diverged = bool(real_steps and seen.replicated and seen.differs)
            if seen.measured:
                _measure(tensor, seen, totals.tolist())
                self._advance(tensor, seen, real_steps)
                if totals[Total.VALUES] and not totals[Total.FINITE_AFTER]:
                    dead.append(tensor)
        _note_dead_model(self.tensors.values(), dead)
        self._note_learners(bool(run.has_optimizer))
        self._last_step, self._last_age = step, self._age
        if sighting.infos is not self._infos:
            self._match_components(sighting.infos)
        return RunEvidence(
            tensors=self.tensors,
            step=step,
            age=self._age,
            new_steps=real_steps,
            patience=self._options.patience_steps,
            every_n_steps=self._options.every_n_steps,
            final=final,
            resumed=self.resumed,
            has_learned=self.has_learned,
            opening=self._opening,
            progress=progress,
            has_optimizer=bool(run.has_optimizer),
            outsiders=int(run.outsiders),
            stale_outsiders=int(run.stale_outsiders),
            unwatched_values=int(run.unwatched_values),
            toggles=self._toggles,
            managed=self._managed,
            skipped_steps=int(run.skipped_steps),
            zero_rate_steps=-int(run.minus_zero_rate_steps),
            stalled_batches=int(run.stalled_batches),
            not_accumulating=bool(run.not_accumulating),
            expect_update=self._named(self._expected),
            critical=self._named(self._critical),
            said=said,
        )

    def _afresh(
        self, info: TensorInfo, seen: TensorSighting, flipped: TensorEvidence | None, step: int
    ) -> TensorEvidence:
        """For a tensor that is new, or that was ``flipped`` until its flag changed."""
        has_learned = info.name in self._learners
        tensor = TensorEvidence(info, has_learned=has_learned and not seen.trainable)
        if flipped is not None and has_learned:
            self._toggles |= bool(seen.trainable)
            if self._last_age >= GRACE_STEPS and not seen.trainable:
                tensor.frozen_between = self._last_step, step
        return tensor

    def _advance_frozen(
        self, tensor: TensorEvidence, seen: TensorSighting, real_steps: int
    ) -> None:
        tensor.still_steps = 0 if seen.moved else tensor.still_steps + real_steps
        if seen.moved:
            tensor.moves_frozen = True
            self._toggles |= tensor.has_learned
            self.learned_in_window.add(tensor.name)

    def _advance(self, tensor: TensorEvidence, seen: TensorSighting, real_steps: int) -> None:
        if not (real_steps or seen.moved):
            return
        before, own_steps = tensor.gradient, int(seen.own_steps)
        if seen.looks:
            tensor.gradient = _gradient(before, seen)
            tensor.gradient_size, tensor.update_per_rate = seen.size, seen.update_per_rate
        self._opening |= (
            before is Gradient.ZERO
            and tensor.gradient is Gradient.PRESENT
            and not tensor.has_learned
        )
        # An optimizer leaves a tensor without a gradient alone, so other code is updating it.
        decaying = seen.present if seen.looks else tensor.gradient is Gradient.ZERO
        tensor.learning = bool(seen.moved and (seen.size > 0 or not decaying))
        tensor.own_steps += own_steps
        tensor.forward = Forward(max(tensor.forward, int(seen.forward)))
        tensor.highest_gradient = max(
            tensor.highest_gradient, seen.size if seen.size < math.inf else 0
        )
        if seen.reverted and self._age <= GRACE_STEPS:
            tensor.has_learned = False
            self._learners.discard(tensor.name)
            tensor.idle_steps = tensor.waited_steps = self._age - real_steps
        if tensor.learning:
            tensor.has_learned = True
            tensor.forward = Forward.UNKNOWN
            if tensor.gradient is not Gradient.NONE:
                self.learned_in_window.add(tensor.name)
        if tensor.learning or (seen.moved and tensor.gradient is Gradient.UNSURE):
            tensor.idle_steps = tensor.waited_steps = 0
            return
        # Patience starts again when the gradient comes or goes: it is a different cause.
        if before is Gradient.PRESENT and tensor.gradient is not Gradient.PRESENT:
            tensor.idle_steps = 0
        elif before in _ABSENT and tensor.gradient is Gradient.PRESENT:
            tensor.idle_steps, own_steps = 0, min(own_steps, 1)
        tensor.idle_steps += own_steps
        tensor.waited_steps += real_steps

    def _note_learners(self, has_optimizer: bool) -> None:
        """An averaged copy or a renormalised embedding moves too, and is no sign of training."""
        trainable = [tensor for tensor in self.tensors.values() if tensor.trainable]
        moving = [tensor for tensor in trainable if tensor.learning]
        if has_optimizer and 2 * len(moving) <= len(trainable):
            moving = [
                t for t in moving if (t.own_steps if t.held else t.gradient is not Gradient.NONE)
            ]
        self._learners.update(tensor.name for tensor in moving)

    def _match_components(self, infos: tuple[TensorInfo, ...]) -> None:
        self._infos, parameters = infos, [info for info in infos if not info.is_buffer]
        self._expected = expected_names(self._options.expect_update, infos)
        for word in self._options.categories.critical:
            self._critical[word] = [info.name for info in parameters if word in info.name.lower()]

    def _named(self, groups: dict[str, list[str]]) -> dict[str, list[TensorEvidence]]:
        return {
            label: [self.tensors[name] for name in names if name in self.tensors]
            for label, names in groups.items()
        }


def _note_dead_model(tensors: Iterable[TensorEvidence], dead: list[TensorEvidence]) -> None:
    """After a resume from a NaN checkpoint no NaN is new. ``dead`` tensors hold nothing else."""
    if dead and 2 * len(dead) > sum(tensor.trainable for tensor in tensors):
        for tensor in dead:
            tensor.nonfinite = tensor.info.values


def _describe(tensor: TensorEvidence, seen: TensorSighting) -> None:
    tensor.trainable, tensor.unread = bool(seen.trainable), Unread(int(seen.unreadable))
    tensor.expect_frozen, tensor.moved = bool(seen.expect_frozen), bool(seen.moved)
    tensor.held, tensor.mastered = bool(seen.held), bool(seen.mastered)
    tensor.line_search, tensor.scheduled = bool(seen.line_search), bool(seen.scheduled)
    tensor.rate, tensor.highest_rate = seen.rate, seen.highest_rate
    tensor.rate_rising, tensor.warming_up = bool(seen.rate_rising), bool(seen.warming_up)
    tensor.unstepped_steps, tensor.in_eval = int(seen.unstepped_steps), bool(seen.in_eval)
    if seen.looks:
        leftover = int(seen.leftover_steps)
        tensor.leftover_steps = tensor.leftover_steps + leftover if leftover else 0


def _measure(tensor: TensorEvidence, seen: TensorSighting, totals: list[float]) -> None:
    nonfinite = round(totals[Total.NONFINITE_AFTER])
    appeared = nonfinite - round(totals[Total.NONFINITE_BEFORE])
    tensor.nonfinite = min(nonfinite, max(tensor.nonfinite, appeared))
    tensor.mean_abs = totals[Total.ABS_AFTER] / max(totals[Total.FINITE_AFTER], 1)
    if seen.own_steps or seen.moved:
        tensor.moved_share = totals[Total.DIFFERENT] / max(totals[Total.VALUES], 1)


def _gradient(before: Gradient, seen: TensorSighting) -> Gradient:
    if seen.out_of_sight:
        return Gradient.NOT_CHECKED
    if seen.size > 0:
        return Gradient.PRESENT
    if not seen.followed:
        stopped = before is Gradient.PRESENT or (before is Gradient.NOT_CHECKED and not seen.moved)
        return Gradient.UNSURE if stopped else before
    if seen.moved and not seen.present:
        return Gradient.NOT_CHECKED if seen.arrivals else Gradient.NONE
    if seen.arrivals and (seen.arrival_size > 0 or not seen.present):
        return Gradient.DISCARDED
    if not seen.present or (seen.hooked and not seen.arrivals):
        return Gradient.NONE
    return Gradient.ZERO
