"""Measure tensors that may lie on disk, through a few reused buffers."""

import threading
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from typing import NamedTuple, TypeGuard

import numpy as np
import torch
from torch import Tensor

from ckpt_callbacks._checkpoints.files import reading_together
from ckpt_callbacks._compare.tensors import AnyTensor, Pair, Shifted, count, read
from ckpt_callbacks._core.figures import Total, Totals, merge_by_owner
from ckpt_callbacks._diff.fused import expect_work
from ckpt_callbacks._diff.measure import measure
from ckpt_callbacks._diff.readable import readable

#: Called with the share of the work that is done.
Progress = Callable[[float], None]

_BUFFER_BYTES = 4 << 20  # two for each worker; twice this costs 16 MiB, and numba gains nothing
_ALIGNMENT = 64
# torch has threads of its own, so without numba a second worker only keeps the reading going.
_MOST_WORKERS, _MOST_WORKERS_WITH_TORCH = 6, 2


class Piece(NamedTuple):
    """Values ``start`` to ``stop``, in row-major order, of the pair at position ``owner``."""

    owner: int
    start: int
    stop: int


def measure_pairs(
    pairs: Sequence[Pair], threshold: float = 0.0, progress: Progress | None = None
) -> Totals:
    """A row of totals for each pair. A tensor that is paired with itself is read once."""
    in_memory = [pair for pair in pairs if _is_in_memory(pair)]
    if len(in_memory) == len(pairs):
        return measure(in_memory, threshold)
    pairs = [(_plain(before), _plain(after)) for before, after in pairs]
    total = sum(count(after) for _, after in pairs)
    most = _MOST_WORKERS if expect_work(total) else _MOST_WORKERS_WITH_TORCH
    rows, owners, done = [np.zeros((0, len(Total)))], [], 0
    with closing(_measured(pairs, threshold, min(most, torch.get_num_threads()))) as batches:
        for batch, totals in batches:
            rows.append(totals)
            owners += [piece.owner for piece in batch]
            done += sum(piece.stop - piece.start for piece in batch)
            if progress is not None:
                progress(done / total)
    return merge_by_owner(np.concatenate(rows), np.array(owners, dtype=np.int64), len(pairs))


def _is_in_memory(pair: Pair) -> TypeGuard[tuple[Tensor, Tensor]]:
    return isinstance(pair[0], Tensor) and isinstance(pair[1], Tensor)


def count_nans(tensor: AnyTensor) -> int:
    """Totals do not tell NaN from Inf. Few tensors hold either, so those are read again."""
    tensor = _plain(tensor)
    length, size = count(tensor), _BUFFER_BYTES // 16
    runs = (read(tensor, start, min(start + size, length)) for start in range(0, length, size))
    return sum(int((run if run.itemsize > 1 else run.float()).isnan().sum()) for run in runs)


def _plain(tensor: AnyTensor) -> AnyTensor:
    return readable(tensor.detach()) if isinstance(tensor, Tensor) else tensor


def _measured(
    pairs: Sequence[Pair], threshold: float, workers: int
) -> Generator[tuple[list[Piece], Totals], None, None]:
    """Each batch with its totals. A worker measures what it has read while that is in its cache."""
    local = threading.local()

    def work(batch: list[Piece]) -> tuple[list[Piece], Totals]:
        if not hasattr(local, "buffers"):
            local.buffers = torch.empty(2, _BUFFER_BYTES, dtype=torch.uint8, device="cpu")
        with reading_together():
            values = _load(pairs, batch, local.buffers)
        return batch, measure(values, threshold, threaded=False)

    with ThreadPoolExecutor(workers, "ckpt-callbacks") as pool:
        # A short queue, so that an error or Ctrl-C has little to wait for.
        queue: deque[Future[tuple[list[Piece], Totals]]] = deque()
        for batch in _batches(pairs):
            queue.append(pool.submit(work, batch))
            if len(queue) > 2 * workers:
                yield queue.popleft().result()
        yield from (future.result() for future in queue)


def _batches(pairs: Sequence[Pair]) -> Iterator[list[Piece]]:
    """Pieces that fill a buffer together: many small tensors, or part of a large one."""
    batch: list[Piece] = []
    free = _BUFFER_BYTES
    for owner, pair in enumerate(pairs):
        start, length = 0, count(pair[1])
        while start < length:
            piece = Piece(owner, start, min(length, start + free // _itemsize(pair)))
            batch.append(piece)
            start, free = piece.stop, free - _room(pair, piece)
            if not free:
                yield batch
                batch, free = [], _BUFFER_BYTES
    if batch:
        yield batch


def _itemsize(pair: Pair) -> int:
    return max(pair[0].dtype.itemsize, pair[1].dtype.itemsize)


def _room(pair: Pair, piece: Piece) -> int:
    return -(-(piece.stop - piece.start) * _itemsize(pair) // _ALIGNMENT) * _ALIGNMENT


def _load(
    pairs: Sequence[Pair], batch: list[Piece], buffers: Tensor
) -> list[tuple[Tensor, Tensor]]:
    values, offset = [], 0
    for piece in batch:
        before, after = pair = pairs[piece.owner]
        end = offset + _room(pair, piece)
        old = read(before, piece.start, piece.stop, buffers[0, offset:end])
        if before is after:
            new = old
        elif isinstance(after, Shifted) and after.source is before:
            new = after.shift(old, piece.start)
        else:
            new = read(after, piece.start, piece.stop, buffers[1, offset:end])
        values.append((old, new))
        offset = end
    return values
