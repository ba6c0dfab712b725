"""The same evenly spread values of a tensor every time, with no random numbers or stored indices.

Value ``i`` of a sample lies at ``i * stride`` modulo the tensor's size, in row-major order. A
stride near the golden ratio of the size follows no row, column or diagonal.
"""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from torch import Tensor

from ckpt_callbacks._diff.pieces import Job

_GOLDEN_RATIO = 0.6180339887


class Sampling(Job):
    """Tensors, and the samples that backends have taken of them."""

    def __init__(self, tensors: list[Tensor], counts: Sequence[int]) -> None:
        super().__init__(tensors)
        self.counts = np.minimum(self.sizes, np.array(counts, np.int64))
        self.taken: dict[int, Tensor] = {}

    def samples(self) -> list[Tensor]:
        tensors = enumerate(self.sides[0])
        return [self.taken[i] if i in self.taken else each.new_empty(0) for i, each in tensors]


@lru_cache(maxsize=1024)
def stride_of(size: int) -> int:
    stride = int(size * _GOLDEN_RATIO) | 1
    while math.gcd(stride, size) > 1:
        stride += 2
    return stride
