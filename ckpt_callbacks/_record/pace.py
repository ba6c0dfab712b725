"""How far each module moved in one run against another, window by window."""

import math
import warnings
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import expert_layer
from ckpt_callbacks._core.pace import STILL, Pace
from ckpt_callbacks._record.history import History

Floats = NDArray[np.float64]
_TWICE = math.log(2)
_FIRST_WINDOWS = 3  # later on, a difference is mixed with all that it has set off
_RATES_DIFFER = math.log(1.2)


class Paces(NamedTuple):
    windows: NDArray[np.int64]  # a start and an end for each: steps, or else counts of checks
    has_steps: bool
    are_alike: bool  # both runs were checked at these very steps
    by_layer: Floats  # windows x the first run's layers: the second run's pace over the first's
    worst_first: list[Pace]


class _Stretch(NamedTuple):
    module: int
    first: int
    last: int
    size: float  # the log of the ratio, as it usually is
    onset: float  # and as it begins
    oddness: float  # against the model's other modules
    rates: float  # the log of the ratio of the learning rates


def spans(run: History, has_steps: bool) -> NDArray[np.int64]:
    """Where each check starts and ends."""
    if has_steps:
        return np.array([(check.step_before, check.step) for check in run.checks], np.int64)
    return np.array([(index, index + 1) for index in range(len(run.checks))], np.int64)


def have_steps(*runs: History) -> bool:
    checks = (check for run in runs for check in run.checks)
    lengths = (
        None not in (c.step_before, c.step) and (c.step or 0) > (c.step_before or 0) for c in checks
    )
    return all(run.steps for run in runs) and all(lengths)


def compare_paces(
    first: History, second: History, names: Sequence[tuple[str, str]], explained: Collection[str]
) -> Paces:
    """``names`` pairs the tensors to compare, as each run calls them.

    Those that are ``explained`` already are drawn, and not reported again.
    """
    has_steps = have_steps(first, second)
    own = spans(first, has_steps), spans(second, has_steps)
    windows = _windows(*own)
    modules: dict[tuple[int, str, bool], list[str]] = {}
    for name, _ in names:
        key = first.layers.row_of[name], owner_of(name) or name, name in explained
        modules.setdefault(key, []).append(name)
    members, other_name = list(modules.values()), dict(names)
    starts = np.cumsum([0, *map(len, members)])[:-1]
    layer_of = np.array([layer for layer, _, _ in modules], np.intp)
    by_layer = np.full((len(windows), len(first.layers.labels)), np.nan)
    if not (len(windows) and members):
        return Paces(windows, has_steps, True, by_layer, [])
    ordered = [name for module in members for name in module]
    (a, rates_a), (b, rates_b) = (
        _moved(run, run_names, starts, checks, windows)
        for run, run_names, checks in (
            (first, ordered, own[0]),
            (second, [other_name[name] for name in ordered], own[1]),
        )
    )
    known = [set(map(tuple, checks.tolist())) for checks in own]
    alike = np.array([all(tuple(w) in each for each in known) for w in windows.tolist()])
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore", RuntimeWarning)  # for medians of nothing
        logs, rates = np.log(b / a), np.log(rates_b / rates_a)
        usual = np.nan_to_num(np.nanmedian(np.where(np.isfinite(logs), logs, np.nan), axis=1))
        # Steps partly cancel, so a longer window shows a slower pace. Only the layers then compare.
        bias = np.where(alike, 0, usual)[:, None]
        experts = np.array([expert_layer(module[0]) is not None for module in members])
        logs[np.isinf(logs) & experts] = np.nan
        alone = np.where(np.isinf(logs), np.sign(logs), 0)
        logs = np.clip(logs - bias, -math.log(STILL), math.log(STILL))
        for layer in set(layer_of.tolist()):
            sums = [np.nansum(each[:, layer_of == layer], axis=1) for each in (a, b)]
            by_layer[:, layer] = sums[1] / sums[0] / np.exp(bias[:, 0])
            # A part that moves in one run alone must not be lost in the layer's sum.
            side = np.sign(alone[:, layer_of == layer].sum(axis=1))
            by_layer[side != 0, layer] = STILL ** side[side != 0]
        logs[:, [is_explained for _, _, is_explained in modules]] = np.nan
        found = _stretches(logs, logs - (usual[:, None] - bias), rates)
    paces = _by_layer(found, members, layer_of, first.layers.labels, windows, has_steps)
    return Paces(windows, has_steps, bool(alike.all()), by_layer, paces)


def _windows(first: NDArray[np.int64], second: NDArray[np.int64]) -> NDArray[np.int64]:
    """The checks of the run that has the longer ones, within the steps that both cover."""
    low, high = max(first[0, 0], second[0, 0]), min(first[-1, 1], second[-1, 1])
    coarse = max(first, second, key=lambda checks: np.median(np.diff(checks))).clip(
        low, max(low, high)
    )
    lengths = coarse[:, 1] - coarse[:, 0]
    # A run's last check may cover a single step.
    usual = np.median(lengths[lengths > 0].tolist() or [1])
    return np.compress(4 * lengths >= usual, coarse, axis=0)


