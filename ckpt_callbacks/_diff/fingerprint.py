"""A 64-bit digest of every value of a tensor: enough to tell whether it changed, without a copy.

Each value becomes an integer word. A segment's words are multiplied by distinct odd keys and
summed modulo 2**64, so one changed value always changes the sum, and neither a swap nor two sign
flips cancel. The sums are then scrambled with their positions. Integer arithmetic makes the digest
the same on every device. As in the figures, -0.0 equals 0.0 and all NaNs are alike.
"""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._diff import fused
from ckpt_callbacks._diff.pieces import (
    Piece,
    batches,
    chunk_size,
    gather,
    grouped,
    readable,
    segments_of,
    undisturbed,
    whole_pieces,
)

SEGMENT = 1 << 15  # divides every chunk size
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
_LOW_HALF = (1 << 32) - 1
# Float dtype -> the integers of its width, and the bits of its infinity.
_FLOATS = {
    torch.float16: (torch.int16, 0x7C00),
    torch.bfloat16: (torch.int16, 0x7F80),
    torch.float32: (torch.int32, 0x7F80 << 16),
    torch.float64: (torch.int64, 0x7FF0 << 48),
}
# Segments (owner, start, stop), and for each its keyed sum and its count of non-finite values.
_Sums = tuple[NDArray[np.int64], NDArray[np.int64]]


class Fingerprint(NamedTuple):
    digest: int
    nonfinite: int


def fingerprint(tensors: Sequence[Tensor]) -> list[Fingerprint]:
    """Fingerprints of the values in row-major order. Waits for each device once."""
    with undisturbed():
        tensors = [readable(tensor) for tensor in tensors]
        parts, rest = _fused_sums(tensors, whole_pieces(tensors))
        for device, local in grouped(rest, lambda owner: tensors[owner].device).items():
            parts.append(_torch_sums(tensors, local, device))

    sizes = [tensor.numel() for tensor in tensors]
    digests = _scramble(np.array(sizes, dtype=np.uint64))
    nonfinite = np.zeros(len(sizes), dtype=np.int64)
    for segments, sums in parts:
        owners, positions = segments[:, 0], segments[:, 1].astype(np.uint64) + np.uint64(1)
        np.add.at(digests, owners, _scramble(sums[:, 0].view(np.uint64) + positions * _GOLDEN))
        np.add.at(nonfinite, owners, sums[:, 1])
    return list(map(Fingerprint, digests.tolist(), nonfinite.tolist()))


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64, which maps different inputs to different outputs."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@cache
def _keys() -> NDArray[np.int32]:
    """Distinct odd keys below 2**31."""
    drawn = _scramble(np.arange(1, 2 * SEGMENT, dtype=np.uint64) * _GOLDEN) >> np.uint64(33)
    return np.array(list(dict.fromkeys(key | 1 for key in drawn.tolist()))[:SEGMENT], np.int32)


def _fused_sums(tensors: Sequence[Tensor], pieces: list[Piece]) -> tuple[list[_Sums], list[Piece]]:
    """The sums that numba can take, and the pieces that are left."""
    by_dtype = grouped(pieces, lambda i: tensors[i].dtype if fused.accepts(tensors[i]) else None)
    parts, rest = [], by_dtype.pop(None, [])
    if not fused.worthwhile(sum(piece.stop for group in by_dtype.values() for piece in group)):
        return [], pieces
    for group in by_dtype.values():
        segments = segments_of(group, SEGMENT)
        _, infinity = _FLOATS[tensors[group[0].owner].dtype]
        if (sums := fused.keyed_sums(tensors, segments, _keys(), infinity)) is None:
            rest += group
        else:
            parts.append((segments, sums))
    return parts, rest


def _torch_sums(tensors: Sequence[Tensor], pieces: list[Piece], device: torch.device) -> _Sums:
    # Whole segments and each tensor's shorter last one go into different batches.
    cut = []
    for owner, _, stop in pieces:
        whole = stop - stop % SEGMENT
        cut += [Piece(owner, 0, whole), Piece(owner, whole, stop)]
    plan = batches(cut, chunk_size(device), lambda owner: tensors[owner].dtype)
    segments = segments_of([piece for batch in plan for piece in batch], SEGMENT)
    keys = torch.from_numpy(_keys()).to(device, torch.int64, non_blocking=True)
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
    return segments, out.cpu().numpy().T


def _words(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """A new tensor with an int64 word for each value, and a mask of the non-finite values."""
    if values.is_complex():
        real, imaginary = _words(values.real)[0], _words(values.imag)[0]
        finite = values.real.isfinite() & values.imag.isfinite()
        return _folded(real * (_LOW_HALF + 2) + imaginary), ~finite
    nonfinite = None
    if values.is_floating_point():
        values = values if values.dtype in _FLOATS else values.float()
        integers, infinity = _FLOATS[values.dtype]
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
