"""Any range of a view holds the values that torch gives for the whole."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._compare import tensors
from ckpt_callbacks._compare.tensors import Joined, Rows, Shifted, Transposed
from tests.compare.helpers import saved


@settings(max_examples=60)
@given(
    shape=st.tuples(*[st.integers(1, 7)] * 3),
    ends=st.tuples(st.floats(0, 1), st.floats(0, 1)),
    block=st.sampled_from([8, 256]),
    on_disk=st.booleans(),
)
def test_views_equal_torch(shape, ends, block, on_disk):
    plain = {"x": torch.randn(shape), "y": torch.randn(shape)}
    plain |= {"b": torch.randn(shape[0], 2), "a": torch.randn(2, *shape[1:])}
    x, y, b, a = plain.values()
    with open_checkpoint(saved(plain, "a.safetensors")) as file, pytest.MonkeyPatch.context() as mp:
        mp.setattr(tensors, "_BLOCK_VALUES", block)
        held = file.tensors if on_disk else plain
        for view, expected in [
            (Transposed(held["x"]), x.mT),
            (Rows(held["x"], shape[0] // 2, shape[0]), x[shape[0] // 2 :]),
            (Joined([held["x"], held["y"]], (2, *shape)), torch.stack([x, y])),
            (Shifted(held["x"], held["b"], held["a"], 0.5), x + 0.5 * torch.tensordot(b, a, 1)),
        ]:
            start, stop = sorted(round(end * view.numel) for end in ends)
            assert view.shape == expected.shape
            torch.testing.assert_close(view.read(start, stop), expected.flatten()[start:stop])
