"""Zip files as any tool writes them, and zips of state dicts."""

import os
import zipfile
from pathlib import Path

import pytest
import torch

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.series.folder import Arrivals, list_checkpoints
from tests.checkpoints.helpers import (
    assert_same,
    load,
    refusal,
    repack,
    save,
    save_agent,
    values,
    weights,
)


def zipped(path, members):
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return path


def test_zip64_and_a_comment(monkeypatch):
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 10)
    repack(save(weights(), "a.pt"), compression=zipfile.ZIP_DEFLATED)
    with zipfile.ZipFile("a.pt", "a") as archive:
        archive.comment = b"c" * 60_000
    assert_same(load("a.pt"), weights())


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_an_agent_gives_its_policy_and_its_step(compression):
    with open_checkpoint(save_agent(weights(), "a.zip", 70, compression)) as checkpoint:
        assert_same(values(checkpoint), weights())
        assert (checkpoint.key, checkpoint.step, checkpoint.notes) == ("policy", 70, [])
    assert list(load("a.zip", key="pytorch_variables")) == ["log_ent_coef"]


def test_without_settings_the_step_is_in_the_name():
    repack(save_agent(weights(), "rl_model_100_steps.zip", 70), {"data": b"{"})
    with open_checkpoint("rl_model_100_steps.zip") as checkpoint:
        assert checkpoint.step == 100


def test_settings_that_cannot_be_inflated_leave_the_weights_readable():
    with Path(save_agent(weights(), "a.zip", 70, zipfile.ZIP_DEFLATED)).open("r+b") as file:
        file.seek(30 + len("data"))
        file.write(b"\xff")
    assert_same(load("a.zip"), weights())


def test_an_agent_cut_after_an_inner_zip_is_truncated():
    data = Path(save_agent(weights(), "a.zip")).read_bytes()
    os.truncate("a.zip", data.index(b"PK\x05\x06") + 22)
    assert "truncated" in refusal("a.zip")


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_a_member_cannot_declare_more_than_it_holds(compression):
    repack(path := save(weights(), "a.pt"), compression=compression)
    data = bytearray(path.read_bytes())
    data[data.index(b"PK\x01\x02") + 27] = 0x7F  # The top byte of the first member's size.
    path.write_bytes(data)
    assert "declares more than it can hold" in refusal(path)


def test_zips_that_hold_no_state_dict():
    assert "no state dicts" in refusal(zipped("a.zip", {"site.pth": "import os"}))
    inner = Path(save_agent(weights(), "b.zip")).read_bytes()
    assert "no state dicts" in refusal(zipped("c.zip", {"policy.pth": inner}))


def test_a_run_of_agents_among_other_zips():
    for step in (100, 20, 3):
        save_agent(weights(float(step)), f"run/rl_model_{step}_steps.zip", step)
    state = save(weights(), "a.pt").read_bytes()
    zipped("run/code.zip", {"train.py": "", "site.pth": "import os"})
    zipped("run/samples_step50.zip", {"a.png": "", "data.pkl": ""})
    zipped("run/backup.zip", {"step1.pt": state, "step2.pt": state})
    os.truncate(zipped("run/logs.zip", {"log.txt": "a" * 99}), 50)
    assert [saved.step for saved in list_checkpoints("run")] == [3, 20, 100]
    os.truncate(save_agent(weights(), "run/rl_model_200_steps.zip"), 900)
    *sound, cut = Arrivals("run").poll(final=True)
    assert [checkpoint.step for checkpoint in sound] == [3, 20, 100]
    assert isinstance(cut, CheckpointError)


def test_a_zip_beside_the_weights_is_no_second_model():
    zipped("backup.zip", {"model.pt": save({"w": torch.ones(1)}, "model.pt").read_bytes()})
    with open_checkpoint(".") as checkpoint:
        assert checkpoint.notes == []
