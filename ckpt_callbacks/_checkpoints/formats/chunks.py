"""A tensor that several ranks saved, each a rectangular part."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._checkpoints.ranges import Bytes
from ckpt_callbacks._checkpoints.tensors import Raw, Shape, StoredTensor, StridedTensor, boxes
from ckpt_callbacks._files.faults import FormatError, blaming


@dataclass(slots=True)
class Chunk:
    corner: Shape
    shape: Shape
    dtype: torch.dtype
    source: Bytes | StridedTensor  # A small file of its own is parsed on first use.

    def tensor(self) -> StridedTensor:
        found: Any = self.source
        with blaming(found.path):
            if isinstance(found, Bytes):
                found = read_file(found)
            if isinstance(found, dict):  # A chunk in safetensors form.
                found = next(item for item in found.values() if isinstance(item, StridedTensor))
            if (found.shape, found.dtype) != (self.shape, self.dtype):
                raise FormatError("a chunk does not match what the metadata says of it")
        tensor: StridedTensor = found
        self.source = tensor
        return tensor


class ChunkedTensor(StoredTensor):
    """Chunks that tile the tensor, cut along any of its dimensions."""

    def __init__(
        self, path: str, shape: Shape, dtype: torch.dtype, chunks: Sequence[Chunk]
    ) -> None:
        super().__init__(path, shape, dtype)
        self._chunks = chunks
        table = (len(chunks), len(shape))
        self._starts = np.array([chunk.corner for chunk in chunks], np.int64).reshape(table)
        sizes = np.array([chunk.shape for chunk in chunks], np.int64).reshape(table)
        self._stops = self._starts + sizes
        if (self._stops > shape).any() or sizes.prod(axis=1).sum() != self.numel:
            raise FormatError("the chunks of a tensor do not cover it: a rank's part is missing")

    def fill(self, start: int, target: Raw) -> None:
        for corner, box in boxes(self.shape, start, target):
            origin = np.array(corner, np.int64)
            lows = np.maximum(self._starts, origin)
            highs = np.minimum(self._stops, origin + np.array(box.shape, np.int64))
            covered = np.zeros(box.shape, bool)
            for i in np.flatnonzero((lows < highs).all(axis=1)).tolist():
                part: Any = (*map(slice, lows[i] - origin, highs[i] - origin), ...)
                self._chunks[i].tensor().fill_box((lows[i] - self._starts[i]).tolist(), box[part])
                covered[part] = True
            if not covered.all():
                raise FormatError("the metadata is damaged: the chunks of a tensor overlap")
