"""Whether each tensor has moved, and by how much."""

from __future__ import annotations

from itertools import islice

import torch

from ckpt_callbacks._core.readings import DeltaReading, MemoryReading, MovementReading, Unread
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe
from ckpt_callbacks._live.probes.reverts import RevertDetector
from ckpt_callbacks._live.probes.snapshots import Snapshots
from ckpt_callbacks._live.probes.watchlist import Watchlist
from ckpt_callbacks._live.run import Run

# After the first steps, this many tensors are enough to show that a whole model is put back.
_SPOT_CHECKS = 8


class MovementProbe(Probe):
    tensor_readings = (MovementReading,)
    run_readings = (MemoryReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._snapshots = Snapshots(run.options.memory_budget, run.options.threshold)
        self._reverts = RevertDetector()
        self._fingerprinted: set[TensorEntry] = set()
        self._versions: list[int] | None = None  # at the start

    def read(self, occasion: Occasion) -> Found:
        snapshots, before, now = self._snapshots, self._fingerprinted, self.watched.fingerprinted
        if self.run.counter.real_steps > occasion.new_steps:  # before that, loading is no change
            snapshots.hand_over(before - now, now)
        self._fingerprinted = now
        changes = snapshots.check(occasion.values, now, refresh=occasion.logged)
        reverted = self._reverts.reverted(occasion.values)
        if self._versions is None:
            self._versions = self.run.index.versions()
        for entry in self.watched:
            unread = Unread.NOT if entry in snapshots else entry.shard.unread or Unread.NO_MEMORY
            if (change := changes.get(entry)) is None:
                yield entry, MovementReading(unread, new=True)
                continue
            if change.totals is not None:
                yield entry, DeltaReading(change.totals)
            measured, undone = change.totals is not None, entry in reverted
            moved = change.moved and not undone
            yield entry, MovementReading(unread, False, measured, not change.exact, moved, undone)
        yield None, MemoryReading(snapshots.ran_out_of_memory)

    def before_first_step(self) -> None:
        # Writes through ``.data`` leave no trace, so a loop's snapshots are always taken again.
        if self.run.traits.may_load_later or self._versions != self.run.index.versions():
            with torch.no_grad():
                self._snapshots.clear()
                self._snapshots.check(self.watched.values(), self._fingerprinted, refresh=False)

    def before_update(self) -> None:
        if self.run.schedule.check_is_next:
            early = self.run.counter.real_steps < 2 * self.run.options.patience_steps
            most = None if early or self._reverts.found else _SPOT_CHECKS
            trainable = (entry for entry in self.watched if entry in self.watched.trainable)
            self._reverts.before_step(islice(trainable, most))

    def close(self) -> None:
        self._snapshots.clear()
