import pytest
import torch
from safetensors.torch import save_file

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.steps import step_from_name
from tests.checkpoints.helpers import save, weights


@pytest.mark.parametrize(
    ("name", "step"),
    [
        ("epoch=3-step=400.ckpt", 400),
        ("epoch=3-step=400-v1.ckpt", 400),
        ("step=400-val_loss=0.33.ckpt", 400),
        ("step1500_origin_cam_4.ckpt", 1500),
        ("checkpoint-60", 60),
        ("checkpoint-60/unet/", 60),
        ("s3://bucket/run/checkpoint-60/unet/adapter_model.safetensors", 60),
        ("global_step100/mp_rank_00_model_states.pt", 100),
        ("iter_0001000/mp_rank_00/model_optim_rng.pt", 1000),
        ("iter_90000.pth", 90000),
        ("name-step00001000.safetensors", 1000),
        ("modelStep20k.pt", 20000),
        ("model_500_steps.pt", 500),
        ("lr3_step_7.pt", 7),
        ("step_0.pt", 0),
        ("checkpoint-60/step5.pt", 5),
        ("last-v1.ckpt", None),
        ("best-epoch=14-val_loss=0.33.ckpt", None),
        ("checkpoint_0", None),
        ("name-000003.safetensors", None),
        ("model-00001-of-00002.safetensors", None),
        ("checkpoint-2025-01-31.pt", None),
        ("checkpoint-0.93.pt", None),
        ("timestep50.pt", None),
        ("filter3.pt", None),
        ("llama_10k_steps/last.ckpt", None),
    ],
)
def test_steps_from_names(name, step):
    assert step_from_name(name) == step


@pytest.mark.parametrize(
    ("extra", "step"),
    [
        ({"global_step": 400, "step": 3}, 400),
        ({"step": torch.tensor(400)}, 400),
        ({"meta": {"iter": 400}}, 400),
        ({"epoch": 400}, 9),
        ({"step": True}, 9),
        ({"step": float("nan")}, 9),
        ({"step": -1}, 9),
    ],
)
def test_a_step_in_the_file_comes_before_its_name(extra, step):
    with open_checkpoint(save({"model": weights(), **extra}, "step9.pt")) as checkpoint:
        assert checkpoint.step == step


def test_a_step_in_safetensors_metadata():
    save_file(weights(), "lora.safetensors", metadata={"ss_steps": "250"})
    with open_checkpoint("lora.safetensors") as checkpoint:
        assert checkpoint.step == 250
