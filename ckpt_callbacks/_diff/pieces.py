"""Tensors as runs of values, so that scratch memory does not grow with their size."""

from collections.abc import Callable, Iterable
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._compat.torch_tensors import flattened
from ckpt_callbacks._diff.readable import flat_range

_Key = TypeVar("_Key")

# Rows of owner, start and stop: those values, in row-major order, of the tensor at that position.
Pieces = NDArray[np.int64]

# A longer piece is worth kernels of its own, and copying it next to another would add traffic.
_LONGEST_STACKED = 1 << 20


class Form(NamedTuple):
    dtype: torch.dtype
    device: torch.device
    is_packed: bool  # its memory is exactly its values, in order


Forms = tuple[Form, ...]  # one for each side


class Job:
    """Lists of plain tensors that match up, and the pieces that their values make."""

    def __init__(self, *sides: list[Tensor]) -> None:
        self.sides, self.sizes = sides, np.array(list(map(Tensor.numel, sides[-1])), np.int64)
        # Numbered, so that thousands of tensors are sorted without another look at any of them.
        numbers: dict[tuple[tuple[torch.dtype, torch.device, bool], ...], int] = {}
        forms = zip(*(map(_form, side) for side in sides), strict=True)
        self._numbers = np.array([numbers.setdefault(f, len(numbers)) for f in forms], np.int64)
        self._forms = [tuple(map(Form._make, each)) for each in numbers]

    def whole(self) -> Pieces:
        """A piece for each tensor that has values."""
        owners = np.flatnonzero(self.sizes)
        return np.column_stack([owners, np.zeros_like(owners), self.sizes[owners]])

    def grouped(self, pieces: Pieces, key: Callable[[Forms], _Key]) -> dict[_Key, Pieces]:
        numbers = self._numbers[pieces[:, 0]]
        groups: dict[_Key, list[Pieces]] = {}
        for number in np.unique(numbers).tolist():
            groups.setdefault(key(self._forms[number]), []).append(pieces[numbers == number])
        return {name: joined(group) for name, group in groups.items()}

    def addresses(self, pieces: Pieces) -> NDArray[np.int64]:
        """Where each piece's tensor begins, with a column for each side."""
        distinct, inverse = np.unique(pieces[:, 0], return_inverse=True)
        owners = distinct.tolist()
        table = [[side[owner].data_ptr() for owner in owners] for side in self.sides]
        return np.array(table, np.int64).T[inverse]

    def batches(self, pieces: Pieces, size: int) -> list[Pieces]:
        """Of at most ``size`` values, each of equally long pieces of the same forms."""
        found: list[Pieces] = []
        for alike in self.grouped(segments_of(pieces, size), tuple).values():
            lengths = alike[:, 2] - alike[:, 1]
            for length in np.unique(lengths).tolist():
                group = alike[lengths == length]
                count = size // length if length <= _LONGEST_STACKED else 1
                found += (group[first : first + count] for first in range(0, len(group), count))
        return found

    def gather(self, side: int, batch: Pieces, device: torch.device) -> Tensor:
        """A batch's values on ``device``, a row for each piece. The result may alias its source."""
        tensors = self.sides[side]
        if len(batch) > 1 and (self.sizes[batch[:, 0]] == batch[0, 2] - batch[0, 1]).all():
            rows = [tensors[owner] for owner in batch[:, 0].tolist()]
        else:
            rows = [flat_range(tensors[owner], *span) for owner, *span in batch.tolist()]
        values = flattened(rows) if len(rows) > 1 else rows[0]
        return values.view(len(batch), -1).to(device).resolve_conj().resolve_neg()


def _form(tensor: Tensor) -> tuple[torch.dtype, torch.device, bool]:
    has_memory = (tensor.is_cpu or tensor.is_cuda) and tensor.data_ptr() != 0
    is_packed = has_memory and tensor.is_contiguous() and not tensor.is_neg()
    return tensor.dtype, tensor.device, is_packed


def device_of(forms: Forms) -> torch.device:
    """Where the work is done."""
    device = forms[-1].device
    # Before macOS 15, what a reduction writes into part of a tensor is lost.
    is_unfit = device.type == "mps" and not torch.backends.mps.is_macos_or_newer(15, 0)
    return torch.device("cpu") if is_unfit else device


def kernel_form(forms: Forms) -> Form | None:
    """The form of every side, if it is one that a kernel can read by its address."""
    form = forms[0]
    is_known = form.dtype in (torch.float32, torch.bfloat16, torch.float16)
    return form if is_known and form.is_packed and len(set(forms)) == 1 else None


def joined(groups: Iterable[Pieces]) -> Pieces:
    return np.concatenate([np.zeros((0, 3), np.int64), *groups])


def segments_of(pieces: Pieces, size: int) -> Pieces:
    """The pieces cut into runs of at most ``size`` values."""
    counts = -((pieces[:, 1] - pieces[:, 2]) // size)
    table = pieces.repeat(counts, axis=0)
    table[:, 1] += size * (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts))
    table[:, 2] = np.minimum(table[:, 2], table[:, 1] + size)
    return table
