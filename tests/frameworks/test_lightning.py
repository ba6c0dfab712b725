"""The ways in which Lightning trains."""

from pathlib import Path

import lightning as L
import pytest
import pytorch_lightning as pl
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.tuner import Tuner
from torch import nn

from ckpt_callbacks import ParamUpdateError, ParamUpdateMonitor, ParamUpdateWarning
from tests.events import scalars
from tests.frameworks.lightning_modules import Gan, OldLit, Tunable, monitored
from tests.frameworks.runs import (
    QUIET,
    Lit,
    Net,
    adamw,
    cpu_scaler,
    lightning_trainer,
    loader,
    rules,
    steps_of,
    without_head,
)


@pytest.mark.parametrize(("package", "module"), [(L, Lit), (pl, OldLit)], ids=["new", "old"])
@pytest.mark.parametrize("bare", [True, False], ids=["bare", "list"])
def test_both_packages(package, module, bare):
    def fit(optimizer):
        monitor = monitored(every_n_steps=2)
        trainer = package.Trainer(callbacks=monitor if bare else [monitor], max_steps=4, **QUIET)
        trainer.fit(module(optimizer=optimizer), loader())

    fit(adamw)
    assert scalars("lightning_logs/version_0")["update_rate/all"] == [(1, 1), (3, 1)]
    assert not Path("runs").exists()
    with pytest.raises(ParamUpdateError, match=r"net\.head"):
        fit(without_head)


@pytest.mark.parametrize("toggle", [True, False], ids=["toggled", "untoggled"])
@pytest.mark.parametrize("wrapped", [True, False], ids=["wrapped", "raw"])
def test_two_optimizers_make_one_step(toggle, wrapped):
    monitor = monitored(every_n_steps=4, patience_steps=3)
    trainer = lightning_trainer(monitor, max_steps=-1, max_epochs=2, logger=TensorBoardLogger("."))

    trainer.fit(Gan(toggle, wrapped), loader(6))

    curves = scalars(".")
    assert steps_of(curves["learning_fraction/all"]) == steps_of(curves["loss"])[3::4]
    assert {value for _, value in curves["learning_fraction/all"]} == {1}
    assert (monitor.report.step, monitor.report.summary.tensors, rules(monitor)) == (12, 12, [])


def test_a_layer_left_out_of_a_toggled_optimizer_is_found():
    with pytest.raises(ParamUpdateError, match=r"(?s)not-in-optimizer.*generator\.head"):
        lightning_trainer(monitored(), max_steps=20).fit(Gan(forgets_generator=True), loader())


@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
def test_manual_optimization_counts_accumulation_and_skips(fused):
    class Manual(Lit):
        automatic_optimization = False

        def training_step(self, batch, index):
            self.manual_backward(self.net(**batch)["loss"])
            if index % 2:
                self.optimizers().step()
                self.optimizers().zero_grad()

    monitor = monitored()
    plugin = MixedPrecision("16-mixed", "cpu", cpu_scaler())
    module = Manual(Net(overflows={1, 6, 7}), lambda net: adamw(net, fused=fused))

    lightning_trainer(monitor, plugins=[plugin]).fit(module, loader())

    assert (monitor.report.step, rules(monitor)) == (6, [])


@pytest.mark.parametrize(
    ("precision", "dtype"),
    [
        ("64-true", "float64"),
        ("32-true", "float32"),
        ("bf16-mixed", "float32"),
        ("16-mixed", "float32"),
        ("bf16-true", "bfloat16"),
        ("16-true", "float16"),
    ],
)
def test_every_precision(precision, dtype):
    monitor = ParamUpdateMonitor(severity={"slow-bf16": "off"})
    module = Lit(optimizer=lambda net: adamw(net, lr=3e-2, eps=1e-3))

    lightning_trainer(monitor, precision=precision).fit(module, loader())

    assert {tensor.dtype for tensor in monitor.report.tensors.values()} == {dtype}
    assert list(monitor.device_report.parameter_dtypes) == [dtype]
    assert monitor.report.summary.learning_fraction == 1


def test_a_batch_that_returns_none_is_no_fault():
    class Skipping(Lit):
        def training_step(self, batch, index):
            return super().training_step(batch, index) if index % 2 else None

    monitor = monitored(patience_steps=4, every_n_steps=3)
    lightning_trainer(monitor, max_steps=14).fit(Skipping(), loader())

    assert (monitor.report.step, rules(monitor)) == (14, [])


def test_lbfgs_steps_once_a_batch():
    monitor = monitored()
    module = Lit(optimizer=lambda net: torch.optim.LBFGS(net.parameters(), lr=0.1, max_iter=3))

    lightning_trainer(monitor, max_steps=4).fit(module, loader())

    assert (monitor.report.step, rules(monitor)) == (4, [])


class Backboned(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU())
        self.head = nn.Linear(16, 8)

    def training_step(self, batch, index):
        return (self.head(self.backbone(batch["x"])) - batch["labels"]).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.head.parameters(), lr=1e-2)


@pytest.mark.parametrize("monitor_first", [True, False])
def test_backbone_finetuning_warns_of_the_batch_norm_and_never_stops(monitor_first):
    monitor = monitored(every_n_steps=4)
    both = [monitor, callbacks.BackboneFinetuning(1, train_bn=False)]
    trainer = lightning_trainer(*both if monitor_first else both[::-1], max_steps=32)

    with pytest.warns(ParamUpdateWarning, match="not-in-optimizer"):
        trainer.fit(Backboned(), loader(8))

    [finding] = [finding for finding in monitor.findings if finding.severity != "info"]
    assert sorted(finding.names) == ["backbone.1.bias", "backbone.1.weight"]
    assert monitor.report.tensors["backbone.0.weight"].changed


@pytest.mark.parametrize("way", ["tuner", "callbacks"])
def test_the_tuners_trial_steps_do_not_count(way, capsys):
    monitor, module = monitored(), Tunable()
    finders = [
        callbacks.BatchSizeFinder(max_trials=2),
        callbacks.LearningRateFinder(max_lr=0.1, num_training_steps=14),
    ]
    trainer = lightning_trainer(monitor, *finders if way == "callbacks" else [])
    if way == "tuner":
        Tuner(trainer).scale_batch_size(module, max_trials=2)
        Tuner(trainer).lr_find(module, max_lr=0.1, num_training=14)

    trainer.fit(module)

    assert (monitor.report.step_before, monitor.report.step, rules(monitor)) == (0, 6, [])
    assert capsys.readouterr().out.count("ParamUpdateMonitor: checks") == 1


@pytest.mark.parametrize(
    "averaging",
    [
        lambda: callbacks.StochasticWeightAveraging(1e-2, swa_epoch_start=2, device=None),
        lambda: callbacks.ModelPruning("l1_unstructured", parameter_names=["weight"], amount=0.02),
    ],
    ids=["swa", "pruning"],
)
def test_callbacks_that_rewrite_the_weights_stay_quiet(averaging):
    monitor = monitored(every_n_steps=2, patience_steps=3)
    trainer = lightning_trainer(
        averaging(), monitor, callbacks.ModelCheckpoint("saves"), max_steps=-1, max_epochs=4
    )

    trainer.fit(Lit(), loader(4))

    assert (monitor.report.step, rules(monitor)) == (16, [])
