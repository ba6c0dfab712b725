"""Stop a non-finite model before it is saved, so that rotation spares the last good save."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping

from torch import Tensor

from ckpt_callbacks._checkpoints import paths
from ckpt_callbacks._checkpoints.layout import is_weights_name
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.tensors import names_under
from ckpt_callbacks._diff.fingerprint import fingerprint
from ckpt_callbacks._diff.scalars import largest_magnitudes, to_floats
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._live.distributed.ranks import Ranks
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._rules.weights import NON_FINITE, naming_good_save, non_finite_save

_STATISTICS = ("running_mean", "running_var")


class NanGuard:
    """Lives on every rank. Each reads its own values, once for each save."""

    def __init__(self, index: ModelIndex, options: MonitorOptions, ranks: Ranks) -> None:
        self._index, self._ignore, self._ranks = index, options.ignore, ranks
        self._is_off = options.severity.get(NON_FINITE.name) == "off"
        self._at_start: dict[str, Tensor] = {}  # each tensor's largest magnitude
        self._good: dict[str, int | None] = {}  # each path's step, the latest last
        self._versions: dict[str, object] = {}  # of those that can be overwritten unseen
        self._is_finite = False
        self._alarms: Counter[int] = Counter()  # in the latest batch; each uses its notes up

    def note_start(self) -> None:
        """Masks and observers hold Inf from the start. This does not wait for the device."""
        self._at_start = _magnitudes(self._values(()))

    def note_resume(self, path: str) -> None:
        self._good, self._versions = {path: None}, {path: _version(path)}

    def note_save(self, path: str, step: int) -> None:
        """Good or bad as the latest inspection found the weights."""
        self._good.pop(path, None)
        self._versions.pop(path, None)
        if self._is_finite:
            self._good[path] = step

    def inspect(
        self, step: int, batch: int, learned: Collection[str], *, collective: bool, uneven: bool
    ) -> list[Finding]:
        """Before a save. ``collective`` says that every rank is known to take part in it.

        ``batch`` counts from this process's start, so unlike ``step`` it never goes back.
        """
        self._is_finite = False
        sharded = self._index.is_sharded
        # One rank that raised alone would leave the others inside the save of their shards.
        if self._is_off or (sharded and self._ranks.size > 1 and not self._ranks.together):
            return []
        heard = self._ranks.compare_notes(
            f"save/{batch}/{self._alarms[batch]}",
            self._broken(learned),
            all_come=collective or sharded,
            uneven=uneven,
        )
        self._is_finite = not heard
        self._alarms = Counter({batch: self._alarms[batch] + bool(heard)})
        counts: Counter[str] = Counter()
        for name, count in (item for broken in heard for item in broken.items()):
            # Shards add up, and replicas count once.
            counts[name] = counts[name] + count if sharded else max(counts[name], count)
        return [non_finite_save(counts, step, is_saved=False)] if counts else []

    def review(
        self, step: int, learned: Collection[str], saves: Mapping[str, int]
    ) -> list[Finding]:
        """After saves that nobody announced. NaN stays, so what is finite now was then."""
        if self._is_off or not saves or self._index.is_sharded:
            return []
        counts = self._broken(learned)
        self._is_finite = not counts
        for path, saved_step in saves.items():
            self.note_save(path, saved_step)
            self._versions[path] = _version(path)
        return [non_finite_save(counts, step, is_saved=True)] if counts else []

    def naming_the_good_save(self, findings: list[Finding]) -> list[Finding]:
        if not any(f.rule == NON_FINITE.name for f in findings) or self._began_broken():
            return findings
        if not (left := {path: step for path, step in self._good.items() if self._is_intact(path)}):
            return findings
        step = next(reversed(left.values()))
        latest = [path for path in left if left[path] == step]
        return [naming_good_save(finding, latest, step) for finding in findings]

    def _is_intact(self, path: str) -> bool:
        version = _version(path)
        return version is not None and self._versions.get(path, version) == version

    def _began_broken(self) -> bool:
        """A resume from a NaN checkpoint, as opposed to a spare tensor that was never filled."""
        return 2 * sum(bool(size.isnan()) for size in self._at_start.values()) > len(self._at_start)

    def _values(self, learned: Collection[str]) -> dict[str, Tensor]:
        """What training writes to. A frozen base is never read."""
        if self._is_off:
            return {}
        entries = self._index.entries
        ignored = names_under(self._ignore, [entry.info for entry in entries.values()])
        trained = {*learned, *self._at_start}
        return {
            name: values
            for name, entry in entries.items()
            if (entry.shard.tensor.requires_grad or name in trained or name.endswith(_STATISTICS))
            and name not in ignored
            and (values := entry.shard.values()) is not None
        }

    def _broken(self, learned: Collection[str]) -> dict[str, int]:
        """The count of NaN and Inf in each tensor that is worse off than at the start."""
        values = self._values(learned)
        now = _magnitudes(values)
        sizes = zip(now, to_floats(list(now.values())), strict=True)
        names = [name for name, size in sizes if math.isinf(size)]
        if names and not self._began_broken():
            names = [name for name in names if _is_worse(now[name], self._at_start.get(name))]
        prints = fingerprint([values[name] for name in names])
        return {name: each.nonfinite for name, each in zip(names, prints, strict=True)}


def _version(path: str) -> object:
    """Changes when the weights there are written again. None once they are gone."""
    try:
        if not (entry := paths.look_up(path)).is_folder:
            return entry
        return [each for name, each in sorted(paths.listing(path).items()) if is_weights_name(name)]
    except (OSError, CheckpointError):
        return None


def _magnitudes(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(zip(values, largest_magnitudes(list(values.values())), strict=True))


def _is_worse(now: Tensor, at_start: Tensor | None) -> bool:
    """``now`` is not finite. A tensor that was not read at the start may have held Inf then."""
    if at_start is not None and not at_start.isinf():
        return bool(at_start.isfinite())
    return bool(now.isnan())
