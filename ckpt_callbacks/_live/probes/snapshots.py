"""What tensors held at the last logged check: exact copies within a budget, then fingerprints."""

import operator
from collections.abc import Mapping, Set
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ckpt_callbacks._compat.torch_tensors import is_out_of_memory
from ckpt_callbacks._core.figures import Fingerprint, Total, Totals, extrapolate
from ckpt_callbacks._diff.measure import fingerprint, measure, sample
from ckpt_callbacks._live.model.walk import TensorEntry

_MIB = 1 << 20
_DEVICE_BYTES = 64 * _MIB  # of copies that stay on accelerators
# Other copies would cross to the device and back at every check. A larger budget asks for that.
_DEFAULT_BUDGET = 1024 * _MIB
# Samples come on top of the budget, so they share a fixed allowance.
_SAMPLE_BYTES, _MOST_SAMPLED, _LEAST_SAMPLED = 8 * _MIB, 16384, 16
_layout = operator.attrgetter("nbytes", "dtype", "device")
_MOVEMENT = [Total.DIFFERENT, Total.ABS_DELTA, Total.SQUARED_DELTA, Total.DELTA_DOT_BEFORE]


class Change(NamedTuple):
    moved: bool  # since the previous check
    totals: Totals | None  # since the previous logged check; None for a frozen tensor
    exact: bool


@dataclass(slots=True)
class _Snapshot:
    layout: tuple[object, ...]
    kept: Tensor | None  # every value, a sample of them, or nothing for a frozen tensor
    cost: int = 0  # in bytes of the budget
    baseline: Fingerprint | None = None  # None for an exact copy
    latest: object = None  # changes whenever the tensor does


