"""A checkpoint may cost in proportion to what it stores. benchmarks/limits.py has the times."""

import json
from pathlib import Path

import pytest
import torch
from torch import nn

from ckpt_callbacks._checkpoints import limits, open_checkpoint
from tests.checkpoints import bombs
from tests.checkpoints.helpers import (
    SAVERS,
    load,
    refusal,
    save,
    save_agent,
    save_distributed,
    save_sharded,
)

JUNK_BYTES = 2_000_000


@pytest.fixture
def small_budget(monkeypatch):
    """A hundredth of the real one, for files of about a hundredth of the size."""
    monkeypatch.setattr(limits, "MAX_WORK", limits.MAX_WORK // 100)


@pytest.mark.parametrize("write", bombs.BOMBS.values(), ids=bombs.BOMBS)
def test_a_bomb_is_refused_with_the_limit(write, tmp_path, small_budget):
    assert "is over the limit of" in refusal(write(tmp_path, JUNK_BYTES))


def test_references_to_one_tensor_are_counted():
    assert "names for its tensors" in refusal(save([[torch.ones(1)] * 1000] * 900, "a.pt"))


def test_a_bomb_in_the_trainer_state_costs_only_the_step(tmp_path, small_budget):
    with open_checkpoint(bombs.trainer_state(tmp_path, JUNK_BYTES)) as checkpoint:
        assert "is over the limit of" in checkpoint.notes[0]


@pytest.mark.parametrize("indent", [None, 2])
def test_a_long_log_in_the_trainer_state_costs_nothing(indent, tmp_path, small_budget):
    log = [{"loss": 0.123456789, "per_class": [1, 2], "step": step} for step in range(20_000)]
    state = {"global_step": 7, "log_history": log, "max_steps": 9}
    bombs.trainer_state(tmp_path, 0)
    Path("trainer_state.json").write_text(json.dumps(state, indent=indent))
    with open_checkpoint(tmp_path) as checkpoint:
        assert (checkpoint.step, checkpoint.notes) == (7, [])


MANY = {
    **SAVERS,
    "agent": save_agent,
    "sharded": save_sharded,
    "distributed": save_distributed,
    "rank shards": lambda state, path: save_distributed(state, path, "hub shards"),
}


@pytest.mark.parametrize("saver", MANY.values(), ids=MANY)
def test_stored_tensors_pay_for_themselves(saver, monkeypatch):
    monkeypatch.setattr(limits, "MAX_WORK", 15_000)
    monkeypatch.setattr(limits, "MAX_NAMES", 0)
    saver({f"layers.{i}.conv.weight": torch.ones(1, 1, 2, 2) for i in range(500)}, "a")
    assert len(load("a")) == 500


def test_a_layer_may_be_shared_hundreds_of_times():
    model = nn.ModuleList([nn.TransformerEncoderLayer(4, 2, 4)] * 200)
    assert len(load(save(model.state_dict(), "a.pt"))) == 2400
