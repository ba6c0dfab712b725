"""The weights of a TorchScript file, as torch would name them."""

import zipfile
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.series.folder import Arrivals, list_checkpoints
from tests.checkpoints.helpers import assert_same, load, refusal, repack, save, save_scripted


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4, bias=False))
        self.heads = nn.ModuleDict({"left-arm": nn.Linear(4, 4), "right": nn.Linear(4, 4)})
        self.heads["right"].weight = self.body[0].weight
        self.memory = nn.LSTM(4, 4)  # which keeps its weights in a list too
        self.scale = nn.Parameter(torch.ones(4))
        self.register_buffer("mean", torch.zeros(4))
        self.plain = torch.ones(4)

    def forward(self, x):
        x = self.memory(self.body(x * self.scale + self.mean + self.plain))[0]
        return self.heads["left-arm"](x) + self.heads["right"](x)


def frozen(module, **options):
    return torch.jit.freeze(torch.jit.script(module.eval()), **options)


@pytest.mark.parametrize(
    "export", [torch.jit.script, partial(torch.jit.trace, example_inputs=torch.ones(2, 4))]
)
def test_names_and_values_are_those_of_the_state_dict(export):
    model = Policy().eval()
    expected = save_scripted(model, "a.pt", export)
    assert list(load("a.pt")) == list(expected)
    assert_same(load("a.pt"), model.state_dict())


def test_its_code_does_not_run():
    save_scripted(model := nn.Linear(2, 2), "a.pt")
    with zipfile.ZipFile("a.pt") as archive:
        [name] = (name for name in archive.namelist() if name.endswith(".py"))
        code = archive.read(name) + b"\nimport os\nos.mkdir('marker')\n"
    repack("a.pt", {Path(name).name: code})
    assert_same(load("a.pt"), model.state_dict())
    assert not Path("marker").exists()


def test_frozen_weights_are_never_left_out_silently():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    save_scripted(model, "a.pt", frozen)
    assert "before torch.jit.freeze" in refusal("a.pt")
    save_scripted(model, "a.pt", partial(frozen, preserved_attrs=["0.weight"]))
    with open_checkpoint("a.pt") as checkpoint:
        assert list(checkpoint.tensors) == ["0.weight"]
        assert "frozen into a TorchScript constant" in checkpoint.notes[0]


def test_exports_count_only_where_there_is_nothing_else():
    Path("run").mkdir()
    for step in (1, 2):
        save_scripted(nn.Linear(2, 2), f"run/policy_step{step}.pt")
    assert [saved.step for saved in list_checkpoints("run")] == [1, 2]
    for step in (2, 3):
        save(nn.Linear(2, 2).state_dict(), f"run/step{step}.pt")
    assert [saved.name for saved in list_checkpoints("run")] == ["step2.pt", "step3.pt"]
    assert [checkpoint.step for checkpoint in Arrivals("run").poll(final=True)] == [2, 3]
    save(state := nn.Linear(3, 3).state_dict(), "save/weights.pt")
    save_scripted(nn.Linear(2, 2), "save/model.pt")
    assert_same(load("save"), state)
