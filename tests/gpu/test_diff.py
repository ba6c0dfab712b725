"""The diff on the device, against float64 and against the CPU."""

import math

import numpy as np
import pytest
import torch

from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff import gpu
from ckpt_callbacks._diff.lattice import stride_of
from ckpt_callbacks._diff.measure import fingerprint, measure, sample
from tests.diff.reference import ALL_DTYPES, assert_right, figures_of, random_tensor

FLOATS = [torch.float32, torch.bfloat16, torch.float16]


def awkward_pairs(dtype):
    pairs = [
        [random_tensor((size,), dtype, seed) for seed in (1, 2)]
        for size in (0, 1, 7, 8, 8, 4097, 300_000, 300_001)
    ]
    pairs[-1][0][5], pairs[-1][1][200_000], pairs[-2][1][::9] = math.nan, -math.inf, -0.0
    least = torch.finfo(dtype).smallest_normal / 4
    return [*pairs, [torch.full((16,), size * least, dtype=dtype) for size in (1, 2)]]


def placed(tensor, device, offset):
    storage = torch.zeros(offset + len(tensor), dtype=tensor.dtype, device=device)
    return storage[offset:].copy_(tensor)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("case", ["aligned", "unaligned", "copies on the host", "no refresh"])
def test_totals_match_float64(kernel_device, dtype, case):
    pairs, offset, refresh = awkward_pairs(dtype), int(case == "unaligned"), case != "no refresh"
    home = "cpu" if case == "copies on the host" else kernel_device
    moved = [(placed(old, home, 0), placed(new, kernel_device, offset)) for old, new in pairs]
    rows = measure(moved, 0.3 * offset, refresh=refresh)
    for row, (before, after), (snapshot, _) in zip(rows, pairs, moved, strict=True):
        assert_right(figures_of(row, after), before, after, 0.3 * offset)
        expected = after if refresh else before
        torch.testing.assert_close(snapshot.cpu(), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_fingerprints_and_samples_agree_with_the_cpu(kernel_device, dtype, monkeypatch):
    tensors = [after for _, after in awkward_pairs(dtype)] * 2
    moved = [placed(each, kernel_device, index % 2) for index, each in enumerate(tensors)]
    tensors.append(random_tensor((4, 5, 3, 3), dtype))
    moved.append(tensors[-1].to(kernel_device).contiguous(memory_format=torch.channels_last))
    counts = [300] * len(tensors)
    prints, samples = fingerprint(moved), [each.cpu() for each in sample(moved, counts)]
    monkeypatch.setenv(gpu.SWITCH, "0")
    assert prints == fingerprint(tensors)
    torch.testing.assert_close(samples, sample(tensors, counts), rtol=0, atol=0, equal_nan=True)


def test_every_dtype_agrees_with_the_cpu(kernel_device):
    pairs = [[random_tensor((20_000,), dtype, seed) for seed in (1, 2)] for dtype in ALL_DTYPES]
    moved = [(before.to(kernel_device), after.to(kernel_device)) for before, after in pairs]
    np.testing.assert_allclose(measure(moved), measure(pairs), rtol=1e-4, atol=1e-2)
    assert fingerprint([pair[1] for pair in moved]) == fingerprint([pair[1] for pair in pairs])


@pytest.mark.cuda
def test_a_tensor_of_over_two_billion_values():
    if torch.cuda.mem_get_info()[0] < 10 << 30:
        pytest.skip("needs 10 GiB")
    size = 2**31 + 2**20
    before, after = (torch.ones(size, dtype=torch.bfloat16, device="cuda") for _ in "ab")
    after[-1] = after[stride_of(size)] = 3
    assert len(set(fingerprint([before, after]))) == 2
    assert sample([after], [3])[0].tolist() == [1, 3, 1]
    [row] = measure([(before, after)], refresh=True)
    assert (row[Total.VALUES], row[Total.DIFFERENT], row[Total.MAX_DELTA]) == (size, 2, 2)
    assert len(set(fingerprint([before, after]))) == 1
