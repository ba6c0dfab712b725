"""Checkpoints as a running trainer writes, rewrites and deletes them."""

import os
import shutil
import time
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints.series import folder
from ckpt_callbacks._checkpoints.series.folder import Arrivals
from tests.checkpoints.helpers import save, values, weights


@pytest.fixture
def wait(monkeypatch):
    """Moves the clock that Arrivals waits by."""
    clock = SimpleNamespace(now=0.0, time=time.time, monotonic=lambda: clock.now)
    monkeypatch.setattr(folder, "time", clock)
    return lambda seconds: setattr(clock, "now", clock.now + seconds)


@pytest.fixture
def arrivals(wait):
    arrivals = Arrivals("run")
    yield arrivals
    arrivals.close()


def poll(arrivals, **options):
    """Each checkpoint as the number it was filled with, and each error as its text."""
    found = []
    for result in arrivals.poll(**options):
        if isinstance(result, CheckpointError):
            found.append(str(result))
            continue
        with result:
            found.append(values(result)["fc.bias"][0].item())
    return found


def write(name, fill, **extra):
    state = weights(float(fill))
    return save({"state_dict": state, **extra} if extra else state, f"run/{name}")


def half_write(name):
    os.truncate(write(name, 0), 100)


def test_each_checkpoint_arrives_once_and_in_order(arrivals):
    assert poll(arrivals) == []
    for step in (10, 2, 1):
        write(f"step{step}.pt", step)
    assert poll(arrivals) == [1, 2, 10]
    assert poll(arrivals) == []
    write("step11.pt", 11)
    assert poll(arrivals) == [11]


def test_nothing_is_opened_when_nothing_is_new(arrivals, monkeypatch):
    write("step1.pt", 1)
    save({"lr": 0.1}, "run/args.pt")
    assert poll(arrivals) == [1]
    monkeypatch.setattr(folder, "open_checkpoint", None)
    Path("run/events.out.tfevents.1").write_text("more")
    assert poll(arrivals) == []


def test_a_half_written_file_holds_back_later_ones_which_may_be_deleted(arrivals):
    half_write("step1.pt")
    write("step2.pt", 2)
    assert poll(arrivals) == []
    Path("run/step2.pt").unlink()
    write("step1.pt", 1)
    assert poll(arrivals) == [1, 2]


def test_a_file_that_stays_unreadable_is_reported_once(arrivals, wait):
    half_write("step1.pt")
    assert poll(arrivals) == poll(arrivals) == []
    wait(folder.UNREADABLE_SECONDS)
    [error] = poll(arrivals)
    assert "step1.pt: the file is truncated" in error
    assert poll(arrivals) == poll(arrivals, final=True) == []
    write("step1.pt", 1)
    assert poll(arrivals) == [1]


def test_a_file_that_keeps_growing_is_not_reported(arrivals, wait):
    half_write("step1.pt")
    for size in range(101, 105):
        assert poll(arrivals) == []
        os.truncate("run/step1.pt", size)
        wait(folder.UNREADABLE_SECONDS)
    assert "truncated" in poll(arrivals, final=True)[0]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("stores_step", [True, False])
def test_last_repeats_a_numbered_save(arrivals, order, stores_step):
    found = []
    for step in (4, 8):
        for name in (f"step={step}.ckpt", "last.ckpt")[::order]:
            path = write(name, step, **({"global_step": step} if stores_step else {}))
            os.utime(path, (step, step))
            found += poll(arrivals)
    assert found == [4, 8]


def test_a_file_that_is_rewritten_arrives_again(arrivals):
    for number, fill in enumerate((1, 2, 2)):
        os.utime(write("last.pt", fill), (number, number))
        assert poll(arrivals) == [fill]


def test_existing_checkpoints_can_be_skipped():
    os.utime(write("step1.pt", 1), (1, 1))
    write("checkpoint-2/model.safetensors", 2)
    arrivals = Arrivals("run", skip_existing=True)
    assert poll(arrivals, final=True) == []
    write("step1.pt", 3)
    assert poll(arrivals) == [3]


