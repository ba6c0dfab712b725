"""Fold each check's readings into the run's evidence. Every rank keeps the same."""

import math
from collections.abc import Iterable

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._core.model.tensors import TensorInfo, expected_names
from ckpt_callbacks._core.readings import (
    DeltaReading,
    FlagReading,
    Forward,
    ForwardReading,
    GradientReading,
    MovementReading,
    Observation,
    StepReading,
)
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._rules.evidence import (
    GRACE_STEPS,
    Gradient,
    RunEvidence,
    TensorEvidence,
    Tensors,
    names_of,
)

_ABSENT = (Gradient.NONE, Gradient.DISCARDED, Gradient.ZERO)


class LearningTracker:
    """Knows which tensors learn, which have, and for how long the others have been idle."""

    def __init__(self, options: MonitorOptions, *, managed: bool, first_step: int) -> None:
        self._options, self._managed = options, managed
        self.tensors: dict[str, TensorEvidence] = {}
        self.infos: tuple[TensorInfo, ...] = ()  # of all ranks, ignored ones included
        self.learned_in_window: set[str] = set()  # moved with a gradient since the logged check
        self.restart(first_step, resumed=first_step > 0)
        self._learners: set[str] = set()  # the tensors that show that training has an effect
        self._age = self._last_step = self._last_age = 0  # the last two at the previous check
        self._opening = self._toggles = False
        self._expected: dict[str, list[str]] = {}
        self._critical: dict[str, list[str]] = {}

    @property
    def has_ever_learned(self) -> bool:
        return bool(self._learners) or self._resumed

    def learned(self) -> list[str]:
        return [tensor.name for tensor in self.tensors.values() if tensor.has_learned]

    def restart(self, step: int, *, resumed: bool) -> None:
        self.window_start, self._resumed = step, resumed

    def begin_window(self, step: int) -> None:
        self.window_start, self.learned_in_window = step, set()

    def update(
        self, observation: Observation, *, step: int, final: bool, progress: float | None
    ) -> RunEvidence:
        steps, earlier, self.tensors = observation.run[StepReading], self.tensors, {}
        self._age += steps.new
        self._opening &= not steps.new
        has_begun = self._age > 0 or steps.stalled_batches >= self._options.patience_steps
        dead = []
        for info, readings in zip(observation.infos, observation.tensors, strict=True):
            flags, movement = readings[FlagReading], readings[MovementReading]
            if flags.ignored:
                continue
            tensor = earlier.get(info.name)
            if tensor is None or tensor.trainable != flags.trainable:
                tensor = self._afresh(info, flags.trainable, tensor, step)
            elif movement.new and not movement.unread:
                tensor = self._afresh(info, flags.trainable, None, step)
            elif flags.fingerprinted:
                self._advance_frozen(tensor, movement.moved, steps.new)
            self.tensors[info.name], tensor.info, tensor.readings = tensor, info, readings
            tensor.unread_checks = tensor.unread_checks + has_begun if movement.unread else 0
            if (gradient := readings[GradientReading]).steps_seen:
                leftover = gradient.leftover_steps
                tensor.leftover_steps = tensor.leftover_steps + leftover if leftover else 0
            if movement.measured:
                totals = readings[DeltaReading].totals.tolist()
                _measure(tensor, totals)
                self._advance(tensor, steps.new)
                if totals[Total.VALUES] and not totals[Total.FINITE_AFTER]:
                    dead.append(tensor)
        _note_dead_model(self.tensors.values(), dead)
        self._note_learners(steps.has_optimizer)
        self._last_step, self._last_age = step, self._age
        if observation.infos is not self.infos:
            self.infos, parameters = (
                observation.infos,
                [i.name for i in observation.infos if not i.is_buffer],
            )
            self._expected = expected_names(self._options.expect_update, self.infos)
            self._critical = self._options.categories.critical_names(parameters)
        return RunEvidence(
            tensors=self.tensors,
            readings=observation.run,
            step=step,
            age=self._age,
            patience=self._options.patience_steps,
            every_n_steps=self._options.every_n_steps,
            final=final,
            resumed=self._resumed,
            has_learned=bool(self._learners),
            opening=self._opening,
            progress=progress,
            toggles=self._toggles,
            managed=self._managed,
            expect_update=self._named(self._expected),
            critical=self._named(self._critical),
        )

    def _afresh(
        self, info: TensorInfo, trainable: bool, flipped: TensorEvidence | None, step: int
    ) -> TensorEvidence:
        """For a tensor that is new, or that was ``flipped`` until its flag changed."""
        has_learned = info.name in self._learners
        tensor = TensorEvidence(
            info, trainable=trainable, has_learned=has_learned and not trainable
        )
        if flipped is not None and has_learned:
            self._toggles |= trainable
            if self._last_age >= GRACE_STEPS and not trainable:
                tensor.frozen_between = self._last_step, step
        return tensor

    def _advance_frozen(self, tensor: TensorEvidence, moved: bool, new_steps: int) -> None:
        tensor.still_steps = 0 if moved else tensor.still_steps + new_steps
        if moved:
            tensor.moves_frozen = True
            self._toggles |= tensor.has_learned
            self.learned_in_window.add(tensor.name)

    def _advance(self, tensor: TensorEvidence, new_steps: int) -> None:
        movement, seen = tensor.readings[MovementReading], tensor.readings[GradientReading]
        if not (new_steps or movement.moved):
            return
        before, own_steps = tensor.gradient, tensor.optimizer.new_steps
        if seen.steps_seen:
            tensor.gradient, tensor.gradient_size = (
                _gradient(before, seen, movement.moved),
                seen.size,
            )
            tensor.update_per_rate = tensor.optimizer.update_per_rate
        opened = before is Gradient.ZERO and tensor.gradient is Gradient.PRESENT
        self._opening |= opened and not tensor.has_learned
        # An optimizer leaves a tensor without a gradient alone, so other code is updating it.
        decaying = seen.steps_present if seen.steps_seen else tensor.gradient is Gradient.ZERO
        tensor.learning = movement.moved and (seen.size > 0 or not decaying)
        tensor.own_steps += own_steps
        tensor.forward = max(tensor.forward, tensor.readings[ForwardReading].forward)
        if seen.size < math.inf:
            tensor.highest_gradient = max(tensor.highest_gradient, seen.size)
        if movement.reverted and self._age <= GRACE_STEPS:
            tensor.has_learned = False
            self._learners.discard(tensor.name)
            tensor.idle_steps = tensor.waited_steps = self._age - new_steps
        if tensor.learning:
            tensor.has_learned, tensor.forward = True, Forward.UNKNOWN
            if tensor.gradient is not Gradient.NONE:
                self.learned_in_window.add(tensor.name)
        if tensor.learning or (movement.moved and tensor.gradient is Gradient.UNSURE):
            tensor.idle_steps = tensor.waited_steps = 0
            return
        # Patience starts again when the gradient comes or goes: it is a different cause.
        if before is Gradient.PRESENT and tensor.gradient is not Gradient.PRESENT:
            tensor.idle_steps = 0
        elif before in _ABSENT and tensor.gradient is Gradient.PRESENT:
            tensor.idle_steps, own_steps = 0, min(own_steps, 1)
        tensor.idle_steps += own_steps
        tensor.waited_steps += new_steps

    def _note_learners(self, has_optimizer: bool) -> None:
        """An averaged copy or a renormalised embedding moves too, and is no sign of training."""
        trainable = [tensor for tensor in self.tensors.values() if tensor.trainable]
        moving = [tensor for tensor in trainable if tensor.learning]
        if has_optimizer and 2 * len(moving) <= len(trainable):
            moving = [
                t
                for t in moving
                if (t.own_steps if t.optimizer.held else t.gradient is not Gradient.NONE)
            ]
        self._learners.update(names_of(moving))

    def _named(self, groups: dict[str, list[str]]) -> dict[str, Tensors]:
        return {
            label: [self.tensors[name] for name in names if name in self.tensors]
            for label, names in groups.items()
        }


