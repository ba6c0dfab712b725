"""Whether each tensor has moved, and by how much."""

from collections.abc import Iterable, Mapping
from itertools import islice

import torch
from torch import Tensor

from ckpt_callbacks._core.readings import DeltaReading, MemoryReading, MovementReading, Unread
from ckpt_callbacks._diff.scalars import to_floats
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.probes.snapshots import Snapshots
from ckpt_callbacks._live.run import Run

# After the first steps, this many tensors are enough to show that a whole model is put back.
_SPOT_CHECKS = 8
_SAMPLED_VALUES = 2048
_WORDS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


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
        occasion.fingerprints.update(snapshots.fingerprints)
        reverted = self._reverts.reverted(occasion.values)
        if self._versions is None:
            self._versions = self.run.index.versions()
        for entry in self.watched.entries:
            unread = Unread.NOT if entry in snapshots else entry.shard.unread or Unread.NO_MEMORY
            if (change := changes.get(entry)) is None:
                yield entry, MovementReading(unread, new=True)
                continue
            if change.totals is not None:
                yield entry, DeltaReading(change.totals)
            measured, undone = change.totals is not None, entry in reverted
            moved = change.moved and not undone
            yield entry, MovementReading(unread, False, measured, not change.exact, moved, undone)
        yield None, MemoryReading(snapshots.ran_out_of_memory, snapshots.filled_the_device)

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
            trainable = (entry for entry in self.watched.entries if entry in self.watched.trainable)
            self._reverts.before_step(islice(trainable, most))

    def close(self) -> None:
        self._snapshots.clear()


class RevertDetector:
    """Notices steps that are undone after a check, such as at the next batch's start.

    At a check such a tensor seems to have moved, by one step. A checksum taken just before that
    step shows that each step starts from the same place.
    """

    def __init__(self) -> None:
        self._before_step: dict[TensorEntry, Tensor] = {}
        self._if_undone: dict[TensorEntry, float] = {}
        self.found = False  # at the latest check

    def before_step(self, entries: Iterable[TensorEntry]) -> None:
        """Call before the step that a check follows. It does not wait for the device."""
        if not self._before_step:
            self._before_step = _checksums({entry: entry.shard.values() for entry in entries})

    def reverted(self, values: Mapping[TensorEntry, Tensor]) -> set[TensorEntry]:
        """The tensors whose step before the previous check has since been undone."""
        before, self._before_step = self._before_step, {}
        after = _checksums({entry: values.get(entry) for entry in before})
        sums = to_floats([total for entry in after for total in (before[entry], after[entry])])
        starts, ends = (dict(zip(after, sums[side::2], strict=True)) for side in (0, 1))
        reverted = {entry for entry in after if self._if_undone.get(entry) == starts[entry]}
        self._if_undone = {entry: starts[entry] for entry in after if starts[entry] != ends[entry]}
        self.found = bool(reverted)
        return reverted


def _checksums(values: Mapping[TensorEntry, Tensor | None]) -> dict[TensorEntry, Tensor]:
    """The sum of a spread of the values' bits, which one rounding step is enough to change."""
    checksums = {}
    for entry, tensor in values.items():
        if tensor is not None and tensor.is_contiguous() and tensor.itemsize in _WORDS:
            spread = tensor.view(-1)[:: tensor.numel() // _SAMPLED_VALUES | 1]
            checksums[entry] = spread.view(_WORDS[tensor.itemsize]).sum()
    return checksums
