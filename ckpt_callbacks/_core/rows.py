"""How to tell the rows of an embedding that were never trained."""

import numpy as np
from numpy.typing import NDArray

LEAST_COLUMNS = 8  # in narrower tables, rows are alike by chance


def zero_or_alike(rows: NDArray[np.float64], near: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Each row that is within ``near`` of zero or of a neighbour, as added tokens' rows are."""
    is_like_next = np.linalg.norm(np.diff(rows, axis=0), axis=1) < near[1:]
    found: NDArray[np.bool_] = np.linalg.norm(rows, axis=1) < near
    found[:-1] |= is_like_next
    found[1:] |= is_like_next
    return found
