"""One small model, and the same run of it under each framework."""

import contextlib
from dataclasses import dataclass
from pathlib import Path

import lightning as L
import pytest
import torch
from accelerate import Accelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.utils.data import DataLoader
from torch.utils.tensorboard import SummaryWriter
from transformers import Trainer, TrainingArguments

from ckpt_callbacks import accelerate as for_accelerate
from ckpt_callbacks import lightning as for_lightning
from ckpt_callbacks import torch as for_torch
from ckpt_callbacks import transformers as for_transformers

QUIET = {"enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}


class Net(nn.Module):
    """``overflows`` lists the training batches, counted from 1, whose gradients are infinite."""

    def __init__(self, overflows=(), seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Linear(8, 16)
        self.norm = nn.LayerNorm(16)
        self.drop = nn.Dropout(0.1)
        self.head = nn.Linear(16, 8)
        self.overflows, self.batches = overflows, 0

    def forward(self, x, labels, num_items_in_batch=None):
        output = self.head(self.drop(self.norm(self.body(x).relu())))
        loss = (output.float() - labels).square().mean()
        if self.overflows and self.training:
            self.batches += 1
            loss = loss * (1e38 if self.batches in self.overflows else 1.0)
        return {"loss": loss}


def samples(count=64):
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 8, generator=generator)
    return [{"x": x, "labels": x.flip(0)} for x in inputs]


def loader(batches=16):
    return DataLoader(samples(4 * batches), batch_size=4, shuffle=True)


def adamw(model, **settings):
    return torch.optim.AdamW(model.parameters(), **{"lr": 1e-2} | settings)


def without_head(model):
    return torch.optim.AdamW([*model.body.parameters(), *model.norm.parameters()], lr=1e-2)


def cpu_scaler():
    return torch.amp.GradScaler("cpu", init_scale=1024.0)


def rules(monitor):
    return [finding.rule for finding in monitor.findings if finding.rule != "slow-bf16"]


def steps_of(curve):
    return [step for step, _ in curve]


class Steps:
    """The methods of a LightningModule, for either package."""

    def __init__(self, net=None, optimizer=adamw):
        super().__init__()
        self.net, self.make_optimizer = Net() if net is None else net, optimizer

    def training_step(self, batch, index):
        loss = self.net(**batch)["loss"]
        self.log("loss", loss)
        return loss

    def configure_optimizers(self):
        return self.make_optimizer(self.net)


class Lit(Steps, L.LightningModule):
    pass


def lightning_trainer(*callbacks, **settings):
    defaults = {"max_steps": 6, "logger": False, "log_every_n_steps": 1, **QUIET}
    saves = any(isinstance(callback, ModelCheckpoint) for callback in callbacks)
    return L.Trainer(
        callbacks=list(callbacks), **defaults | {"enable_checkpointing": saves} | settings
    )


def hf_trainer(model, *callbacks, optimizer=None, **settings):
    defaults = {
        "output_dir": "out",
        "max_steps": 6,
        "learning_rate": 1e-2,
        "per_device_train_batch_size": 4,
        "save_strategy": "no",
        "logging_steps": 1,
        "use_cpu": True,
        "disable_tqdm": True,
        "report_to": "none",
        "remove_unused_columns": False,
        "label_names": ["labels"],
    }
    return Trainer(
        model=model,
        args=TrainingArguments(**defaults | settings),
        train_dataset=samples(),
        eval_dataset=samples(8),
        callbacks=list(callbacks),
        optimizers=(optimizer, None),
    )


@dataclass(kw_only=True)
class Run:
    """Each method trains ``model`` and returns the monitor. ``options=None`` leaves it out."""

    model: nn.Module
    options: dict | None
    optimizer: object = adamw
    steps: int = 6
    accumulate: int = 1
    bf16: bool = False
    scaler: bool = False
    tensorboard: bool = False  # the framework plots the loss at every step, under logs/
    save_every: int = 0  # in the framework's own way, keeping only the latest where it can
    monitor: object = None

    def torch(self):
        optimizer = self.optimizer(self.model)
        scaler = cpu_scaler() if self.scaler else torch.amp.GradScaler("cpu", enabled=False)
        with self._loop(for_torch, self.model, optimizer, plain=True) as end_batch:
            for index, batch in enumerate(loader(self.steps * self.accumulate), 1):
                with torch.autocast("cpu", enabled=self.bf16):
                    loss = self.model(**batch)["loss"]
                scaler.scale(loss).backward()
                if index % self.accumulate == 0:
                    scaler.step(optimizer)
                    scaler.update()
                    optimizer.zero_grad()
                if path := end_batch(index, loss):
                    torch.save({"model": self.model.state_dict()}, f"{path}.pt")
        return self.monitor

    def fabric(self):
        plugins = [L.fabric.plugins.MixedPrecision("16-mixed", "cpu", cpu_scaler())]
        settings = {"plugins": plugins} if self.scaler else {"precision": self._precision()}
        fabric = L.Fabric(accelerator="cpu", **settings)
        model, optimizer = fabric.setup(self.model, self.optimizer(self.model))
        with self._loop(for_torch, model, optimizer, plain=True) as end_batch:
            for index, batch in enumerate(loader(self.steps * self.accumulate), 1):
                loss = model(**batch)["loss"]
                fabric.backward(loss)
                if index % self.accumulate == 0:
                    optimizer.step()
                    optimizer.zero_grad()
                if path := end_batch(index, loss):
                    fabric.save(f"{path}.ckpt", {"model": model, "optimizer": optimizer})
        return self.monitor

    def accelerate(self):
        accelerator = Accelerator(
            cpu=True,
            gradient_accumulation_steps=self.accumulate,
            mixed_precision="bf16" if self.bf16 else "no",
            **{"log_with": "tensorboard", "project_dir": "logs"} if self.tensorboard else {},
        )
        accelerator.scaler = cpu_scaler() if self.scaler else None
        model, optimizer = accelerator.prepare(self.model, self.optimizer(self.model))
        accelerator.init_trackers("run")
        with self._loop(for_accelerate, accelerator, model, optimizer) as end_batch:
            for index, batch in enumerate(loader(self.steps * self.accumulate), 1):
                with accelerator.accumulate(model):
                    loss = model(**batch)["loss"]
                    accelerator.backward(loss)
                    optimizer.step()
                    optimizer.zero_grad()
                if accelerator.sync_gradients:
                    accelerator.log({"loss": loss.item()}, step=index // self.accumulate)
                if path := end_batch(index, loss):
                    accelerator.save_state(path)
        accelerator.end_training()
        return self.monitor

    def lightning(self):
        saver = ModelCheckpoint("saves", every_n_train_steps=self.save_every, save_last=True)
        plugins = [MixedPrecision("16-mixed", "cpu", cpu_scaler())]
        trainer = lightning_trainer(
            *self._callbacks(for_lightning),
            *[saver] if self.save_every else [],
            max_steps=self.steps,
            accumulate_grad_batches=self.accumulate,
            logger=self.tensorboard and TensorBoardLogger("logs"),
            **{"plugins": plugins} if self.scaler else {"precision": self._precision()},
        )
        trainer.fit(Lit(self.model, self.optimizer), loader(self.steps * self.accumulate))
        return self.monitor

    def transformers(self):
        saving = {"save_strategy": "steps", "save_steps": self.save_every, "save_total_limit": 1}
        trainer = hf_trainer(
            self.model,
            *self._callbacks(for_transformers),
            optimizer=self.optimizer(self.model),
            output_dir="logs" if self.tensorboard else ".",
            max_steps=self.steps,
            gradient_accumulation_steps=self.accumulate,
            bf16=self.bf16,
            report_to="tensorboard" if self.tensorboard else "none",
            **saving if self.save_every else {},
        )
        if self.scaler:  # which fp16=True creates only on a GPU
            trainer.accelerator.scaler, trainer.args.fp16 = cpu_scaler(), True
        trainer.train()
        return self.monitor

    def _precision(self):
        return "bf16-mixed" if self.bf16 else "32-true"

    def _callbacks(self, adapter):
        if self.options is None:
            return []
        self.monitor = adapter.ParamUpdateMonitor(**{"device_check": False} | self.options)
        return [self.monitor]

    @contextlib.contextmanager
    def _loop(self, adapter, *arguments, plain=False):
        """Yields what ends a batch; that returns the path to save to, when a save is due."""
        options = {"device_check": False}
        if plain and self.save_every:
            Path("saves").mkdir(exist_ok=True)
            options["checkpoint_dir"] = "saves"
        with contextlib.ExitStack() as stack:
            writer = None
            if plain and self.tensorboard:
                writer, options["log_dir"] = stack.enter_context(SummaryWriter("logs")), "logs"
            if self.options is not None:
                self.monitor = adapter.ParamUpdateMonitor(*arguments, **options | self.options)
                stack.enter_context(self.monitor)

            def end_batch(index, loss):
                step, rest = divmod(index, self.accumulate)
                if self.monitor is not None:
                    self.monitor.step()
                if writer and not rest:
                    writer.add_scalar("loss", loss.item(), step)
                due = self.save_every and not rest and step % self.save_every == 0
                return due and f"saves/step-{step}"

            yield end_batch


FRAMEWORKS = ["torch", "fabric", "accelerate", "lightning", "transformers"]
each_framework = pytest.mark.parametrize("framework", FRAMEWORKS)


def train(framework, model=None, options=(), **settings):
    options = None if options is None else dict(options)
    return getattr(
        Run(model=Net() if model is None else model, options=options, **settings), framework
    )()
