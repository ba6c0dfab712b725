"""What the page on two runs draws."""

import warnings
from typing import Any

import numpy as np

from ckpt_callbacks._core.pace import STILL
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._outputs.html.data import CURVES, rounded
from ckpt_callbacks._outputs.html.timeline import periods_of
from ckpt_callbacks._record.differences import LABELS, Differences
from ckpt_callbacks._record.pace import spans

_MOST_GROUPS = 13


def differences_data(found: Differences) -> dict[str, Any]:
    paces, layers = found.paces, found.runs[0].layers
    ends = [spans(run, paces.has_steps)[:, 1] for run in found.runs]
    places = np.union1d(*ends)
    first, second = (run.curves for run in found.runs)
    groups = [name for name in first if name in second and np.nanmax(first[name]["values"])]

    def curve(side: int, name: str) -> dict[str, Any]:
        own, values = found.runs[side].curves[name], np.full((len(CURVES), len(places)), np.nan)
        values[:, np.searchsorted(places, ends[side])] = [own[key] for key in CURVES]
        figures = dict(zip(CURVES, map(rounded, values), strict=True))
        return {"name": LABELS[side], "estimated": bool((own["exact"] == 0).any()), **figures}

    with warnings.catch_warnings():
        warnings.simplefilter("ignore", RuntimeWarning)  # where neither run moves
        logs = np.log(paces.by_layer.clip(1 / STILL, STILL))
        periods = [
            {
                "from": int(paces.windows[period[0], 0]),
                "to": int(paces.windows[period[-1], 1]),
                "ratios": rounded(np.exp(np.nanmean(logs[period], axis=0))),
            }
            for period in periods_of(len(logs))
        ]
    noun = "step " if paces.has_steps else "#"
    return {
        "states": [],
        "causes": [],
        "prefix": printable(layers.prefix),
        "layer": {"words": list(map(printable, layers.labels))},
        "labels": [f"{noun}{place:,}" for place in places.tolist()],
        "noun": noun,
        "still": STILL,
        "periods": periods,
        "groups": [
            {"name": printable(name), "curves": [curve(0, name), curve(1, name)]}
            for name in (groups or ["all"])[:_MOST_GROUPS]
        ],
        "history": {"steps": places.tolist() if paces.has_steps else None, "joined": True},
    }
