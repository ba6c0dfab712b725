"""Totals and words for every dtype and every value. Slow, so kept for pieces that need it."""

import math

import torch
from torch import Tensor

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff.fingerprint import FLOAT_BITS

_LOW_HALF = (1 << 32) - 1


def careful_totals(before: Tensor, after: Tensor, threshold: float) -> Tensor:
    """A row of totals for each row of two 2-D tensors, computed without waiting for the device."""
    old, old_rest = _widened(before)
    new, new_rest = _widened(after)
    delta = new - old
    if old_rest is not None:
        delta, old = delta - old_rest, old + old_rest
    if new_rest is not None:
        delta, new = delta + new_rest, new + new_rest

    old_size, new_size = old.abs(), new.abs()
    old_finite, new_finite = old_size < math.inf, new_size < math.inf
    both = old_finite & new_finite
    nonfinite_changes = _count(~(both | _same(old, new)))
    delta, old = delta.where(both, 0), old.where(both, 0)
    distance = delta.abs()
    old_size.nan_to_num_(0, 0)
    new_size.nan_to_num_(0, 0)

    finite_before, finite_after = _count(old_finite), _count(new_finite)
    values = torch.full_like(finite_before, before.shape[1])
    columns = {
        Total.VALUES: values,
        Total.DIFFERENT: _count(distance > 0) + nonfinite_changes,
        Total.CHANGED: _count(distance > threshold) + nonfinite_changes,
        Total.NONFINITE_BEFORE: values - finite_before,
        Total.NONFINITE_AFTER: values - finite_after,
        Total.FINITE_BEFORE: finite_before,
        Total.FINITE_AFTER: finite_after,
        Total.ABS_BEFORE: old_size.sum(1),
        Total.ABS_AFTER: new_size.sum(1),
        Total.FINITE_BOTH: _count(both),
        Total.ABS_DELTA: distance.sum(1),
        Total.SQUARED_DELTA: _dot(distance, distance),
        Total.SQUARED_BEFORE: _dot(old, old),
        Total.DELTA_DOT_BEFORE: _dot(delta, old),
        Total.MAX_DELTA: distance.amax(1),
        Total.MAX_BEFORE: old_size.amax(1),
        Total.MAX_AFTER: new_size.amax(1),
    }
    return torch.stack([columns[total] for total in Total], dim=1)


def _count(mask: Tensor) -> Tensor:
    return mask.view(torch.uint8).sum(1, dtype=torch.int32).double()


def _dot(left: Tensor, right: Tensor) -> Tensor:
    return (left * right.conj()).real.sum(1)


def _widened(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """Two parts that add up to the values exactly: 64-bit integers do not fit one float64."""
    if values.dtype not in (torch.int64, torch.uint64):
        return values.to(torch.complex128 if values.is_complex() else torch.float64), None
    bits = values.view(torch.int64)
    # The high part is rounded towards zero, so that small integers are all in the low part.
    low = bits & _LOW_HALF if values.dtype == torch.uint64 else bits.fmod(_LOW_HALF + 1)
    return (bits - low).view(values.dtype).double(), low.double()


def _same(old: Tensor, new: Tensor) -> Tensor:
    if old.is_complex() or new.is_complex():
        old, new = old.to(torch.complex128), new.to(torch.complex128)
        return _same(old.real, new.real) & _same(old.imag, new.imag)
    return (old == new) | (old.isnan() & new.isnan())


def careful_words(values: Tensor) -> tuple[Tensor, Tensor | None]:
    """A new tensor with each row's words as int64, and a mask of the non-finite values."""
    if values.is_complex():
        parts = torch.view_as_real(values.to(torch.promote_types(values.dtype, torch.complex64)))
        real, imaginary = (careful_words(part)[0] for part in parts.unbind(-1))
        return _folded(real * (_LOW_HALF + 2) + imaginary), ~parts.isfinite().all(-1)
    nonfinite = None
    if values.is_floating_point():
        values = values if values.dtype in FLOAT_BITS else values.float()
        integers, infinity = FLOAT_BITS[values.dtype]
        bits = values.view(integers)
        magnitude = bits & torch.iinfo(integers).max
        nonfinite = magnitude >= infinity
        values = (bits * magnitude.sign()).masked_fill_(magnitude > infinity, infinity + 1)
        if values.itemsize == 2:
            paired = torch.nn.functional.pad(values, (0, values.shape[1] % 2)).reshape(-1)
            values = paired.view(torch.int32).view(len(values), -1)
    if values.dtype.itemsize == 8:
        return _folded(values.view(torch.int64)), nonfinite
    return values.long(), nonfinite


def _folded(words: Tensor) -> Tensor:
    """Repeat the high half in the low one, since two changes of the top bit alone would cancel."""
    return words ^ ((words >> 32) & _LOW_HALF)
