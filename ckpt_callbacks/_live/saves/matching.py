"""Pair a checkpoint's tensors with the live ones, through whatever savers do to names."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping
from math import prod
from typing import NamedTuple

from ckpt_callbacks._checkpoints import Checkpoint, StoredTensor
from ckpt_callbacks._core.model.names import as_saved
from ckpt_callbacks._files.paths import segments
from ckpt_callbacks._live.model.walk import TensorEntry


class Matches(NamedTuple):
    stored: dict[str, list[StoredTensor]]  # by live name; a file may hold several copies
    spare_values: int  # in the stored tensors that fit no live one


def match_saved(
    entries: Mapping[str, TensorEntry], models: Iterable[Checkpoint], roots: Collection[str]
) -> Matches:
    """Two tensors match when one's name ends with the other's, and their sizes agree.

    ``roots`` are the names that the user gave to several models.
    """
    whole: dict[str, list[str]] = defaultdict(list)
    tails: dict[str, list[str]] = defaultdict(list)
    for name, entry in entries.items():
        for alias in (name, *entry.info.aliases):
            first, *rest = _tails(alias)
            whole[first].append(name)
            for tail in rest:
                tails[tail].append(name)
    matched, spare_values = defaultdict(list), 0
    for model in models:
        root = _root_named_by(model, roots)
        for key, tensor in model.tensors.items():
            first, *rest = _tails(key)
            candidates = whole.get(first) or tails.get(first)
            candidates = candidates or next((whole[tail] for tail in rest if tail in whole), [])
            fitting = [
                name for name in candidates if prod(entries[name].info.shape) == tensor.numel
            ]
            fitting = [name for name in fitting if name.startswith(root)] or fitting
            for name in fitting if tensor.numel else ():
                matched[name].append(tensor)
            spare_values += 0 if fitting else tensor.numel
    return Matches(dict(matched), spare_values)


def _root_named_by(model: Checkpoint, roots: Collection[str]) -> str:
    """Models of one architecture differ only by the key or file that they are saved under."""
    words = re.split(r"[\W_]+", (model.key or segments(model.path)[-1]).lower())
    named = [
        root for root in roots if root == model.key or (root.isalpha() and root.lower() in words)
    ]
    return f"{named[0]}." if len(named) == 1 else ""


def _tails(name: str) -> list[str]:
    parts = as_saved(name).split(".")
    return [".".join(parts[start:]) for start in range(len(parts))]
