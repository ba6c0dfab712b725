import gc
import json
import pickle
import weakref
from pathlib import Path

import pytest
import torch
from accelerate import Accelerator
from accelerate.tracking import GeneralTracker

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks.accelerate import ParamUpdateMonitor
from tests.events import scalars, texts
from tests.frameworks.runs import Net, adamw, loader, rules, steps_of


class Loop:
    def __init__(self, seed=0, accelerator=None, **settings):
        self.accelerator = accelerator or Accelerator(cpu=True, **settings)
        model = Net(seed=seed)
        self.model, self.optimizer = self.accelerator.prepare(model, adamw(model))
        self.monitor = None

    def watch(self, **options):
        self.monitor = ParamUpdateMonitor(
            self.accelerator, self.model, self.optimizer, **{"device_check": False} | options
        )
        return self.monitor

    def train(self, batches, label=lambda index: None):
        for index, batch in enumerate(loader(batches)):
            with self.accelerator.accumulate(self.model):
                self.accelerator.backward(self.model(**batch)["loss"])
                self.optimizer.step()
                self.optimizer.zero_grad()
            if self.monitor is not None:
                self.monitor.step(label(index))


class ListTracker(GeneralTracker):
    name, requires_logging_directory, tracker = "list", False, None

    def __init__(self):
        super().__init__()
        self.rows = []

    def store_init_configuration(self, values):
        pass

    def log(self, values, step=None):
        self.rows.append((step, values))


@pytest.mark.parametrize("collect", [list, dict], ids=["lists", "dicts"])
@pytest.mark.parametrize("forgets_critic", [False, True], ids=["healthy", "critic-left-out"])
def test_several_models_and_optimizers(collect, forgets_critic):
    accelerator, nets = Accelerator(cpu=True), [Net(), Net(seed=1)]
    held = [nets[0], nets[1].body if forgets_critic else nets[1]]
    *models, first, second = accelerator.prepare(*nets, *map(adamw, held))
    given = [models, [first, second]]
    if collect is dict:
        given = [dict(zip(["generator", "critic"], values, strict=True)) for values in given]
    monitor = ParamUpdateMonitor(accelerator, *given, device_check=False, fail_on="never")

    def train():
        with monitor:
            for batch in loader(5):
                for model, optimizer in zip(models, (first, second), strict=True):
                    accelerator.backward(model(**batch)["loss"])
                    optimizer.step()
                    optimizer.zero_grad()
                monitor.step()
                accelerator.save_state("state")

    critic = "critic" if collect is dict else "1"
    if forgets_critic:
        with pytest.warns(ParamUpdateWarning, match="not-in-optimizer"):
            train()
        assert f"{critic}.head.weight" in monitor.findings[0].names
    else:
        train()
    assert (monitor.report.step, len(monitor.findings)) == (5, forgets_critic)
    assert monitor.report.tensors[f"{critic}.body.weight"].changed


def test_other_trackers_get_the_scalars_at_the_users_steps(event_folders):
    tracker = ListTracker()
    loop = Loop(log_with=[tracker], project_dir="project")
    loop.accelerator.init_trackers("run")

    with loop.watch(every_n_steps=2):
        loop.train(4, label=lambda index: 100 + 10 * index)

    assert [(step, row["update_rate/all"]) for step, row in tracker.rows] == [(110, 1), (130, 1)]
    [folder] = event_folders()
    assert folder.startswith("project/runs/")
    assert steps_of(scalars(folder)["update_rate/all"]) == [110, 130]


@pytest.mark.parametrize("started", [True, False], ids=["started-later", "never-started"])
def test_a_tensorboard_tracker_that_is_not_there_yet(started, event_folders, capsys):
    loop = Loop(log_with="tensorboard", project_dir="project")

    with loop.watch(device_check=True):
        if started:
            loop.accelerator.init_trackers("run")
        loop.train(3)

    [folder] = event_folders()
    assert folder.startswith("project/runs/") != started
    assert scalars(folder)["update_rate/all"] == [(3, 1)]
    assert "device" in texts(folder)
    assert "tensorboard --logdir project\n" in capsys.readouterr().out


def test_closing_after_end_training_still_logs_the_last_point():
    loop = Loop(log_with="tensorboard", project_dir="project")
    loop.accelerator.init_trackers("run")

    with loop.watch():
        loop.train(3)
        loop.accelerator.end_training()

    assert scalars("project")["update_rate/all"] == [(3, 1)]


@pytest.mark.parametrize("saved_with", [True, False], ids=["saved-with", "saved-without"])
@pytest.mark.parametrize("loaded_with", [True, False], ids=["loaded-with", "loaded-without"])
def test_state_loads_with_and_without_the_monitor(saved_with, loaded_with):
    first = Loop()
    if saved_with:
        first.watch()
    first.train(5)
    if saved_with:
        first.monitor.close()
    first.accelerator.save_state("state")
    second = Loop(seed=1)
    if loaded_with:
        second.watch()

    second.accelerator.load_state("state")

    assert torch.equal(second.model.head.weight, first.model.head.weight)
    second.train(2)
    if loaded_with:
        second.monitor.close()
        assert second.monitor.report.step == (7 if saved_with else 2)
        assert second.monitor.report.summary.max_delta < 0.05  # loading was no update
        assert rules(second.monitor) == []


def test_rolling_back_in_the_middle_of_a_run():
    loop = Loop()
    with loop.watch(every_n_steps=2, patience_steps=3) as monitor:
        loop.train(4)
        loop.accelerator.save_state("state")
        loop.train(30)
        loop.accelerator.load_state("state")
        loop.train(2)
        loop.accelerator.save_state("state")

    assert (monitor.report.step_before, monitor.report.step, rules(monitor)) == (4, 6, [])
    assert monitor.report.summary.max_delta < 0.05


@pytest.mark.parametrize("content", ["{not json", json.dumps({"version": 99}), "[]"])
def test_a_state_file_that_cannot_be_read_does_not_stop_a_resume(content):
    loop = Loop()
    with loop.watch() as monitor:
        loop.accelerator.save_state("state")
        Path("state/param_update_monitor.json").write_text(content)

        with pytest.warns(ParamUpdateWarning, match="starts afresh"):
            loop.accelerator.load_state("state")
        loop.train(2)

    assert monitor.report.step == 2


def test_an_optimizer_that_never_steps_is_found_although_the_loop_accumulates():
    loop = Loop(gradient_accumulation_steps=2)
    loop.optimizer.step = lambda: None

    with pytest.raises(ParamUpdateError, match="never-stepped"), loop.watch():
        loop.train(60)


def test_the_accelerator_keeps_no_finished_run_alive_and_stays_picklable():
    loop = Loop()
    accelerator, model = loop.accelerator, weakref.ref(loop.model)
    with loop.watch():
        loop.train(2)
        pickle.loads(pickle.dumps(accelerator)).save_model(Net(), "copy")

    del loop
    accelerator.free_memory()
    gc.collect()

    assert model() is None


def test_a_second_run_on_one_accelerator_has_its_own_state():
    first = Loop()
    with first.watch():
        first.train(5)
    first.accelerator.free_memory()
    second = Loop(accelerator=first.accelerator)

    with second.watch():
        second.accelerator.save_state("state")
        second.train(1)

    assert json.loads(Path("state/param_update_monitor.json").read_text())["step"] == 0
    assert rules(first.monitor) == rules(second.monitor) == []
