"""Tensors that are not plain memory, and callers with unusual global settings."""

import contextlib

import numpy as np
import pytest
import torch

from ckpt_callbacks._diff.measure import fingerprint, measure
from tests.diff.reference import assert_right, measured, random_tensor


class Tagged(torch.nn.Parameter):
    pass


class Packed(torch.Tensor):
    """Like the quantisation libraries' tensors: no memory of its own."""

    @staticmethod
    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise NotImplementedError(func)


class Dequantisable(Packed):
    def dequantize(self):
        return self.inner


FORMS = {
    "coo": torch.Tensor.to_sparse,
    "csr": torch.Tensor.to_sparse_csr,
    "quantised": lambda tensor: torch.quantize_per_tensor(tensor, 0.5, 3, torch.qint8),
    "parameter": torch.nn.Parameter,
    "subclass": Tagged,
    "wrapper": Dequantisable,
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_read_by_value(path, form):
    before, after = torch.eye(4), torch.eye(4).roll(1, 0) * 2
    assert_right(measured(form(before), form(after)), before, after)
    assert fingerprint([form(after)]) == fingerprint([after])


def freed():
    tensor = torch.ones(1000)
    tensor.untyped_storage().resize_(0)
    return tensor


UNREADABLE = {
    "meta device": lambda: torch.ones(3, device="meta"),
    "lazy module": torch.nn.UninitializedParameter,
    "freed": freed,
    "nested": lambda: torch.nested.nested_tensor([torch.ones(1), torch.ones(2)]),
    "sparse": lambda: torch.sparse_coo_tensor([[0], [0]], [1.0], (10**6, 10**6)),
    "Packed": lambda: Packed(torch.ones(3)),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("cause", UNREADABLE)
def test_unreadable_tensors_name_the_cause(path, cause):
    tensor = UNREADABLE[cause]()
    with pytest.raises(ValueError, match=cause):
        measure([(tensor, tensor)])
    with pytest.raises(ValueError, match=cause):
        fingerprint([tensor])


@pytest.mark.parametrize("name", ["float4_e2m1fn_x2", "bits8", "uint4"])
def test_packed_dtypes_are_compared_as_bytes(name):
    if not hasattr(torch, name):
        pytest.skip(f"this torch has no {name}")
    before, after = (
        torch.tensor([1, last], dtype=torch.uint8).view(getattr(torch, name)) for last in (2, 3)
    )
    assert measured(before, after).value_update_rate == 0.5
    assert len(set(fingerprint([before, after]))) == 2


@contextlib.contextmanager
def setting(get, put, value):
    old = get()
    put(value)
    try:
        yield
        assert get() == value
    finally:
        put(old)


SETTINGS = {
    "autocast": lambda: torch.autocast("cpu", torch.bfloat16),
    "inference": torch.inference_mode,
    "default device": lambda: torch.device("meta"),
    "default dtype": lambda: setting(torch.get_default_dtype, torch.set_default_dtype, torch.half),
    "matmul precision": lambda: setting(
        torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"
    ),
}


@pytest.mark.parametrize("context", SETTINGS.values(), ids=SETTINGS)
def test_global_settings_change_nothing(path, context):
    pairs = [
        (random_tensor((5000,), dtype), random_tensor((5000,), dtype, 1).requires_grad_())
        for dtype in (torch.float32, torch.float16, torch.float64) * 2
    ]
    afters = [after for _, after in pairs]
    rows, prints, state = measure(pairs), fingerprint(afters), torch.get_rng_state()
    with context():
        np.testing.assert_array_equal(measure(pairs, refresh=True), rows)
        assert fingerprint(afters) == prints
    assert torch.equal(torch.get_rng_state(), state)
    assert not any(before.requires_grad for before, _ in pairs)


def test_snapshot_taken_in_inference_mode_can_be_refreshed(path):
    with torch.inference_mode():
        snapshot = torch.zeros(4)
    measure([(snapshot, torch.ones(4, requires_grad=True))], refresh=True)
    assert snapshot.tolist() == [1, 1, 1, 1]
