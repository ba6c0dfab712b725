import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from ckpt_callbacks._diff import fused
from ckpt_callbacks._diff.fingerprint import SEGMENT
from ckpt_callbacks._diff.measure import fingerprint
from tests.diff.reference import ALL_DTYPES, random_tensor

WORDS = {
    torch.bfloat16: torch.int16,
    torch.float16: torch.int16,
    torch.float32: torch.int32,
    torch.float64: torch.int64,
}


def all_differ(tensors):
    return len({digest for digest, _ in fingerprint(tensors)}) == len(tensors)


@pytest.mark.parametrize("dtype", ALL_DTYPES, ids=str)
def test_one_changed_value_is_seen_anywhere(path, dtype):
    size = 2 * SEGMENT + 3
    variants = [torch.ones(size, dtype=torch.float32) for _ in range(7)]
    for variant, index in zip(variants, [0, 1, SEGMENT - 1, SEGMENT, -3, -1], strict=False):
        variant[index] = 0
    variants = [variant.to(dtype) for variant in variants]
    assert all_differ(variants)
    assert fingerprint(variants) == [fingerprint([variant.clone()])[0] for variant in variants]


@pytest.mark.parametrize("dtype", WORDS, ids=str)
@given(
    first=st.integers(0, SEGMENT - 1),
    gap=st.integers(1, SEGMENT) | st.sampled_from([1, 2, SEGMENT]),
)
def test_two_changes_do_not_cancel(path, dtype, first, gap):
    base = torch.full((2 * SEGMENT,), 1.5, dtype=dtype)
    both = [first, first + gap]
    flipped, stepped, mirrored = base.clone(), base.clone(), base.clone()
    flipped[both] *= -1
    stepped.view(WORDS[dtype])[both] += torch.tensor([1, -1], dtype=WORDS[dtype])
    mirrored[both] = stepped[both[::-1]]
    assert all_differ([base, flipped, stepped, mirrored])


def test_order_and_length_matter(path):
    values = random_tensor((2, SEGMENT), torch.float32)
    assert all_differ([values, values.flip(0), values.t(), values[0]])
    assert all_differ([torch.zeros(size) for size in range(4)])
    assert all_differ([torch.tensor([value]) for value in (1 + 2j, 2 + 1j, -1 - 2j, 1 - 2j)])


def test_layout_does_not_matter(path):
    tensor = random_tensor((301, 503), torch.bfloat16).t()
    first, second = fingerprint([tensor, tensor.contiguous().view(-1)])
    assert first == second
    assert 0 <= first.digest < 2**64


@pytest.mark.parametrize("dtype", [*WORDS, torch.float8_e5m2, torch.complex64], ids=str)
def test_agrees_with_the_figures_on_special_values(path, dtype):
    nan, inf = math.nan, math.inf
    rows = [[0.0, nan, inf], [-0.0, -nan, inf], [0.0, nan, -inf], [0.0, inf, inf], [0.0, 1.0, 2.0]]
    tensors = [torch.tensor(row).to(dtype) for row in rows]
    prints = fingerprint(tensors)
    assert prints[0] == prints[1]
    assert all_differ(tensors[1:])
    assert [count for _, count in prints] == [2, 2, 2, 2, 0]


@pytest.mark.parametrize("dtype", WORDS, ids=str)
def test_both_paths_give_the_same_digest_for_any_bits(dtype, monkeypatch):
    pytest.importorskip("numba")
    generator = torch.Generator().manual_seed(0)
    tensors = [
        torch.randint(256, (size * 8,), generator=generator, dtype=torch.uint8).view(dtype)
        for size in (1, 129, SEGMENT, 100_001)
    ]
    tensors += [random_tensor((size,), dtype) * 0 for size in (1, 513, 100_001)]  # with -0.0
    tensors += [random_tensor((size,), dtype) for size in (3, 3, 511, 100_001)]
    monkeypatch.setattr(fused, "worthwhile", lambda values: False)
    by_torch = fingerprint(tensors)
    monkeypatch.setattr(fused, "worthwhile", lambda values: True)
    assert fingerprint(tensors) == by_torch
    assert [count for _, count in by_torch] == [int((~t.isfinite()).sum()) for t in tensors]
