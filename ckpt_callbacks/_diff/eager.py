"""The torch backend. It takes every piece, on any device.

A quick pass handles ordinary floats with a few kernels a batch and reused scratch. What that cannot
vouch for goes to a careful pass.
"""

import math
from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ckpt_callbacks._compat.torch_tensors import copy_all, is_out_of_memory
from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff.careful import careful_totals, careful_words
from ckpt_callbacks._diff.fingerprint import FLOAT_BITS, SEGMENT, Digests, segment_keys
from ckpt_callbacks._diff.lattice import Sampling, stride_of
from ckpt_callbacks._diff.measurement import AFTER, BEFORE, COLUMNS, TIES, Measurement
from ckpt_callbacks._diff.pieces import Forms, Pieces, device_of, joined, segments_of
from ckpt_callbacks._diff.readable import flat_range

# Values in a batch. On a CPU its scratch stays in the last cache, and an accelerator is kept busy
# for longer than a launch takes. The careful passes hold many wide temporaries.
_CPU_TOTALS, _CPU_SUMS, _CPU_CAREFUL = 3 << 18, 1 << 19, 1 << 16
_TOTALS, _SUMS, _CAREFUL = 1 << 23, 1 << 24, 1 << 19


def add_totals(job: Measurement, pieces: Pieces) -> Pieces:
    for device, local in job.grouped(pieces, device_of).items():
        sizes = (_CPU_TOTALS, _CPU_CAREFUL) if device.type == "cpu" else (_TOTALS, _CAREFUL)
        by_fit = job.grouped(local, _fits_float32)
        if True in by_fit:
            by_fit[True] = _as_memory_allows(partial(_quick_pass, job, by_fit[True], device), sizes)
        _careful_pass(job, joined(by_fit.values()), device, sizes[-1])
        if job.refresh:
            _refresh(job, local, sizes[0])
    return joined([])


def add_sums(job: Digests, pieces: Pieces) -> Pieces:
    for device, local in job.grouped(pieces, device_of).items():
        sizes = (_CPU_SUMS, _CPU_CAREFUL) if device.type == "cpu" else (_SUMS, _CAREFUL)
        keys = (
            torch.from_numpy(segment_keys()).long().to(device, non_blocking=device.type == "cuda")
        )
        by_fit = job.grouped(local, _is_narrow_float)
        if True in by_fit:
            by_fit[True] = _as_memory_allows(partial(_quick_sums, job, by_fit[True], keys), sizes)
        _careful_sums(job, joined(by_fit.values()), keys, sizes[-1])
    return joined([])


def add_samples(job: Sampling, pieces: Pieces) -> None:
    alike: dict[tuple[torch.Size, int, torch.device], list[int]] = {}
    tensors, counts = job.sides[0], job.counts.tolist()
    for owner in pieces[:, 0].tolist():
        key = tensors[owner].shape, counts[owner], tensors[owner].device
        alike.setdefault(key, []).append(owner)
    for (shape, count, device), owners in alike.items():
        stride = stride_of(shape.numel())
        places = torch.arange(0, count * stride, stride, device=device).remainder_(shape.numel())
        indices: list[Tensor] = []
        for owner in owners:
            if tensors[owner].is_contiguous():
                job.taken[owner] = tensors[owner].view(-1).index_select(0, places)
            else:  # take() would do, but MPS lacks it
                indices = indices or [
                    places // shape[dim + 1 :].numel() % size for dim, size in enumerate(shape)
                ]
                job.taken[owner] = tensors[owner][tuple(indices)]


def _as_memory_allows(run: Callable[[int], Pieces], sizes: tuple[int, int]) -> Pieces:
    try:
        return run(sizes[0])
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    return run(sizes[1])


def _fits_float32(forms: Forms) -> bool:
    return all(form.dtype == torch.float32 or form.dtype.itemsize <= 2 for form in forms)


def _is_narrow_float(forms: Forms) -> bool:
    return forms[0].dtype in FLOAT_BITS and forms[0].dtype.itemsize <= 4


def _values_in(batch: Pieces) -> int:
    return len(batch) * int(batch[0, 2] - batch[0, 1])


def _quick_pass(job: Measurement, pieces: Pieces, device: torch.device, size: int) -> Pieces:
    """Measure in float32, and return the pieces for which that is not enough."""
    plan = job.batches(pieces, size)
    scratch = torch.empty(3, max(map(_values_in, plan)), dtype=torch.float32, device=device)
    out = torch.zeros(COLUMNS, sum(map(len, plan)), dtype=torch.float32, device=device)
    for batch, columns in zip(plan, out.split(list(map(len, plan)), dim=1), strict=True):
        _quick_totals(
            job.gather(BEFORE, batch, device),
            job.gather(AFTER, batch, device),
            job.threshold32,
            scratch,
            columns,
        )
    return job.keep_safe(out.cpu().double().numpy().T, joined(plan))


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


