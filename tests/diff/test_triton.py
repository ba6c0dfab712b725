"""The Triton kernels without a GPU: run by the interpreter, and compiled for real targets."""

import json
import math
import os
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff import eager, gpu
from ckpt_callbacks._diff.fingerprint import SEGMENT, Digests
from ckpt_callbacks._diff.lattice import stride_of
from ckpt_callbacks._diff.measure import fingerprint, measure, sample
from ckpt_callbacks._diff.measurement import Measurement
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.diff.reference import assert_right, figures_of, random_tensor
from tests.diff.test_measure import HALF_AND_SINGLE, THRESHOLDS, VALUES
from tests.live.loops import network, train

pytestmark = [
    pytest.mark.skipif(not find_spec("triton"), reason="needs Triton"),
    pytest.mark.filterwarnings(
        "ignore::RuntimeWarning:triton", "ignore::DeprecationWarning:triton"
    ),
]
ROOT = Path(__file__).parents[2]
DTYPES = st.sampled_from(HALF_AND_SINGLE)
# A size, and how many values its tensor lies off an aligned address.
TENSORS = st.lists(
    st.tuples(
        st.sampled_from([0, 1, 7, 8, 4097, 8192, 8200, 40_001]), st.sampled_from([0, 0, 1, 3])
    ),
    min_size=1,
    max_size=4,
)


@pytest.fixture
def launches(monkeypatch):
    """Turns the backend on, and lists the kernels that it runs."""
    if os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1, which is the default without a GPU")
    names, call = [], gpu._call
    monkeypatch.setenv(gpu.SWITCH, "1")
    monkeypatch.setattr(gpu, "_problems", [])
    monkeypatch.setattr(gpu, "_call", lambda name, *rest: (names.append(name), call(name, *rest)))
    yield names
    assert names
    assert not gpu._problems


def by_torch(call, *arguments):
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv(gpu.SWITCH)
        return call(*arguments)


def shifted(tensor, offset):
    """A copy that lies so many values into its storage, between two that must not be touched."""
    storage = torch.full((offset + len(tensor) + 8,), 7, dtype=tensor.dtype)
    return storage[offset : offset + len(tensor)].copy_(tensor)


