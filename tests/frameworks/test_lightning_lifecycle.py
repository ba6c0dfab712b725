"""Around a Lightning fit: resuming, logging, pickling and configuration."""

import copy
import csv
import pickle
import sys
from pathlib import Path

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger, Logger, TensorBoardLogger

from ckpt_callbacks import ParamUpdateError, ParamUpdateMonitor, ParamUpdateWarning
from tests.events import scalars, texts
from tests.frameworks.lightning_modules import Gan, Tunable, monitored
from tests.frameworks.runs import (
    QUIET,
    Lit,
    Net,
    lightning_trainer,
    loader,
    rules,
    steps_of,
    without_head,
)


@pytest.mark.parametrize("saved_with", [True, False], ids=["saved-with", "saved-without"])
@pytest.mark.parametrize("resumed_with", [True, False], ids=["resumed-with", "resumed-without"])
@pytest.mark.parametrize("every_n_train_steps", [5, None], ids=["mid-batch", "epoch-end"])
def test_resuming(saved_with, resumed_with, every_n_train_steps):
    saver = callbacks.ModelCheckpoint("saves", "five", every_n_train_steps=every_n_train_steps)
    first = [monitored()] if saved_with else []
    lightning_trainer(*first, saver, max_steps=5).fit(Lit(), loader(5))
    torch.load("saves/five.ckpt", weights_only=True)
    monitor = monitored(every_n_steps=4)
    trainer = lightning_trainer(
        *[monitor] if resumed_with else [], max_steps=12, logger=TensorBoardLogger("logs")
    )

    trainer.fit(Lit(Net(seed=5)), loader(5), ckpt_path="saves/five.ckpt")

    assert trainer.global_step == 12
    if resumed_with:
        curves = scalars("logs")
        assert steps_of(curves["max_delta/all"]) == steps_of(curves["loss"])[2::4]
        assert curves["max_delta/all"][0][1] < 0.05  # loading the weights was no update
        assert (monitor.report.step_before, monitor.report.step, rules(monitor)) == (8, 12, [])


def test_a_resumed_gan_carries_on_counting_batches():
    saver = callbacks.ModelCheckpoint("saves", "gan", every_n_train_steps=6)
    lightning_trainer(monitored(), saver, max_steps=6).fit(Gan(), loader(3))
    monitor = monitored()

    lightning_trainer(monitor, max_steps=10).fit(Gan(), loader(3), ckpt_path="saves/gan.ckpt")

    assert (monitor.report.step_before, monitor.report.step) == (3, 5)


def test_a_warning_is_not_repeated_after_a_resume():
    def fit(steps, **resume):
        monitor = monitored(severity={"not-in-optimizer": "warning"})
        trainer = lightning_trainer(monitor, callbacks.ModelCheckpoint("s", "a"), max_steps=steps)
        trainer.fit(Lit(optimizer=without_head), loader(6), **resume)
        return monitor

    with pytest.warns(ParamUpdateWarning, match="not-in-optimizer"):
        first = fit(6)

    assert fit(12, ckpt_path="s/a.ckpt").findings == first.findings


def test_a_second_fit_carries_on_and_a_new_trainer_starts_afresh():
    monitor, module = monitored(), Lit()
    trainer = lightning_trainer(monitor, max_steps=-1, max_epochs=1)
    trainer.fit(module, loader(4))

    trainer.fit_loop.max_epochs = 2
    module.net.norm.requires_grad_(False)
    trainer.fit(module, loader(4))
    assert (monitor.report.step_before, monitor.report.step) == (4, 8)
    assert (monitor.report.summary.tensors, rules(monitor)) == (4, [])

    with pytest.raises(ParamUpdateError, match=r"step [1-3]: not-in-optimizer"):
        lightning_trainer(monitor).fit(Lit(optimizer=without_head), loader())
    lightning_trainer(monitor).fit(Lit(), loader())
    assert (monitor.report.step, rules(monitor)) == (6, [])


def test_evaluation_starts_no_monitor(capsys):
    class Validated(Lit):
        def validation_step(self, batch, index):
            self.log("val", self.net(**batch)["loss"])

    monitor, module = monitored(every_n_steps=2), Validated()
    trainer = lightning_trainer(monitor, val_check_interval=2)
    trainer.validate(module, loader(2), verbose=False)
    assert (monitor.report, capsys.readouterr().out) == (None, "")

    trainer.fit(module, loader(), loader(2))
    trainer.validate(module, loader(2), verbose=False)
    assert (monitor.report.step, rules(monitor)) == (6, [])


class ListLogger(Logger):
    name, version = "list", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, metrics))

    def log_hyperparams(self, params):
        pass


