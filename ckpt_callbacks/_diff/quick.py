"""Totals in float32, and the test of whether float32 was enough for a piece."""

from __future__ import annotations

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._core.figures import MAXIMA, Total, Totals

# An extra column: deltas that round to the threshold, and so could lie on either side of it.
TIES = len(Total)
COLUMNS = TIES + 1
# Squares of magnitudes in this range, and sums of millions of them, fit float32 with room to spare.
TAME_LEAST, TAME_MOST = 2.0**-45, 2.0**45
_COUNTS = [Total.VALUES, Total.FINITE_BEFORE, Total.FINITE_AFTER, Total.FINITE_BOTH]


def rounded_threshold(threshold: float) -> float:
    """The threshold in float32, kept finite. One that rounds to 0 is below every float32 delta."""
    return float(np.float32(min(threshold, 2 * TAME_MOST)))


def quick_totals(
    before: Tensor, after: Tensor, threshold: float, scratch: Tensor, out: Tensor
) -> None:
    """Write a column of ``out`` for each row of two 2-D tensors, given a rounded threshold.

    ``scratch`` has three float32 rows, each at least as large as ``before``. There are no matrix
    or dot products here, because TF32 and its CPU counterpart would round their inputs.
    """
    first, second, delta = scratch[:, : before.numel()].unflatten(1, before.shape).unbind()
    totals = out.unbind()
    old = before if before.dtype == torch.float32 else first.copy_(before)
    new = after if after.dtype == torch.float32 else second.copy_(after)
    torch.sub(new, old, out=delta)

    torch.sum(torch.abs(new, out=second), 1, out=totals[Total.ABS_AFTER])
    _largest(second, totals[Total.MAX_AFTER])
    torch.sum(torch.mul(delta, old, out=second), 1, out=totals[Total.DELTA_DOT_BEFORE])

    torch.sum(torch.abs(old, out=first), 1, out=totals[Total.ABS_BEFORE])
    _largest(first, totals[Total.MAX_BEFORE])
    torch.sum(first.mul_(first), 1, out=totals[Total.SQUARED_BEFORE])

    torch.sum(delta.abs_(), 1, out=totals[Total.ABS_DELTA])
    _largest(delta, totals[Total.MAX_DELTA])
    torch.sum(torch.mul(delta, delta, out=first), 1, out=totals[Total.SQUARED_DELTA])
    if threshold:
        torch.sum(torch.gt(delta, threshold, out=first), 1, out=totals[Total.CHANGED])
        torch.sum(torch.eq(delta, threshold, out=first), 1, out=totals[TIES])
    torch.sum(delta.ne_(0), 1, out=totals[Total.DIFFERENT])


def _largest(magnitudes: Tensor, out: Tensor) -> None:
    # Magnitudes order like their bits, with NaN on top, and integers compare faster.
    torch.amax(magnitudes.view(torch.int32), 1, out=out.view(torch.int32))


def settle(
    rows: Totals, lengths: NDArray[np.int64], threshold: float
) -> tuple[Totals, NDArray[np.bool_]]:
    """Complete the rows of a float32 pass, and say which of them are tame, and so can be kept."""
    maxima = rows[:, MAXIMA]
    # NaN fails every comparison, and Inf the last.
    in_range = (maxima == 0) | ((maxima >= TAME_LEAST) & (maxima <= TAME_MOST))
    tame = in_range.all(axis=1) & (rows[:, TIES] == 0)
    rows[:, _COUNTS] = lengths[:, None]
    if not threshold:
        rows[:, Total.CHANGED] = rows[:, Total.DIFFERENT]
    return rows[:, :TIES], tame
