"""Which model is taken from a file or folder that holds more than weights."""

import argparse
import dataclasses
from collections import OrderedDict, namedtuple
from pathlib import Path

import pytest
import torch
from torch import nn

from ckpt_callbacks._checkpoints import open_checkpoint
from tests.checkpoints.helpers import (
    assert_same,
    load,
    refusal,
    save,
    save_distributed,
    save_legacy,
    save_sharded,
    values,
    weights,
)

MAIN, OTHER = weights(1.0), weights(2.0)
Pair = namedtuple("Pair", ["first", "second"])


@dataclasses.dataclass
class TrainState:
    net: dict
    step: int


class Subclass(torch.Tensor):
    pass


def adam_state():
    layer = nn.Linear(40, 40)
    optimizer = torch.optim.Adam(layer.parameters())
    layer(torch.ones(40)).sum().backward()
    optimizer.step()
    return optimizer.state_dict()


@pytest.mark.parametrize(
    ("content", "key"),
    [
        ({"anything": MAIN, "loss": torch.tensor(0.5)}, "anything"),
        ({"a": {"b": {"c": MAIN}}}, "a.b.c"),
        ({"x": MAIN, "y": adam_state(), "rng": torch.get_rng_state()}, "x"),
        ({"x": MAIN, "history": [torch.ones(99), torch.ones(99)]}, "x"),
        ({"state_dict": MAIN, "hyper_parameters": {"backbone": nn.Linear(9, 9)}}, "state_dict"),
        ({**MAIN, "epoch": 3, "optimizer": adam_state()}, None),
        ([MAIN, adam_state(), 3], "0"),
        (Pair(MAIN, 3), "0"),
        (TrainState(MAIN, 3), "net"),
        (argparse.Namespace(model=MAIN), "model"),
        ({name: nn.Parameter(tensor) for name, tensor in MAIN.items()}, None),
        ({name: tensor.as_subclass(Subclass) for name, tensor in MAIN.items()}, None),
    ],
)
def test_the_only_model_is_found_without_a_note(content, key):
    with open_checkpoint(save(content, "a.pt")) as checkpoint:
        assert_same(values(checkpoint), MAIN)
        assert (checkpoint.key, checkpoint.other_keys, checkpoint.notes) == (key, [], [])


@pytest.mark.parametrize(
    ("main", "other"),
    [
        ("model", "ema"),
        ("state_dict", "state_dict_ema"),
        ("state_dict", "current_model_state"),
        ("generator", "discriminator"),
        ("netG", "netD"),
        ("G", "G_ema"),
        ("student", "teacher"),
    ],
)
def test_one_of_several_models_is_chosen_and_the_key_chooses_another(main, other):
    save({other: OTHER, main: MAIN}, "a.pt")
    with open_checkpoint("a.pt") as checkpoint:
        assert_same(values(checkpoint), MAIN)
        assert (checkpoint.key, checkpoint.other_keys) == (main, [other])
        assert all(word in checkpoint.notes[0] for word in (repr(main), repr(other), "--key"))
    with open_checkpoint("a.pt", key=other) as checkpoint:
        assert_same(values(checkpoint), OTHER)
        assert checkpoint.notes == []


def test_keys_reach_all_models_a_submodule_and_the_optimizer():
    save({"model": MAIN, "ema": OTHER, "optimizer": adam_state()}, "a.pt")
    assert set(load("a.pt", key="*")) == {f"{k}.{name}" for k in ("model", "ema") for name in MAIN}
    for key in ("fc", "model.fc"):
        assert torch.equal(load("a.pt", key=key)["bias"], MAIN["fc.bias"])
    assert "state.0.exp_avg" in load("a.pt", key="optimizer")
    assert "'emma'; choose from 'model', 'ema'" in refusal("a.pt", key="emma")


def test_nested_dicts_of_layers_are_one_model():
    layer = {"kernel": torch.ones(2, 2), "bias": torch.ones(2)}
    found = load(save({"params": {"dense_0": layer, "dense_1": layer}}, "a.pt"))
    assert list(found) == ["dense_0.kernel", "dense_0.bias", "dense_1.kernel", "dense_1.bias"]


def test_a_bare_tensor_and_a_list_of_tensors():
    assert list(load(save(torch.ones(2), "a.pt"))) == ["tensor"]
    assert list(load(save([torch.ones(2), torch.ones(3)], "a.pt"))) == ["0", "1"]


@pytest.mark.parametrize("protocol", [2, 4])
@pytest.mark.parametrize("saver", [torch.save, save_legacy])
def test_a_pickled_module_gives_its_state_dict(saver, protocol):
    shared = nn.Linear(3, 3)
    model = nn.Sequential(OrderedDict(a=shared, norm=nn.BatchNorm1d(3), b=shared, rnn=nn.GRU(3, 2)))
    model.register_buffer("cache", torch.ones(2), persistent=False)
    model.plain_attribute = torch.ones(5)
    saver(model, "a.pt", pickle_protocol=protocol)
    assert_same(load("a.pt"), model.state_dict())


