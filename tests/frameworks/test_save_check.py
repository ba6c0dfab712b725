"""After each save: is what learned what was written?"""

import copy
import itertools
import shutil
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from ckpt_callbacks import CheckpointError, ParamUpdateError
from tests.frameworks.runs import Net, adamw, each_framework, train
from tests.frameworks.saves import (
    EMPTY,
    INCOMPLETE,
    STALE,
    VERDICTS,
    Saves,
    Saving,
    loop,
    lora,
    save_empty_adapter,
    verdicts,
)


@pytest.mark.parametrize(
    ("framework", "save"),
    [
        *itertools.product(["torch", "lightning"], VERDICTS),
        *itertools.product(
            ["fabric", "accelerate", "transformers"],
            ["untrained", "no_head", "hollow", "renamed", "bf16", "averaged"],
        ),
    ],
)
def test_kinds_of_save(framework, save, warned):
    model = Saving(getattr(Saves, save))

    monitor = train(framework, model, {"fail_on": "never"}, steps=8, save_every=4)

    assert verdicts(monitor) == [VERDICTS[save]] * bool(VERDICTS[save])
    for finding in monitor.findings:
        names = {name.removeprefix("net.") for name in finding.names}
        assert names == ({"head.weight", "head.bias"} if "head" in save else set(model.start))
        assert finding.step == 4


@each_framework
def test_an_empty_save_stops_the_run_at_once(framework):
    model = Saving(Saves.nothing)
    model.overflows = {-1}  # makes it count its batches

    with pytest.raises(ParamUpdateError, match=r"(?s)step 4: checkpoint-incomplete.*no values"):
        train(framework, model, steps=16, save_every=4)

    assert model.batches <= 5


@each_framework
def test_weights_that_stop_being_saved_are_stale(framework, warned):
    first = []

    def keep_the_first(now, start):
        first.append(copy.deepcopy(now))
        return first[0]

    monitor = train(framework, Saving(keep_the_first), {"every_n_steps": 2}, steps=8, save_every=4)

    assert verdicts(monitor) == [STALE]
    assert monitor.findings[0].step == 8


@each_framework
@pytest.mark.parametrize("variant", ["lora", "dora", "modules_to_save"])
def test_healthy_adapters(framework, variant):
    settings = {"dora": {"use_dora": True}, "modules_to_save": {"modules_to_save": ["head"]}}

    monitor = train(framework, lora(**settings.get(variant, {})), save_every=2)

    assert (monitor.report.step, monitor.findings) == (6, [])


@pytest.mark.parametrize("at", [0, 4, 6])
@pytest.mark.parametrize("folder", ["saves", "saves/checkpoint-4", "saves/final/unet"])
def test_the_40_byte_adapter_in_a_plain_loop(at, folder):
    model = lora()

    with pytest.raises(ParamUpdateError, match=rf"(?s)checkpoint-incomplete.*{folder}"):
        loop(model, lambda step: save_empty_adapter(model, folder), at=[at])


def test_the_40_byte_adapter_is_not_excused_by_a_sound_file_beside_it():
    model = lora()

    def save(step):
        torch.save(model.state_dict(), "saves/full.pt")
        save_empty_adapter(model, "saves/adapter")

    with pytest.raises(ParamUpdateError, match="saves/adapter"):
        loop(model, save)


@pytest.mark.parametrize("trains_head", [False, True])
def test_an_adapter_alone_is_enough_unless_something_else_trains(trains_head, warned):
    model = lora(use_dora=True)
    model.add_adapter("other", peft.LoraConfig(target_modules=["body"]))
    model.base_model.model.head.requires_grad_(trains_head)

    monitor = loop(model, lambda step: model.save_pretrained(f"saves/step-{step}"), at=range(7))

    assert verdicts(monitor) == [INCOMPLETE] * trains_head


def test_an_untrained_adapter_copy(warned):
    model = lora()
    untrained = copy.deepcopy(model)

    monitor = loop(model, lambda step: untrained.save_pretrained("saves/adapter"))

    assert verdicts(monitor) == [STALE]
    assert len(monitor.findings[0].names) == 2


def test_saves_at_step_0_and_repeated_saves_are_quiet():
    model = Net()

    def save(step):
        torch.save(model.state_dict(), "saves/latest.pt")
        torch.save({"epoch": 0, "model": model.state_dict()}, f"saves/step-{step}.pt")
        torch.save(adamw(model).state_dict(), "saves/optimizer.pt")
        torch.save({"latents": torch.ones(3)}, f"saves/cache-{step}.pt")
        torch.save(torch.amp.GradScaler(enabled=False).state_dict(), "saves/scaler.pt")
        Path("saves/notes.txt").write_text("no checkpoint")

    monitor = loop(model, save, at=[0, 5, 9], steps=9)
    torch.save(model.state_dict(), "elsewhere.pt")
    monitor.check_save("elsewhere.pt")

    assert monitor.findings == []