@pytest.mark.parametrize("mark", ["trainer_state.json", "random_states_0.pkl"])
def test_a_folder_waits_for_what_its_trainer_writes_last(arrivals, wait, mark):
    for step in (1, 2):
        write(f"checkpoint-{step}/model.safetensors", step)
        assert poll(arrivals) == []
        write(f"checkpoint-{step}/model_1.safetensors", 0)
        assert poll(arrivals) == []
        if step == 2:  # By now it knows that a mark will come.
            wait(folder.SETTLE_SECONDS * 5)
            assert poll(arrivals) == []
        Path(f"run/checkpoint-{step}/{mark}").write_text("{}")
        assert poll(arrivals) == [step]


def test_a_folder_without_a_mark_waits_for_all_its_models(arrivals, wait):
    write("checkpoint-1/text_encoder/adapter_model.safetensors", 0)
    assert poll(arrivals) == []
    write("checkpoint-1/unet/adapter_model.safetensors", 1)
    assert poll(arrivals) == []
    wait(folder.SETTLE_SECONDS)
    assert poll(arrivals) == [1]

    write("checkpoint-2/text_encoder/adapter_model.safetensors", 0)
    assert poll(arrivals) == []
    wait(folder.SETTLE_SECONDS * 5)
    assert poll(arrivals) == []
    write("checkpoint-2/unet/adapter_model.safetensors", 2)
    assert poll(arrivals) == [2]


@pytest.mark.parametrize("name", [".tmpAbC123", "unet/.tmpAbC123"])
def test_a_temporary_file_shows_that_a_folder_is_not_finished(arrivals, wait, name):
    write("checkpoint-1/text_encoder/model.safetensors", 0)
    temporary = write(f"checkpoint-1/{name}", 1)
    assert poll(arrivals) == []
    wait(folder.SETTLE_SECONDS)
    assert poll(arrivals) == []
    Path("run/checkpoint-1/unet").mkdir(exist_ok=True)
    temporary.rename("run/checkpoint-1/unet/pytorch_model.bin")
    assert poll(arrivals, final=True) == [1]


def test_a_folder_survives_its_deletion_while_it_waits(arrivals):
    write("checkpoint-1/unet/model.safetensors", 1)
    write("checkpoint-1/vae/model.safetensors", 0)
    assert poll(arrivals) == []
    shutil.rmtree("run/checkpoint-1/unet")
    assert poll(arrivals) == []
    shutil.rmtree("run/checkpoint-1")
    assert poll(arrivals) == [1]


def test_one_folder_saved_again_and_again(arrivals, wait):
    for fill in (1, 2):
        write("model.safetensors", fill)
        found = poll(arrivals)
        wait(folder.SETTLE_SECONDS)
        assert found + poll(arrivals) == [fill]
        Path("run/train.log").write_text(str(fill))
        Path("run/all_results.json").write_text(str(fill))
        assert poll(arrivals, final=True) == []


def test_the_key_and_empty_saves():
    save({"model": weights(1.0), "ema": weights(2.0)}, "run/step1.pt")
    assert poll(Arrivals("run", key="ema")) == [2]
    assert "choose from" in poll(Arrivals("run", key="nope"), final=True)[0]
    save({}, "empty/checkpoint-1/adapter_model.safetensors")
    assert "no tensors" in poll(Arrivals("empty"), final=True)[0]
    with Arrivals("empty", allow_empty=True).poll(final=True)[0] as checkpoint:
        assert checkpoint.tensors == {}


def test_a_file_in_place_of_the_folder_is_reported_once(arrivals):
    Path("run").touch()
    assert poll(arrivals) == ["run: not a directory"]
    assert poll(arrivals) == []


def test_a_file_rests_before_it_is_taken_and_longer_if_it_ends_in_zeros(wait):
    arrivals = Arrivals("run", rest_seconds=1)
    write("step1.safetensors", 1)
    save(weights(2.0) | {"unwritten": torch.zeros(2000)}, "run/step2.safetensors")
    assert poll(arrivals) == []
    wait(1)
    assert poll(arrivals) == [1]
    wait(folder.UNREADABLE_SECONDS)
    assert poll(arrivals) == [2]
