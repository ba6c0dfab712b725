"""The checkpoints of a run, in order."""

import os
import shutil
from pathlib import Path

import pytest
import torch

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints.series.folder import Arrivals, list_checkpoints
from tests.checkpoints.helpers import load, save, save_distributed, weights


def names(folder="run"):
    return [saved.name for saved in list_checkpoints(folder)]


def write(*files):
    """Distinct weights in each, written one second apart."""
    for number, name in enumerate(files, 1):
        os.utime(save(weights(float(number)), f"run/{name}"), (number, number))


@pytest.mark.parametrize(
    ("run", "expected", "steps"),
    [
        ("lightning", [f"epoch=0-step={step}.ckpt" for step in (4, 8, 12)], [4, 8, 12]),
        ("trainer", ["checkpoint-4", "checkpoint-8", "checkpoint-10"], [4, 8, 10]),
        ("accelerate", [f"checkpoint_{count}" for count in range(11)], [None] * 11),
    ],
)
def test_real_runs(cases, run, expected, steps):
    found = list_checkpoints(cases / "runs" / run)
    assert [(Path(saved.path).name, saved.step) for saved in found] == list(
        zip(expected, steps, strict=True)
    )
    arrivals = Arrivals(cases / "runs" / run)
    arrived = arrivals.poll() + arrivals.poll(final=True)
    assert [checkpoint.path for checkpoint in arrived] == [saved.path for saved in found]
    for checkpoint in arrived:
        checkpoint.close()


@pytest.mark.parametrize(
    "ordered",
    [
        ["step900_cam_9.ckpt", "step1500_cam_4.ckpt", "step10000_cam_1.ckpt"],
        ["epoch=2-loss=0.9.ckpt", "epoch=10-loss=0.1.ckpt", "last.ckpt"],
        ["epoch1_step900.pt", "epoch2_step100.pt"],
        ["model_2.safetensors", "model_10.safetensors", "model_final.safetensors"],
        ["lora-000002.safetensors", "lora-000010.safetensors"],
        ["step2", "step10"],
        ["model.pt.epoch2", "model.pt.epoch10"],
        ["opt-125m-step2.pt", "opt-125m-step10.pt"],
    ],
)
def test_names_outrank_the_time_of_writing(ordered):
    write(*reversed(ordered))
    assert names() == ordered


@pytest.mark.parametrize(
    "ordered",
    [
        ["warm.pt", "hot.pt", "cold.pt"],
        ["loss_0.9.pt", "loss_0.1.pt"],
        ["step1.pt", "best.pt", "step2.pt"],
    ],
)
def test_the_time_of_writing_orders_the_rest(ordered):
    write(*ordered)
    assert names() == ordered


def test_a_folder_of_models_is_one_checkpoint():
    parts = ("unet", "text_encoder")
    write(
        *(f"checkpoint-{n}/{part}/adapter_model.safetensors" for n in (60, 120) for part in parts)
    )
    save_distributed(weights(), "run/step_200")
    write("checkpoint-300/model.safetensors", "checkpoint-300/global_step299/step.pt")
    assert names() == ["checkpoint-60", "checkpoint-120", "step_200", "checkpoint-300"]


def test_a_pipeline_saved_at_the_top_of_its_run_is_the_last_checkpoint():
    parts = ("unet", "vae", "checkpoint-5/unet", "checkpoint-5/unet_ema")
    write(*(f"{part}/diffusion_pytorch_model.safetensors" for part in parts))
    Path("run/model_index.json").write_text("{}")
    assert [saved.path for saved in list_checkpoints("run")] == ["run/checkpoint-5", "run"]
    assert load("run")["fc.bias"][0] == 1


def test_numbered_folders_above_the_checkpoints_are_looked_into():
    write("0/abc/checkpoints/step=1.ckpt", "0/abc/checkpoints/step=2.ckpt")
    assert [saved.step for saved in list_checkpoints("run")] == [1, 2]


def test_a_number_in_the_runs_own_name_is_no_step():
    for epoch in (1, 2):
        save(weights(), f"step5000_run/epoch{epoch}.pt")
    assert [saved.step for saved in list_checkpoints("step5000_run")] == [None, None]


def test_other_files_are_not_checkpoints():
    write("step1.pt", "step2.pt.tmp", ".tmpAbC123", "tmp-checkpoint-3/model.safetensors")
    write("step4.pt.Xy12Zq", "optimizer_step5.pt", "wandb/step6.pt")
    save(torch.optim.SGD([torch.ones(1)]).state_dict(), "run/state_step7.pt")
    save({"lr": 0.1}, "run/args.pt")
    for name in ("events.out.tfevents.1.host", "hparams.yaml", "notes"):
        Path("run", name).write_text("some text")
    assert names() == ["step1.pt"]


def test_companion_models_are_left_out():
    write("D_100.pth", "G_100.pth", "D_200.pth", "G_200.pth", "D_300.pth")
    assert names() == ["G_100.pth", "G_200.pth"]


def test_a_copy_counts_once_but_equal_saves_count_twice():
    for name in ("epoch1.pt", "epoch2.pt", "best.pt"):
        save(weights(), f"run/{name}")
    Path("run/last.pt").symlink_to("epoch2.pt")
    assert names() == ["epoch1.pt", "epoch2.pt"]
    save(weights(1.0), "run/final.pt")
    assert names() == ["epoch1.pt", "epoch2.pt", "final.pt"]


def test_last_counts_when_it_is_ahead():
    for name, step in (("last.ckpt", 12), ("step=8.ckpt", 8), ("step=8-v1.ckpt", 8)):
        save({"state_dict": weights(), "global_step": step}, f"run/{name}")
    assert names() == ["step=8.ckpt", "last.ckpt"]


def test_a_stored_step_that_never_moves_hides_nothing():
    for epoch in (1, 2):
        save({"model": weights(), "step": 100}, f"run/epoch{epoch}.pt")
    assert names() == ["epoch1.pt", "epoch2.pt"]


def test_a_damaged_file_is_listed_unless_a_sound_one_has_its_step():
    write("step1.pt", "step2.pt", "step3.pt")
    os.truncate("run/step2.pt", 50)
    assert names() == ["step1.pt", "step2.pt", "step3.pt"]
    shutil.copy("run/step1.pt", "run/step2_again.pt")
    assert names() == ["step1.pt", "step2_again.pt", "step3.pt"]


def test_a_missing_folder_is_named():
    with pytest.raises(CheckpointError, match="run: no such file or directory"):
        list_checkpoints("run")