def test_a_reference_model_and_a_copy_of_the_best_save_are_quiet():
    model, reference = Net(), Net()

    def save(step):
        if step == 3:
            torch.save({"model": model.state_dict(), "ref": reference.state_dict()}, "saves/3.pt")
        else:
            shutil.copy("saves/3.pt", "saves/best.pt")

    assert loop(model, save, at=[3, 9], steps=10, every_n_steps=4).findings == []


def test_a_copy_of_weights_loaded_after_the_monitor_was_made_is_stale(warned):
    model, loaded = Net(), Net(seed=1).state_dict()

    def load_then_save(step):
        torch.save(loaded, "saves/a.pt") if step else model.load_state_dict(loaded)

    assert verdicts(loop(model, load_then_save, at=[0, 4])) == [STALE]


def test_what_was_in_the_folder_before_the_run_is_not_judged():
    Path("saves").mkdir()
    torch.save({}, "saves/step-1.pt")

    assert loop(Net(), None, at=()).findings == []


class Pair(nn.Module):
    def __init__(self, second):
        super().__init__()
        self.first, self.second = Net(), second

    def forward(self, **batch):
        return {"loss": self.first(**batch)["loss"] + self.second(**batch)["loss"]}


@pytest.mark.parametrize("alike", [True, False], ids=["same-names", "other-names"])
@pytest.mark.parametrize("together", [True, False], ids=["one-file", "a-file-each"])
@pytest.mark.parametrize("stale", [False, True], ids=["healthy", "stale"])
def test_several_models(alike, together, stale, warned):
    pair = Pair(Net(seed=1) if alike else lora())
    models = {"generator": pair.first, "critic": pair.second}
    saved = models | ({"generator": copy.deepcopy(pair.first)} if stale else {})

    def save(step):
        states = {name: model.state_dict() for name, model in saved.items()}
        for name, state in {"both": states}.items() if together else states.items():
            torch.save(state, f"saves/{name}-step-{step}.pt")

    monitor = loop(pair, save, at=[2, 4, 6], models=models)

    assert verdicts(monitor) == [STALE] * stale
    assert all(name.startswith("generator.") for f in monitor.findings for name in f.names)


def test_one_model_in_two_files():
    model = Net()

    def save(step):
        for part in ("body", "norm", "head"):
            state = {n: t for n, t in model.state_dict().items() if n.startswith(part)}
            torch.save(state, f"saves/{part}-step-{step}.pt")

    assert loop(model, save, at=[2, 4]).findings == []


@pytest.mark.parametrize("stale", [False, True], ids=["healthy", "stale"])
def test_channels_last_weights(stale, warned):
    class Conv(nn.Conv2d):
        def forward(self, x, labels):
            return {"loss": super().forward(x.view(1, 8, 2, 2)).square().mean()}

    model = Conv(8, 8, 2, bias=False).to(memory_format=torch.channels_last)
    saved = copy.deepcopy(model) if stale else model

    monitor = loop(model, lambda step: torch.save(saved.state_dict(), "saves/a.pt"))

    assert verdicts(monitor) == [STALE] * stale


def test_check_save_takes_any_path_at_any_time():
    model = lora()
    monitor = loop(model, None, at=(), checkpoint_dir=None)

    model.save_pretrained("sound")
    monitor.check_save(Path("sound"))
    save_empty_adapter(model, "empty")
    with pytest.raises(ParamUpdateError, match="checkpoint-incomplete"):
        monitor.check_save("empty")
    with pytest.raises(CheckpointError, match="nowhere"):
        monitor.check_save("nowhere")
    safetensors.torch.save_model(model.merge_and_unload(), "merged.safetensors")
    monitor.check_save("merged.safetensors")
    assert verdicts(monitor) == [EMPTY]


def test_the_check_waits_for_the_device_once_whatever_the_number_of_tensors(monkeypatch):
    class Wide(Net):
        def __init__(self):
            super().__init__()
            self.drop = nn.Sequential(*(nn.LayerNorm(16) for _ in range(20)))

    class Reads(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            tensors = args[0] if isinstance(args[0], list) else args[:1]
            if any(
                t.untyped_storage().data_ptr() in weights for t in tensors if torch.is_tensor(t)
            ):
                operations.add(function.overloadpacket.__name__)
            return function(*args, **kwargs or {})

    model, operations, transfers = Wide(), set(), []
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    monitor = loop(model, None, at=(), checkpoint_dir=None)
    torch.save(model.state_dict(), "model.pt")
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: transfers.append(tensor) or tensor)

    with Reads():
        monitor.check_save("model.pt")

    assert operations == {"detach", "view", "slice", "cat"}  # none of which waits
    assert len(transfers) == 1
