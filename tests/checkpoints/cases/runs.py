"""Whole run folders, as the real trainers leave them."""

import tempfile
from pathlib import Path

import torch
from torch import nn

from tests.checkpoints.cases.models import adam, llama, mlp, train
from tests.checkpoints.cases.ranks import mesh_of_two
from tests.checkpoints.helpers import distributed_layouts

SHARDED = {
    "columns": torch.arange(35.0).reshape(5, 7),
    "middle": torch.arange(90).reshape(2, 9, 5).bfloat16(),
    "last": torch.arange(30).reshape(2, 3, 5),
    "one_row": torch.arange(4.0).reshape(1, 4),
}


def lightning_run():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def training_step(self, batch, _index):
            return self.net(batch).square().mean()

        def configure_optimizers(self):
            return adam(self)

    every_four = ModelCheckpoint(every_n_train_steps=4, save_top_k=-1, save_last=True)
    clashing = ModelCheckpoint(every_n_train_steps=8, save_top_k=-1)
    lightning.Trainer(
        accelerator="cpu",
        max_steps=12,
        default_root_dir="runs/lightning",
        callbacks=[every_four, clashing],
        enable_progress_bar=False,
        enable_model_summary=False,
    ).fit(Module(), iter(torch.randn(12, 4, 8)))


def trainer_run():
    from transformers import Trainer, TrainingArguments

    arguments = TrainingArguments(
        "runs/trainer", max_steps=10, save_steps=4, use_cpu=True, report_to="tensorboard"
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 32, (16, 8))]
    trainer = Trainer(model=llama(), args=arguments, train_dataset=data)
    trainer.train()
    trainer.save_model()


def accelerate_run():
    from accelerate import Accelerator
    from accelerate.utils import ProjectConfiguration

    naming = ProjectConfiguration("runs/accelerate", automatic_checkpoint_naming=True)
    accelerator, model = Accelerator(cpu=True, project_config=naming), mlp()
    model, _, optimizer = accelerator.prepare(model, nn.Linear(2, 3), adam(model))
    for _ in range(11):
        train(model, optimizer)
        accelerator.save_state()


def save_sharded_as_rank(rank, store):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor

    with mesh_of_two(rank, store) as mesh:
        axes = {"columns": 1, "middle": 1, "last": 2, "one_row": 0}
        model = {name: distribute_tensor(SHARDED[name], mesh, [Shard(axes[name])]) for name in axes}
        dcp.save({"model": model}, checkpoint_id="runs/sharded")
        floats = {name: t.float() for name, t in (model | {"whole": SHARDED["last"]}).items()}
        for layout, arguments in distributed_layouts().items():
            dcp.save(floats, **arguments(f"runs/layouts/{layout}"))


def write_runs(start_method):
    lightning_run()
    trainer_run()
    accelerate_run()
    with tempfile.TemporaryDirectory() as folder:
        job = (str(Path(folder, "store")),)
        torch.multiprocessing.start_processes(
            save_sharded_as_rank, job, nprocs=2, start_method=start_method
        )
