"""The optional numba path for CPU tensors: when to load it, and how its work is shared out."""

from __future__ import annotations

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

from ckpt_callbacks._core.figures import Total, Totals
from ckpt_callbacks._diff import quick

Kernel = Callable[..., None]

# Loading numba takes about a second, which smaller jobs would never win back.
_WORTH_AT_ONCE = 1 << 24
_WORTH_OVER_TIME = 1 << 28
_LEAST_PER_THREAD = 1 << 19
# Both sides of a segment are still in the L2 cache when it is refreshed.
SEGMENT = 1 << 16
_LIKE = {
    torch.float32: np.zeros(1, np.int32),
    torch.bfloat16: np.zeros(1, np.int16),
    torch.float16: np.zeros(1, np.uint16),
}
_COLUMNS = [
    *(Total.ABS_BEFORE, Total.ABS_AFTER, Total.ABS_DELTA),
    *(Total.SQUARED_DELTA, Total.SQUARED_BEFORE, Total.DELTA_DOT_BEFORE),
    *(Total.DIFFERENT, Total.CHANGED, quick.TIES),
    *(Total.MAX_DELTA, Total.MAX_BEFORE, Total.MAX_AFTER),
]

_values_seen = 0


def expect_work(values: int) -> bool:
    """Announce work that will arrive in chunks. Returns whether they should all run fused."""
    _note_large(values)
    return _values_seen >= _WORTH_OVER_TIME and _has_numba()


def _has_numba() -> bool:
    try:
        return find_spec("numba") is not None
    except (ImportError, ValueError):  # blocked by an import hook, or replaced by a stand-in
        return False


def _note_large(values: int) -> None:
    global _values_seen
    if values >= _WORTH_AT_ONCE:
        _values_seen = max(_values_seen, _WORTH_OVER_TIME)


def worthwhile(values: int) -> bool:
    """Count this much work, and say whether the process has had enough to load numba for it."""
    global _values_seen
    _values_seen += values
    _note_large(values)
    return _values_seen >= _WORTH_OVER_TIME


def accepts(tensor: Tensor) -> bool:
    """Whether the tensor's memory is exactly its values, in order, in a format the loops know."""
    return (
        tensor.is_cpu
        and tensor.dtype in _LIKE
        and tensor.is_contiguous()
        and not tensor.is_neg()
        and tensor.data_ptr() != 0
    )


def totals(
    befores: Sequence[Tensor],
    afters: Sequence[Tensor],
    segments: NDArray[np.int64],
    threshold: float,
    refresh: bool,
    threaded: bool,
) -> Totals | None:
    """Rows as from the float32 pass, for segments of one dtype; ``None`` without numba."""
    like = _LIKE[afters[segments[0, 0]].dtype]
    options = (like, np.float32(threshold), quick.TAME_LEAST, quick.TAME_MOST, bool(refresh))
    out = np.zeros((len(segments), len(_COLUMNS)))
    if not _run("totals", (befores, afters), segments, out, options, threaded):
        return None
    rows = np.zeros((len(segments), quick.COLUMNS))
    rows[:, _COLUMNS] = out
    return rows


def keyed_sums(
    tensors: Sequence[Tensor], segments: NDArray[np.int64], keys: NDArray[np.int32], infinity: int
) -> NDArray[np.int64] | None:
    """A fingerprint's sums and non-finite counts, for segments of one dtype."""
    # Words are signed, and float16 needs no widening here.
    like = np.zeros(1, f"i{tensors[segments[0, 0]].element_size()}")
    out = np.zeros((len(segments), 2), np.int64)
    ran = _run("keyed_sums", (tensors,), segments, out, (like, keys, np.int32(infinity)))
    return out if ran else None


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
