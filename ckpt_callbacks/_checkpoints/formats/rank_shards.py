"""What torch's ``HuggingFaceStorageWriter`` leaves under ``save_distributed=True``.

Each rank writes safetensors files of its chunks, and notes their corners in the header. Nothing
records a tensor's whole shape, or how many ranks there were.
"""

import re
from typing import Any

from ckpt_callbacks._checkpoints.files import OpenFiles
from ckpt_callbacks._checkpoints.formats.chunks import Chunk, ChunkedTensor
from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._checkpoints.json_text import parse_json
from ckpt_callbacks._checkpoints.tensors import WORK_PER_TENSOR, Shape, StridedTensor, whole_numbers
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import FormatError, blaming

RANK_SHARD = re.compile(r"shard-\d{5,}-model-\d{5}-of-\d{5}\.safetensors")
_CORNERS = "DCP_SHARDING_INFO"


def read_rank_shards(any_shard: str, files: OpenFiles) -> dict[str, Any]:
    folder = paths.parent(any_shard)
    content: dict[str, Any] = {}
    chunks: dict[str, dict[Shape, Chunk]] = {}
    for name in filter(RANK_SHARD.fullmatch, paths.listing(folder)):
        with blaming(path := paths.join(folder, name)):
            tensors = read_file(files.open(path))
            if (text := tensors.pop("__metadata__", {}).get(_CORNERS)) is None:
                raise FormatError(f"its header has no {_CORNERS} to say where its tensors belong")
            corners = parse_json(text.encode(), _CORNERS, files.budget)
            files.budget.spend(WORK_PER_TENSOR * len(tensors))
            content |= tensors
            for key, tensor in tensors.items():
                if isinstance(tensor, StridedTensor) and tensor.numel:
                    corner = whole_numbers(corners[key]["saved_offsets"])
                    chunk = Chunk(corner, tensor.shape, tensor.dtype, tensor)
                    chunks.setdefault(key, {}).setdefault(corner, chunk)
    with blaming(folder):
        return content | {key: _whole(folder, [*parts.values()]) for key, parts in chunks.items()}


def _whole(folder: str, chunks: list[Chunk]) -> ChunkedTensor:
    stops = (map(sum, zip(chunk.corner, chunk.shape, strict=True)) for chunk in chunks)
    shape = tuple(map(max, zip(*stops, strict=True)))
    return ChunkedTensor(folder, shape, chunks[0].dtype, chunks)
