"""Layers that a library has renamed, recognised by their values."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import numpy as np

from ckpt_callbacks._compare.tensors import AnyTensor, is_matrix, which_are_alike
from ckpt_callbacks._core.model.names import owner_of, respelt

_NUMBER = re.compile(r"(?<![^.])\d+(?![^.])")
_LAYER = re.compile(r"(?:.*\.)?\d+(?=\.)")
_MOST_CANDIDATES = 64  # of one shape in one layer

Tensors = Mapping[str, AnyTensor]


def find_renames(old: Tensors, new: Tensors) -> dict[str, str]:
    """Each earlier name's later one. A single renamed layer is the user's doing, and no match."""
    found: dict[str, str] = {}
    ours, theirs = _candidates(old), _candidates(new)
    for place, names in ours.items():
        if (others := theirs.get(place)) and max(len(names), len(others)) <= _MOST_CANDIDATES:
            alike = which_are_alike([old[name] for name in names], [new[name] for name in others])
            # With two that fit, as a student and its teacher do, either could be meant.
            alike &= (alike.sum(0) == 1) & (alike.sum(1, keepdims=True) == 1)
            found |= {names[i]: others[j] for i, j in np.argwhere(alike).tolist()}
    if len(found) < 2:
        return {}
    # Biases, and layers whose values say nothing, follow the layers that were recognised.
    stems = {_stem(name): _stem(other) for pair in found.items() for name, other in _kin(*pair)}
    free = {(_stem(name), _numbers(name)): name for name in new}
    taken = set(found.values())
    for name, tensor in old.items():
        other = free.get((_renamed(_stem(name), stems), _numbers(name)))
        if other and name not in found and other not in taken and new[other].shape == tensor.shape:
            found[name] = other
            taken.add(other)
    return found


def _candidates(tensors: Tensors) -> dict[object, list[str]]:
    """The matrices, by their shape and the numbers of their layer."""
    places: dict[object, list[str]] = defaultdict(list)
    for name, tensor in tensors.items():
        # A direction of weight norm correlates with the weight that it was folded into.
        if is_matrix(tensor) and "parametrizations" not in respelt(name):
            places[tuple(tensor.shape), _numbers(name)].append(name)
    return places


def _kin(name: str, other: str) -> Iterator[tuple[str, str]]:
    """The two names, their layers, and their parents for as long as the names end alike."""
    layers = _LAYER.match(name), _LAYER.match(other)
    if layers[0] and layers[1]:
        yield layers[0][0], layers[1][0]
    yield name, other
    while "." in name and "." in other and name.split(".")[-1] == other.split(".")[-1]:
        name, other = owner_of(name), owner_of(other)
        yield name, other


def _renamed(stem: str, stems: Mapping[str, str]) -> str:
    parent = stem
    while parent and parent not in stems:
        parent = owner_of(parent)
    return stems.get(parent, "") + stem[len(parent) :]


def _stem(name: str) -> str:
    return _NUMBER.sub("#", respelt(name))


def _numbers(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(name))
