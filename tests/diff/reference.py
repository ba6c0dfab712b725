"""The figures worked out a second way: whole tensors, in numpy, in float64."""

import numpy as np
import pytest
import torch

from ckpt_callbacks._core.figures import tensor_figures
from ckpt_callbacks._diff.measure import measure


def dtypes(*names):
    return [getattr(torch, name) for name in names if hasattr(torch, name)]


FLOATS = dtypes("float32", "bfloat16", "float16", "float64", "float8_e4m3fn", "float8_e5m2")
RARE_FLOATS = dtypes("float8_e4m3fnuz", "float8_e5m2fnuz", "float8_e8m0fnu")
INTEGERS = dtypes("int8", "uint8", "int16", "uint16", "int32", "uint32", "int64", "uint64")
ALL_DTYPES = [*FLOATS, *RARE_FLOATS, *INTEGERS, torch.bool, torch.complex64, torch.complex128]


def random_tensor(shape, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    if dtype.is_complex:
        return torch.randn(shape, dtype=dtype, generator=generator)
    if dtype.is_floating_point:
        return torch.randn(shape, generator=generator).to(dtype)
    return torch.randint(2 if dtype == torch.bool else 100, shape, generator=generator).to(dtype)


def figures_of(row, after, before=None):
    before = after if before is None else before
    return tensor_figures(row, [before], [after], category=[""], kind=[""], exact=[True])[0]


def measured(before, after, threshold=0.0):
    return figures_of(measure([(before, after)], threshold)[0], after)


def _wide(tensor):
    dtype = torch.complex128 if tensor.is_complex() else torch.float64
    return tensor.detach().cpu().to(dtype).resolve_conj().resolve_neg().numpy().reshape(-1)


def expected(before, after, threshold=0.0):
    old, new = _wide(before), _wide(after)
    both = np.isfinite(old) & np.isfinite(new)
    delta, base = new[both] - old[both], old[both]
    odd = sum(str(a + 0) != str(b + 0) for a, b in zip(old[~both], new[~both], strict=True))
    changed = int((abs(delta) > threshold).sum()) + odd
    delta_norm, base_norm = np.linalg.norm(delta), np.linalg.norm(base)
    figures = {
        "values": new.size,
        "changed": changed > 0,
        "value_update_rate": changed / new.size if new.size else None,
        "max_delta": abs(delta).max() if delta.size else None,
        "mean_delta": abs(delta).mean() if delta.size else None,
        "relative_update": delta_norm / base_norm if base_norm else None,
        "cosine": None,
    }
    if delta_norm and base_norm:
        figures["cosine"] = np.vdot(base / base_norm, delta / delta_norm).real
    for side, values in (("before", old), ("after", new)):
        sizes = abs(values[np.isfinite(values)])
        figures[f"nonfinite_{side}"] = values.size - sizes.size
        figures[f"mean_abs_{side}"] = sizes.mean() if sizes.size else None
        figures[f"max_abs_{side}"] = sizes.max() if sizes.size else None
    return figures


def assert_right(figures, before, after, threshold=0.0):
    for key, value in expected(before, after, threshold).items():
        if key in ("value_update_rate", "changed") or not isinstance(value, float):
            assert figures[key] == value, key
        else:
            tolerance = {"abs": 1e-5} if key == "cosine" else {"rel": 1e-5, "abs": 0}
            assert figures[key] == pytest.approx(value, **tolerance), key