def _note_dead_model(tensors: Iterable[TensorEvidence], dead: list[TensorEvidence]) -> None:
    """After a resume from a NaN checkpoint no NaN is new. ``dead`` tensors hold nothing else."""
    if dead and 2 * len(dead) > sum(tensor.trainable for tensor in tensors):
        for tensor in dead:
            tensor.nonfinite = tensor.info.values


def _measure(tensor: TensorEvidence, totals: list[float]) -> None:
    nonfinite = round(totals[Total.NONFINITE_AFTER])
    appeared = nonfinite - round(totals[Total.NONFINITE_BEFORE])
    tensor.nonfinite = min(nonfinite, max(tensor.nonfinite, appeared))
    tensor.mean_abs = totals[Total.ABS_AFTER] / max(totals[Total.FINITE_AFTER], 1)
    if tensor.optimizer.new_steps or tensor.moved:
        tensor.moved_share = totals[Total.DIFFERENT] / max(totals[Total.VALUES], 1)


def _gradient(before: Gradient, seen: GradientReading, moved: bool) -> Gradient:
    if seen.out_of_sight:
        return Gradient.NOT_CHECKED
    if seen.size > 0:
        return Gradient.PRESENT
    if not seen.followed:
        stopped = before is Gradient.PRESENT or (before is Gradient.NOT_CHECKED and not moved)
        return Gradient.UNSURE if stopped else before
    if moved and not seen.steps_present:
        return Gradient.NOT_CHECKED if seen.backward_passes else Gradient.NONE
    if seen.backward_passes and (seen.backward_size > 0 or not seen.steps_present):
        return Gradient.DISCARDED
    if not seen.steps_present or (seen.hooked and not seen.backward_passes):
        return Gradient.NONE
    return Gradient.ZERO
