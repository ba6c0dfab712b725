"""The main job, for test_packaging.py to run where only one extra is installed.

It trains a healthy model and one with a bug, and writes what happened to result.json.
"""

import json
import sys
import warnings
from pathlib import Path

import torch
from torch import nn

import ckpt_callbacks

BATCHES = torch.randn(10, 8, 4, generator=torch.Generator().manual_seed(0))


def with_lightning(model, optimizer, folder):
    import lightning

    class Module(lightning.LightningModule):
        def training_step(self, batch):
            return model(batch).square().mean()

        def configure_optimizers(self):
            return optimizer

    module = Module()
    for name, layer in model.named_children():
        module.add_module(name, layer)
    monitor = ckpt_callbacks.ParamUpdateMonitor(every_n_steps=5)
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, default_root_dir=folder, callbacks=[monitor]
    )
    trainer.fit(module, torch.utils.data.DataLoader(BATCHES, batch_size=None))


def with_accelerate(model, optimizer, folder):
    from accelerate import Accelerator

    from ckpt_callbacks.accelerate import ParamUpdateMonitor

    accelerator = Accelerator(cpu=True, project_dir=folder)
    model, optimizer = accelerator.prepare(model, optimizer)
    with ParamUpdateMonitor(accelerator, model, optimizer, every_n_steps=5) as monitor:
        for batch in BATCHES:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()


def import_errors():
    errors = {}
    for extra, module in [
        ("lightning", "ckpt_callbacks"),
        ("accelerate", "ckpt_callbacks.accelerate"),
        ("transformers", "ckpt_callbacks.transformers"),
    ]:
        try:
            exec(f"from {module} import ParamUpdateMonitor", {})
        except ImportError as error:
            errors[extra] = str(error)
    return errors


def main(extra):
    warnings.simplefilter("error", ckpt_callbacks.ParamUpdateWarning)
    train = {"lightning": with_lightning, "accelerate": with_accelerate}[extra]
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 2))

    torch.save(model.state_dict(), "before.pt")
    train(model, torch.optim.Adam(model.parameters()), "healthy")
    torch.save(model.state_dict(), "after.pt")

    stopped_by = []
    try:
        train(model, torch.optim.Adam(model[0].parameters()), "broken")
    except ckpt_callbacks.ParamUpdateError as error:
        stopped_by = [(finding.rule, sorted(finding.names)) for finding in error.findings]

    result = {
        "package": ckpt_callbacks.__file__,
        "stopped_by": stopped_by,
        "import_errors": import_errors(),
    }
    Path("result.json").write_text(json.dumps(result), encoding="utf-8")


if __name__ == "__main__":
    main(sys.argv[1])
