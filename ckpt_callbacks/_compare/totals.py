"""One pass over all pairs, whatever their shapes, with a row for each and for each expert."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

import numpy as np

from ckpt_callbacks._compare import rows
from ckpt_callbacks._compare.streaming import Progress, measure_pairs
from ckpt_callbacks._compare.tensors import Pair, is_matrix, rows_of
from ckpt_callbacks._core.figures import Totals, merge, reshaped, resized
from ckpt_callbacks._core.model.roles import is_stack_of_experts


class Measured(NamedTuple):
    rows: Totals  # one for each pair, in their order
    experts: dict[str, Totals]  # a row for each expert of a fused tensor


def measure_all(
    pairs: Mapping[str, Pair], tables: Collection[str], threshold: float, progress: Progress | None
) -> Measured:
    """``tables`` have been resized. Other pairs whose shapes differ have no deltas."""
    work, in_parts = list(pairs.values()), {}
    for index, (name, pair) in enumerate(pairs.items()):
        if parts := _parts(name, pair, tables):
            # The first part keeps the tensor's place, and the others follow all tensors.
            in_parts[name] = [index, *range(len(work), len(work) + len(parts) - 1)]
            work[index] = parts[0]
            work += parts[1:]
    totals, experts = measure_pairs(work, threshold, progress), {}
    for name, places in in_parts.items():
        (old, new), own = pairs[name], totals[np.array(places)]
        if name in tables:
            totals[places[0]] = resized(own[0], own[1], has_grown=new.shape[0] > old.shape[0])
        elif old.shape != new.shape:
            totals[places[0]] = reshaped(own[0], own[1])
        else:
            totals[places[0]], experts[name] = merge(own), own
    return Measured(totals[: len(pairs)], experts)


def _parts(name: str, pair: Pair, tables: Collection[str]) -> list[Pair]:
    """Empty for a pair that is measured as it is."""
    old, new = pair
    if old.shape != new.shape:
        if name not in tables:
            return [(old, old), (new, new)]
        extra = rows.unshared(pair)
        return [rows.shared(pair), (extra, extra)]
    if old is new or not is_stack_of_experts(name, new.shape) or not all(map(is_matrix, pair)):
        return []
    return [(rows_of(old, i, i + 1), rows_of(new, i, i + 1)) for i in range(new.shape[0])]
