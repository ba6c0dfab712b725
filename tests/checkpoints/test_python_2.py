"""Python 2 pickled an OrderedDict as pairs in its constructor."""

import collections

import pytest
import torch

from ckpt_callbacks._checkpoints import open_checkpoint
from tests.checkpoints.helpers import (
    AsPython2,
    assert_same,
    load,
    refusal,
    save_legacy,
    values,
    weights,
)


class Params(collections.OrderedDict):
    pass


@pytest.mark.parametrize("kind", [collections.OrderedDict, Params])
def test_a_state_dict_with_metadata(kind):
    save_legacy(AsPython2(weights(), kind, _metadata=AsPython2({"": {"version": 1}})), "a.pth")
    assert_same(load("a.pth"), torch.load("a.pth", weights_only=False))


def test_every_level_of_a_checkpoint():
    optimizer = AsPython2({"state": AsPython2({0: weights(1.0)}), "param_groups": []})
    content = {"sgd": optimizer, "net": AsPython2(weights(), _metadata={}), "iteration": 9}
    save_legacy(AsPython2(content), "a.pth")
    with open_checkpoint("a.pth") as checkpoint:
        assert_same(values(checkpoint), weights())
        assert (checkpoint.step, checkpoint.notes) == (9, [])
    save_legacy(optimizer, "b.pth")
    assert "optimizer state" in refusal("b.pth")


def test_a_whole_module():
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.BatchNorm1d(2))
    expected = model.state_dict()
    for module in list(model.modules()):
        for name in ("_parameters", "_buffers", "_modules"):
            vars(module)[name] = AsPython2(vars(module)[name])
    torch.save(model, "a.pth")
    assert_same(load("a.pth"), expected)
