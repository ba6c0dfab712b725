"""Rank 0 reads the saves, and all ranks act on what it finds."""

from pathlib import Path

import pytest
import torch
from torch import distributed
from torch.distributed import checkpoint

from tests.distributed.launch import launch, quietly
from tests.distributed.training import (
    LAYOUTS,
    Net,
    adamw,
    agreed,
    assert_figures,
    gathered,
    rank,
    train,
    trainable_names,
)

NAMES = trainable_names(Net())


def _run(layout, content="weights", **options):
    model, weights = LAYOUTS[layout](Net()), {}

    def save(step):
        if step % 4:
            return
        weights[step] = gathered(model)
        state = {name: torch.from_numpy(array) for name, array in weights[step].items()}
        state = {
            "empty": {name: torch.empty(0) for name in state},
            "partial": {name: state[name] for name in state if "side" not in name},
            "untrained": Net().state_dict(),
        }.get(content, state)
        if content == "shards":
            checkpoint.save(model.state_dict(), checkpoint_id=f"saves/step-{step}")
        elif rank() == 0:
            Path("saves").mkdir(exist_ok=True)
            torch.save(state, f"saves/step-{step}.pt")
        distributed.barrier()

    optimizer = adamw(model.parameters())
    return train(model, optimizer, 12, each_step=save, checkpoint_dir="saves", **options), weights


HEALTHY = [("ddp", "weights"), ("fsdp1-flat", "weights"), ("fsdp2", "shards")]


@pytest.mark.parametrize(("layout", "content"), HEALTHY)
def test_a_good_save_is_quiet(layout, content):
    assert agreed([outcome for outcome, _ in quietly(_run, layout, content)]).findings == []


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_save_without_values_stops_all_ranks(layout):
    outcome = agreed([outcome for outcome, _ in quietly(_run, layout, "empty")])
    assert [finding.rule for finding in outcome.raised] == ["checkpoint-incomplete"]


@pytest.mark.parametrize(
    ("layout", "content", "rule"),
    [("fsdp2", "partial", "checkpoint-incomplete"), ("ddp", "untrained", "checkpoint-stale")],
)
def test_a_bad_save_warns_once_on_rank_0(layout, content, rule):
    main, other = launch(_run, layout, content)
    outcome = agreed([main.value[0], other.value[0]])
    assert [finding.rule for finding in outcome.findings] == [rule]
    assert (len(main.warnings), other.warnings) == (1, [])


@pytest.mark.parametrize(("layout", "content"), HEALTHY)
def test_checkpoints_as_the_source(layout, content):
    (main, weights), (other, _) = quietly(_run, layout, content, source="checkpoints")
    assert main.findings == other.findings == []
    assert_figures(main.report, weights[8], weights[12], NAMES)


def test_checkpoints_that_never_change_stop_all_ranks():
    (main, _), (other, _) = quietly(_run, "ddp", "untrained", source="checkpoints")
    assert (main.raised, main.steps) == (other.raised, other.steps)
    assert [finding.rule for finding in main.raised] == ["nothing-updated"]
