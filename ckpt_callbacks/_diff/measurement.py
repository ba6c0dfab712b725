"""Totals in the making, and the test of whether float32 was enough for a piece."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._core.figures import MAXIMA, Total, Totals, merge_by_owner
from ckpt_callbacks._diff.pieces import Job, Pieces
from ckpt_callbacks._diff.readable import readable

BEFORE, AFTER = 0, 1  # the sides
# An extra column: deltas that round to the threshold, and so could lie on either side of it.
TIES = len(Total)
COLUMNS = TIES + 1
# What the fused kernels write, in their order.
KERNEL_COLUMNS = [
    *(Total.ABS_BEFORE, Total.ABS_AFTER, Total.ABS_DELTA),
    *(Total.SQUARED_DELTA, Total.SQUARED_BEFORE, Total.DELTA_DOT_BEFORE),
    *(Total.DIFFERENT, Total.CHANGED, TIES),
    *(Total.MAX_DELTA, Total.MAX_BEFORE, Total.MAX_AFTER),
]
# Squares of magnitudes in this range, and sums of millions of them, fit float32 with room to spare.
SAFE_LEAST, SAFE_MOST = 2.0**-45, 2.0**45
_COUNTS = [Total.VALUES, Total.FINITE_BEFORE, Total.FINITE_AFTER, Total.FINITE_BOTH]


class Measurement(Job):
    """Pairs of tensors, and the rows of totals that backends have added for their pieces."""

    def __init__(
        self,
        pairs: Sequence[tuple[Tensor, Tensor]],
        threshold: float,
        refresh: bool,
        threaded: bool,
    ) -> None:
        self.threshold, self.refresh, self.threaded = threshold, bool(refresh), threaded
        # Kept finite. One that rounds to 0 is below every float32 delta.
        self.threshold32 = float(np.float32(min(threshold, 2 * SAFE_MOST)))
        self._rows, self._owners = [np.zeros((0, len(Total)))], [np.zeros(0, np.int64)]
        befores, afters = [], []
        for pair in pairs:
            before, after = _prepared(*pair, refresh)
            befores.append(before)
            afters.append(after)
        super().__init__(befores, afters)

    def keep(self, rows: Totals, owners: NDArray[np.int64]) -> None:
        self._rows.append(rows)
        self._owners.append(owners)

    def keep_safe(self, rows: Totals, pieces: Pieces) -> Pieces:
        """Keep the rows of a float32 pass that can be trusted, and return the other pieces."""
        owners, starts, stops = pieces.T
        maxima = rows[:, MAXIMA]
        # NaN fails every comparison, and Inf the last.
        in_range = (maxima == 0) | ((maxima >= SAFE_LEAST) & (maxima <= SAFE_MOST))
        safe = in_range.all(axis=1) & (rows[:, TIES] == 0)
        rows[:, _COUNTS] = (stops - starts)[:, None]
        if not self.threshold32:
            rows[:, Total.CHANGED] = rows[:, Total.DIFFERENT]
        self.keep(rows[safe, :TIES], owners[safe])
        unsafe: Pieces = pieces[~safe]
        return unsafe

    def keep_from_kernel(self, out: NDArray[np.floating], segments: Pieces) -> Pieces:
        rows = np.zeros((len(segments), COLUMNS))
        rows[:, KERNEL_COLUMNS] = out[:, : len(KERNEL_COLUMNS)]
        return self.keep_safe(rows, segments)

    def totals(self) -> Totals:
        rows, owners = np.concatenate(self._rows), np.concatenate(self._owners)
        return merge_by_owner(rows, owners, len(self.sizes))


def _prepared(before: Tensor, after: Tensor, refresh: bool) -> tuple[Tensor, Tensor]:
    if refresh and (before.layout != torch.strided or before.is_quantized):
        raise ValueError("refresh needs a plain, dense earlier tensor")
    before, after = readable(before), readable(after)
    if before.numel() != after.numel():
        raise ValueError(
            f"cannot pair {before.numel():,} values with {after.numel():,}: "
            f"the shapes are {tuple(before.shape)} and {tuple(after.shape)}"
        )
    if refresh and not (before.is_contiguous() and before.dtype == after.dtype):
        raise ValueError("refresh needs a contiguous earlier tensor of the later one's dtype")
    if not after.is_contiguous() and before.shape == after.shape and not refresh:
        # No total depends on the order of the values, so follow the one in memory.
        order = sorted(range(after.dim()), key=after.stride, reverse=True)
        return before.permute(order), after.permute(order)
    return before, after
