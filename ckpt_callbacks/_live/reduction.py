"""Combine the ranks' sightings into one that every rank holds. Weights never travel."""

from __future__ import annotations

import json
from dataclasses import astuple

import numpy as np
from torch.distributed import ReduceOp

from ckpt_callbacks._diff.figures import MAXIMA, SUMS, Total
from ckpt_callbacks._live.ranks import Ranks
from ckpt_callbacks._live.sighting import RunSighting, Sighting, TensorSighting
from ckpt_callbacks._rules.evidence import TensorInfo

_FIELDS = len(TensorSighting._fields)
_DIFFERS, _REPLICATED = map(TensorSighting._fields.index, ("differs", "replicated"))
_COUNTS = slice(Total.VALUES, Total.FINITE_AFTER + 1)


class Reducer:
    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks
        self._own_infos: tuple[TensorInfo, ...] | None = None
        self._own_catalog = b""
        self._catalogs: list[bytes] = []
        self._infos: tuple[TensorInfo, ...] = ()
        self._places: list[int] = []

    def combine(self, local: Sighting, step: int) -> Sighting:
        self._agree_on_tensors(local.infos)
        count, places = len(self._infos), self._places

        # The maximum of x and of -x shows whether all ranks hold the same x. A float64 holds half
        # a digest exactly.
        halves = np.array([divmod(d or 0, 1 << 32) for d in local.digests], float).reshape(-1, 2)
        whole = np.array([digest is not None for digest in local.digests], bool)
        bounds = np.where(whole[:, None], np.hstack([halves, -halves]), -np.inf)
        own = np.hstack(
            [np.array(local.tensors, float).reshape(-1, _FIELDS), local.totals[:, MAXIMA], bounds]
        )
        maxima = np.full((count, own.shape[1]), -np.inf)
        maxima[places] = own
        flat = self._ranks.reduce(np.append(maxima, [*local.run, step, -step]), ReduceOp.MAX)
        maxima, (*run, last_step, minus_first_step) = (
            flat[: maxima.size].reshape(maxima.shape),
            flat[maxima.size :].tolist(),
        )
        seen, bounds = maxima[:, :_FIELDS], maxima[:, -4:]

        sums = np.zeros((count, SUMS.stop + 1))
        copies = np.maximum(np.array(local.copies, float), 1).reshape(-1, 1)
        sums[places] = np.column_stack([local.totals[:, SUMS] / copies, whole])
        sums = self._ranks.reduce(sums, ReduceOp.SUM)
        holders = sums[:, -1]
        differs = (holders > 1) & (bounds[:, :2] != -bounds[:, 2:]).any(axis=1)
        # Replicas count once. Tensors that only share a name, as experts may, add up.
        replicas = np.where(differs & (seen[:, _REPLICATED] == 0), 1, np.maximum(holders, 1))
        totals = np.hstack([sums[:, SUMS] / replicas[:, None], maxima[:, _FIELDS:-4]])
        totals[:, _COUNTS] = np.ceil(totals[:, _COUNTS].round(6))
        seen[:, _DIFFERS] = differs & (last_step == -minus_first_step)
        tensors = [TensorSighting(*row) for row in seen.tolist()]
        return Sighting(self._infos, tensors, totals, RunSighting(*run), [], [])

    def _agree_on_tensors(self, infos: tuple[TensorInfo, ...]) -> None:
        """Pipeline stages and experts differ by rank, so the table covers the union of names."""
        if infos is not self._own_infos:
            self._own_infos, self._catalogs = infos, []
            self._own_catalog = json.dumps([astuple(info) for info in infos]).encode()
        catalogs = list(dict.fromkeys(self._ranks.share(self._own_catalog)))
        if catalogs == self._catalogs:
            return
        union: dict[str, TensorInfo] = {}
        for catalog in catalogs:
            for row in json.loads(catalog):
                fields = [tuple(field) if isinstance(field, list) else field for field in row]
                union.setdefault(row[0], TensorInfo(*fields))  # type: ignore[arg-type]
        place_of = {name: place for place, name in enumerate(union)}
        self._catalogs, self._infos = catalogs, tuple(union.values())
        self._places = [place_of[info.name] for info in infos]
