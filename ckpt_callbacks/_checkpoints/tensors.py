"""Tensors that stay on disk, and give out any range of their values."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.ranges import Bytes
from ckpt_callbacks._files.faults import FormatError, blaming

Shape = tuple[int, ...]
Raw = NDArray[Any]  # Values as opaque items of the right width: numpy lacks bfloat16 and float8.

_RAW_DTYPES = {1: np.uint8, 2: np.uint16, 4: np.uint32, 8: np.uint64, 16: np.complex128}
_SCRATCH_BYTES = 2**22
WORK_PER_TENSOR = 30  # What building one takes from the budget.


@dataclass(frozen=True)
class Unreadable:
    """Stands where a tensor is stored in a form that cannot be compared."""

    reason: str


class StoredTensor(ABC):
    def __init__(self, path: str, shape: Sequence[int], dtype: torch.dtype) -> None:
        self.path = path
        self.shape = whole_numbers(shape)
        self.dtype = dtype
        self.numel = math.prod(self.shape)
        if max((self.numel, *self.shape)) > limits.MAX_TENSOR_VALUES:
            raise limits.over("the number of values in a tensor", limits.MAX_TENSOR_VALUES)

    @property
    def bytes_to_read(self) -> int:
        return self.numel * self.dtype.itemsize

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        """Values ``[start, stop)`` in row-major order, as a 1-D tensor. Thread-safe.

        ``out`` is a reusable uint8 buffer of at least that many bytes; the result aliases it.
        """
        if not 0 <= start <= stop <= self.numel:
            raise IndexError(f"values [{start}, {stop}) are outside a tensor of {self.numel}")
        if start == stop:
            return torch.empty(0, dtype=self.dtype, device="cpu")
        size = (stop - start) * self.dtype.itemsize
        if out is None:
            out = torch.empty(size, dtype=torch.uint8, device="cpu")
        elif out.numel() < size:
            raise ValueError(f"out holds {out.numel()} bytes, and {size} are needed")
        out = out[:size]
        with blaming(self.path):
            self.fill(start, out.numpy().view(_RAW_DTYPES[self.dtype.itemsize]))
        return out.view(self.dtype)

    @abstractmethod
    def fill(self, start: int, target: Raw) -> None:
        """Fill a flat array with the values from ``start`` on."""


class StridedTensor(StoredTensor):
    """A view of stored bytes. ``offset`` is in bytes, ``strides`` in values."""

    def __init__(
        self,
        source: Bytes,
        offset: int,
        shape: Sequence[int],
        dtype: torch.dtype,
        strides: Sequence[int] | None = None,
    ) -> None:
        super().__init__(source.path, shape, dtype)
        self._source, self._offset = source, offset
        dense = row_major(self.shape)
        steps = dense if strides is None else whole_numbers(strides)
        # The stride of a dimension of size 1 is arbitrary.
        self._contiguous = steps == dense or all(
            size == 1 or step == wanted
            for size, step, wanted in zip(self.shape, steps, dense, strict=True)
        )
        self._strides = tuple(step * dtype.itemsize for step in steps)
        if self.numel:
            source.require(offset, _span(self.shape, self._strides, dtype.itemsize))

    @property
    def bytes_to_read(self) -> int:
        """With the gaps of a view. One that overlaps itself passes over them again and again."""
        own = span = self.dtype.itemsize
        if self._contiguous or not self.numel:
            return self.numel * own
        passes = 1
        for step, size in sorted(zip(self._strides, self.shape, strict=True)):
            if 0 < step < span and span + (size - 1) * step > _SCRATCH_BYTES:
                passes *= size
            else:
                span += (size - 1) * step
        return max(self.numel * own, passes * span)

    def fill(self, start: int, target: Raw) -> None:
        if self._contiguous:
            self._source.read_into(self._offset + start * target.itemsize, _bytes_of(target))
            return
        for corner, box in boxes(self.shape, start, target):
            self.fill_box(corner, box)

    def fill_box(self, corner: Sequence[int], box: Raw) -> None:
        """Fill ``box`` with the block of its own shape that starts at the index ``corner``."""
        offset = self._offset + sum(i * step for i, step in zip(corner, self._strides, strict=True))
        # In storage order, so that splitting the first axis splits the bytes.
        axes = sorted(range(box.ndim), key=lambda axis: -self._strides[axis])
        self._gather(offset, box.transpose(axes), tuple(self._strides[axis] for axis in axes))

    def _gather(self, offset: int, box: Raw, strides: Shape) -> None:
        while box.ndim and len(box) == 1:
            box, strides = box[0, ...], strides[1:]
        span = _span(box.shape, strides, box.itemsize)
        row = _span(box.shape[1:], strides[1:], box.itemsize)
        far_apart = box.ndim > 0 and strides[0] - row > self._source.cheap_gap
        if (len(box) * row if far_apart else span) > _SCRATCH_BYTES:
            half = len(box) // 2
            self._gather(offset, box[:half], strides)
            self._gather(offset + half * strides[0], box[half:], strides)
            return
        scratch = memoryview(bytearray(len(box) * row if far_apart else span))
        if far_apart:
            for i in range(len(box)):
                self._source.read_into(offset + i * strides[0], scratch[i * row : (i + 1) * row])
            strides = (row, *strides[1:])
        else:
            self._source.read_into(offset, scratch)
        box[...] = np.ndarray(box.shape, box.dtype, scratch, strides=strides)


class SignedView(StridedTensor):
    """torch stores ``x.conj()`` and ``x.conj().imag`` as the bytes of ``x`` and a flag."""

    conjugate = negate = False

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        values = super().read(start, stop, out)
        values = values.conj_physical() if self.conjugate else values
        return -values if self.negate else values


def boxes(shape: Shape, start: int, target: Raw) -> Iterator[tuple[Shape, Raw]]:
    """Cut a row-major range into a few rectangular blocks: each one's corner and its values."""
    if not shape:
        yield (), target.reshape(())
        return
    strides = row_major(shape)
    while left := len(target):
        corner = tuple(start // step % size for step, size in zip(strides, shape, strict=True))
        axis = next(i for i, step in enumerate(strides) if start % step == 0 and step <= left)
        rows = min(shape[axis] - corner[axis], left // strides[axis])
        count = rows * strides[axis]
        yield corner, target[:count].reshape((1,) * axis + (rows, *shape[axis + 1 :]))
        start, target = start + count, target[count:]


@lru_cache(maxsize=256)  # A model has few shapes.
def row_major(shape: Shape) -> Shape:
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def whole_numbers(values: Sequence[int]) -> Shape:
    limits.check("the number of dimensions of a tensor", len(values), limits.MAX_DIMENSIONS)
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise FormatError("the file is damaged: a tensor has an impossible size or position")
    return tuple(values)


def _span(shape: Shape, strides: Shape, itemsize: int) -> int:
    return itemsize + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))


def _bytes_of(array: Raw) -> memoryview:
    return array.view(np.uint8).data
