"""Pairs of tensors in, a row of totals for each pair out."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._compat.torch_tensors import copy_all
from ckpt_callbacks._core.figures import Total, Totals, merge_by_owner
from ckpt_callbacks._diff import fused, quick
from ckpt_callbacks._diff.careful import careful_totals
from ckpt_callbacks._diff.fused import expect_work as expect_work
from ckpt_callbacks._diff.pieces import (
    Piece,
    batches,
    chunk_size,
    flat_range,
    gather,
    grouped,
    readable,
    segments_of,
    undisturbed,
    whole_pieces,
)

# The float64 pass holds many wide temporaries, so it takes this fraction of a chunk at a time.
_CAREFUL_SHARE = 4


def measure(
    pairs: Sequence[tuple[Tensor, Tensor]],
    threshold: float = 0.0,
    *,
    refresh: bool = False,
    threaded: bool = True,
) -> Totals:
    """A row of totals for each ``(before, after)`` pair, whose values match up in row-major order.

    The work runs on the device of ``after``, and waits for each device at most three times.
    With ``refresh``, ``before`` ends equal to ``after``; it must be contiguous and of its dtype.
    A caller that has threads of its own turns ``threaded`` off.
    """
    with undisturbed():
        work = _Work(threshold)
        for before, after in pairs:
            work.add(before, after, refresh)
        pieces = work.fused_pass(whole_pieces(work.afters), refresh, threaded)
        for device, local in grouped(pieces, lambda owner: work.afters[owner].device).items():
            work.careful_pass(work.quick_pass(local, device), device)
            if refresh:
                work.refresh(local, device)
        return work.totals()


@dataclass
class _Work:
    threshold: float
    befores: list[Tensor] = field(default_factory=list)
    afters: list[Tensor] = field(default_factory=list)
    rows: list[Totals] = field(default_factory=list)
    owners: list[NDArray[np.int64]] = field(default_factory=list)

    def add(self, before: Tensor, after: Tensor, refresh: bool) -> None:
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

    def fused_pass(self, pieces: list[Piece], refresh: bool, threaded: bool) -> list[Piece]:
        """Measure and refresh what numba can, and return the rest."""
        by_dtype = grouped(pieces, self._fused_dtype)
        rest = by_dtype.pop(None, [])
        if not fused.worthwhile(sum(piece.stop for group in by_dtype.values() for piece in group)):
            return pieces
        threshold = quick.rounded_threshold(self.threshold)
        for group in by_dtype.values():
            segments = segments_of(group, fused.SEGMENT)
            rows = fused.totals(self.befores, self.afters, segments, threshold, refresh, threaded)
            rest += group if rows is None else self._keep_tame(rows, segments)
        return rest

    def quick_pass(self, pieces: list[Piece], device: torch.device) -> list[Piece]:
        """Measure in float32, and return the pieces for which that is not enough."""
        by_fit = grouped(pieces, self._fits_float32)
        narrow, wide = by_fit.get(True, []), by_fit.get(False, [])
        plan = batches(narrow, chunk_size(device), self._likeness)
        if not plan:
            return wide
        done = [piece for batch in plan for piece in batch]
        largest = max(len(batch) * (batch[0].stop - batch[0].start) for batch in plan)
        scratch = torch.empty(3, largest, dtype=torch.float32, device=device)
        out = torch.zeros(quick.COLUMNS, len(done), dtype=torch.float32, device=device)
        threshold = quick.rounded_threshold(self.threshold)
        for batch, columns in zip(plan, out.split(list(map(len, plan)), dim=1), strict=True):
            before, after = gather(self.befores, batch, device), gather(self.afters, batch, device)
            quick.quick_totals(before, after, threshold, scratch, columns)
        return wide + self._keep_tame(out.cpu().double().numpy().T, np.array(done))

    def careful_pass(self, pieces: list[Piece], device: torch.device) -> None:
        if device.type == "mps":  # which has no float64
            device = torch.device("cpu")
        plan = batches(pieces, chunk_size(device) // _CAREFUL_SHARE, self._likeness)
        if not plan:
            return
        owners = [piece.owner for batch in plan for piece in batch]
        out = torch.empty(len(owners), len(Total), dtype=torch.float64, device=device)
        for batch, rows in zip(plan, out.split(list(map(len, plan))), strict=True):
            before, after = gather(self.befores, batch, device), gather(self.afters, batch, device)
            rows.copy_(careful_totals(before, after, self.threshold))
        self.rows.append(out.cpu().numpy())
        self.owners.append(np.array(owners))

    def refresh(self, pieces: list[Piece], device: torch.device) -> None:
        in_flight = False
        for batch in batches(pieces, chunk_size(device), self._likeness):
            targets = [flat_range(self.befores[owner], *span) for owner, *span in batch]
            sources = [flat_range(self.afters[owner], *span) for owner, *span in batch]
            to_host = targets[0].is_cpu and device.type != "cpu"
            in_flight |= to_host
            copy_all(targets, sources, non_blocking=to_host)
        if in_flight:
            # Queued behind the copies, so host memory is complete once it arrives.
            torch.zeros(1, dtype=torch.uint8, device=device).cpu()

    def totals(self) -> Totals:
        if not self.rows:
            return np.zeros((len(self.afters), len(Total)))
        rows, owners = np.concatenate(self.rows), np.concatenate(self.owners)
        return merge_by_owner(rows, owners, len(self.afters))

    def _keep_tame(self, rows: Totals, pieces: NDArray[np.int64]) -> list[Piece]:
        owners, starts, stops = pieces.T
        rows, tame = quick.settle(rows, stops - starts, quick.rounded_threshold(self.threshold))
        self.rows.append(rows[tame])
        self.owners.append(owners[tame])
        return [Piece(*piece) for piece in pieces[~tame].tolist()]

    def _fused_dtype(self, owner: int) -> torch.dtype | None:
        before, after = self.befores[owner], self.afters[owner]
        fits = before.dtype == after.dtype and fused.accepts(before) and fused.accepts(after)
        return after.dtype if fits else None

    def _fits_float32(self, owner: int) -> bool:
        dtypes = self.befores[owner].dtype, self.afters[owner].dtype
        return all(dtype == torch.float32 or dtype.itemsize <= 2 for dtype in dtypes)

    def _likeness(self, owner: int) -> tuple[torch.dtype, torch.dtype, torch.device]:
        before = self.befores[owner]
        return before.dtype, self.afters[owner].dtype, before.device
