"""Decides when the numba loops are worth loading."""

from __future__ import annotations

_announced = 0


def expect_work(values: int) -> None:
    """Announce work that will arrive in chunks, so that the first chunk already runs fused."""
    global _announced
    _announced = max(_announced, values)
