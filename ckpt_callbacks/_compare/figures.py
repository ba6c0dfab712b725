"""Rows of totals as the figures of tensors, of categories and of the whole."""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ckpt_callbacks._compare.tensors import AnyTensor, Pair, Shifted
from ckpt_callbacks._core.categories import Categories
from ckpt_callbacks._core.figures import (
    GroupFigures,
    TensorFigures,
    Totals,
    tensor_figures,
    without_sizes,
)


def describe(
    pairs: Mapping[str, Pair], rows: Totals, kinds: Mapping[str, str], categories: Categories
) -> dict[str, TensorFigures]:
    figures = tensor_figures(
        rows,
        [_as_stored(old) for old, _ in pairs.values()],
        [_as_stored(new) for _, new in pairs.values()],
        category=categories.assign(kinds).values(),
        kind=kinds.values(),
        exact=[True] * len(rows),
    )
    return dict(zip(pairs, figures, strict=True))


def _as_stored(tensor: AnyTensor) -> AnyTensor:
    """A merged weight keeps its base's dtype."""
    return tensor.source if type(tensor) is Shifted else tensor


def group_figures(
    tensors: Mapping[str, TensorFigures], rows: Totals, statistics: Collection[str]
) -> tuple[GroupFigures, dict[str, GroupFigures]]:
    """The summary and each category. ``statistics`` would dwarf the weights beside them."""
    in_order, members = list(tensors.values()), defaultdict(list)
    for index, tensor in enumerate(in_order):
        members[tensor.category].append(index)
    is_statistic = np.array([name in statistics for name in tensors], bool)

    def group(indices: Sequence[int]) -> GroupFigures:
        own, aside = rows[indices], is_statistic[indices]
        if not aside.all():
            own[aside] = without_sizes(own[aside])
        return GroupFigures.of(own, [in_order[index] for index in indices])

    summary = group(list(range(len(in_order))))
    if statistics:  # Scripts test this one figure to learn whether two files differ at all.
        deltas = (tensor.max_delta for tensor in in_order if tensor.max_delta is not None)
        summary = replace(summary, max_delta=max(deltas, default=None))
    return summary, {key: group(indices) for key, indices in members.items()}