@pytest.mark.parametrize("with_tensorboard", [True, False])
def test_every_logger_gets_the_scalars(with_tensorboard, event_folders, capsys):
    listed = ListLogger()
    loggers = [CSVLogger("csv"), listed, *[TensorBoardLogger("tb")] * with_tensorboard]
    monitor = ParamUpdateMonitor(every_n_steps=3)

    lightning_trainer(monitor, logger=loggers, default_root_dir="root").fit(Lit(), loader())

    rows = list(csv.DictReader(next(Path("csv").rglob("metrics.csv")).read_text().splitlines()))
    assert [int(row["step"]) for row in rows if row["update_rate/head"]] == [2, 5]
    assert [step for step, row in listed.rows if "update_rate/head" in row] == [2, 5]
    assert any("device/bf16_speedup" in row for _, row in listed.rows)
    [folder] = event_folders()
    assert folder.startswith("tb/" if with_tensorboard else "root/runs/")
    assert steps_of(scalars(folder)["update_rate/head"]) == [2, 5]
    assert {"device", "findings"} <= texts(folder).keys()
    assert capsys.readouterr().out.count(f"--logdir {folder}") == 1


def test_log_dir_may_be_the_loggers_own_folder():
    logger = TensorBoardLogger("logs", name="", version="")

    lightning_trainer(monitored(log_dir="logs"), logger=logger).fit(Lit(), loader())

    assert scalars("logs")["update_rate/all"] == [(5, 1)]


@pytest.mark.parametrize("source", ["memory", "checkpoints"])
def test_fast_dev_run_writes_nothing(source, tmp_path):
    monitor = monitored(source=source)

    L.Trainer(callbacks=[monitor], fast_dev_run=True, **QUIET).fit(Lit(), loader())

    assert list(tmp_path.iterdir()) == []
    assert (monitor.report is None) == (source == "checkpoints")


def test_fast_dev_run_finds_a_layer_left_out():
    trainer = L.Trainer(callbacks=[monitored()], fast_dev_run=3, **QUIET)

    with pytest.raises(ParamUpdateError, match="not-in-optimizer"):
        trainer.fit(Lit(optimizer=without_head), loader())


def test_a_module_without_an_optimizer_may_update_by_hand():
    class ByHand(Lit):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(self.net(**batch)["loss"])
            for parameter in self.parameters():
                parameter.data -= 0.01 * parameter.grad
                parameter.grad = None

    monitor = monitored()
    trainer = lightning_trainer(monitor, max_steps=-1, max_epochs=1)
    trainer.fit(ByHand(optimizer=lambda net: None), loader(5))

    assert (monitor.report.step, monitor.report.summary.update_rate, rules(monitor)) == (5, 1, [])


def test_the_callback_and_the_module_can_be_pickled_at_any_time():
    monitor, module, copies = monitored(every_n_steps=2, expect_update="head"), Lit(), []

    def pickle_both(*_):
        copies.append(pickle.loads(pickle.dumps((monitor, module))))
        copy.deepcopy(monitor)

    pickle_both()
    trainer = lightning_trainer(monitor, callbacks.LambdaCallback(on_train_batch_end=pickle_both))
    trainer.fit(module, loader())
    pickle.dumps(monitor)

    again, module = copies[-1]
    assert again.report.to_dict() == monitor.report.to_dict()
    lightning_trainer(again, max_steps=3).fit(module, loader())
    assert again.report.step == 3


def test_a_compiled_lightning_module():
    class Unlogged(Lit):  # self.log() cannot be compiled
        def training_step(self, batch, index):
            return self.net(**batch)["loss"]

    monitor = monitored()

    lightning_trainer(monitor).fit(torch.compile(Unlogged(), backend="eager"), loader())

    assert "net.head.weight" in monitor.report.tensors
    assert (monitor.report.summary.learning_fraction, rules(monitor)) == (1, [])


def test_the_users_own_error_comes_through():
    class Broken(Lit):
        def training_step(self, batch, index):
            return super().training_step(batch, index) if index < 2 else {}["mine"]

    with pytest.raises(KeyError, match="mine"):
        lightning_trainer(monitored()).fit(Broken(), loader())


class Configurable(Tunable):
    def __init__(self, lr: float = 1e-2):
        super().__init__()


CONFIG = """
trainer:
  max_steps: 4
  accelerator: cpu
  enable_progress_bar: false
  callbacks:
    - class_path: ckpt_callbacks.ParamUpdateMonitor
      init_args:
        every_n_steps: 2
        fail_on: warning
        expect_update: [head, "bo*"]
        ignore: norm.bias
        categories:
          last: [head]
          first: body
        severity:
          precision-loss: off
          zero-gradient: error
        patience_steps: 5
        threshold: 1e-9
        memory_budget: 64MiB
        log_dir: curves
        device_check: false
"""


def test_options_from_a_lightning_cli_file(monkeypatch):
    monkeypatch.setattr(sys, "argv", ["train.py"])
    Path("given.yaml").write_text(CONFIG)

    LightningCLI(Configurable, args=["fit", "--config", "given.yaml"])
    # What the CLI writes back has every option, and must load as well.
    LightningCLI(Configurable, args=["fit", "--config", "lightning_logs/version_0/config.yaml"])

    curves = scalars("curves")
    assert curves["update_rate/last"] == curves["update_rate/first"] == [(1, 1), (3, 1)] * 2
