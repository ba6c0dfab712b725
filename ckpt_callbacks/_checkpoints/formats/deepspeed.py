"""DeepSpeed checkpoints whose weights are spread over several files.

Under ZeRO stages 0 to 2, ``mp_rank_00_model_states.pt`` holds the whole model and needs none of
this. Under stage 3 the weights exist only as slices of each rank's flat fp32 groups, and a
pipeline saves one file for each layer.
"""

import json
import math
import re
from collections.abc import Sequence
from contextlib import closing
from typing import Any

from ckpt_callbacks._checkpoints.files import OpenFiles, open_file, read_whole
from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._checkpoints.formats.shards import open_listed
from ckpt_callbacks._checkpoints.formats.torch_file import as_shape
from ckpt_callbacks._checkpoints.pickled import mapping
from ckpt_callbacks._checkpoints.tensors import (
    WORK_PER_TENSOR,
    Raw,
    Shape,
    StoredTensor,
    whole_numbers,
)
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import FormatError, blaming, fault

LATEST = "latest"
_ZERO_3 = re.compile(r"zero_pp_rank_\d+_(?P<slice>mp_rank_\d+)_model_states\.pt")
_LAYER = re.compile(r"layer_(?P<layer>\d+)-(?P<slice>model(_\d+)?)-model_states\.pt")


def latest_tag(path: str) -> str:
    """The subfolder that DeepSpeed's ``latest`` file names."""
    with closing(open_file(path)) as file, blaming(path):
        data = read_whole(file)
    return data.decode(json.detect_encoding(data), "backslashreplace").strip()


def is_partitioned(name: str) -> bool:
    return bool(_ZERO_3.fullmatch(name) or _LAYER.fullmatch(name))


def partitioned_key(name: str) -> str:
    """Files with one key make one model. Tensor-parallel slices stay apart."""
    match = _ZERO_3.fullmatch(name) or _LAYER.fullmatch(name)
    assert match is not None
    return "model" if match["slice"] == "model_00" else match["slice"]


def read_partitioned(path: str, files: OpenFiles) -> dict[str, Any]:
    name = paths.segments(path)[-1]
    with blaming(path):
        siblings = list(paths.listing(paths.parent(path)))
        if match := _ZERO_3.fullmatch(name):
            return _read_zero_3(path, match["slice"], siblings, files)
        return {
            f"{int(layer['layer'])}.{key}": value
            for other in siblings
            if (layer := _LAYER.fullmatch(other))
            and partitioned_key(other) == partitioned_key(name)
            for key, value in mapping(read_file(open_listed(path, other, files))).items()
            if isinstance(key, str)
        }


def _read_zero_3(path: str, part: str, siblings: list[str], files: OpenFiles) -> dict[str, Any]:
    def read_rank(rank: int, kind: str, prefix: str = "") -> dict[str, Any]:
        name = f"{prefix}zero_pp_rank_{rank}_{part}_{kind}_states.pt"
        return mapping(read_file(open_listed(path, name, files)))

    prefix = "bf16_" if f"bf16_zero_pp_rank_0_{part}_optim_states.pt" in siblings else ""
    model = read_rank(0, "model")
    first = mapping(read_rank(0, "optim", prefix)["optimizer_state_dict"])
    counts = first["partition_count"]
    ranks = max(whole_numbers(counts if isinstance(counts, list) else [counts]))
    states = [first]
    states += (
        mapping(read_rank(r, "optim", prefix)["optimizer_state_dict"]) for r in range(1, ranks)
    )

    # Buffers are whole here, and every parameter is an empty placeholder.
    weights = dict(mapping(model["module"]))
    groups = [state["fp32_flat_groups"] for state in states]
    work = WORK_PER_TENSOR + sum(map(len, groups)) // 8
    offset = 0
    for shapes in model["param_shapes"]:
        files.budget.spend(work * len(mapping(shapes)))
        for name, size in mapping(shapes).items():
            weights[name] = tensor = _Partitioned(path, as_shape(size), groups, offset)
            offset += tensor.share
    if frozen := mapping(model.get("frozen_param_shapes")):
        models = [model, *(read_rank(rank, "model") for rank in range(1, ranks))]
        for name, size in frozen.items():
            pieces = [[mapping(each["frozen_param_fragments"])[name]] for each in models]
            weights[name] = _Partitioned(path, as_shape(size), pieces, 0)
    for alias, name in mapping(model.get("shared_params")).items():
        if isinstance(name, str) and name in weights:
            weights[alias] = weights[name]
    return {"module": weights, "global_steps": model.get("global_steps")}


class _Partitioned(StoredTensor):
    """Each rank holds an equal share, padded, at ``offset`` in its flat tensors laid end to end."""

    def __init__(
        self, path: str, shape: Shape, ranks: Sequence[Sequence[StoredTensor]], offset: int
    ) -> None:
        super().__init__(path, shape, ranks[0][0].dtype)
        self.share = math.ceil(self.numel / len(ranks))
        self._ranks, self._offset = ranks, offset
        for flats in ranks:
            if any(flat.dtype != self.dtype for flat in flats):
                raise FormatError("the ranks' ZeRO partitions differ in dtype")
            if sum(flat.numel for flat in flats) < offset + self.share:
                raise fault(flats[0].path, "the ZeRO partition is too short for the model")

    def fill(self, start: int, target: Raw) -> None:
        while len(target):
            rank, within = divmod(start, self.share)
            position = self._offset + within
            for flat in self._ranks[rank]:
                if position < flat.numel:
                    break
                position -= flat.numel
            count = min(len(target), self.share - within, flat.numel - position)
            flat.fill(position, target[:count])
            start, target = start + count, target[count:]
