"""Combine the ranks' sightings into one that every rank holds. Weights never travel."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import astuple
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpt_callbacks._core.figures import MAXIMA, SUMS, Total, Totals
from ckpt_callbacks._core.model.tensors import TensorInfo
from ckpt_callbacks._live.distributed.ranks import Ranks
from ckpt_callbacks._live.sighting import RunSighting, Sighting, TensorSighting

Table = NDArray[np.float64]  # a row for each tensor
Flags = NDArray[np.bool_]

_COLUMN = {field: column for column, field in enumerate(TensorSighting._fields)}
_COUNTS = slice(Total.VALUES, Total.FINITE_AFTER + 1)
_ABSENT = -np.inf  # loses against any rank that has the tensor
_EXACT_IN_A_FLOAT = 1 << 53


class _Maxima(NamedTuple):
    seen: Table
    totals: Table
    digests_differ: Flags
    idle_rank: Table  # the last rank on which the tensor did not learn
    run: RunSighting
    same_step: bool


class Reducer:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._catalog = _Catalog()

    @property
    def ranks_differ(self) -> bool:
        """Whether ranks were last seen to hold different tensors, so that none can judge alone."""
        return len(self._catalog.listings) > 1

    def combine(self, local: Sighting, step: int) -> Sighting:
        """Evidence counts when any rank has it, since a shard alone may be empty or at rest."""
        self._catalog.agree(self._ranks, local.infos)
        own = np.array(local.tensors, float).reshape(-1, len(_COLUMN))
        maxima = self._maxima(local, own, step)
        seen, run = maxima.seen, maxima.run
        # Experts or pipeline stages can be different tensors under one name.
        namesakes = maxima.digests_differ & (seen[:, _COLUMN["replicated"]] == 0)
        totals = np.hstack([self._sums(local, namesakes), maxima.totals])
        if (hidden := namesakes & (maxima.idle_rank != _ABSENT)).any():
            seen[hidden] = self._as_seen_where_idle(own, maxima.idle_rank, hidden)
        if not maxima.same_step:
            self._ranks.part_after_this_check()
        comparable = maxima.same_step and not run.drifts_on_purpose
        seen[:, _COLUMN["differs"]] = maxima.digests_differ & comparable
        tensors = [TensorSighting(*row) for row in seen.tolist()]
        return Sighting(self._catalog.infos, tensors, totals, run, [])

    def _maxima(self, local: Sighting, own: Table, step: int) -> _Maxima:
        spread = self._catalog.spread
        digests = np.array(
            [np.nan if d is None else d % _EXACT_IN_A_FLOAT for d in local.digests], float
        )
        seen, totals, highest, minus_lowest, idle_rank, run, steps = _reduce_together(
            self._ranks.maximum,
            spread(own, _ABSENT),
            spread(local.totals[:, MAXIMA], 0),
            # The maxima of x and of -x show whether all ranks hold the same x.
            spread(np.nan_to_num(digests, nan=_ABSENT), _ABSENT),
            spread(np.nan_to_num(-digests, nan=_ABSENT), _ABSENT),
            spread(np.where(_is_idle(own), self._ranks.rank, _ABSENT), _ABSENT),
            np.array(local.run, float),
            np.array([step, -step], float),
        )
        differ, same_step = highest > -minus_lowest, bool(steps[0] == -steps[1])
        return _Maxima(seen, totals, differ, idle_rank, RunSighting(*run.tolist()), same_step)

    def _sums(self, local: Sighting, namesakes: Flags) -> Totals:
        """Shards and namesakes add up. Replicas count once, however the mesh arranges them."""
        whole = np.array([max(info.values, 1) for info in local.infos], float)
        sums, copies = _reduce_together(
            self._ranks.sum,
            self._catalog.spread(local.totals[:, SUMS], 0),
            self._catalog.spread(local.totals[:, Total.VALUES] / whole, 0),
        )
        sums /= np.where(namesakes, 1, np.maximum(copies.round(), 1))[:, None]
        # Among replicas that have drifted, one changed value or one NaN must not average away.
        sums[:, _COUNTS] = np.ceil(sums[:, _COUNTS].round(6))
        return sums

    def _as_seen_where_idle(self, own: Table, idle_rank: Table, wanted: Flags) -> Table:
        """A namesake that learns on one rank must not hide one that is stuck on another."""
        rows = self._catalog.spread(own, _ABSENT)
        rows[idle_rank != self._ranks.rank] = _ABSENT
        return self._ranks.maximum(rows[wanted])


class _Catalog:
    """Every rank's tensors in one order. Pipeline stages and experts differ by rank."""

    def __init__(self) -> None:
        self.infos: tuple[TensorInfo, ...] = ()
        self._own: tuple[TensorInfo, ...] | None = None
        self._own_listing = b""
        self.listings: list[bytes] = []
        self._own_rows: list[int] = []

    def agree(self, ranks: Ranks, own: tuple[TensorInfo, ...]) -> None:
        if own is not self._own:
            self._own, self.listings = own, []
            self._own_listing = json.dumps([astuple(info) for info in own]).encode()
        listings = list(dict.fromkeys(ranks.share("tensors", self._own_listing)))
        if listings == self.listings:
            return
        union: dict[str, TensorInfo] = {}
        for listing in listings:
            for info in map(_info_from_json, json.loads(listing)):
                union.setdefault(info.name, info)
        row_of = {name: row for row, name in enumerate(union)}
        self.listings, self.infos = listings, tuple(union.values())
        self._own_rows = [row_of[info.name] for info in own]

    def spread(self, own: Table, fill: float) -> Table:
        """From a row for each of this rank's tensors to a row for each of everyone's."""
        table = np.full((len(self.infos), *own.shape[1:]), fill, float)
        table[self._own_rows] = own
        return table


def _info_from_json(fields: list[Any]) -> TensorInfo:
    fields = [tuple(field) if isinstance(field, list) else field for field in fields]
    return TensorInfo(*fields)


def _is_idle(seen: Table) -> Flags:
    measured, moved, looks, size = (
        seen[:, _COLUMN[field]] > 0 for field in ("measured", "moved", "looks", "size")
    )
    idle: Flags = measured & (~moved | (looks & ~size))
    return idle


def _reduce_together(reduce: Callable[[Table], Table], *tables: Table) -> list[Table]:
    """One collective for all the tables."""
    flat = reduce(np.concatenate([table.ravel() for table in tables]))
    pieces = np.split(flat, np.cumsum([table.size for table in tables])[:-1])
    return [piece.reshape(table.shape) for piece, table in zip(pieces, tables, strict=True)]
