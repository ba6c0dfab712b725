"""``torch.distributed.checkpoint``: a pickled index of chunks, each a small ``torch.save`` file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.dtypes import DTYPES
from ckpt_callbacks._checkpoints.files import Bytes, OpenFiles, Window
from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._checkpoints.formats.shards import open_listed
from ckpt_callbacks._checkpoints.formats.torch_file import as_shape
from ckpt_callbacks._checkpoints.steps import STEP_KEYS
from ckpt_callbacks._checkpoints.tensors import (
    Raw,
    Shape,
    StoredTensor,
    StridedTensor,
    Unreadable,
    boxes,
    whole_numbers,
)
from ckpt_callbacks._checkpoints.unpickle import Unpickler, attributes, mapping
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import FormatError, blaming

METADATA = ".metadata"


def read_distributed(path: str, files: OpenFiles) -> dict[Any, Any]:
    """What was saved, nested as it was, given the path of the ``.metadata`` file."""
    with blaming(path):
        unpickler = Unpickler(files.open(path).stream())
        metadata = attributes(unpickler.load(limits.MAX_DISTRIBUTED_PICKLE_OPERATIONS))
        if "state_dict_metadata" not in metadata:
            raise FormatError("not the metadata of a torch.distributed.checkpoint")
        places = _places(path, metadata["storage_data"], files)
        nesting = mapping(metadata.get("planner_data"))
        content: dict[Any, Any] = {}
        entries = mapping(metadata["state_dict_metadata"])
        if sum(len(attributes(e).get("chunks", ())) for e in entries.values()) > limits.MAX_ITEMS:
            raise limits.over("the number of chunks", limits.MAX_ITEMS)
        for name, entry in entries.items():
            route = nesting.get(name, (name,))
            limits.check("the depth of nesting", len(route), limits.MAX_NESTING)
            *parents, last = (part if isinstance(part, str) else f"{part:d}" for part in route)
            holder = content
            for parent in parents:
                holder = holder.setdefault(parent, {})
            if "chunks" in attributes(entry):
                holder[last] = _tensor(paths.parent(path), name, attributes(entry), places)
            else:
                is_step = last in STEP_KEYS and len(parents) < 2
                holder[last] = read_file(places[name, None]) if is_step else None
        return content


def _places(path: str, storage_data: Any, files: OpenFiles) -> dict[tuple[str, Any], Bytes]:
    """The bytes of each chunk, by its tensor's name and its corner."""
    places: dict[tuple[str, Any], Bytes] = {}
    opened: dict[str, Bytes] = {}
    for index, info in mapping(storage_data).items():
        chunk, place = attributes(index), attributes(info)
        name, file = chunk["fqn"], place["relative_path"]
        if not isinstance(name, str) or not isinstance(file, str):
            raise FormatError("the file is damaged: a chunk has no name")
        if place.get("transform_descriptors"):
            raise FormatError("the chunks are compressed or encrypted, which is not supported")
        if file not in opened:
            opened[file] = open_listed(path, file, files)
        corner = None if chunk.get("offset") is None else as_shape(chunk["offset"])
        offset, length = whole_numbers((place["offset"], place["length"]))
        places[name, corner] = Window(opened[file], offset, length)
    return places


def _tensor(
    folder: str, name: str, entry: Mapping[str, Any], places: dict[tuple[str, Any], Bytes]
) -> StoredTensor | Unreadable:
    properties = entry["properties"]
    kind = attributes(properties).get("dtype") or properties.state[0]
    if (dtype := DTYPES.get(kind.name)) is None:
        return Unreadable(f"dtype {kind.name} is not supported")
    chunks = []
    for chunk in map(attributes, entry["chunks"]):
        corner, shape = as_shape(chunk["offsets"]), as_shape(chunk["sizes"])
        if all(shape):
            chunks.append(_Chunk(corner, shape, dtype, places[name, corner]))
    return _ChunkedTensor(folder, as_shape(entry["size"]), dtype, chunks)


@dataclass
class _Chunk:
    corner: Shape
    shape: Shape
    dtype: torch.dtype
    source: Bytes

    @cached_property
    def tensor(self) -> StridedTensor:
        with blaming(self.source.path):
            found = read_file(self.source)
            if isinstance(found, dict):  # A chunk in safetensors form.
                found = next(item for item in found.values() if isinstance(item, StridedTensor))
            if (found.shape, found.dtype) != (self.shape, self.dtype):
                raise FormatError(f"a chunk does not match what {METADATA} says of it")
            tensor: StridedTensor = found
            return tensor


class _ChunkedTensor(StoredTensor):
    """Rectangular chunks that tile the tensor, cut along any of its dimensions."""

    def __init__(
        self, path: str, shape: Shape, dtype: torch.dtype, chunks: Sequence[_Chunk]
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
                self._chunks[i].tensor.fill_box((lows[i] - self._starts[i]).tolist(), box[part])
                covered[part] = True
            if not covered.all():
                raise FormatError(f"{METADATA} is damaged: the chunks of a tensor overlap")
