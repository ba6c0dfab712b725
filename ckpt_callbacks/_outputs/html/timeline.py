"""The map of layer by step. Where checks share a column, each layer shows its worst."""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.states import ABSENT, TensorState

MOST_PERIODS = 60


def periods_of(count: int) -> list[NDArray[np.intp]]:
    return np.array_split(np.arange(count), min(count, MOST_PERIODS)) if count else []


class Timeline:
    def __init__(self, run: History) -> None:
        self._run, self._periods = run, periods_of(len(run.checks))
        ever_changed = ((run.states != TensorState.FROZEN) & (run.states != ABSENT)).any(0)
        self._layers = [
            np.flatnonzero(run.layer_rows == row) for row in range(len(run.layers.labels))
        ]
        # A base that stays frozen is counted apart, or it would hide when its adapter stops.
        self._members = [
            own[ever_changed[own]] if ever_changed[own].any() else own for own in self._layers
        ]
        # A live run knows a base that is frozen on purpose: the same parts in every layer.
        parts = np.array([run.layers.part_of(name) for name in run.tensors])
        is_meant = run.tally.tensors["trainable"] | np.isin(parts, parts[ever_changed])
        self._never = ~ever_changed & (is_meant | (not run.is_live))
        self._worst = [self._worst_checks(columns) for columns in self._members]

    def checks_shown(self) -> list[int]:
        """Those that stand out from their period come first."""
        ends = {int(period[-1]) for period in self._periods}
        uses = Counter(check for layer in self._worst for check in layer)
        return sorted(uses, key=lambda check: (check in ends, -uses[check]))

    def periods(
        self, detailed: Collection[int], rounded: Callable[[ArrayLike], list[float | None]]
    ) -> list[dict[str, Any]]:
        updates, exact = self._run.figure("relative_update"), self._run.figure("exact")
        periods = []
        for index, period in enumerate(self._periods):
            cells, medians = [], []
            for own, members, worst in zip(self._layers, self._members, self._worst, strict=True):
                at = worst[index]
                states = self._run.states[at, members]
                moved = np.sort(updates[at, members][states != TensorState.FROZEN])
                moved = moved[np.isfinite(moved)].tolist()
                medians.append(
                    (moved[len(moved) // 2] + moved[~(len(moved) // 2)]) / 2 if moved else np.nan
                )
                counts = np.bincount(states - ABSENT, minlength=len(TensorState) + 1)[1:].tolist()
                cell = {"at": at, "counts": counts, "estimated": not exact[at, members].all()}
                present = self._run.states[at, own] != ABSENT
                cell["never"] = int(self._never[own][present].sum()) * (len(own) > len(members))
                if at not in detailed:  # so that a click still opens this very step
                    cell["states"] = self._run.states[at, own].tolist()
                cells.append(cell)
            for cell, value in zip(cells, rounded(medians), strict=True):
                cell["value"] = value
            periods.append({"first": int(period[0]), "last": int(period[-1]), "cells": cells})
        return periods

    def _worst_checks(self, columns: NDArray[np.intp]) -> list[int]:
        """For each period. Of equals the last is taken, so that layers mostly agree."""
        states = self._run.states[:, columns]
        counts = [(states == state).sum(1) for state in reversed(TensorState)]
        ranks = np.argsort(np.lexsort(counts))
        return [int(period[ranks[period].argmax()]) for period in self._periods]