class Snapshots:
    """What each watched tensor is compared with."""

    def __init__(self, budget: float, threshold: float) -> None:
        self._budget, self._threshold = budget, threshold
        self._snapshots: dict[TensorEntry, _Snapshot] = {}
        self.ran_out_of_memory = False
        self.filled_the_device = False  # and the budget did not ask for copies on the host
        self.fingerprints: dict[TensorEntry, Fingerprint] = {}  # those of the latest check

    def check(
        self, values: Mapping[TensorEntry, Tensor], frozen: Set[TensorEntry], refresh: bool
    ) -> dict[TensorEntry, Change]:
        """Measure the tensors that have a snapshot, and take one of those that do not.

        Of a ``frozen`` tensor only a fingerprint is kept. ``refresh`` starts a new window.
        """
        self.fingerprints = {}
        layouts = {entry: _layout(tensor) for entry, tensor in values.items()}
        self._snapshots = {e: s for e, s in self._snapshots.items() if s.layout == layouts.get(e)}
        try:
            changes = self._read(values, refresh)
            # Frozen or unfrozen since: whether it moved still counts, but it needs a new snapshot.
            for entry in changes:
                if (self._snapshots[entry].kept is None) != (entry in frozen):
                    changes[entry] = changes[entry]._replace(totals=None, exact=True)
                    del self._snapshots[entry]
            self._take({e: t for e, t in values.items() if e not in self._snapshots}, frozen)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            # Give the memory back to training. The next check starts again, with fingerprints.
            self._snapshots, self._budget, self.ran_out_of_memory = {}, 0, True
            return {}
        return changes

    def hand_over(self, replaced: Set[TensorEntry], entries: Set[TensorEntry]) -> None:
        """A tensor that has taken another's name is held against that one's snapshot."""
        by_name = {old.info.name: self._snapshots[old] for old in replaced if old in self}
        for entry in entries if by_name else ():
            if entry.info.name in by_name:
                self._snapshots[entry] = by_name[entry.info.name]

    def clear(self) -> None:
        self._snapshots, self.fingerprints = {}, {}

    def __contains__(self, entry: TensorEntry) -> bool:
        return entry in self._snapshots

    def _read(
        self, values: Mapping[TensorEntry, Tensor], refresh: bool
    ) -> dict[TensorEntry, Change]:
        kept = {entry: s.kept for entry, s in self._snapshots.items() if s.kept is not None}
        hashed = [entry for entry, s in self._snapshots.items() if s.baseline is not None]
        prints = dict(zip(hashed, fingerprint([values[entry] for entry in hashed]), strict=True))
        self.fingerprints |= prints
        samples = _samples(
            values, {entry: kept[entry].numel() for entry in prints if entry in kept}
        )
        pairs = [(before, samples.get(entry, values[entry])) for entry, before in kept.items()]
        totals = measure(pairs, self._threshold, refresh=refresh)
        rows = dict(zip(kept, totals, strict=True))
        movements = dict(zip(kept, totals[:, _MOVEMENT].tolist(), strict=True))
        changes = {}
        for entry, snapshot in self._snapshots.items():
            row, now = rows.get(entry), prints.get(entry)
            if now is None or snapshot.baseline is None:
                # Unlogged checks leave the copy alone, so movement shows as a change in the totals.
                latest = movements[entry] if movements[entry][0] else None
                changes[entry] = Change(latest != snapshot.latest, row, exact=True)
                snapshot.latest = None if refresh else latest
                continue
            if row is not None:
                row = extrapolate(
                    row, values[entry].numel(), snapshot.baseline, now, self._threshold
                )
            changes[entry] = Change(now != snapshot.latest, row, exact=False)
            snapshot.latest, snapshot.baseline = now, now if refresh else snapshot.baseline
        return changes

    def _take(self, values: Mapping[TensorEntry, Tensor], frozen: Set[TensorEntry]) -> None:
        if not values:
            return
        copies = [s for s in self._snapshots.values() if s.kept is not None and s.baseline is None]
        room = self._budget - sum(s.cost for s in copies)
        device_room = _DEVICE_BYTES - sum(
            s.cost for s in copies if s.kept is not None and not s.kept.is_cpu
        )
        hashed = []
        for entry in sorted(values, key=lambda entry: values[entry].nbytes):
            tensor = values[entry]
            on_device = tensor.is_cpu or tensor.nbytes <= device_room
            has_place = on_device or self._budget > _DEFAULT_BUDGET
            fits = tensor.nbytes <= room and has_place
            self.filled_the_device |= tensor.nbytes <= room and not (fits or entry in frozen)
            copy = self._copy(tensor, on_device) if fits and entry not in frozen else None
            if copy is None:
                hashed.append(entry)
                continue
            self._snapshots[entry] = _Snapshot(_layout(tensor), copy, copy.nbytes)
            room -= copy.nbytes
            device_room -= 0 if copy.is_cpu else copy.nbytes
        size = max(_LEAST_SAMPLED, min(_MOST_SAMPLED, _SAMPLE_BYTES // (4 * len(hashed) or 1)))
        samples = _samples(values, {entry: size for entry in hashed if entry not in frozen})
        for entry, baseline in zip(hashed, fingerprint([values[e] for e in hashed]), strict=True):
            self.fingerprints[entry] = baseline
            self._snapshots[entry] = _Snapshot(
                _layout(values[entry]), samples.get(entry), 0, baseline, baseline
            )

    def _copy(self, tensor: Tensor, on_device: bool) -> Tensor | None:
        # Not pinned: torch would keep that memory, rounded up to powers of two, after the run.
        device = tensor.device if on_device else "cpu"
        try:
            copy = torch.empty(tensor.shape, dtype=tensor.dtype, device=device)
        except RuntimeError:  # host allocators have no exception class of their own
            if on_device and not tensor.is_cpu:
                raise
            self.ran_out_of_memory = True
            return None
        return copy.copy_(tensor)


def _samples(
    values: Mapping[TensorEntry, Tensor], counts: Mapping[TensorEntry, int]
) -> dict[TensorEntry, Tensor]:
    taken = sample([values[entry] for entry in counts], list(counts.values()))
    return dict(zip(counts, taken, strict=True))
