"""Any range of any stored tensor equals the same range of the tensor in memory."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_callbacks._checkpoints import files, open_checkpoint, tensors
from ckpt_callbacks._checkpoints.dtypes import DTYPES
from tests.checkpoints.cases.runs import SHARDED
from tests.checkpoints.helpers import (
    SAVERS,
    assert_same,
    load,
    save_deflated,
    save_distributed,
    save_legacy,
    weights,
)


@st.composite
def views(draw):
    shape = draw(st.lists(st.integers(1, 5), max_size=4))
    strides = [draw(st.integers(0, 60)) for _ in shape]
    dtype = draw(st.sampled_from([torch.int16, torch.float32, torch.float64, torch.complex128]))
    return torch.arange(1000).to(dtype).as_strided(shape, strides, draw(st.integers(0, 9)))


@pytest.mark.parametrize("kind", ["zip", "deflated", "legacy"])
@settings(max_examples=60)
@given(view=views(), data=st.data())
def test_any_range_of_any_view(kind, monkeypatch, view, data):
    # Small enough that these small tensors take the paths that large ones take.
    monkeypatch.setattr(tensors, "_SCRATCH_BYTES", data.draw(st.sampled_from([16, 200, 2**22])))
    monkeypatch.setattr(files.LocalFile, "cheap_gap", data.draw(st.sampled_from([8, 2**14])))
    SAVERS[kind]({"w": view}, "view.pt")
    start = data.draw(st.integers(0, view.numel()))
    stop = data.draw(st.integers(start, view.numel()))
    with open_checkpoint("view.pt") as checkpoint:
        assert torch.equal(checkpoint.tensors["w"].read(start, stop), view.flatten()[start:stop])


def test_every_range_of_tensors_sharded_on_any_dimension(cases):
    with open_checkpoint(cases / "runs/sharded") as checkpoint:
        for name, whole in SHARDED.items():
            stored = checkpoint.tensors[name]
            assert (stored.shape, stored.dtype) == (whole.shape, whole.dtype)
            for start in range(whole.numel()):
                for stop in range(start + 1, whole.numel() + 1, 7):
                    assert torch.equal(stored.read(start, stop), whole.flatten()[start:stop])


@pytest.mark.parametrize("dtype", sorted(set(DTYPES.values()), key=str), ids=str)
def test_every_dtype_keeps_its_bytes(dtype):
    raw = torch.arange(64, dtype=torch.uint8) % (2 if dtype == torch.bool else 64)
    torch.save({"w": raw.view(dtype)}, "a.pt")
    found = load("a.pt")["w"]
    assert found.dtype == dtype
    assert torch.equal(found.view(torch.uint8), raw)


def test_scalars_and_empty_tensors_in_a_distributed_checkpoint():
    state = {**weights(), "scale": torch.tensor(2.5), "none": torch.empty(0, 3)}
    save_distributed(state, "dcp")
    assert_same(load("dcp"), state)


def test_lazy_conjugates_and_negations_are_applied():
    base = torch.tensor([1 + 2j, 3 - 4j])
    torch.save({"conj": base.conj(), "neg": base.clone().conj().imag}, "a.pt")
    expected = {"conj": torch.tensor([1 - 2j, 3 + 4j]), "neg": torch.tensor([-2.0, 4.0])}
    assert_same(load("a.pt"), expected)


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("saver", [torch.save, save_legacy])
def test_every_pickle_protocol(saver, protocol):
    state = torch.nn.BatchNorm1d(3).state_dict()
    saver({"model": state, "seen": {1, 2}, "blob": b"x" * 200_000}, "a", pickle_protocol=protocol)
    assert_same(load("a"), state)


def test_values_land_in_the_callers_buffer():
    torch.save(weights(), "a.pt")
    buffer = torch.zeros(64, dtype=torch.uint8)
    with open_checkpoint("a.pt") as checkpoint:
        stored = checkpoint.tensors["fc.weight"]
        assert stored.read(2, 5, buffer).data_ptr() == buffer.data_ptr()
        assert buffer.view(torch.float32)[:4].tolist() == [2, 3, 4, 0]
        with pytest.raises(ValueError, match="48 are needed"):
            stored.read(0, 12, buffer[:8])
        with pytest.raises(IndexError):
            stored.read(0, 13)


@pytest.mark.parametrize("has_preadv", [True, False])
@pytest.mark.parametrize("saver", [torch.save, save_deflated])
def test_threads_read_in_any_order(saver, has_preadv, monkeypatch):
    if not has_preadv:
        monkeypatch.delattr(os, "preadv", raising=False)
    whole = torch.arange(400_000, dtype=torch.int32)
    saver({"w": whole}, "a.pt")
    starts = torch.randperm(40, generator=torch.Generator().manual_seed(0)) * 10_000
    with open_checkpoint("a.pt") as checkpoint, ThreadPoolExecutor(4) as pool:
        found = pool.map(lambda i: checkpoint.tensors["w"].read(i, i + 10_000), starts.tolist())
        assert torch.equal(torch.stack(list(found)), starts[:, None] + torch.arange(10_000))


@pytest.mark.parametrize("kind", [*SAVERS, "transposed", "distributed"])
def test_memory_does_not_follow_the_size_of_a_tensor(kind):
    large = torch.zeros(2048, 4096)  # 32 MiB
    large[-1, -1] = 7
    saver = {**SAVERS, "transposed": torch.save, "distributed": save_distributed}[kind]
    saver({"w": large.T if kind == "transposed" else large}, "large")
    buffer = torch.empty(2**22, dtype=torch.uint8)
    tracemalloc.start()
    try:
        with open_checkpoint("large") as checkpoint:
            stored = checkpoint.tensors["w"]
            total = sum(stored.read(i, i + 2**20, buffer).sum() for i in range(0, 2**23, 2**20))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert total == 7
    assert peak < 12 * 2**20
