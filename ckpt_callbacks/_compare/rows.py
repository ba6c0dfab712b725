"""Embeddings and heads that gained or lost rows, and the rows that were never trained."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from ckpt_callbacks._compare.tensors import (
    AnyTensor,
    Pair,
    are_alike,
    count,
    is_matrix,
    is_whole,
    row_blocks,
    rows_of,
)
from ckpt_callbacks._core.dtypes import dtype_name, rounding_step
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import is_head
from ckpt_callbacks._core.rows import zero_or_alike

# Of a typical row's norm. transformers draws added rows about 4e-5 of it apart.
_ALIKE = 2e-4
_LAST_VALUES = 1 << 18


def find_resized(pairs: Mapping[str, Pair], kinds: Mapping[str, str]) -> list[str]:
    """The tensors whose first rows are the same rows on both sides."""
    grown = {
        name: (old, new)
        for name, (old, new) in pairs.items()
        if old.shape != new.shape and old.shape[1:] == new.shape[1:] and old.shape and new.shape
        if count(old) and count(new) and is_whole(old) and is_whole(new)
    }
    tables = {
        name: (old.shape[0], new.shape[0])
        for name, (old, new) in grown.items()
        if is_matrix(old) and is_matrix(new)
        if (kinds[name] == "embedding" and len(new.shape) == 2) or are_alike(*shared((old, new)))
    }
    owners = {owner_of(name) for name in tables}
    return [
        name
        for name, (old, new) in grown.items()
        if (old.shape[0], new.shape[0]) in tables.values()
        if name in tables or is_head(name) or owner_of(name) in owners
    ]


def shared(pair: Pair) -> Pair:
    rows = min(tensor.shape[0] for tensor in pair)
    return rows_of(pair[0], 0, rows), rows_of(pair[1], 0, rows)


def unshared(pair: Pair) -> AnyTensor:
    """The rows that only the longer side has."""
    short, long = sorted(pair, key=lambda tensor: tensor.shape[0])
    return rows_of(long, short.shape[0], long.shape[0])


def untrained_added_rows(old: AnyTensor, new: AnyTensor) -> list[int]:
    """Added rows start at zero, alike, or at the mean of the earlier ones."""
    total = sum(block.double().sum(0) for block in row_blocks(old))
    return _untrained(new, old.shape[0], np.asarray(total))


def untrained_last_rows(table: AnyTensor) -> list[int]:
    """Tokens are added at the end, so a long table is not read again."""
    height = table.shape[0]
    found = _untrained(table, max(0, height - _LAST_VALUES // table.shape[1]), None)
    # Most of a table may be constant by design, as the slow waves of a position table are.
    return found if found and found[-1] == height - 1 and 2 * len(found) < height else []


def _untrained(table: AnyTensor, first: int, mean: NDArray[np.float64] | None) -> list[int]:
    typical = float(next(row_blocks(table)).double().norm(dim=1).median())
    found: set[int] = set()
    rows = np.zeros((0, count(table) // table.shape[0]))
    for block in row_blocks(table, first):
        # With the last row of the block before, whose neighbour is this one's first.
        first -= len(rows[-1:])
        rows = np.concatenate([rows[-1:], block.double().numpy()])
        with np.errstate(all="ignore"):
            rounding = rounding_step(dtype_name(table.dtype)) * np.linalg.norm(rows, axis=1)
            near = np.maximum(_ALIKE * typical, rounding)
            is_untrained = zero_or_alike(rows, near)
            if mean is not None:  # In any proportion, since weight decay shrinks idle rows.
                along = np.outer(rows @ mean, mean) / (mean @ mean)
                is_untrained |= np.linalg.norm(rows - along, axis=1) < near
        found.update((first + np.flatnonzero(is_untrained)).tolist())
        first += len(rows)
    return sorted(found)
