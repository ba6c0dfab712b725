import math
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff.measure import measure
from ckpt_callbacks._diff.readable import flat_range
from tests.diff.reference import (
    ALL_DTYPES,
    FLOATS,
    assert_right,
    figures_of,
    measured,
    random_tensor,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

NAN, INF = math.nan, math.inf
HALF_AND_SINGLE = [torch.float32, torch.bfloat16, torch.float16]
VALUES = st.one_of(st.floats(width=32), st.floats(-2, 2, width=32), st.sampled_from([0.0, -0.0]))
THRESHOLDS = st.sampled_from([0.0, 1e-60, 1e-45, 1e-3, 0.1, 0.5, 1.0, 1e60])


@settings(max_examples=200)
@given(
    values=st.lists(st.tuples(VALUES, VALUES, st.booleans()), max_size=20),
    dtype=st.sampled_from(FLOATS),
    other_dtype=st.none() | st.sampled_from(FLOATS),
    threshold=THRESHOLDS,
)
def test_any_values_match_float64(path, values, dtype, other_dtype, threshold):
    before = torch.tensor([old for old, _, _ in values]).to(dtype)
    after = torch.tensor([old if keep else new for old, new, keep in values])
    after = after.to(other_dtype or dtype)
    assert_right(measured(before, after, threshold), before, after, threshold)


@settings(max_examples=60)
@given(
    sizes=st.lists(st.sampled_from([0, 1, 7, 7, 4097, 65537]), min_size=1, max_size=5),
    dtype=st.sampled_from(HALF_AND_SINGLE),
    scale=st.integers(-42, 36).map(lambda power: 10.0**power) | st.just(1.0),
    step=st.sampled_from([0.0, 1e-6, 1e-2, 1.0]),
    share=st.sampled_from([0.0, 0.5]),
)
def test_any_scale_matches_float64_and_refreshes(path, sizes, dtype, scale, step, share):
    pairs = []
    for seed, size in enumerate(sizes):
        old, noise = (random_tensor((size,), torch.float64, seed + shift) for shift in (0, 99))
        pairs.append(((old * scale).to(dtype), ((old + step * noise) * scale).to(dtype)))
    snapshots = [(before.clone(), after) for before, after in pairs]
    threshold = share * step * scale
    rows = measure(snapshots, threshold, refresh=True)
    for row, (before, after), (snapshot, _) in zip(rows, pairs, snapshots, strict=True):
        assert_right(figures_of(row, after), before, after, threshold)
        assert torch.equal(snapshot, after)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_every_dtype_and_shape(path, dtype):
    pairs = [
        (random_tensor(shape, first, 1), random_tensor(shape, dtype, 2))
        for shape in [(), (0,), (3, 0), (5, 7), (5, 7)]
        for first in (dtype, torch.float32)
    ]
    for row, (before, after) in zip(measure(pairs), pairs, strict=True):
        assert_right(figures_of(row, after), before, after)
    assert not measure([(after, after.clone()) for _, after in pairs])[:, Total.DIFFERENT].any()


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_every_16_bit_value_widens_exactly(path, dtype):
    values = torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)
    chunks = values.split(32)
    rows = measure([(torch.ones_like(chunk), chunk) for chunk in chunks])
    wide = values.double().view(-1, 32)
    finite = wide.where(wide.isfinite(), 0)
    assert rows[:, Total.MAX_AFTER].tolist() == finite.abs().amax(1).tolist()
    assert rows[:, Total.NONFINITE_AFTER].tolist() == (~wide.isfinite()).sum(1).tolist()


@pytest.mark.parametrize("dtype", HALF_AND_SINGLE, ids=str)
@pytest.mark.parametrize("threads", [1, 3])
def test_large_tensor_with_a_few_bad_values(path, dtype, threads, request):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.set_num_threads(threads if path == "numba" else 1)
    before = random_tensor((1_600_003,), dtype)
    after = before * 0.99
    before[5], after[700_000], after[-1] = NAN, INF, NAN
    snapshot = before.clone()
    (row,) = measure([(snapshot, after)], refresh=True)
    assert_right(figures_of(row, after), before, after)
    torch.testing.assert_close(snapshot, after, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("old", "new", "changed"),
    [
        (NAN, NAN, False),
        (NAN, -NAN, False),
        (0.0, -0.0, False),
        (INF, INF, False),
        (INF, -INF, True),
        (INF, NAN, True),
        (1.0, NAN, True),
        (INF, 1.0, True),
    ],
)
@pytest.mark.parametrize("threshold", [0.0, 1e300])
def test_special_values(path, old, new, changed, threshold):
    figures = measured(torch.tensor([old, 1.0]), torch.tensor([new, 1.0]), threshold)
    assert (figures.changed, figures.max_delta) == (changed, 0.0)


