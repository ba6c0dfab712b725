"""Tensors in memory or on disk behind the same few functions, and views that cost no memory."""

import math
from abc import abstractmethod
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ckpt_callbacks._checkpoints import StoredTensor
from ckpt_callbacks._checkpoints.tensors import Raw
from ckpt_callbacks._diff.readable import flat_range, readable, undisturbed, why_unreadable

AnyTensor = Tensor | StoredTensor
Pair = tuple[AnyTensor, AnyTensor]

_BLOCK_VALUES = 1 << 19
_GLIMPSED_VALUES = 512
_LEAST_GLIMPSED = 32
# Unrelated values stay under 0.75 even 32 at a time, and a fine-tune's are above 0.9.
_CORRELATED = 0.8


def count(tensor: AnyTensor) -> int:
    return tensor.numel() if isinstance(tensor, Tensor) else tensor.numel


def read(tensor: AnyTensor, start: int, stop: int, out: Tensor | None = None) -> Tensor:
    if isinstance(tensor, Tensor):
        return flat_range(readable(tensor.detach()), start, stop)
    return tensor.read(start, stop, out)


def is_whole(tensor: AnyTensor) -> bool:
    """Whether all its values are here to be read, and not only one rank's."""
    if isinstance(tensor, StoredTensor):
        return True
    if why_unreadable(tensor):
        return False
    plain = readable(tensor)
    return (plain.shape, plain.dtype) == (tensor.shape, tensor.dtype)


def row_blocks(tensor: AnyTensor, first: int = 0) -> Iterator[Tensor]:
    """The rows from ``first`` on, as matrices of a few megabytes on the CPU."""
    rows, width = tensor.shape[0], math.prod(tensor.shape[1:])
    height = max(1, _BLOCK_VALUES // width)
    for row in range(first, rows, height):
        yield read(tensor, row * width, min(rows, row + height) * width).cpu().reshape(-1, width)


def glimpse(tensor: AnyTensor) -> Tensor:
    """Some values from the middle, past any padding row."""
    start = max(0, count(tensor) - _GLIMPSED_VALUES) // 2
    return read(tensor, start, min(count(tensor), start + _GLIMPSED_VALUES)).cpu()


def which_are_alike(ours: Sequence[AnyTensor], theirs: Sequence[AnyTensor]) -> Raw:
    """For each of ours and each of theirs, all of one size: whether glimpses of them correlate."""

    def unit_rows(tensors: Sequence[AnyTensor]) -> Raw:
        rows = np.stack([glimpse(tensor).double().numpy() for tensor in tensors])
        rows -= rows.mean(1, keepdims=True)
        return np.asarray(rows / np.linalg.norm(rows, axis=1, keepdims=True))

    if count(ours[0]) < _LEAST_GLIMPSED:
        return np.zeros((len(ours), len(theirs)), bool)
    with np.errstate(all="ignore"):
        return np.asarray(unit_rows(ours) @ unit_rows(theirs).T > _CORRELATED)


def are_alike(one: AnyTensor, other: AnyTensor) -> bool:
    return bool(which_are_alike([one], [other]).item())


def is_matrix(tensor: AnyTensor) -> bool:
    """Real values in two dimensions or more, which can all be read."""
    is_real = tensor.dtype.is_floating_point
    return len(tensor.shape) > 1 and is_real and count(tensor) > 0 and is_whole(tensor)


class View(StoredTensor):
    """Values that are taken from other tensors when they are read."""

    def __init__(self, source: AnyTensor, shape: Sequence[int], dtype: torch.dtype) -> None:
        super().__init__(getattr(source, "path", ""), shape, dtype)
        self.source = source

    @abstractmethod
    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor: ...

    def fill(self, start: int, target: Raw) -> None:
        values = self.read(start, start + len(target)).cpu().contiguous()
        target.view(np.uint8)[:] = values.view(torch.uint8).numpy()


class Rows(View):
    """``source[first:stop]``."""

    def __init__(self, source: AnyTensor, first: int, stop: int) -> None:
        super().__init__(source, (stop - first, *source.shape[1:]), source.dtype)
        self._offset = first * math.prod(source.shape[1:])

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        return read(self.source, self._offset + start, self._offset + stop, out)


def rows_of(tensor: AnyTensor, first: int, stop: int) -> AnyTensor:
    """A tensor in memory stays one, so that it is measured on its own device."""
    if isinstance(tensor, Tensor):
        return readable(tensor.detach())[first:stop]
    return Rows(tensor, first, stop)


class Joined(View):
    """Tensors of one size and dtype, end to end."""

    def __init__(self, parts: Sequence[AnyTensor], shape: Sequence[int]) -> None:
        super().__init__(parts[0], shape, parts[0].dtype)
        self._parts = parts

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        runs = _runs(start, stop, count(self.source))
        return _together([read(self._parts[part], a, b) for part, a, b in runs], self.dtype)


class Transposed(View):
    """``source.mT``. Each read takes a band of columns from every row of a matrix."""

    def __init__(self, source: AnyTensor) -> None:
        *stack, rows, columns = source.shape
        super().__init__(source, (*stack, columns, rows), source.dtype)

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        runs = _runs(start, stop, self.shape[-1] * self.shape[-2])
        return _together([self._within(*run) for run in runs], self.dtype)

    def _within(self, matrix: int, start: int, stop: int) -> Tensor:
        columns, rows = self.shape[-2:]
        left, right = start // rows, -(-stop // rows)
        band = torch.empty(rows, right - left, dtype=self.dtype, device="cpu")
        # Long rows are read one at a time, which skips what lies outside the band.
        height = 1 if columns > _BLOCK_VALUES // 32 else _BLOCK_VALUES // columns
        for row in range(0, rows, height):
            lines, first = min(height, rows - row), (matrix * rows + row) * columns
            run = read(self.source, first + left, first + (lines - 1) * columns + right)
            band[row : row + lines] = run.contiguous().as_strided(
                (lines, right - left), (columns, 1)
            )
        return band.T.reshape(-1)[start - left * rows : stop - left * rows]


class Shifted(View):
    """``source + scale * left @ right``, in float32 so that half precision loses none of it."""

    def __init__(self, source: AnyTensor, left: AnyTensor, right: AnyTensor, scale: float) -> None:
        wide = torch.float64 if source.dtype == torch.float64 else torch.float32
        super().__init__(source, source.shape, wide)
        self._left, self._right, self._scale = left, right, scale

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        return self.shift(read(self.source, start, stop), start)

    def shift(self, values: Tensor, start: int) -> Tensor:
        """For a caller that has already read the source's values from ``start`` on."""
        rank = self._right.shape[0]
        width = count(self._right) // rank
        first, last = start // width, -(-(start + len(values)) // width)
        with undisturbed():
            left = read(self._left, first * rank, last * rank).cpu().to(self.dtype)
            right = read(self._right, 0, rank * width).cpu().to(self.dtype)
            change = (left.reshape(-1, rank) @ right.reshape(rank, width)).view(-1)
            change = change[start - first * width :][: len(values)]
            return change.mul_(self._scale).add_(values.cpu().to(self.dtype))


def _runs(start: int, stop: int, size: int) -> Iterator[tuple[int, int, int]]:
    """A range over parts of one size, as each part's number and a range within it."""
    for part in range(start // size, -(-stop // size)):
        yield part, max(start - part * size, 0), min(stop - part * size, size)


def _together(runs: list[Tensor], dtype: torch.dtype) -> Tensor:
    return runs[0] if len(runs) == 1 else torch.cat(runs or [torch.empty(0, dtype=dtype)])
