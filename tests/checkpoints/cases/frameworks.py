"""What Lightning, transformers, peft, Accelerate and torch.distributed save."""

from __future__ import annotations

import argparse
import logging
import sys
import tempfile
import types
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from tests.checkpoints.cases.catalog import Catalog, State, pair
from tests.checkpoints.cases.models import adam, llama, mlp, snapshot, train
from tests.checkpoints.cases.ranks import mesh_of_two

START_METHOD = "fork" if sys.platform == "linux" else "spawn"  # A fork skips the slow imports.


@contextmanager
def private_class() -> Iterator[type]:
    """Yield a class from a module that exists only while the checkpoint is written."""
    module = types.ModuleType("private_training_code")
    config_class = type("TrainConfig", (), {"__module__": module.__name__})
    vars(module)["TrainConfig"] = config_class
    sys.modules[module.__name__] = module
    try:
        yield config_class
    finally:
        del sys.modules[module.__name__]


def lightning_files(catalog: Catalog) -> None:
    import lightning

    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    logging.getLogger("lightning.pytorch.utilities.rank_zero").setLevel(logging.ERROR)

    class Module(lightning.LightningModule):
        def __init__(self, hparams: Mapping[str, Any]) -> None:
            super().__init__()
            self.save_hyperparameters(dict(hparams))
            self.net = mlp()

        def training_step(self, batch: Tensor, _index: int) -> Any:
            return self.net(batch).square().mean()

        def configure_optimizers(self) -> torch.optim.Optimizer:
            return adam(self)

    def fit(name: str, hparams: Mapping[str, Any], note: str) -> None:
        module, paths, states = Module(hparams), pair(name, ".ckpt"), []
        for path in paths:
            trainer = lightning.Trainer(
                accelerator="cpu",
                max_steps=2,
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=False,
                enable_model_summary=False,
            )
            trainer.fit(module, iter(torch.randn(2, 4, 8)))
            trainer.save_checkpoint(path)
            states.append(snapshot(module))
        catalog.add(paths, states[0], states[1], note)

    fit("lightning", {"lr": 1e-2}, "weights under 'state_dict', beside optimizer_states")
    with private_class() as config_class:
        config = config_class()
        config.depth = 3
        hparams = {
            "args": argparse.Namespace(lr=1e-2),
            "data_dir": Path("data/train"),
            "best": np.float64(0.25),
            "config": config,
        }
        fit("lightning_objects", hparams, "hyper_parameters hold objects; one cannot be imported")


def pretrained_dirs(catalog: Catalog) -> None:
    from peft import LoraConfig, get_peft_model

    model, paths, states = llama(), pair("hf_sharded"), []
    for path, shard_size in zip(paths, ("6KB", "14KB"), strict=True):
        train(model, adam(model), tokens=True)
        model.save_pretrained(path, max_shard_size=shard_size)
        states.append(snapshot(model))
    catalog.add(paths, states[0], states[1], "an index and shards, split differently on each side")

    model, paths, states = llama(tied=True), pair("hf_tied"), []
    for path in paths:
        train(model, adam(model), tokens=True)
        model.save_pretrained(path)
        states.append({k: v for k, v in snapshot(model).items() if k != "lm_head.weight"})
    catalog.add(paths, states[0], states[1], "save_pretrained drops the tied lm_head.weight")

    model = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj", "v_proj"]))
    paths, states = pair("peft_adapter"), []
    for path in paths:
        model.save_pretrained(path)
        live = snapshot(model)
        states.append({k.replace(".default", ""): v for k, v in live.items() if "lora_" in k})
        train(model, adam(model), tokens=True)
    catalog.add(paths, states[0], states[1], "adapter_model.safetensors; lora_B is zero in a")


def accelerate_dirs(catalog: Catalog) -> None:
    from accelerate import Accelerator

    for name, safe in (("accelerate_state", True), ("accelerate_state_bin", False)):
        accelerator, model = Accelerator(cpu=True), mlp()
        model, optimizer = accelerator.prepare(model, adam(model))
        paths, states = pair(name), []
        for path in paths:
            train(model, optimizer)
            accelerator.save_state(str(path), safe_serialization=safe)
            states.append(snapshot(model))
        catalog.add(paths, states[0], states[1], "weights beside optimizer.bin and RNG state")


def trainer_dirs(catalog: Catalog) -> None:
    from transformers import PrinterCallback, Trainer, TrainerCallback, TrainingArguments

    model, states = llama(), []

    class Record(TrainerCallback):
        def on_save(self, *_args: Any, **_kwargs: Any) -> None:
            states.append(snapshot(model))

    a, b = pair("hf_trainer")
    arguments = TrainingArguments(
        output_dir=str(a),
        max_steps=4,
        save_steps=2,
        learning_rate=1e-2,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
    )
    data = [{"input_ids": ids, "labels": ids} for ids in torch.randint(0, 32, (16, 8))]
    trainer = Trainer(model=model, args=arguments, train_dataset=data, callbacks=[Record()])
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    b.mkdir()
    paths = a / "checkpoint-2", (a / "checkpoint-4").rename(b / "checkpoint-4")
    catalog.add(paths, states[0], states[1], "weights beside optimizer.pt and training_args.bin")


def save_as_rank(rank: int, store: str, states: Mapping[Path, State]) -> None:
    """Run in each of two processes: save every tensor split along its first dimension."""
    import torch.distributed.checkpoint as dcp
    from torch.distributed.tensor import Shard, distribute_tensor

    with mesh_of_two(rank, store) as mesh:
        for path, state in states.items():
            sharded = {
                key: distribute_tensor(value, mesh, [Shard(0)]) for key, value in state.items()
            }
            dcp.save({"model": sharded}, checkpoint_id=path)


def distributed_dirs(catalog: Catalog) -> None:
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict import get_state_dict

    model, paths, states = mlp(), pair("dcp"), []
    optimizer = adam(model)
    for path in paths:
        train(model, optimizer)
        weights, moments = get_state_dict(model, optimizer)
        dcp.save({"model": weights, "optimizer": moments, "step": 2}, checkpoint_id=path)
        states.append(snapshot(model))
    catalog.add(paths, states[0], states[1], "keys flatten to model.* and optimizer.*")

    paths = pair("dcp_two_ranks")
    with tempfile.TemporaryDirectory() as folder:
        job = (str(Path(folder, "store")), dict(zip(paths, states, strict=True)))
        torch.multiprocessing.start_processes(
            save_as_rank, job, nprocs=2, start_method=START_METHOD
        )
    catalog.add(paths, states[0], states[1], "each model.* tensor is split over two files")
