"""``source="checkpoints"``."""

import copy
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import AsyncCheckpointIO

from ckpt_callbacks import ParamUpdateError, ParamUpdateMonitor, ParamUpdateWarning, compare
from ckpt_callbacks import accelerate as for_accelerate
from tests.events import scalars, texts
from tests.frameworks.lightning_modules import Gan
from tests.frameworks.runs import (
    Lit,
    Net,
    adamw,
    each_framework,
    lightning_trainer,
    loader,
    rules,
    steps_of,
    train,
)
from tests.frameworks.saves import Saves, Saving, loop, lora

FILES = {"source": "checkpoints", "every_n_steps": 2, "device_check": False}


@each_framework
@pytest.mark.parametrize("accumulate", [1, 2])
def test_each_save_is_diffed_against_the_one_before(framework, accumulate):
    states = []

    def record(now, start):
        states.append(copy.deepcopy(now))
        return now

    settings = {"steps": 8, "save_every": 2, "accumulate": accumulate, "tensorboard": True}
    monitor = train(framework, Saving(record), FILES, **settings)

    curves = scalars("logs")
    loss = steps_of(curves.get("loss") or curves["train/loss"])
    for tag in ("update_rate/all", "max_delta/head", "relative_update/norm"):
        assert steps_of(curves[tag]) == loss[3::2]
    heads = {state["head.weight"].sum().item(): state["head.weight"] for state in states}
    before, after = list(heads.values())[-2:]
    [figures] = [t for name, t in monitor.report.tensors.items() if name.endswith("head.weight")]
    assert figures.max_delta == pytest.approx((after.double() - before).abs().max().item())
    assert (monitor.report.step_before, monitor.report.step, monitor.findings) == (6, 8, [])


@each_framework
def test_saves_closer_than_every_n_steps_are_passed_over(framework):
    monitor = train(framework, options=FILES | {"every_n_steps": 3}, steps=10, save_every=2)

    assert len(scalars("runs")["update_rate/all"]) == 2
    assert (monitor.report.step_before, monitor.report.step) == (6, 10)


@each_framework
@pytest.mark.parametrize(
    ("save", "rule", "step"),
    [("untrained", "nothing-updated", 4), ("nothing", "checkpoint-incomplete", 2)],
)
def test_the_checkpoint_rules_stop_the_run(framework, save, rule, step):
    with pytest.raises(ParamUpdateError, match=f"step {step}: {rule}"):
        train(framework, Saving(getattr(Saves, save)), FILES, steps=8, save_every=2)

    assert rule in texts("runs")["findings"][-1]


@each_framework
def test_declarations_apply_to_the_files(framework, monkeypatch, tmp_path_factory):
    def frozen_head():
        model = Net()
        model.head.requires_grad_(False)
        return model

    options = FILES | {"expect_frozen": "head", "expect_update": "body"}
    assert train(framework, frozen_head(), options, save_every=2).findings == []
    monkeypatch.chdir(tmp_path_factory.mktemp("second"))
    with pytest.raises(ParamUpdateError, match="expected-update"):
        train(framework, frozen_head(), FILES | {"expect_update": "head"}, save_every=2)


@each_framework
def test_a_run_with_one_save_says_that_it_compared_nothing(framework):
    with pytest.warns(ParamUpdateWarning, match="compared nothing"):
        monitor = train(framework, options=FILES, steps=4, save_every=4)

    assert monitor.report is None


def test_no_copy_of_the_weights_is_kept():
    model = Net()

    monitor = loop(
        model, lambda step: torch.save(model.state_dict(), f"saves/{step}.pt"), at=[2, 4], **FILES
    )

    assert monitor._monitor._weights is None
    assert monitor.report.summary == compare("saves/2.pt", "saves/4.pt").summary


def test_folders_with_no_step_in_their_names():
    model = lora()

    def save(step):
        model.save_pretrained(f"saves/{'abcdefg'[step]}")

    monitor = loop(model, save, at=[0, 2, 4, 6], **FILES)

    assert scalars("runs")["update_rate/lora_b"] == [(2, 1), (4, 1), (6, 1)]
    assert monitor.findings == []


def test_a_file_that_is_replaced_and_one_that_is_overwritten():
    model = Net()

    def replace(step):
        torch.save(model.state_dict(), "next.pt")
        Path("next.pt").replace("saves/last.pt")

    assert loop(model, replace, at=[2, 4, 6], **FILES).report.step == 6
    with pytest.warns(ParamUpdateWarning) as caught:
        loop(model, lambda _: torch.save(model.state_dict(), "saves/x.pt"), at=[2, 4, 6], **FILES)
    skipped, nothing = (str(warning.message) for warning in caught)
    assert "x.pt" in skipped
    assert "overwrite" in nothing


def test_a_damaged_save_is_skipped_and_a_half_written_one_awaited():
    model = Net()

    def save(step):
        path = Path(f"saves/step-{step - (step == 7)}.pt")
        torch.save(model.state_dict(), path)
        if step in (4, 6):
            path.write_bytes(path.read_bytes()[:300])

    with pytest.warns(ParamUpdateWarning, match="skips a checkpoint.*step-4") as caught:
        loop(model, save, at=[2, 4, 6, 7, 8], steps=8, **FILES)

    assert len(caught) == 1
    assert steps_of(scalars("runs")["update_rate/all"]) == [6, 8]


