"""compare(): two sets of weights in, a report out."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, nn

from ckpt_callbacks._diff.categories import Categories, kinds_of
from ckpt_callbacks._diff.figures import Totals, group_figures, reshaped, tensor_figures
from ckpt_callbacks._diff.measure import measure
from ckpt_callbacks._diff.names import Pattern, Patterns, locate, match_names, plain_names
from ckpt_callbacks._diff.pieces import why_unreadable
from ckpt_callbacks._outputs.report import Report


@dataclass
class _Side:
    tensors: dict[str, Tensor]  # by key as stored
    names: dict[str, str]  # name as reported -> key
    owners: dict[str, nn.Module] = field(default_factory=dict)  # by key


def compare(
    before: nn.Module | Mapping[str, Any],
    after: nn.Module | Mapping[str, Any],
    *,
    threshold: float = 0.0,
    categories: str | Mapping[str, Pattern | Iterable[Pattern]] | None = None,
    ignore: Pattern | Iterable[Pattern] | None = None,
) -> Report:
    """Report which tensors changed between two state dicts or modules, and by how much."""
    if isinstance(threshold, bool) or not isinstance(threshold, Real):
        raise TypeError(f"threshold takes a number, not {type(threshold).__name__}")
    if not 0 <= float(threshold) < math.inf:
        raise ValueError(f"threshold must be finite and at least 0, not {threshold}")
    grouping, ignored = Categories(categories), Patterns(ignore, "ignore")
    old, new = _side(before, "before"), _side(after, "after")
    matched = match_names(old.names, new.names)

    pairs, owners, notes = {}, {}, []
    for name, (old_key, new_key) in matched.common.items():
        if ignored.matches(name):
            continue
        pair = old.tensors[old_key], new.tensors[new_key]
        if reason := why_unreadable(pair[0]) or why_unreadable(pair[1]):
            notes.append(f"{name} was not compared: {reason}.")
            continue
        pairs[name] = pair
        if (owner := new.owners.get(new_key, old.owners.get(old_key))) is not None:
            owners[name] = owner

    rows = _totals(list(pairs.values()), float(threshold))
    kinds = kinds_of({name: pair[1].shape for name, pair in pairs.items()}, owners)
    tensors = {
        name: tensor_figures(
            row,
            shape=later.shape,
            shape_before=earlier.shape,
            dtype=later.dtype,
            dtype_before=earlier.dtype,
            category=grouping.of(name, kinds[name]),
            kind=kinds[name],
        )
        for (name, (earlier, later)), row in zip(pairs.items(), rows, strict=True)
    }
    figures = list(tensors.values())
    members: dict[str, list[int]] = {}
    for index, tensor in enumerate(figures):
        members.setdefault(tensor.category, []).append(index)
    return Report(
        summary=group_figures(rows, figures),
        categories={
            key: group_figures(rows[members[key]], [figures[index] for index in members[key]])
            for key in grouping.order(members)
        },
        tensors=tensors,
        only_before=[name for name in matched.only_before if not ignored.matches(name)],
        only_after=[name for name in matched.only_after if not ignored.matches(name)],
        notes=notes,
    )


def _side(source: object, argument: str) -> _Side:
    state = source.state_dict() if isinstance(source, nn.Module) else source
    if not isinstance(state, Mapping):
        raise TypeError(f"{argument} takes a state dict or a module, not {type(source).__name__}")
    tensors = {str(key): value for key, value in state.items() if isinstance(value, Tensor)}
    if not tensors:
        raise ValueError(f"{argument} holds no tensors")
    if not isinstance(source, nn.Module):
        return _Side(tensors, plain_names(tensors))
    located = {key: locate(source, key) for key in tensors}
    names = {name: key for key, (name, _) in located.items()}
    return _Side(tensors, names, {key: owner for key, (_, owner) in located.items()})


def _totals(pairs: list[tuple[Tensor, Tensor]], threshold: float) -> Totals:
    """One call measures everything; where the shapes differ, each side against itself."""
    unlike = [index for index, (old, new) in enumerate(pairs) if old.shape != new.shape]
    work = [(old if old.shape == new.shape else new, new) for old, new in pairs]
    rows = measure(work + [(pairs[index][0],) * 2 for index in unlike], threshold)
    rows, earlier = np.split(rows, [len(pairs)])
    for index, before_row in zip(unlike, earlier, strict=True):
        rows[index] = reshaped(before_row, rows[index])
    return rows
