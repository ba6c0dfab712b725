"""Tensor names -> the rows of a heat map, for any model and any number of tensors."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import NamedTuple

from ckpt_callbacks._core.text import collapse

MOST_ROWS = 100
_MOST_UNNUMBERED = 32
_MOST_STAGES = 5
_NUMBER = re.compile(r"[0-9]{1,9}")

Segments = tuple[str, ...]


class Layers(NamedTuple):
    prefix: str  # what all the labels start with, left out of them
    labels: list[str]
    row_of: dict[str, int]
    depth_of: dict[str, int]  # how many of a name's segments name its layer

    def part_of(self, name: str) -> str:
        """What a tensor is within its layer, alike in every layer: ``self_attn.v_proj``."""
        inside = _module(name)[self.depth_of[name] :] or name.split(".")[-1:]
        return ".".join("*" if _NUMBER.fullmatch(segment) else segment for segment in inside)


def find_layers(kinds: Mapping[str, str]) -> Layers:
    """Group tensors, given as name -> kind, into at most ``MOST_ROWS`` rows in model order."""
    modules = {name: _module(name) for name in kinds}
    numbered = {name: path for name, path in modules.items() if _through_number(path)}
    rest = {name: path for name, path in modules.items() if name not in numbered}
    layer_of = _numbered_layers(numbered, kinds) | _unnumbered_layers(rest)
    layers = _in_model_order(list(dict.fromkeys(layer_of[name] for name in kinds)))
    # A bare number is no label, so the segment before one stays.
    shared = min([_shared_depth(layers), *(len(_stack(layer)) - 1 for layer in layers)])
    shared = max(shared, 0)
    rows = _folded(layers)
    row_of = {layer: index for index, row in enumerate(rows) for layer in row}
    return Layers(
        prefix=".".join(layers[0][:shared]) if layers else "",
        labels=[_label([".".join(layer[shared:]) for layer in row]) for row in rows],
        row_of={name: row_of[layer_of[name]] for name in kinds},
        depth_of={name: len(layer_of[name]) for name in kinds},
    )


def _module(name: str) -> Segments:
    path = tuple(name.split("."))
    return path if len(path) == 1 or _NUMBER.fullmatch(path[-1]) else path[:-1]


def _through_number(path: Segments, start: int = 0) -> Segments:
    """The path up to its first number from ``start`` on, or nothing."""
    for index in range(start, len(path)):
        if _NUMBER.fullmatch(path[index]):
            return path[: index + 1]
    return ()


def _stack(layer: Segments) -> Segments:
    return layer[:-1] if _NUMBER.fullmatch(layer[-1]) else layer


def _numbered_layers(modules: dict[str, Segments], kinds: Mapping[str, str]) -> dict[str, Segments]:
    """A layer ends at the first number, unless that counts a few stages made of whole blocks."""
    outer = {name: _through_number(path) for name, path in modules.items()}
    if len(set(outer.values())) > _MOST_STAGES:
        return outer
    inner = {name: _through_number(path, len(outer[name])) for name, path in modules.items()}
    inner_kinds: dict[Segments, set[str]] = defaultdict(set)
    for name, block in inner.items():
        inner_kinds[block].add(kinds[name])
    blocks = {name: block for name, block in inner.items() if block and len(inner_kinds[block]) > 1}
    # What lies beside a stage's blocks, such as its embeddings, is named where it branches off.
    split = {outer[name]: block for name, block in blocks.items()}
    return {
        name: blocks.get(name)
        or (path[: _shared_depth([path, split[stage]]) + 1] if stage in split else stage)
        for (name, path), stage in zip(modules.items(), outer.values(), strict=True)
    }


def _unnumbered_layers(modules: dict[str, Segments]) -> dict[str, Segments]:
    """Each module is a layer; where that makes too many, their parents are."""
    paths = set(modules.values())
    depth = max(map(len, paths), default=0)
    shallowest = _shared_depth(paths) + 1
    while depth > shallowest and len({path[:depth] for path in paths}) > _MOST_UNNUMBERED:
        depth -= 1
    return {name: path[:depth] for name, path in modules.items()}


def _shared_depth(paths: Iterable[Segments]) -> int:
    depth = 0
    for segments in zip(*paths, strict=False):
        if len(set(segments)) > 1:
            break
        depth += 1
    return depth


def _in_model_order(layers: list[Segments]) -> list[Segments]:
    """Order of appearance, but by number where a file's alphabetical order put 10 before 2."""
    if layers == sorted(layers):
        return sorted(
            layers, key=lambda layer: [_NUMBER.sub(lambda n: n[0].zfill(9), s) for s in layer]
        )
    seen: dict[Segments, int] = {}

    def place(layer: Segments) -> list[tuple[bool, int]]:
        return [
            (True, int(segment))
            if _NUMBER.fullmatch(segment)
            else (False, seen.setdefault(layer[: depth + 1], len(seen)))
            for depth, segment in enumerate(layer)
        ]

    return sorted(layers, key=place)


def _folded(layers: list[Segments]) -> list[list[Segments]]:
    """Neighbours share a row when there are too many, within their own stack if possible."""
    stacks = [list(group) for _, group in groupby(layers, _stack)]
    if len(stacks) > MOST_ROWS // 2:
        stacks = [layers]
    size = max(1, len(layers) // MOST_ROWS)
    while sum(math.ceil(len(stack) / size) for stack in stacks) > MOST_ROWS:
        size += 1
    return [stack[start : start + size] for stack in stacks for start in range(0, len(stack), size)]


def _label(names: list[str]) -> str:
    folded = collapse(names)
    return folded[0] if len(folded) == 1 else f"{names[0]} \N{HORIZONTAL ELLIPSIS} {names[-1]}"