def test_a_pattern_that_fits_the_model_but_not_the_files():
    model = lora()

    with pytest.warns(ParamUpdateWarning, match="Not checked.*expect_frozen"):
        loop(
            model,
            lambda step: model.save_pretrained(f"saves/step-{step}"),
            at=[2, 4],
            expect_frozen="head",
            **FILES,
        )


def test_a_schedule_that_holds_the_rate_at_zero_never_stops_the_run():
    def optimizer(net):
        optimizer = adamw(net)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, lambda epoch: epoch)]

    with pytest.warns(ParamUpdateWarning, match="nothing-updated"):
        train("lightning", options=FILES, optimizer=optimizer, save_every=2)


@pytest.mark.parametrize("save_last", [True, "link"])
@pytest.mark.parametrize("filename", [None, "best"], ids=["numbered", "one-name"])
def test_lightning_deletes_the_earlier_file_and_repeats_it_as_last(save_last, filename):
    saver = callbacks.ModelCheckpoint(
        "saves", filename, every_n_train_steps=2, save_top_k=1, save_last=save_last
    )
    monitor = ParamUpdateMonitor(**FILES | {"every_n_steps": 1})

    lightning_trainer(monitor, saver, max_steps=8).fit(Lit(), loader())

    assert len(list(Path("saves").iterdir())) == 2
    assert scalars("runs")["update_rate/all"] == [(3, 1), (5, 1), (7, 1)]


def test_lightning_saving_to_a_url(tmp_path):
    folder = f"memory://{tmp_path.name}"
    saver = callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_top_k=-1)

    lightning_trainer(ParamUpdateMonitor(**FILES, checkpoint_dir=folder), saver).fit(
        Lit(), loader()
    )

    assert scalars("runs")["update_rate/all"] == [(3, 1), (5, 1)]


def test_lightnings_default_checkpoints_beside_a_live_monitor():
    files, live = ParamUpdateMonitor(**FILES, log_dir="files"), ParamUpdateMonitor(every_n_steps=4)
    settings = {"max_steps": -1, "max_epochs": 3, "enable_checkpointing": True}

    lightning_trainer(files, live, **settings).fit(Lit(), loader(4))

    assert scalars("files")["max_delta/all"] == scalars("runs")["max_delta/all"][1:]
    assert rules(files) == rules(live) == []


def test_lightning_with_two_optimizers_and_asynchronous_saves():
    monitor, saver = ParamUpdateMonitor(**FILES), callbacks.ModelCheckpoint("s", save_top_k=-1)
    settings = {"logger": TensorBoardLogger("logs"), "plugins": [AsyncCheckpointIO()]}

    lightning_trainer(monitor, saver, max_steps=-1, max_epochs=3, **settings).fit(Gan(), loader(3))

    curves = scalars("logs")
    assert steps_of(curves["update_rate/all"]) == steps_of(curves["loss"])[5::3]
    assert (monitor.report.step_before, monitor.report.step) == (6, 9)


@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
def test_lightning_with_an_average_that_has_not_started():
    monitor = ParamUpdateMonitor(**FILES)
    averaging = callbacks.EMAWeightAveraging(update_starting_at_step=100)
    saver = callbacks.ModelCheckpoint("saves", every_n_train_steps=2)

    lightning_trainer(monitor, averaging, saver).fit(Lit(), loader())

    assert (monitor.report.summary.update_rate, monitor.findings) == (1, [])


def test_checkpoint_dir_chooses_among_the_saves():
    model, accelerator = lora(), Accelerator(cpu=True)
    model, optimizer = accelerator.prepare(model, adamw(model))
    options = FILES | {"checkpoint_dir": "adapters"}

    with for_accelerate.ParamUpdateMonitor(accelerator, model, optimizer, **options) as monitor:
        for step, batch in enumerate(loader(4), 1):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
            accelerator.save_state(f"states/{step}")
            model.save_pretrained(f"adapters/checkpoint-{step}")

    assert (monitor.report.step, list(monitor.report.categories)) == (3, ["lora_a", "lora_b"])


def test_accelerate_names_and_deletes_its_own_saves_of_several_models():
    project = ProjectConfiguration("project", automatic_checkpoint_naming=True, total_limit=1)
    accelerator, nets = Accelerator(cpu=True, project_config=project), [Net(), Net(seed=1)]
    *models, optimizer = accelerator.prepare(*nets, adamw(torch.nn.ModuleList(nets)))

    with for_accelerate.ParamUpdateMonitor(accelerator, models, optimizer, **FILES) as monitor:
        for step, batch in enumerate(loader(6), 1):
            accelerator.backward(sum(model(**batch)["loss"] for model in models))
            optimizer.step()
            optimizer.zero_grad()
            monitor.step(10 * step)
            if step % 2 == 0:
                accelerator.save_state()

    assert scalars("project/runs")["update_rate/all"] == [(40, 1), (60, 1)]
    assert (monitor.report.summary.tensors, monitor.findings) == (12, [])
