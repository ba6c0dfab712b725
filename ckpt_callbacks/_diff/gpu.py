"""The optional Triton backend: a launch or two for each dtype, for any number of tensors."""

import logging
import os
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._diff.fingerprint import FLOAT_BITS, SEGMENT, Digests, segment_keys
from ckpt_callbacks._diff.lattice import Sampling, stride_of
from ckpt_callbacks._diff.measurement import SAFE_LEAST, SAFE_MOST, Measurement
from ckpt_callbacks._diff.pieces import Form, Job, Pieces, joined, kernel_form, segments_of

SWITCH = "CKPT_CALLBACKS_TRITON"
# For each kernel: the values that a program holds at once, and its warps.
TUNING = {"totals": (4096, 8), "keyed_sums": (4096, 8), "samples": (256, 4)}
_YES = ("1", "true", "on", "yes", "y")  # as Triton reads its own switches
_LONG_SEGMENT = 1 << 18  # without a refresh; each is a row for the host to read

_problems: list[str] = []


def add_totals(job: Measurement, pieces: Pieces) -> Pieces:
    size = TUNING["totals"][0] if job.refresh else _LONG_SEGMENT

    def start(form: Form, group: Pieces, addresses: NDArray[np.int64]) -> Tensor | None:
        table = _table(group, size, addresses)
        out = torch.empty(table[-1, 0], 16, dtype=torch.float32, device=form.device)
        return _launch(
            "totals",
            form,
            table,
            out,
            limit=int(np.float32(job.threshold32).view(np.int32)),
            LEAST=SAFE_LEAST,
            MOST=SAFE_MOST,
            REFRESH=job.refresh,
            IS_FLOAT16=form.dtype == torch.float16,
            ALIGNED=bool(_are_aligned(form, group, addresses)[0]),
            SEGMENT=size,
        )

    done, rest = _run(job, pieces, start)
    return joined([*rest, *(job.keep_from_kernel(out, segments_of(g, size)) for g, out in done)])


def add_sums(job: Digests, pieces: Pieces) -> Pieces:
    def start(form: Form, group: Pieces, addresses: NDArray[np.int64]) -> Tensor | None:
        return _launch(
            "keyed_sums",
            form,
            _table(group, SEGMENT, addresses),
            torch.zeros(len(group), 2, dtype=torch.int64, device=form.device),
            keys=torch.from_numpy(segment_keys()).to(form.device, non_blocking=True),
            INFINITY=FLOAT_BITS[form.dtype][1],
            ALIGNED=bool(_are_aligned(form, group, addresses)[0]),
            SEGMENT=SEGMENT,
        )

    done, rest = _run(job, pieces, start)
    for group, out in done:
        job.keep_scrambled(group[:, 0], *out.T)
    return joined(rest)


def add_samples(job: Sampling, pieces: Pieces) -> Pieces:
    block, (ours, rest) = TUNING["samples"][0], _share(job, pieces)
    for form, group in ours.items():
        owners, counts = group[:, 0], job.counts[group[:, 0]]
        strides = list(map(stride_of, job.sizes[owners].tolist()))
        spans = np.column_stack([group[:, :2], counts])
        table = _table(spans, block, np.column_stack([job.addresses(group), strides]))
        table[:, 2] = job.sizes[owners]
        out = torch.empty(table[-1, 0] * block, dtype=FLOAT_BITS[form.dtype][0], device=form.device)
        if _launch("samples", form, table, out) is None:
            rest.append(group)
            continue
        values = out.view(form.dtype)
        for owner, first, count in np.column_stack([owners, table[:, 1] * block, counts]).tolist():
            job.taken[owner] = values[first : first + count]
    return joined(rest)


def _share(job: Job, pieces: Pieces) -> tuple[dict[Form, Pieces], list[Pieces]]:
    """The pieces for Triton by their form, and the others."""
    if os.environ.get(SWITCH) != "1" or _problems:
        return {}, [pieces]
    # The interpreter follows addresses on the host.
    is_interpreted = os.environ.get("TRITON_INTERPRET", "").lower() in _YES
    device_type = "cpu" if is_interpreted else "cuda"
    groups = job.grouped(pieces, kernel_form)
    ours = {f: groups.pop(f) for f in list(groups) if f and f.device.type == device_type}
    return ours, list(groups.values())


def _run(
    job: Job, pieces: Pieces, start: Callable[[Form, Pieces, NDArray[np.int64]], Tensor | None]
) -> tuple[list[tuple[Pieces, NDArray[Any]]], list[Pieces]]:
    """Each launch's pieces and results, with one wait for each device. Then the other pieces."""
    ours, rest = _share(job, pieces)
    started: dict[torch.device, list[tuple[Pieces, Tensor]]] = {}
    for form, group, addresses in _by_alignment(job, ours):
        if (out := start(form, group, addresses)) is None:
            rest.append(group)
        else:
            started.setdefault(form.device, []).append((group, out))
    done: list[tuple[Pieces, NDArray[Any]]] = []
    for launches in started.values():
        groups, outs = zip(*launches, strict=True)
        results = torch.cat(outs).cpu().split(list(map(len, outs)))
        done += zip(groups, map(Tensor.numpy, results), strict=True)
    return done, rest


def _by_alignment(
    job: Job, groups: dict[Form, Pieces]
) -> Iterator[tuple[Form, Pieces, NDArray[np.int64]]]:
    for form, group in groups.items():
        aligned = _are_aligned(form, group, addresses := job.addresses(group))
        yield from ((form, group[m], addresses[m]) for m in (aligned, ~aligned) if m.any())


def _are_aligned(form: Form, pieces: Pieces, addresses: NDArray[np.int64]) -> NDArray[np.bool_]:
    bounds = np.column_stack([addresses, pieces[:, 2] * form.dtype.itemsize])
    return np.asarray((bounds % 16 == 0).all(axis=1))


def _table(pieces: Pieces, segment: int, columns: NDArray[np.int64]) -> NDArray[np.int64]:
    """What ``gpu_kernels`` describes. A piece begins where a segment does."""
    firsts, lasts = pieces[:, 1] // segment, -(-pieces[:, 2] // segment)
    ends = (lasts - firsts).cumsum()
    return np.column_stack([ends, ends - lasts, pieces[:, 2], columns[:, 0], columns[:, -1]])


def _launch(
    name: str, form: Form, table: NDArray[np.int64], out: Tensor, **arguments: object
) -> Tensor | None:
    """``out``, which the kernel will fill. None if Triton does not work here."""
    on_device = torch.from_numpy(table).to(form.device, non_blocking=True)
    try:
        if not _problems:
            with torch.cuda.device(form.device) if out.is_cuda else nullcontext():
                _call(name, form.dtype, int(table[-1, 0]), on_device, out, arguments)
            return out
    except Exception as error:  # no Triton, no C compiler, or a GPU that is too old for it
        _problems.append(f"{type(error).__name__}: {error}".splitlines()[0])
        logging.getLogger("ckpt_callbacks").warning(
            "Triton does not work (%s), so weights are compared with torch.", _problems[0]
        )
    return None


def _call(
    name: str,
    dtype: torch.dtype,
    programs: int,
    table: Tensor,
    out: Tensor,
    arguments: dict[str, object],
) -> None:
    import triton.language as tl

    from ckpt_callbacks._diff import gpu_kernels

    (block, warps), bits = TUNING[name], tl.int16 if dtype.itemsize == 2 else tl.int32
    kernel = getattr(gpu_kernels, name)[(programs,)]
    kernel(table, len(table), out, **arguments, BITS=bits, BLOCK=block, num_warps=warps)
