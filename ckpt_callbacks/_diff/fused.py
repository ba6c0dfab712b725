"""The optional numba backend for CPU tensors: when to load it, and how its work is shared out."""

import logging
import threading
from collections.abc import Callable
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ckpt_callbacks._diff.fingerprint import FLOAT_BITS, SEGMENT, Digests, segment_keys
from ckpt_callbacks._diff.measurement import KERNEL_COLUMNS, SAFE_LEAST, SAFE_MOST, Measurement
from ckpt_callbacks._diff.pieces import Job, Pieces, joined, kernel_form, segments_of

Kernel = Callable[..., None]

# Loading numba takes about a second, which smaller jobs would never win back.
_WORTH_AT_ONCE = 1 << 24
_WORTH_OVER_TIME = 1 << 28
_LEAST_PER_THREAD = 1 << 19
# Both sides of a segment are still in the L2 cache when it is refreshed.
_CACHED_VALUES = 1 << 16
_LIKE = {
    torch.float32: np.zeros(1, np.int32),
    torch.bfloat16: np.zeros(1, np.int16),
    torch.float16: np.zeros(1, np.uint16),
}

_values_seen = 0


def expect_work(values: int) -> bool:
    """Announce work that will arrive in chunks. Returns whether they should all run fused."""
    return worthwhile(values if values >= _WORTH_AT_ONCE else 0) and _has_numba()


def _has_numba() -> bool:
    try:
        return find_spec("numba") is not None
    except (ImportError, ValueError):  # blocked by an import hook, or replaced by a stand-in
        return False


def worthwhile(values: int) -> bool:
    """Count this much work, and say whether the process has had enough to load numba for it."""
    global _values_seen
    _values_seen += _WORTH_OVER_TIME if values >= _WORTH_AT_ONCE else values
    return _values_seen >= _WORTH_OVER_TIME


def add_totals(job: Measurement, pieces: Pieces) -> Pieces:
    by_dtype, rest = _share(job, pieces)
    for dtype, group in by_dtype.items():
        segments = segments_of(group, _CACHED_VALUES)
        options = _LIKE[dtype], np.float32(job.threshold32), SAFE_LEAST, SAFE_MOST, job.refresh
        out = np.zeros((len(segments), len(KERNEL_COLUMNS)))
        has_run = _run("totals", job, segments, out, options, job.threaded)
        rest.append(job.keep_from_kernel(out, segments) if has_run else group)
    return joined(rest)


def add_sums(job: Digests, pieces: Pieces) -> Pieces:
    by_dtype, rest = _share(job, pieces)
    for dtype, group in by_dtype.items():
        segments = segments_of(group, SEGMENT)
        # Words are signed, and float16 needs no widening here.
        options = np.zeros(1, f"i{dtype.itemsize}"), segment_keys(), np.int32(FLOAT_BITS[dtype][1])
        out = np.zeros((len(segments), 2), np.int64)
        if _run("keyed_sums", job, segments, out, options):
            job.keep(segments, *out.T)
        else:
            rest.append(group)
    return joined(rest)


def _share(job: Job, pieces: Pieces) -> tuple[dict[torch.dtype, Pieces], list[Pieces]]:
    """The pieces for numba by their dtype, and the others."""
    groups = job.grouped(pieces, kernel_form)
    ours = {form: groups.pop(form) for form in list(groups) if form and form.device.type == "cpu"}
    values = sum(int((group[:, 2] - group[:, 1]).sum()) for group in ours.values())
    if not (values and worthwhile(values)):
        return {}, [pieces]
    return {form.dtype: group for form, group in ours.items()}, list(groups.values())


def _run(
    name: str,
    job: Job,
    segments: Pieces,
    out: NDArray[Any],
    options: tuple[Any, ...],
    threaded: bool = True,
) -> bool:
    starts, stops = segments[:, 1:2], segments[:, 2:]
    addresses = job.addresses(segments) + starts * options[0].itemsize
    work = np.ascontiguousarray(np.hstack([addresses, stops - starts]))
    kernel = _compiled(name, (work, out, *options))
    if kernel is None:
        return False

    # ``alive`` keeps the memory in place if Ctrl-C ends the call before its threads.
    def share(start: int, stop: int, alive: object = job) -> None:
        kernel(work[start:stop], out[start:stop], *options)

    if threaded:
        _in_threads(share, work[:, -1].cumsum())
    else:
        share(0, len(work))
    return True


def _in_threads(share: Callable[[int, int], None], ends: NDArray[np.int64]) -> None:
    """Run equal shares of the values. Threads last one call, so a fork never inherits a pool."""
    count = max(1, min(torch.get_num_threads(), int(ends[-1]) // _LEAST_PER_THREAD))
    cuts = np.searchsorted(ends, ends[-1] * np.arange(count + 1) // count, side="right").tolist()
    threads = []
    for span in pairwise(cuts[1:]):
        thread = threading.Thread(target=share, args=span)
        try:
            thread.start()
            threads.append(thread)
        except RuntimeError:  # at the thread limit, or while the interpreter shuts down
            share(*span)
    share(cuts[0], cuts[1])
    for thread in threads:
        thread.join()


_kernels: dict[tuple[str, np.dtype[Any]], Kernel | None] = {}
_compiling = threading.Lock()


def _compiled(name: str, arguments: tuple[Any, ...]) -> Kernel | None:
    """The loop for these arguments, from numba's cache where there is one that works."""
    key = name, arguments[2].dtype
    if key not in _kernels:
        with _compiling:
            if key not in _kernels:
                _kernels[key] = _compile(name, arguments)
    return _kernels[key]


def _compile(name: str, arguments: tuple[Any, ...]) -> Kernel | None:
    problem = None
    for cached in (True, False):
        try:
            if not _has_numba():
                return None
            import numba

            from ckpt_callbacks._diff import kernels

            if numba.config.DISABLE_JIT:
                return None
            signature = tuple(map(numba.typeof, arguments))
            kernel: Kernel = numba.njit(signature, cache=cached, **kernels.OPTIONS)(
                getattr(kernels, name)
            )
        except Exception as error:  # a read-only or corrupt cache, or numba itself
            problem = error
        else:
            return kernel
    _report(f"{type(problem).__name__}: {problem}".splitlines()[0])
    return None


@cache
def _report(problem: str) -> None:
    logging.getLogger("ckpt_callbacks").warning(
        "numba does not work (%s), so weights are compared with torch, which is slower.", problem
    )
