"""Experts that one saver writes as a tensor each, and another as one tensor for all."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace

from ckpt_callbacks._compare.sides import Side
from ckpt_callbacks._compare.tensors import (
    AnyTensor,
    Joined,
    Pair,
    Transposed,
    are_alike,
    is_matrix,
    is_whole,
)
from ckpt_callbacks._core.model.roles import is_stack_of_experts

_SEPARATE = re.compile(
    r"(?P<layer>.*experts)\.(?:expert_)?(?P<number>\d{1,6})\.(?P<part>\w+)\.(?P<leaf>weight|bias)"
)
_FUSED = re.compile(r".*experts\.(?P<part>\w+?)(?:[._]weight)?")
# A fused tensor's name, and what its parts may be called, in the order in which they are joined.
_PARTS = {
    "gate_up_proj": (("gate_proj", "up_proj"), ("w1", "w3"), ("fc1", "fc3")),
    "gate_up_proj_bias": (("gate_proj_bias", "up_proj_bias"),),
    "down_proj": (("down_proj",), ("w2",), ("fc2",)),
}

Layer = dict[str, dict[int, str]]  # each part's tensor for each expert


def fused_like(side: Side, other: Side) -> Side:
    """The side with its separate experts fused, where the other side's are."""
    spare = (name for name in other.tensors if "experts" in name and name not in side.tensors)
    wanted = {match["part"]: name for name in spare if (match := _FUSED.fullmatch(name))}
    if not wanted:
        return side
    fused: dict[str, tuple[str, AnyTensor]] = {}
    for stem, layer in _layers(side, other).items():
        for part, example in wanted.items():
            if names := _members(layer, part):
                experts, tensors = len(layer[names[0][1]]), [side.tensors[n] for n, _ in names]
                if joined := _joined(tensors, experts):
                    leaf = example.rpartition("experts.")[2]
                    fused |= {name: (f"{stem}.{leaf}", joined) for name, _ in names}
    if not fused:
        return side
    note = f"its {len(fused):,} tensors of single experts were fused, as the other side's are."
    renamed = dict(fused.get(name, (name, tensor)) for name, tensor in side.tensors.items())
    return replace(side, tensors=renamed, notes=[*side.notes, note])


def turned_alike(name: str, pair: Pair) -> Pair:
    """Libraries differ in whether an expert's matrix has its inputs first or last."""
    old, new = pair
    if len(old.shape) != 3 or not is_stack_of_experts(name, new.shape) or old is new:
        return pair
    experts, rows, columns = old.shape
    if tuple(new.shape) != (experts, columns, rows) or not all(map(is_matrix, pair)):
        return pair
    if rows == columns and (are_alike(old, new) or not are_alike(Transposed(old), new)):
        return pair
    return Transposed(old), new


def _layers(side: Side, other: Side) -> Mapping[str, Layer]:
    layers: dict[str, Layer] = defaultdict(lambda: defaultdict(dict))
    for name in side.tensors:
        if name not in other.tensors and (match := _SEPARATE.fullmatch(name)):
            part = match["part"] + "_bias" * (match["leaf"] == "bias")
            layers[match["layer"]][part][int(match["number"])] = name
    return layers


def _members(layer: Layer, fused_part: str) -> list[tuple[str, str]]:
    """The name and the part of each tensor that goes into a fused one, in order."""
    for parts in (*_PARTS.get(fused_part, ()), (fused_part,)):
        numbers = list(range(len(layer.get(parts[0], ()))))
        if numbers and all(sorted(layer.get(part, ())) == numbers for part in parts):
            return [(layer[part][number], part) for number in numbers for part in parts]
    return []


def _joined(tensors: list[AnyTensor], experts: int) -> Joined | None:
    first = tensors[0]
    if not first.shape or 0 in first.shape or not all(map(is_whole, tensors)):
        return None
    if any((tuple(t.shape), t.dtype) != (tuple(first.shape), first.dtype) for t in tensors):
        return None
    return Joined(tensors, (experts, first.shape[0] * len(tensors) // experts, *first.shape[1:]))
