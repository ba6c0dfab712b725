"""DeepSpeed's layouts, imitated, since the real engine takes minutes to compile."""

from pathlib import Path

import pytest
import torch

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.series.folder import Arrivals, list_checkpoints
from tests.checkpoints.helpers import assert_same, load, refusal, save, values, weights


def save_stage_2(state, folder, step):
    content = {"module": state, "frozen_param_fragments": state, "global_steps": step}
    save(content, f"{folder}/mp_rank_00_model_states.pt")
    save({"flat": torch.ones(9)}, f"{folder}/bf16_zero_pp_rank_0_mp_rank_00_optim_states.pt")


def share(tensor, rank, ranks):
    padded = torch.nn.functional.pad(tensor.flatten(), (0, -tensor.numel() % ranks))
    return padded.chunk(ranks)[rank].clone()


def save_stage_3(trained, frozen, folder, ranks, prefix):
    for rank in range(ranks):
        model = {
            "module": {"count": torch.tensor(4)} | dict.fromkeys(trained | frozen, torch.empty(0)),
            "param_shapes": [{name: tensor.shape} for name, tensor in trained.items()],
            "frozen_param_shapes": {name: tensor.shape for name, tensor in frozen.items()},
            "frozen_param_fragments": {name: share(t, rank, ranks) for name, t in frozen.items()},
            "shared_params": {"head.weight": "fc.weight"},
            "global_steps": 7,
        }
        flat = torch.cat([share(tensor, rank, ranks) for tensor in trained.values()])
        optimizer = {"partition_count": ranks, "fp32_flat_groups": list(flat.split(2))}
        stem = f"zero_pp_rank_{rank}_mp_rank_00"
        save(model, f"{folder}/{stem}_model_states.pt")
        save({"optimizer_state_dict": optimizer}, f"{folder}/{prefix}{stem}_optim_states.pt")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_latest_chooses_the_save(encoding):
    for step in (10, 20, 30):
        save_stage_2(weights(float(step)), f"run/global_step{step}", step)
    Path("run/latest").write_text("global_step20\r\n", encoding=encoding)
    with open_checkpoint("run") as checkpoint:
        assert_same(values(checkpoint), weights(20.0))
        assert (checkpoint.step, checkpoint.notes) == (20, [])
    assert [saved.step for saved in list_checkpoints("run")] == [10, 20, 30]
    Path("run/latest").write_text("global_step40")
    assert "names 'global_step40', but that checkpoint is missing" in refusal("run")


def test_a_save_arrives_once_latest_names_it():
    arrivals = Arrivals("run")
    save_stage_2(weights(), "run/global_step10", 10)
    assert arrivals.poll() == []
    Path("run/latest").write_text("global_step10")
    with arrivals.poll()[0] as checkpoint:
        assert checkpoint.step == 10


@pytest.mark.parametrize(("ranks", "prefix"), [(1, ""), (2, "bf16_"), (5, "")])
def test_stage_3_partitions_are_put_together(ranks, prefix):
    trained, frozen = weights(1.0), {"base.weight": torch.arange(7.0).bfloat16()}
    save_stage_3(trained, frozen, "save", ranks, prefix)
    extras = {"count": torch.tensor(4), "head.weight": trained["fc.weight"]}
    with open_checkpoint("save") as checkpoint:
        assert_same(values(checkpoint), trained | frozen | extras)
        assert checkpoint.tensors["fc.weight"].read(5, 11).tolist() == [6, 7, 8, 9, 10, 11]
        assert checkpoint.step == 7
    Path(f"save/{prefix}zero_pp_rank_{ranks - 1}_mp_rank_00_optim_states.pt").unlink()
    assert "optim_states.pt: this shard is missing" in refusal("save")


def test_pipeline_layers_are_one_model():
    save({"module": None, "global_steps": 3}, "save/mp_rank_00_model_states.pt")
    for layer in (0, 2):
        save({"weight": torch.full((2,), layer)}, f"save/layer_0{layer}-model_00-model_states.pt")
    assert_same(load("save"), {"0.weight": torch.tensor([0, 0]), "2.weight": torch.tensor([2, 2])})