def _moved(
    run: History,
    names: list[str],
    starts: NDArray[Any],
    checks: NDArray[Any],
    windows: NDArray[Any],
) -> tuple[Floats, Floats]:
    """Windows x modules: the sum of all changes, and the learning rate."""
    columns = [run.column_of[name] for name in names]
    sizes = np.array([run.tensors[name].values for name in names], np.float32)
    with np.errstate(all="ignore"):
        deltas = run.figure("mean_delta")[:, columns] * sizes
    deltas[~run.learning[:, columns]] = 0
    moved = np.add.reduceat(np.nan_to_num(deltas, posinf=0), starts, axis=1, dtype=np.float64)
    rates = np.fmax.reduceat(run.figure("learning_rate")[:, columns], starts, axis=1)
    begins = np.searchsorted(checks[:, 1], windows[:, 0], side="right")
    ends = np.searchsorted(checks[:, 0], windows[:, 1], side="left")
    result = np.full((2, len(windows), len(starts)), np.nan)
    for row, (window, begin, end) in enumerate(zip(windows, begins, ends, strict=True)):
        if begin < end:  # a resume can leave a gap
            inside = checks[begin:end]
            overlap = np.diff(inside.clip(*window))[:, 0]
            shares = overlap / np.diff(inside)[:, 0] * (window[1] - window[0]) / overlap.sum()
            result[0, row] = shares @ moved[begin:end]
            result[1, row] = rates[end - 1] if inside[-1, 1] == window[1] else np.nan
    return result[0], result[1]


def _stretches(logs: Floats, oddness: Floats, rates: Floats) -> list[_Stretch]:
    """For each module, the run of windows with the most excess over a factor of two."""
    needed, found = _TWICE / 2 * max(1, len(logs) / 50), []
    for module, series in enumerate(logs.T):
        best = []
        for sign in (1, -1):
            total = np.cumsum(np.nan_to_num(np.r_[0, sign * series - _TWICE]))
            gain = total - np.minimum.accumulate(total)
            if gain[end := int(gain.argmax())] >= needed:
                best.append((end - int(total[end::-1].argmin()), end))
        if best:
            start, end = min(best)  # the earlier, since a layer that runs ahead then slows down
            early = np.s_[start : min(end, start + _FIRST_WINDOWS), module]
            onset, odd = (float(np.nanmedian(each[early])) for each in (logs, oddness))
            rate = float(np.nan_to_num(np.nanmedian(rates[early]), posinf=0, neginf=0))
            if abs(size := float(np.nanmedian(series[start:end]))) >= _TWICE:
                found.append(_Stretch(module, start, end - 1, size, onset, odd, rate))
    return found


def _by_layer(
    found: list[_Stretch],
    members: list[list[str]],
    layer_of: NDArray[np.intp],
    labels: list[str],
    windows: NDArray[np.int64],
    has_steps: bool,
) -> list[Pace]:
    def badness(stretch: _Stretch) -> tuple[float, float]:
        rates = abs(stretch.rates) if abs(stretch.rates) > _RATES_DIFFER else 0
        # What differs later than another layer may only follow from it.
        delay = (stretch.first - earliest) / len(windows)
        return round(rates, 1), (abs(stretch.onset) + abs(stretch.oddness)) / (1 + 2 * delay)

    def label(place: int) -> str:
        return f"step {place:,}" if has_steps else f"checkpoint {place + 1:,}"

    earliest = min((stretch.first for stretch in found), default=0)
    groups: dict[tuple[int, bool], list[_Stretch]] = {}
    for stretch in sorted(found, key=badness, reverse=True):
        groups.setdefault((int(layer_of[stretch.module]), stretch.size > 0), []).append(stretch)
    paces = []
    for (layer, _), (worst, *others) in groups.items():
        # Those at under a third of the worst are another matter.
        alike = [worst, *(s for s in others if abs(s.size) > abs(worst.size) - math.log(3))]
        start = int(windows[min(each.first for each in alike), 0])
        last = max(each.last for each in alike)
        paces.append(
            Pace(
                layer=labels[layer],
                is_whole=len(alike) == int(np.count_nonzero(layer_of == layer)),
                ratio=math.exp(float(np.median([each.size for each in alike]))),
                step=start if has_steps else None,
                since=label(start),
                until=label(int(windows[last, 1])) if last < len(windows) - 1 else None,
                share=(worst.last + 1 - worst.first) / len(windows),
                learning_rate_ratio=math.exp(worst.rates) if badness(worst)[0] else None,
                names=[name for each in sorted(alike) for name in members[each.module]],
            )
        )
    return paces
