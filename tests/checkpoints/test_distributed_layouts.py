"""Every layout of torch.distributed.checkpoint."""

import os
import shutil
from pathlib import Path

import pytest

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.series.folder import Arrivals, list_checkpoints
from tests.checkpoints.cases.runs import SHARDED
from tests.checkpoints.helpers import assert_same, refusal, save_distributed, values, weights

LAYOUTS = ["no collectives", "safetensors", "hub shards", "hub consolidated"]


def from_two_ranks(cases, layout):
    if not (cases / "runs/layouts" / layout).exists():
        pytest.skip("needs a newer torch")
    return shutil.copytree(cases / "runs/layouts" / layout, "save")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_two_ranks(cases, layout):
    names = ("columns", "middle", "last", "one_row")
    expected = {name: SHARDED[name] for name in names} | {"whole": SHARDED["last"]}
    with open_checkpoint(from_two_ranks(cases, layout)) as checkpoint:
        assert_same(values(checkpoint), {name: t.float() for name, t in expected.items()})
        assert checkpoint.notes == []


@pytest.mark.parametrize(
    ("layout", "lost", "cause"),
    [
        ("no collectives", "__1.metadata", "__1.metadata is missing"),
        ("no collectives", "__0*", "__0.metadata is missing"),
        ("no collectives", "__1*", "a rank's part is missing"),
        ("hub shards", "shard-00001*", "a rank's part is missing"),
    ],
)
def test_a_missing_rank(cases, layout, lost, cause):
    for file in Path(from_two_ranks(cases, layout)).glob(lost):
        file.unlink()
    assert cause in refusal("save")


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_weights_beside_other_state(layout):
    save_distributed({"step": 4, "model": weights(), "name": "a"}, "save", layout)
    with open_checkpoint("save") as checkpoint:
        assert_same(values(checkpoint), weights())
        assert checkpoint.step == 4
    os.truncate("save/__0_0.distcp", Path("save/__0_0.distcp").stat().st_size - 1)
    assert "truncated" in refusal("save")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_run(layout):
    for step in (10, 2):
        save_distributed(weights(float(step)), f"run/step-{step}", layout)
    assert [saved.name for saved in list_checkpoints("run")] == ["step-2", "step-10"]
    assert [checkpoint.step for checkpoint in Arrivals("run").poll(final=True)] == [2, 10]
