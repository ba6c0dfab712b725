import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpt_callbacks._diff.lattice import stride_of
from ckpt_callbacks._diff.measure import sample


@given(st.lists(st.integers(0, 9), max_size=4), st.integers(1, 300), st.randoms())
def test_a_sample_repeats_no_value_and_ignores_the_layout(shape, count, random):
    tensor = torch.arange(float(size := torch.Size(shape).numel())).view(shape)
    order = random.sample(range(len(shape)), len(shape))
    shuffled = torch.empty_permuted(shape, order).copy_(tensor)
    plain, other = (each.tolist() for each in sample([tensor, shuffled], [count, count]))
    assert plain == other == [i * stride_of(size) % size for i in range(min(count, size))]
    assert len(set(plain)) == len(plain)


@pytest.mark.parametrize("shape", [(4096, 4096), (768, 3072), (50257, 768)])
def test_a_sample_meets_every_band_of_rows_and_columns(shape):
    places = torch.arange(16384) * stride_of(size := shape[0] * shape[1]) % size
    rows, columns = places // shape[1] * 8 // shape[0], places % shape[1] * 8 // shape[1]
    counts = torch.bincount(8 * rows + columns, minlength=64)
    assert 256 * 0.8 < counts.min() <= counts.max() < 256 * 1.2
