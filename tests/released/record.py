"""Write down what a release offers and stores, for later releases to be held to.

With the release's own package first on the path:

    PYTHONPATH=<its checkout> python -P tests/released/record.py tests/released/<its commit>
"""

import importlib
import inspect
import json
import os
import shutil
import sys
import tempfile
import warnings
from pathlib import Path

import lightning as L
import torch
import typer
from accelerate import Accelerator
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from typer.testing import CliRunner

import ckpt_callbacks
from ckpt_callbacks import accelerate as for_accelerate
from ckpt_callbacks import lightning as for_lightning
from ckpt_callbacks import torch as for_torch
from ckpt_callbacks._cli import app

ADAPTERS = ("accelerate", "lightning", "torch", "transformers")
COMMANDS = {
    "compare": "compare run/step-10.safetensors run/step-20.safetensors --expect-frozen head",
    "history": "history run",
    "watch": "watch run --interval 0.01 --stop-after-idle 0.05",
    "inspect": "inspect run/step-20.safetensors",
    "device": "device --device cpu --size 64 --iterations 1",
}
# The unused layer gives each stored state a finding.
OPTIONS = {"every_n_steps": 4, "patience_steps": 3, "device_check": False}
STEPS = 6


class Net(L.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.head, self.unused = nn.Linear(2, 1), nn.Linear(1, 1, bias=False)

    def training_step(self, batch):
        return (self.head(batch) - 1).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(monitor, steps, **arguments):
    quiet = dict.fromkeys(["enable_progress_bar", "enable_model_summary", "logger"], False)
    trainer = L.Trainer(
        accelerator="cpu", max_steps=steps, callbacks=[monitor], enable_checkpointing=False, **quiet
    )
    trainer.fit(Net(), torch.utils.data.DataLoader(torch.ones(64, 2)), **arguments)
    return trainer


def loop(model, optimizer, monitor, steps):
    for _ in range(steps):
        model.training_step(torch.ones(1, 2)).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.step()


def accelerated():
    accelerator, model = Accelerator(cpu=True), Net()
    return accelerator, *accelerator.prepare(model, model.configure_optimizers())


def store_states(folder):
    """The transformers Trainer's checkpoints hold the same file as Accelerate's."""
    monitor = for_lightning.ParamUpdateMonitor(**OPTIONS)
    fit(monitor, STEPS).save_checkpoint(folder / "lightning.ckpt")

    accelerator, model, optimizer = accelerated()
    with for_accelerate.ParamUpdateMonitor(accelerator, model, optimizer, **OPTIONS) as monitor:
        loop(model, optimizer, monitor, STEPS)
        accelerator.save_state("state")
    (folder / "accelerate").mkdir(exist_ok=True)
    shutil.copy("state/param_update_monitor.json", folder / "accelerate")

    model = Net()
    optimizer = model.configure_optimizers()
    with for_torch.ParamUpdateMonitor(model, optimizer, **OPTIONS) as monitor:
        loop(model, optimizer, monitor, STEPS)
        torch.save({"monitor": monitor.state_dict()}, folder / "torch.pt")


def command_output(name):
    """The JSON of a command, on files whose values are exact in binary."""
    Path("run").mkdir(exist_ok=True)
    for step in (10, 20):
        ramp = torch.arange(1.0, 9.0).view(2, 4)
        tensors = {"embed.weight": ramp, "head.weight": ramp + ramp.flip(1) * step / 64}
        save_file(tensors, f"run/step-{step}.safetensors")
    return json.loads(CliRunner().invoke(app, [*COMMANDS[name].split(), "--json"]).stdout)


def _parameters(function):
    return [
        f"{index if each.kind < each.VAR_POSITIONAL else each.kind.name.lower()}: {each.name}"
        + ("" if each.default is each.empty else f"={each.default!r}")
        for index, each in enumerate(inspect.signature(function).parameters.values())
    ]


def _python_names():
    modules = [importlib.import_module(f"ckpt_callbacks.{name}") for name in ADAPTERS]
    public = [(ckpt_callbacks, name) for name in (*ckpt_callbacks.__all__, "ParamUpdateMonitor")]
    for module, name in public + [(each, name) for each in modules for name in each.__all__]:
        value, path = getattr(module, name), f"{module.__name__}.{name}"
        yield path
        if inspect.isfunction(value) or inspect.isfunction(value.__init__):
            yield from (f"{path}({parameter})" for parameter in _parameters(value))
        if not inspect.isclass(value):
            continue
        ours = [cls for cls in value.__mro__ if cls.__module__.startswith("ckpt_callbacks")]
        members = {key for cls in ours for key in vars(cls)}
        for member in members.union(getattr(value, "__dataclass_fields__", ())):
            if member.startswith(("_", "on_")) or member == "setup":  # a framework calls hooks
                continue
            yield f"{path}.{member}"
            if inspect.isfunction(method := getattr(value, member, None)):
                yield from (f"{path}.{member}({each})" for each in _parameters(method)[1:])


def _flags():
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        for parameter in command.params:
            yield from (f"command {name} {flag}" for flag in parameter.opts)


def _rules():
    lines = CliRunner().invoke(app, ["rules"]).stdout.splitlines()
    return [f"rule {line.split()[0]}" for line in lines if line.startswith("  ")]


def _tags():
    model = Net()
    optimizer = model.configure_optimizers()
    options = OPTIONS | {"device_check": True, "log_dir": "tags"}
    with for_torch.ParamUpdateMonitor(model, optimizer, **options) as monitor:
        loop(model, optimizer, monitor, STEPS)
    tags = EventAccumulator("tags").Reload().Tags()
    return [f"tag {tag}" for tag in (*tags["scalars"], *tags["tensors"])]


def interface():
    """One line for each thing that a program may rely on."""
    return sorted({*_python_names(), *_flags(), *_rules(), *_tags()})


if __name__ == "__main__":
    target = Path(sys.argv[1]).resolve()
    target.mkdir(exist_ok=True)
    warnings.simplefilter("ignore")
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        store_states(target)
        (target / "interface.txt").write_text("\n".join([*interface(), ""]), encoding="utf-8")
        for command in COMMANDS:
            text = json.dumps(command_output(command), indent=2)
            (target / f"{command}.json").write_text(f"{text}\n", encoding="utf-8")
