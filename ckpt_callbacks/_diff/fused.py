"""The optional numba backend for CPU tensors: when to load it, and how its work is shared out."""

import logging
import threading
from collections.abc import Callable, Sequence
from functools import cache
from importlib.util import find_spec
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff.fingerprint import FLOAT_BITS, SEGMENT, Digests, segment_keys
from ckpt_callbacks._diff.measurement import COLUMNS, SAFE_LEAST, SAFE_MOST, TIES, Measurement
from ckpt_callbacks._diff.pieces import Piece, grouped, segments_of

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
_COLUMNS = [
    *(Total.ABS_BEFORE, Total.ABS_AFTER, Total.ABS_DELTA),
    *(Total.SQUARED_DELTA, Total.SQUARED_BEFORE, Total.DELTA_DOT_BEFORE),
    *(Total.DIFFERENT, Total.CHANGED, TIES),
    *(Total.MAX_DELTA, Total.MAX_BEFORE, Total.MAX_AFTER),
]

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


def _accepts(tensor: Tensor) -> bool:
    """Whether the tensor's memory is exactly its values, in order, in a format the loops know."""
    return (
        tensor.is_cpu
        and tensor.dtype in _LIKE
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.data_ptr() != 0
    )


def add_totals(job: Measurement, pieces: list[Piece]) -> list[Piece]:
    sides = job.befores, job.afters
    by_dtype, rest = _share(sides, pieces)
    for dtype, group in by_dtype.items():
        segments = segments_of(group, _CACHED_VALUES)
        options = _LIKE[dtype], np.float32(job.threshold32), SAFE_LEAST, SAFE_MOST, job.refresh
        out, rows = np.zeros((len(segments), len(_COLUMNS))), np.zeros((len(segments), COLUMNS))
        if _run("totals", sides, segments, out, options, job.threaded):
            rows[:, _COLUMNS] = out
            group = job.keep_safe(rows, segments)
        rest += group
    return rest


def add_sums(job: Digests, pieces: list[Piece]) -> list[Piece]:
    by_dtype, rest = _share([job.tensors], pieces)
    for dtype, group in by_dtype.items():
        segments = segments_of(group, SEGMENT)
        # Words are signed, and float16 needs no widening here.
        options = np.zeros(1, f"i{dtype.itemsize}"), segment_keys(), np.int32(FLOAT_BITS[dtype][1])
        out = np.zeros((len(segments), 2), np.int64)
        if _run("keyed_sums", [job.tensors], segments, out, options):
            job.keep(segments, out)
        else:
            rest += group
    return rest


def _share(
    sides: Sequence[Sequence[Tensor]], pieces: list[Piece]
) -> tuple[dict[Any, list[Piece]], list[Piece]]:
    """The pieces for numba by their dtype, and the others."""
    first, last = sides[0], sides[-1]

    def common_dtype(owner: int) -> torch.dtype | None:
        fits = _accepts(last[owner]) and (first is last or _accepts(first[owner]))
        return last[owner].dtype if fits and first[owner].dtype == last[owner].dtype else None

    by_dtype = grouped(pieces, common_dtype)
    rest = by_dtype.pop(None, [])
    values = sum(piece.stop for group in by_dtype.values() for piece in group)
    return (by_dtype, rest) if worthwhile(values) else ({}, pieces)


def _run(
    name: str,
    sides: Sequence[Sequence[Tensor]],
    segments: NDArray[np.int64],
    out: NDArray[Any],
    options: tuple[Any, ...],
    threaded: bool = True,
) -> bool:
    owners, starts, stops = segments.T
    like = options[0]
    distinct, inverse = np.unique(owners, return_inverse=True)
    work = np.empty((len(segments), len(sides) + 1), np.int64)
    for column, tensors in enumerate(sides):
        addresses = np.array([tensors[owner].data_ptr() for owner in distinct.tolist()], np.int64)
        work[:, column] = addresses[inverse] + starts * like.itemsize
    work[:, -1] = stops - starts
    kernel = _compiled(name, (work, out, *options))
    if kernel is None:
        return False

    # ``alive`` keeps the memory in place if Ctrl-C ends the call before its threads.
    def share(start: int, stop: int, alive: object = sides) -> None:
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
