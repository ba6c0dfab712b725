"""Stop a non-finite model before it is saved, so that rotation spares the last good save."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress

from torch import Tensor

from ckpt_callbacks._checkpoints import paths
from ckpt_callbacks._diff.fingerprint import fingerprint
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._live.inventory import Inventory
from ckpt_callbacks._live.options import Options
from ckpt_callbacks._live.ranks import Ranks
from ckpt_callbacks._live.scalars import largest_magnitudes, to_floats
from ckpt_callbacks._rules.evidence import names_under
from ckpt_callbacks._rules.finding import Finding
from ckpt_callbacks._rules.weights import NON_FINITE, naming_good_save, non_finite_save

_STATISTICS = ("running_mean", "running_var")


class SaveGate:
    """Lives on every rank. Each reads its own values, once for each save."""

    def __init__(self, inventory: Inventory, options: Options, ranks: Ranks) -> None:
        self._inventory, self._ignore, self._ranks = inventory, options.ignore, ranks
        self._is_off = options.severity.get(NON_FINITE.name) == "off"
        self._at_start: dict[str, Tensor] = {}  # each tensor's largest magnitude
        self._good: dict[str, int | None] = {}  # each path's step, the latest last
        self._saves_in_step: Counter[int] = Counter()

    def note_start(self) -> None:
        """Masks and observers hold Inf from the start. This does not wait for the device."""
        self._at_start = _magnitudes(self._values(()))

    def note_good(self, path: str, step: int | None) -> None:
        self._good.pop(path, None)
        self._good[path] = step

    def inspect(self, step: int, learned: Collection[str], *, collective: bool) -> list[Finding]:
        """Before a save. ``collective`` says that every rank is known to take part in it."""
        if self._is_off:
            return []
        self._saves_in_step = Counter({step: self._saves_in_step[step] + 1})
        sharded = self._inventory.is_sharded
        heard = self._ranks.compare_notes(
            f"save/{step}/{self._saves_in_step[step]}",
            self._broken(learned),
            all_come=collective or sharded,
        )
        counts: Counter[str] = Counter()
        for name, count in (item for broken in heard for item in broken.items()):
            # Shards add up, and replicas count once.
            counts[name] = counts[name] + count if sharded else max(counts[name], count)
        return [non_finite_save(counts, step, is_saved=False)] if counts else []

    def review(
        self, step: int, learned: Collection[str], saves: Mapping[str, int]
    ) -> list[Finding]:
        """After saves that nobody announced. NaN stays, so what is finite now was then."""
        if self._is_off or not saves or self._inventory.is_sharded:
            return []
        if counts := self._broken(learned):
            return [non_finite_save(counts, step, is_saved=True)]
        for path, saved_step in saves.items():
            self.note_good(path, saved_step)
        return []

    def naming_the_good_save(self, findings: list[Finding]) -> list[Finding]:
        if any(finding.rule == NON_FINITE.name for finding in findings):
            for path, step in reversed(self._good.items()):
                with suppress(OSError, CheckpointError):  # it has been rotated out
                    paths.look_up(path)
                    return [naming_good_save(finding, path, step) for finding in findings]
        return findings

    def _values(self, learned: Collection[str]) -> dict[str, Tensor]:
        """What training writes to. A frozen base is never read."""
        entries = self._inventory.entries
        ignored = names_under(self._ignore, [entry.info for entry in entries.values()])
        trained = {*learned, *self._at_start}
        return {
            name: values
            for name, entry in entries.items()
            if (entry.shard.tensor.requires_grad or name in trained or name.endswith(_STATISTICS))
            and not (self._is_off or name in ignored)
            and (values := entry.shard.values()) is not None
        }

    def _broken(self, learned: Collection[str]) -> dict[str, int]:
        """The count of NaN and Inf in each tensor that is worse off than at the start."""
        values = self._values(learned)
        now = _magnitudes(values)
        sizes = zip(now, to_floats(list(now.values())), strict=True)
        names = [
            name
            for name, size in sizes
            if math.isinf(size) and _is_worse(now[name], self._at_start.get(name))
        ]
        prints = fingerprint([values[name] for name in names])
        return {name: each.nonfinite for name, each in zip(names, prints, strict=True)}


def _magnitudes(values: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return dict(zip(values, largest_magnitudes(list(values.values())), strict=True))


def _is_worse(now: Tensor, at_start: Tensor | None) -> bool:
    """``now`` is not finite. A tensor that was not read at the start may have held Inf then."""
    if at_start is not None and not at_start.isinf():
        return bool(at_start.isfinite())
    return bool(now.isnan())
