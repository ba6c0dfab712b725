"""When to check: early and unlogged while bugs are likeliest, then every N steps."""

from __future__ import annotations

from ckpt_callbacks._rules.stepping import SKIPS_TO_STOP, SKIPS_TO_WARN, STALL_BATCHES


class Schedule:
    def __init__(self, every_n_steps: int, patience: int, step: int) -> None:
        self._every, self._patience = every_n_steps, patience
        self.restart(step)

    def restart(self, step: int) -> None:
        self.step = self.first_step = self.logged_step = step
        self.next_check = step + 1

    @property
    def is_logged(self) -> bool:
        return self.step // self._every > self.logged_step // self._every

    def is_due(self, steps: int, stalled_batches: int, skipped_steps: int) -> bool:
        """Add a batch's steps, and say whether to check now."""
        self.step += steps
        if steps:
            return self.step >= self.next_check or skipped_steps in (SKIPS_TO_WARN, SKIPS_TO_STOP)
        if self.step == self.first_step and stalled_batches == self._patience:
            return True
        # The first of the two is the baseline from which the second sees that nothing moves.
        return stalled_batches in (STALL_BATCHES // 2, STALL_BATCHES)

    def plan(self, steps_to_verdict: int | None, logged: bool) -> None:
        if logged:
            self.logged_step = self.step
        self.next_check = (self.step // self._every + 1) * self._every
        if steps_to_verdict is not None:
            self.next_check = min(self.next_check, self.step + steps_to_verdict)
