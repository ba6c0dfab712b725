"""A 64-bit digest of every value of a tensor: enough to tell whether it changed, without a copy.

Each value becomes an integer word; 16-bit floats make one in pairs. A segment's words are
multiplied by distinct odd keys and summed modulo 2**64, so one changed value always changes the
sum, and neither a swap nor two sign flips cancel. The sums are then scrambled with their positions.
Integer arithmetic makes the digest the same on every device. As in the figures, -0.0 equals 0.0 and
all NaNs are alike.
"""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ckpt_callbacks._core.figures import Fingerprint
from ckpt_callbacks._diff.pieces import Job, Pieces

SEGMENT = 1 << 15  # divides every chunk size
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)
# Float dtype -> the integers of its width, and the bits of its infinity.
FLOAT_BITS = {
    torch.float16: (torch.int16, 0x7C00),
    torch.bfloat16: (torch.int16, 0x7F80),
    torch.float32: (torch.int32, 0x7F80 << 16),
    torch.float64: (torch.int64, 0x7FF0 << 48),
}


class Digests(Job):
    """Tensors, and the sums that backends have added for their segments."""

    def __init__(self, tensors: list[Tensor]) -> None:
        super().__init__(tensors)
        self._digests = _scramble(self.sizes.astype(np.uint64))
        self._nonfinite = np.zeros(len(tensors), np.int64)

    def keep(self, segments: Pieces, sums: NDArray[np.int64], nonfinite: NDArray[np.int64]) -> None:
        """For each segment: its keyed sum, and its count of non-finite values."""
        positions = segments[:, 1].astype(np.uint64) + np.uint64(1)
        scrambled = _scramble(sums.view(np.uint64) + positions * _GOLDEN)
        self.keep_scrambled(segments[:, 0], scrambled.view(np.int64), nonfinite)

    def keep_scrambled(
        self, owners: NDArray[np.int64], sums: NDArray[np.int64], nonfinite: NDArray[np.int64]
    ) -> None:
        np.add.at(self._digests, owners, sums.view(np.uint64))
        np.add.at(self._nonfinite, owners, nonfinite)

    def fingerprints(self) -> list[Fingerprint]:
        return list(map(Fingerprint, self._digests.tolist(), self._nonfinite.tolist()))


def _scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """The finaliser of SplitMix64, which maps different inputs to different outputs."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))


@cache
def segment_keys() -> NDArray[np.int32]:
    """Distinct odd keys below 2**31."""
    drawn = _scramble(np.arange(1, 2 * SEGMENT, dtype=np.uint64) * _GOLDEN) >> np.uint64(33)
    return np.array(list(dict.fromkeys(key | 1 for key in drawn.tolist()))[:SEGMENT], np.int32)
