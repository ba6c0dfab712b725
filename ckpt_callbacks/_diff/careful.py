"""Totals in float64, for every dtype and every value. Slow, so kept for pieces that need it."""

from __future__ import annotations

import torch
from torch import Tensor

from ckpt_callbacks._diff.figures import Total

_LOW_HALF = (1 << 32) - 1


def careful_totals(before: Tensor, after: Tensor, threshold: float) -> Tensor:
    """A row of totals for each row of two 2-D tensors, computed without waiting for the device."""
    old, old_rest = _widened(before)
    new, new_rest = _widened(after)
    delta = (new - old) + (new_rest - old_rest)
    old, new = old + old_rest, new + new_rest

    old_finite, new_finite = old.isfinite(), new.isfinite()
    both = old_finite & new_finite
    nonfinite_change = ~both & ~_same(old, new)
    old_size, new_size = old.abs().where(old_finite, 0), new.abs().where(new_finite, 0)
    delta, old = delta.where(both, 0), old.where(both, 0)
    distance = delta.abs()

    summed = {
        Total.VALUES: torch.ones_like(both),
        Total.DIFFERENT: (distance > 0) | nonfinite_change,
        Total.CHANGED: (distance > threshold) | nonfinite_change,
        Total.NONFINITE_BEFORE: ~old_finite,
        Total.NONFINITE_AFTER: ~new_finite,
        Total.FINITE_BEFORE: old_finite,
        Total.FINITE_AFTER: new_finite,
        Total.FINITE_BOTH: both,
        Total.ABS_BEFORE: old_size,
        Total.ABS_AFTER: new_size,
        Total.ABS_DELTA: distance,
    }
    columns = {total: values.sum(1).double() for total, values in summed.items()}
    columns[Total.SQUARED_DELTA] = distance.square().sum(1)
    columns[Total.SQUARED_BEFORE] = old.abs().square().sum(1)
    columns[Total.DELTA_DOT_BEFORE] = (delta * old.conj()).real.sum(1)
    columns[Total.MAX_DELTA] = distance.amax(1)
    columns[Total.MAX_BEFORE] = old_size.amax(1)
    columns[Total.MAX_AFTER] = new_size.amax(1)
    return torch.stack([columns[total] for total in Total], dim=1)


def _widened(values: Tensor) -> tuple[Tensor, Tensor | float]:
    """Two parts that add up to the values exactly: 64-bit integers do not fit one float64."""
    if values.dtype not in (torch.int64, torch.uint64):
        return values.to(torch.complex128 if values.is_complex() else torch.float64), 0.0
    bits = values.view(torch.int64)
    # The high part is rounded towards zero, so that small integers are all in the low part.
    low = bits & _LOW_HALF if values.dtype == torch.uint64 else bits.fmod(_LOW_HALF + 1)
    return (bits - low).view(values.dtype).double(), low.double()


def _same(old: Tensor, new: Tensor) -> Tensor:
    if old.is_complex() or new.is_complex():
        old, new = old.to(torch.complex128), new.to(torch.complex128)
        return _same(old.real, new.real) & _same(old.imag, new.imag)
    return (old == new) | (old.isnan() & new.isnan())
