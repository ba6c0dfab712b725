"""Bring the next check forward, on every rank, for what one rank has noticed between checks."""

from ckpt_callbacks._live.distributed.ranks import Ranks
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.steps.listeners import StepListener
from ckpt_callbacks._live.steps.schedule import Schedule

LOOK_EVERY = 3  # steps
# Time for every rank to look, even one whose host runs a little ahead of the others.
_NOTICE = LOOK_EVERY + 2


class Alarm(StepListener):
    """A rank that came to a check alone would wait in vain, so they agree on a later step."""

    def __init__(self, ranks: Ranks, index: ModelIndex, schedule: Schedule) -> None:
        self._ranks, self._index, self._schedule = ranks, index, schedule
        self._heard = self._steps = 0
        self._keep_in_step: bool | None = None

    def sound(self) -> None:
        """Call from ``after_batch()``, where the batch's own step has yet to be counted."""
        step = self._schedule.step + 1
        if not self._ranks.together:
            self._schedule.check_by(step + 1)
        elif self._is_shared() and not self._index.replicas.drift_on_purpose:
            self._ranks.propose(f"alarm/{self._heard}", step + _NOTICE)

    def after_batch(self, steps: int) -> None:
        self._steps += steps
        if self._steps < LOOK_EVERY or not (self._ranks.together and self._is_shared()):
            return
        self._steps = 0
        while (step := self._ranks.proposal(f"alarm/{self._heard}")) is not None:
            self._heard += 1
            if step >= self._schedule.step + steps:
                self._schedule.check_by(step)

    def _is_shared(self) -> bool:
        """Only collectives keep ranks at the same step."""
        if self._keep_in_step is None:
            self._keep_in_step = self._index.replicas.are_whole or self._index.is_sharded
        return self._keep_in_step and not self._index.replicas.uneven