def assert_measures(pairs, offsets, threshold, refresh):
    moved = [(shifted(a, i), shifted(b, i // 2)) for (a, b), i in zip(pairs, offsets, strict=True)]
    rows = measure(moved, threshold, refresh=refresh)
    for row, (before, after), (snapshot, _) in zip(rows, pairs, moved, strict=True):
        assert_right(figures_of(row, after), before, after, threshold)
        expected = shifted(after if refresh else before, snapshot.storage_offset())
        torch.testing.assert_close(snapshot._base, expected._base, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=60)
@given(
    values=st.lists(st.tuples(VALUES, VALUES, st.booleans()), max_size=16),
    dtype=DTYPES,
    threshold=THRESHOLDS,
    refresh=st.booleans(),
)
def test_any_values_match_float64(launches, values, dtype, threshold, refresh):
    before = torch.tensor([old for old, _, _ in values]).to(dtype)
    after = torch.tensor([old if keep else new for old, new, keep in values]).to(dtype)
    assert_measures([(before, after)], [0], threshold, refresh)


@settings(max_examples=30)
@given(
    tensors=TENSORS,
    dtype=DTYPES,
    scale=st.integers(-42, 36).map(lambda power: 10.0**power) | st.just(1.0),
    step=st.sampled_from([0.0, 1e-6, 1e-2, 1.0]),
    share=st.sampled_from([0.0, 0.5]),
    bad=st.sampled_from([None, None, math.nan, -math.inf]),
    refresh=st.booleans(),
)
def test_any_size_and_scale(launches, tensors, dtype, scale, step, share, bad, refresh):
    pairs = []
    for seed, (size, _) in enumerate(tensors):
        old, noise = (random_tensor((size,), torch.float64, seed + shift) for shift in (0, 99))
        pairs.append(((old * scale).to(dtype), ((old + step * noise) * scale).to(dtype)))
    if bad is not None:
        pairs[0][1][-1:] = bad
    assert_measures(pairs, [offset for _, offset in tensors], share * step * scale, refresh)


@settings(max_examples=25)
@given(tensors=TENSORS, dtype=DTYPES, count=st.sampled_from([1, 256, 300]))
def test_fingerprints_and_samples_agree_with_torch(launches, tensors, dtype, count):
    generator, values = torch.Generator().manual_seed(0), []
    for size, offset in tensors:
        bits = torch.randint(256, (size * dtype.itemsize,), generator=generator, dtype=torch.uint8)
        values.append(shifted(bits.view(dtype) if size else torch.empty(0, dtype=dtype), offset))
        values[-1][::5] = -0.0
    assert fingerprint(values) == by_torch(fingerprint, values)
    counts = [count] * len(values)
    theirs = by_torch(sample, values, counts)
    torch.testing.assert_close(sample(values, counts), theirs, rtol=0, atol=0, equal_nan=True)


def test_ordinary_values_need_two_launches_a_dtype_and_nothing_else(launches):
    tensors = [random_tensor((size,), d) for size in (8, 9, 16, 33, 64) for d in HALF_AND_SINGLE]
    job = Measurement([(2 * each, each) for each in tensors], 0.0, True, True)
    assert not len(gpu.add_totals(job, job.whole()))
    assert not len(gpu.add_sums(Digests(tensors), job.whole()))
    sample(tensors, [4] * len(tensors))
    assert launches == ["totals"] * 6 + ["keyed_sums"] * 6 + ["samples"] * 3


def test_offsets_past_32_bits(launches, tmp_path):
    """The tensors are sparse files, and only their ends are touched."""
    size = (start := 2**32 + 2**18) + SEGMENT + 8
    before, after = (
        torch.from_file(str(tmp_path / name), shared=True, size=size, dtype=torch.bfloat16)
        for name in "ab"
    )
    old, new = (random_tensor((size - start,), torch.bfloat16, seed) for seed in (1, 2))
    before[start:], after[start:], end = old, new, np.array([[0, start, size]])

    ours, theirs = Digests([after]), Digests([after])
    assert not len(gpu.add_sums(ours, end))
    eager.add_sums(theirs, end)
    assert ours.fingerprints() == theirs.fingerprints()
    for refresh in (False, True):
        job = Measurement([(before, after)], 0.0, refresh, True)
        assert not len(gpu.add_totals(job, end))
        assert_right(figures_of(job.totals()[0], new), old, new)
    assert torch.equal(before[start:], new)

    places = torch.arange(16) * stride_of(size) % size
    after[places] = torch.arange(16.0).bfloat16()
    assert sample([after], [16])[0].tolist() == list(range(16))


@pytest.mark.parametrize("budget", [None, 0])
def test_a_run_gets_the_same_report(launches, budget):
    def run():
        optimizer = torch.optim.AdamW((model := network()).parameters())
        model.register_buffer("table", torch.randn(3, 4).T)  # which is left to torch
        options = {"memory_budget": budget, "device_check": False, "expect_frozen": "table"}
        with ParamUpdateMonitor(model, optimizer, every_n_steps=2, **options) as monitor:
            train(model, optimizer, monitor, 4)
        return monitor.findings, {k: v for k, v in monitor.report.summary.items() if v is not None}

    (findings, ours), (_, theirs) = run(), by_torch(run)
    assert (findings, ours) == ([], pytest.approx(theirs, rel=1e-4))


def test_without_a_working_triton_torch_takes_over(tmp_path):
    (tmp_path / "triton.py").write_text("raise RuntimeError('no C compiler')")
    script = (
        "import torch; from ckpt_callbacks._diff.measure import measure\n"
        f"for _ in 'ab': print(measure([(torch.ones(4), torch.zeros(4))])[0, {Total.MAX_DELTA}])"
    )
    environment = os.environ | {gpu.SWITCH: "1", "TRITON_INTERPRET": "1"}
    done = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True
    )
    [line] = done.stderr.splitlines()
    assert (done.stdout.split(), "no C compiler" in line) == (["1.0", "1.0"], True)


def test_the_kernels_compile_with_wide_loads_and_no_spills(tmp_path):
    pytest.importorskip("triton", minversion="3.3")  # the first that knows sm_100
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-m", "tests.diff.compile_kernels"],
        cwd=ROOT,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    results = [json.loads(line) for line in done.stdout.splitlines()]
    assert {each["target"] for each in results} == {80, 90, 100, "gfx942"}
    for each in results:
        assert each["spilled"] == 0, each
        assert each["wide"] == each["aligned"], each
