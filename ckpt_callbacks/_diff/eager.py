"""The torch backend. It takes every piece, on any device."""

from functools import partial

import numpy as np
import torch
from torch import Tensor

from ckpt_callbacks._compat.torch_tensors import copy_all
from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff.careful import careful_totals
from ckpt_callbacks._diff.fingerprint import FLOAT_BITS, SEGMENT, Digests, segment_keys
from ckpt_callbacks._diff.measurement import COLUMNS, TIES, Measurement
from ckpt_callbacks._diff.pieces import Piece, batches, flat_range, gather, grouped, segments_of

_CPU_CHUNK = 3 << 16  # the scratch for this many values stays in cache
_ACCELERATOR_CHUNK = 1 << 21  # enough work to hide a kernel launch
# The float64 pass holds many wide temporaries, so it takes this fraction of a chunk at a time.
_CAREFUL_SHARE = 4
_LOW_HALF = (1 << 32) - 1


def add_totals(job: Measurement, pieces: list[Piece]) -> list[Piece]:
    for device, local in grouped(pieces, lambda owner: job.afters[owner].device).items():
        _careful_pass(job, _quick_pass(job, local, device), device)
        if job.refresh:
            _refresh(job, local, device)
    return []


def add_sums(job: Digests, pieces: list[Piece]) -> list[Piece]:
    for device, local in grouped(pieces, lambda owner: job.tensors[owner].device).items():
        _torch_sums(job, local, device)
    return []


def _quick_pass(job: Measurement, pieces: list[Piece], device: torch.device) -> list[Piece]:
    """Measure in float32, and return the pieces for which that is not enough."""
    by_fit = grouped(pieces, partial(_fits_float32, job))
    narrow, wide = by_fit.get(True, []), by_fit.get(False, [])
    plan = batches(narrow, _chunk_size(device), job.likeness)
    if not plan:
        return wide
    done = [piece for batch in plan for piece in batch]
    largest = max(len(batch) * (batch[0].stop - batch[0].start) for batch in plan)
    scratch = torch.empty(3, largest, dtype=torch.float32, device=device)
    out = torch.zeros(COLUMNS, len(done), dtype=torch.float32, device=device)
    for batch, columns in zip(plan, out.split(list(map(len, plan)), dim=1), strict=True):
        before, after = gather(job.befores, batch, device), gather(job.afters, batch, device)
        _quick_totals(before, after, job.threshold32, scratch, columns)
    return wide + job.keep_safe(out.cpu().double().numpy().T, np.array(done))


def _fits_float32(job: Measurement, owner: int) -> bool:
    dtypes = job.befores[owner].dtype, job.afters[owner].dtype
    return all(dtype == torch.float32 or dtype.itemsize <= 2 for dtype in dtypes)


def _quick_totals(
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


def _careful_pass(job: Measurement, pieces: list[Piece], device: torch.device) -> None:
    if device.type == "mps":  # which has no float64
        device = torch.device("cpu")
    plan = batches(pieces, _chunk_size(device) // _CAREFUL_SHARE, job.likeness)
    if not plan:
        return
    owners = [piece.owner for batch in plan for piece in batch]
    out = torch.empty(len(owners), len(Total), dtype=torch.float64, device=device)
    for batch, rows in zip(plan, out.split(list(map(len, plan))), strict=True):
        before, after = gather(job.befores, batch, device), gather(job.afters, batch, device)
        rows.copy_(careful_totals(before, after, job.threshold))
    job.keep(out.cpu().numpy(), np.array(owners))


def _refresh(job: Measurement, pieces: list[Piece], device: torch.device) -> None:
    in_flight = False
    for batch in batches(pieces, _chunk_size(device), job.likeness):
        targets = [flat_range(job.befores[owner], *span) for owner, *span in batch]
        sources = [flat_range(job.afters[owner], *span) for owner, *span in batch]
        to_host = targets[0].is_cpu and device.type != "cpu"
        in_flight |= to_host
        copy_all(targets, sources, non_blocking=to_host)
    if in_flight:
        # Queued behind the copies, so host memory is complete once it arrives.
        torch.zeros(1, dtype=torch.uint8, device=device).cpu()


def _torch_sums(job: Digests, pieces: list[Piece], device: torch.device) -> None:
    tensors = job.tensors
    # Whole segments and each tensor's shorter last one go into different batches.
    cut = []
    for owner, _, stop in pieces:
        whole = stop - stop % SEGMENT
        cut += [Piece(owner, 0, whole), Piece(owner, whole, stop)]
    plan = batches(cut, _chunk_size(device), lambda owner: tensors[owner].dtype)
    segments = segments_of([piece for batch in plan for piece in batch], SEGMENT)
    keys = torch.from_numpy(segment_keys()).to(device, torch.int64, non_blocking=True)
    out = torch.zeros(2, len(segments), dtype=torch.int64, device=device)
    done = 0
    for batch in plan:
        width = min(SEGMENT, batch[0].stop - batch[0].start)
        words, nonfinite = _words(gather(tensors, batch, device).reshape(-1, width))
        sums, counts = out[:, done : done + len(words)]
        torch.sum(words.mul_(keys[:width]), 1, out=sums)
        if nonfinite is not None:
            torch.sum(nonfinite, 1, out=counts)
        done += len(words)
    job.keep(segments, out.cpu().numpy().T)


def _words(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """A new tensor with an int64 word for each value, and a mask of the non-finite values."""
    if values.is_complex():
        real, imaginary = _words(values.real)[0], _words(values.imag)[0]
        finite = values.real.isfinite() & values.imag.isfinite()
        return _folded(real * (_LOW_HALF + 2) + imaginary), ~finite
    nonfinite = None
    if values.is_floating_point():
        values = values if values.dtype in FLOAT_BITS else values.float()
        integers, infinity = FLOAT_BITS[values.dtype]
        bits = values.view(integers)
        magnitude = bits & torch.iinfo(integers).max
        nonfinite = magnitude >= infinity
        values = (bits * magnitude.sign()).masked_fill_(magnitude > infinity, infinity + 1)
    if values.dtype.itemsize == 8:
        return _folded(values.view(torch.int64)), nonfinite
    return values.long(), nonfinite


def _folded(words: Tensor) -> Tensor:
    """Repeat the high half in the low one, since two changes of the top bit alone would cancel."""
    return words ^ ((words >> 32) & _LOW_HALF)


def _chunk_size(device: torch.device) -> int:
    return _CPU_CHUNK if device.type == "cpu" else _ACCELERATOR_CHUNK