def _careful_pass(job: Measurement, pieces: Pieces, device: torch.device, size: int) -> None:
    if device.type == "mps":  # which has no float64
        device = torch.device("cpu")
    if not (plan := job.batches(pieces, size)):
        return
    owners = joined(plan)[:, 0]
    out = torch.empty(len(owners), len(Total), dtype=torch.float64, device=device)
    for batch, rows in zip(plan, out.split(list(map(len, plan))), strict=True):
        before, after = job.gather(BEFORE, batch, device), job.gather(AFTER, batch, device)
        rows.copy_(careful_totals(before, after, job.threshold))
    job.keep(out.cpu().numpy(), owners)


def _refresh(job: Measurement, pieces: Pieces, size: int) -> None:
    for forms, alike in job.grouped(pieces, tuple).items():
        # Other values are copied to be put in order, so those go a little at a time.
        for batch in [alike] if forms[AFTER].is_packed else job.batches(alike, min(size, _CAREFUL)):
            spans = batch.tolist()
            copy_all(*([flat_range(side[i], *span) for i, *span in spans] for side in job.sides))


def _whole_segments(job: Digests, pieces: Pieces, size: int) -> tuple[list[Pieces], Pieces]:
    """Batches that hold either whole segments or tensors' shorter last ones, and those segments."""
    owners, starts, stops = pieces.T
    ends = stops - stops % SEGMENT
    cut = [np.column_stack([owners, *span]) for span in ((starts, ends), (ends, stops))]
    plan = job.batches(joined(cut), size)
    return plan, segments_of(joined(plan), SEGMENT)


def _quick_sums(job: Digests, pieces: Pieces, keys: Tensor, size: int) -> Pieces:
    """Sum the segments as if all were finite, and return those that are not."""
    by_width = job.grouped(pieces, lambda forms: forms[0].dtype.itemsize).items()
    # ``size`` counts 32-bit words.
    parts = [_whole_segments(job, group, size * 4 // width) for width, group in by_width]
    plan, segments = [b for batches, _ in parts for b in batches], joined(s for _, s in parts)
    out = torch.zeros(2, len(segments), dtype=torch.int64, device=keys.device)
    sums, plain_sums = out[0], out[1].view(torch.float32)
    most = max(_words_in(job, batch) for batch in plan)
    words, products = keys.new_empty(most, dtype=torch.int32), keys.new_empty(most)
    done = 0
    for batch in plan:
        width = min(SEGMENT, int(batch[0, 2] - batch[0, 1]))
        values = job.gather(0, batch, keys.device).reshape(-1, width)
        rows = slice(done, done := done + len(values))
        torch.sum(values, 1, dtype=torch.float32, out=plain_sums[rows])
        own = words[: _words_in(job, batch)].view(len(values), -1)
        bits = own.view(FLOAT_BITS[values.dtype][0])
        if bits.shape[1] > width:
            bits[:, width:].zero_()
        # The bits of -0.0 are the least integer, so this makes it 0.0.
        torch.threshold(
            values.view(bits.dtype), torch.iinfo(bits.dtype).min, 0, out=bits[:, :width]
        )
        torch.mul(own, keys[: own.shape[1]], out=(keyed := products[: own.numel()].view_as(own)))
        torch.sum(keyed, 1, out=sums[rows])
        del values  # a gathered copy would outlive the next one's making
    found = out.cpu().numpy()
    finite = np.isfinite(found[1].view(np.float32)[: len(segments)])
    job.keep(segments[finite], found[0, finite], np.zeros(finite.sum(), np.int64))
    rest: Pieces = segments[~finite]
    return rest


def _words_in(job: Digests, batch: Pieces) -> int:
    owner, start, stop = batch[0].tolist()
    words: int = math.ceil((stop - start) * job.sides[0][owner].itemsize / 4)
    return len(batch) * words


def _careful_sums(job: Digests, pieces: Pieces, keys: Tensor, size: int) -> None:
    plan, segments = _whole_segments(job, pieces, size)
    if not plan:
        return
    out = torch.zeros(2, len(segments), dtype=torch.int64, device=keys.device)
    done = 0
    for batch in plan:
        width = min(SEGMENT, int(batch[0, 2] - batch[0, 1]))
        words, nonfinite = careful_words(job.gather(0, batch, keys.device).reshape(-1, width))
        sums, counts = out[:, done : done + len(words)]
        torch.sum(words.mul_(keys[: words.shape[1]]), 1, out=sums)
        if nonfinite is not None:
            torch.sum(nonfinite, 1, out=counts)
        done += len(words)
    job.keep(segments, *out.cpu().numpy())