def test_tensors_that_cannot_be_read_are_named():
    odd = {"sparse.w": torch.eye(2).to_sparse(), "meta.w": torch.empty(2, device="meta")}
    with open_checkpoint(save({**MAIN, **odd}, "a.pt")) as checkpoint:
        assert_same(values(checkpoint), MAIN)
        assert "(sparse): 'sparse.w'" in checkpoint.notes[0]
        assert "meta device" in checkpoint.notes[1]
    assert "none of its tensors can be read" in refusal(save(odd, "b.pt"))


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (adam_state(), "optimizer state"),
        ({"optimizer": adam_state(), "epoch": 1}, "optimizer state"),
        ({"python": (1, 2), "cpu": torch.get_rng_state()}, "training state"),
        ({"last_epoch": 3}, "no tensors"),
    ],
)
def test_training_state_is_refused(content, cause):
    assert cause in refusal(save(content, "a.pt"), allow_empty=True)


@pytest.mark.parametrize("content", [{}, {"state_dict": OrderedDict()}, {"w": torch.empty(0)}])
def test_an_empty_model_is_refused_unless_allowed(content):
    refusal(save(content, "a.pt"))
    assert sum(tensor.numel() for tensor in load("a.pt", allow_empty=True).values()) == 0


@pytest.mark.parametrize(
    ("main", "other", "keys"),
    [
        ("model.safetensors", "model_1.safetensors", ["model", "model_1"]),
        ("pytorch_model.bin", "pytorch_model_1.bin", ["pytorch_model", "pytorch_model_1"]),
        ("unet/adapter_model.safetensors", "text/adapter_model.safetensors", ["unet", "text"]),
        ("unet/model.safetensors", "unet_ema/model.safetensors", ["unet", "unet_ema"]),
        ("adapter_model.bin", "second/adapter_model.bin", ["adapter_model", "second"]),
        ("G.pth", "D.pth", ["G", "D"]),
    ],
)
def test_one_of_several_models_in_a_folder(main, other, keys):
    save(MAIN, f"save/{main}")
    save(OTHER, f"save/{other}")
    save(adam_state(), "save/optimizer.bin")
    with open_checkpoint("save") as checkpoint:
        assert_same(values(checkpoint), MAIN)
        assert [checkpoint.key, *checkpoint.other_keys] == keys
        assert repr(keys[1]) in checkpoint.notes[0]
    assert_same(load("save", key=keys[0]), MAIN)
    assert_same(load("save", key=keys[1]), OTHER)
    assert_same(load("save", key=other), OTHER)
    assert len(load("save", key="*")) == 4
    assert f"choose from {keys[0]!r}, {keys[1]!r}" in refusal("save", key="nope")


def test_a_key_reaches_into_a_file_in_a_folder():
    save({"model": MAIN, "ema": OTHER}, "save/unet/weights.pt")
    save(weights(3.0), "save/vae/weights.pt")
    with open_checkpoint("save") as checkpoint:
        assert (checkpoint.key, checkpoint.other_keys) == ("unet/model", ["unet/ema", "vae"])
    assert_same(load("save", key="unet/ema"), OTHER)


def test_a_second_format_is_not_a_second_model():
    save_sharded(MAIN, "save")
    save(OTHER, "save/pytorch_model.bin")
    with open_checkpoint("save") as checkpoint:
        assert_same(values(checkpoint), MAIN)
        assert checkpoint.notes == []


def test_shards_open_by_their_index_or_without_one():
    index = save_sharded(MAIN, "save")
    assert_same(load(index), MAIN)
    index.unlink()
    assert_same(load("save"), MAIN)
    with open_checkpoint("save/model-00001-of-00002.safetensors") as checkpoint:
        assert "one shard of 2" in checkpoint.notes[0]
    Path("save/model-00002-of-00002.safetensors").unlink()
    assert "00002-of-00002.safetensors: this shard is missing" in refusal("save")


def test_a_distributed_checkpoint_in_a_subfolder_needs_its_metadata():
    save_distributed({"model": MAIN}, "save/pytorch_model_fsdp_0")
    save_distributed({"optimizer": {"lr": torch.ones(1)}}, "save/optimizer_0")
    assert_same(load("save"), MAIN)
    Path("save/pytorch_model_fsdp_0/.metadata").unlink()
    assert "still being written" in refusal("save")


def test_a_run_is_not_mistaken_for_one_checkpoint():
    save(MAIN, "run/checkpoint-1/model.safetensors")
    assert_same(load("run"), MAIN)
    save(OTHER, "run/checkpoint-2/model.safetensors")
    assert "several checkpoints" in refusal("run")
    assert_same(load(save(weights(5.0), "run/model.safetensors").parent), weights(5.0))