@pytest.mark.parametrize(
    ("old", "new", "dtype"),
    [
        (0.0, 1e-45, torch.float32),
        (-3e38, 3e38, torch.float32),
        (-65504.0, 65504.0, torch.float16),
        (-128, 127, torch.int8),
        (1, 0, torch.uint8),
        (2**62, 2**62 + 1, torch.int64),
        (-(2**62) - 1, -(2**62), torch.int64),
        (-(2**63), 2**63 - 1, torch.int64),
        (2**64 - 2, 2**64 - 1, torch.uint64),
        (1e-300, 2e-300, torch.float64),
        (1e300, 2e300, torch.float64),
    ],
)
def test_extreme_deltas(path, old, new, dtype):
    before, after = torch.tensor([old], dtype=dtype), torch.tensor([new], dtype=dtype)
    figures = measured(before, after)
    assert figures.changed
    assert figures.max_delta == float(abs(after.item() - before.item()))


def test_norms_beyond_float64_are_undefined_rather_than_wrong():
    for size in (1e-200, 1e200):
        before = torch.tensor([size], dtype=torch.float64)
        figures = measured(before, 2 * before)
        assert (figures.relative_update, figures.cosine) == (None, None)


def test_large_integer_against_float():
    assert measured(torch.tensor([2**60 + 1]), torch.tensor([2.0**60])).max_delta == 1
    assert measured(torch.tensor([-1]), torch.tensor([-1.0])).max_delta == 0


def test_threshold_is_strict_and_decided_before_rounding(path):
    one = torch.tensor([1.0])
    assert not measured(one * 0, one, 1.0).changed
    assert measured(one * -1e-10, one, 1.0).changed
    assert measured(one * 0, one * 0.1, 0.1).changed  # float32 rounds 0.1 up
    (row,) = measure([(one * 0, one)], 2.0)
    assert (row[Total.DIFFERENT], row[Total.CHANGED]) == (1, 0)


def test_complex_parts_are_compared_separately_beside_nan():
    before = torch.tensor([complex(NAN, 1), complex(NAN, 1), 3j])
    after = torch.tensor([complex(NAN, 1), complex(NAN, 2), 4 + 0j])
    figures = measured(before, after)
    assert (figures.value_update_rate, figures.max_delta, figures.nonfinite_after) == (2 / 3, 5, 2)


VIEWS = {
    "transposed": lambda tensor: tensor.transpose(0, 3),
    "strided": lambda tensor: tensor[:, ::2, 1:],
    "expanded": lambda tensor: tensor[:1].expand(3, -1, -1, -1),
    "channels_last": lambda tensor: tensor.contiguous(memory_format=torch.channels_last),
    "offset": lambda tensor: tensor.view(-1)[3:],
    "negated": lambda tensor: torch._neg_view(tensor),
    "conjugated": lambda tensor: torch.complex(tensor, tensor).conj(),
}


@pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)
def test_views(path, view):
    before, after = (view(random_tensor((3, 50, 41, 43), torch.float32, seed)) for seed in (1, 2))
    assert_right(measured(before, after), before, after)
    flat = torch.empty(before.numel(), dtype=before.dtype).copy_(before.reshape(-1))
    (row,) = measure([(flat, after)], refresh=True)
    assert_right(figures_of(row, after), before, after)
    assert torch.equal(flat, after.reshape(-1))


@given(st.permutations(range(4)), st.integers(0, 119), st.integers(1, 120))
def test_flat_range_is_a_slice_of_the_flattened_tensor(order, start, length):
    tensor = torch.arange(120).view(2, 3, 4, 5).permute(order)
    stop = min(120, start + length)
    assert torch.equal(flat_range(tensor, start, stop), tensor.reshape(-1)[start:stop])


def test_inputs_are_left_alone(path):
    pairs = [(random_tensor((9,), dtype), random_tensor((9,), dtype, 1)) for dtype in ALL_DTYPES]
    stored = [tensor.view(torch.uint8) for pair in pairs for tensor in pair]
    copies = [tensor.clone() for tensor in stored]
    measure(pairs, 0.1)
    assert all(map(torch.equal, stored, copies))


def test_no_pairs():
    assert np.shape(measure([])) == (0, len(Total))


def test_bad_pairs():
    with pytest.raises(ValueError, match="cannot pair 2 values with 3"):
        measure([(torch.ones(2), torch.ones(3))])
    for before in (torch.ones(4).half(), torch.ones(8)[::2], torch.ones(4).to_sparse()):
        with pytest.raises(ValueError, match="refresh needs"):
            measure([(before, torch.ones(4))], refresh=True)
