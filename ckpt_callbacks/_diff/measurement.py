"""Totals in the making, and the test of whether float32 was enough for a piece."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._core.figures import MAXIMA, Total, Totals, merge_by_owner
from ckpt_callbacks._diff.pieces import Piece, readable

# An extra column: deltas that round to the threshold, and so could lie on either side of it.
TIES = len(Total)
COLUMNS = TIES + 1
# Squares of magnitudes in this range, and sums of millions of them, fit float32 with room to spare.
SAFE_LEAST, SAFE_MOST = 2.0**-45, 2.0**45
_COUNTS = [Total.VALUES, Total.FINITE_BEFORE, Total.FINITE_AFTER, Total.FINITE_BOTH]


class Measurement:
    """Pairs of tensors, and the rows of totals that backends have added for their pieces."""

    def __init__(self, threshold: float, refresh: bool, threaded: bool) -> None:
        self.threshold, self.refresh, self.threaded = threshold, bool(refresh), threaded
        # Kept finite. One that rounds to 0 is below every float32 delta.
        self.threshold32 = float(np.float32(min(threshold, 2 * SAFE_MOST)))
        self.befores: list[Tensor] = []
        self.afters: list[Tensor] = []
        self._rows, self._owners = [np.zeros((0, len(Total)))], [np.zeros(0, np.int64)]

    def add(self, before: Tensor, after: Tensor) -> None:
        refresh = self.refresh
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
            before, after = before.permute(order), after.permute(order)
        self.befores.append(before)
        self.afters.append(after)

    def likeness(self, owner: int) -> tuple[torch.dtype, torch.dtype, torch.device]:
        before = self.befores[owner]
        return before.dtype, self.afters[owner].dtype, before.device

    def keep(self, rows: Totals, owners: NDArray[np.int64]) -> None:
        self._rows.append(rows)
        self._owners.append(owners)

    def keep_safe(self, rows: Totals, pieces: NDArray[np.int64]) -> list[Piece]:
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
        return [Piece(*piece) for piece in pieces[~safe].tolist()]

    def totals(self) -> Totals:
        rows, owners = np.concatenate(self._rows), np.concatenate(self._owners)
        return merge_by_owner(rows, owners, len(self.afters))
