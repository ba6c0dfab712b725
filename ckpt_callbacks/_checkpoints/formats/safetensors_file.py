"""safetensors: eight bytes of length, a JSON header, then the values.

Parsed here because the library maps the file, and reads a range only a whole row at a time.
"""

import re
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.dtypes import DTYPES
from ckpt_callbacks._checkpoints.json_text import json_work, parse_json
from ckpt_callbacks._checkpoints.ranges import Bytes
from ckpt_callbacks._checkpoints.tensors import (
    WORK_PER_TENSOR,
    StridedTensor,
    Unreadable,
    whole_numbers,
)
from ckpt_callbacks._files.faults import TRUNCATED, FormatError

# A tensor's entry in the header, with its three fields in any order. The group is its start.
_ENTRY = re.compile(
    rb'\{(?:[\s,]*"(?:dtype"[\s:]*"\w+"|shape"[\s:]*\[[\d\s,]*\]'
    rb'|data_offsets"[\s:]*\[\s*(\d{1,19})\s*,[\d\s]*\])){3}\s*\}'
)


def read_safetensors(file: Bytes) -> dict[str, Any]:
    """The tensors by name, and the header's metadata under ``__metadata__``."""
    length = int.from_bytes(file.read(0, 8), "little")
    limits.check("the size of the header in bytes", length, limits.MAX_HEADER_BYTES)
    header = _header(file, length)
    content: dict[str, Any] = {}
    if metadata := header.pop("__metadata__", None):
        content["__metadata__"] = metadata

    position = data_start = 8 + length
    for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
        start, stop = (data_start + offset for offset in whole_numbers(entry["data_offsets"]))
        if start != position or stop < start:
            raise FormatError(f"the file is damaged: the bytes of {name!r} are out of place")
        position = stop
        if (dtype := DTYPES.get(entry["dtype"])) is None:
            content[name] = Unreadable(f"dtype {entry['dtype']} is not supported")
            continue
        tensor = content[name] = StridedTensor(file, start, entry["shape"], dtype)
        if tensor.numel * dtype.itemsize != stop - start:
            raise FormatError(f"the file is damaged: the shape of {name!r} does not fit its bytes")
    if position > file.size:
        raise FormatError(TRUNCATED)
    if position < file.size:
        raise FormatError("the file is damaged: there are bytes after the last tensor")
    return content


def _header(file: Bytes, length: int) -> dict[str, Any]:
    text = file.read(8, length)
    declared = text.count(b'"data_offsets"')
    limits.check("the number of tensors", declared, limits.MAX_TENSORS)
    if file.budget.could_spend(json_work(text), declared):  # Or else the search is time lost.
        starts = len(set(_ENTRY.findall(text)))
        file.budget.add_tensors(min(starts, file.size - 8 - length))
    file.budget.spend(declared * WORK_PER_TENSOR)
    return parse_json(text, "the safetensors header", file.budget)
