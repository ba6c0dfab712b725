"""What the page's scripts draw, as JSON: columns of values, with figures to five digits."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckpt_callbacks._core.figures import GroupFigures
from ckpt_callbacks._core.model.layers import find_layers
from ckpt_callbacks._core.text import printable, shape
from ckpt_callbacks._record.history import ABSENT, History, TensorState, tensor_states

_SHARED = ("relative_update", "max_delta", "value_update_rate")
_CURVES = (*_SHARED, "update_rate")
_FIGURES = (*_SHARED, "mean_delta", "cosine", "max_abs_after")
_MOST_CURVES = 12
_MOST_PERIODS = 60


def run_data(run: History, detailed: list[int], *, history: bool) -> dict[str, Any]:
    layers = find_layers({name: tensor.kind for name, tensor in run.tensors.items()})
    rows = np.array([layers.row_of[name] for name in run.tensors], dtype=np.intp)
    data = {
        "states": [state.word for state in TensorState],
        "names": [printable(name) for name in run.tensors],
        "kind": _coded(tensor.kind for tensor in run.tensors.values()),
        "category": _coded(tensor.category for tensor in run.tensors.values()),
        "layer": {"words": [printable(label) for label in layers.labels], "codes": rows.tolist()},
        "prefix": printable(layers.prefix),
        "labels": [printable(label) for label in run.labels],
        "detailed": detailed,
        "causes": [
            {
                "rule": printable(cause.first.rule),
                "severity": cause.first.severity,
                "at": cause.seen_in[0],
                "tensors": sorted(run.column_of[n] for n in cause.names if n in run.column_of),
            }
            for cause in run.episodes
        ],
    }
    if history:
        data["history"] = {
            "steps": run.steps,
            "curves": _curves(run),
            "periods": _periods(run, rows, len(layers.labels)),
        }
    return data


def comparison_data(run: History, index: int) -> dict[str, Any]:
    """The table of one comparison. ``tensor`` holds each row's place in the run's names."""
    report = run.reports[index]
    tensors = report.tensors.values()
    columns = run.columns(report)
    judgements = tensor_states(report)
    moving = run.states[: index + 1, columns] == TensorState.MOVING
    return {
        "tensor": columns,
        "state": [state for state, _ in judgements],
        "why": _coded(why for _, why in judgements),
        "shape": _coded(shape(tensor.shape) for tensor in tensors),
        "dtype": _coded(_dtype_text(tensor.dtype_before, tensor.dtype) for tensor in tensors),
        "values": [tensor.values for tensor in tensors],
        "estimated": run.estimated[index, columns].astype(int).tolist(),
        "last_moving": np.where(moving.any(0), index - moving[::-1].argmax(0), ABSENT).tolist(),
        "figures": {key: [_rounded(getattr(t, key)) for t in tensors] for key in _FIGURES},
    }


def _curves(run: History) -> list[dict[str, Any]]:
    sizes = {name: g.values for report in run.reports for name, g in report.categories.items()}
    largest = set(sorted(sizes, key=lambda name: -sizes[name])[:_MOST_CURVES])
    return [
        _curve("all", [report.summary for report in run.reports]),
        *(_curve(n, [r.categories.get(n) for r in run.reports]) for n in sizes if n in largest),
    ]


def _curve(name: str, groups: Sequence[GroupFigures | None]) -> dict[str, Any]:
    return {
        "name": printable(name),
        "estimated": any(group is not None and not group.exact for group in groups),
        **{key: [_rounded(getattr(group, key, None)) for group in groups] for key in _CURVES},
    }


def _periods(run: History, rows: NDArray[np.intp], row_count: int) -> list[dict[str, Any]]:
    """Layer by step. Where comparisons share a column, each layer shows its worst."""
    ever_changed = ((run.states != TensorState.FROZEN) & (run.states != ABSENT)).any(0)
    members = []
    for row in range(row_count):
        # A base that stays frozen would otherwise hide the moment at which its adapter stops.
        live = np.flatnonzero((rows == row) & ever_changed)
        members.append(live if live.size else np.flatnonzero(rows == row))
    count = len(run.reports)
    return [
        {
            "first": int(period[0]),
            "last": int(period[-1]),
            "cells": [_worst_cell(run, period, columns) for columns in members],
        }
        for period in np.array_split(np.arange(count), min(count, _MOST_PERIODS))
    ]


def _worst_cell(
    run: History, period: NDArray[np.intp], columns: NDArray[np.intp]
) -> dict[str, Any]:
    states = run.states[np.ix_(period, columns)]
    counts = np.stack([(states == state).sum(1) for state in TensorState], axis=1).tolist()
    worst = counts.index(max(counts))
    updates = run.updates[period[worst], columns][states[worst] != TensorState.FROZEN]
    updates = updates[np.isfinite(updates)]
    return {
        "at": int(period[worst]),
        "estimated": bool(run.estimated[period[worst], columns].any()),
        "counts": counts[worst],
        "value": _rounded(float(np.median(updates))) if updates.size else None,
    }


def _dtype_text(before: str | None, after: str) -> str:
    return after if before in (None, after) else f"{before} \N{RIGHTWARDS ARROW} {after}"


def _coded(words: Iterable[str]) -> dict[str, Any]:
    """A column with few distinct words, as the words and an index for each row."""
    known: dict[str, int] = {}
    codes = [known.setdefault(word, len(known)) for word in words]
    return {"words": [printable(word) for word in known], "codes": codes}


def _rounded(value: float | None) -> float | None:
    if value is None or not math.isfinite(value):
        return None
    rounded = float(f"{value:.5g}")
    # "All but one value changed" must not read as "all", nor the largest float as infinite.
    return float(value) if rounded == 1 or math.isinf(rounded) else rounded
