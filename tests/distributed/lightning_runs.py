"""Lightning fits that run inside the ranks."""

import os
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.callbacks import BackboneFinetuning, ModelCheckpoint
from lightning.pytorch.strategies import FSDPStrategy, ModelParallelStrategy
from torch import distributed
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.utils.data import DataLoader

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.lightning import ParamUpdateMonitor
from tests.distributed.training import (
    OPTIONS,
    Block,
    Net,
    Outcome,
    adamw,
    batch,
    fsdp2,
    gathered,
    rank,
    stream_of,
    tensor_parallel,
)

QUIET = {"accelerator": "cpu", "devices": 2, "enable_progress_bar": False}
QUIET |= {"enable_model_summary": False, "use_distributed_sampler": False}


class OnCpu(FSDPStrategy):
    """Lightning refuses its own class on a CPU, and would give FSDP a GPU's index."""

    def _setup_model(self, model):
        return FSDP(model, device_id=self.root_device, **self.kwargs)

    def lightning_module_state_dict(self):
        return self.model.state_dict()  # torch crashes when it offloads a CPU's weights to the CPU


class Module(L.LightningModule):
    def __init__(self, layout, left_out=None, poisoned_at=None):
        super().__init__()
        self.poisoned_at = poisoned_at
        self.net, self.layout, self.left_out = Net(), layout, left_out
        self.weights = {}

    @property
    def backbone(self):
        return self.net.side

    def configure_model(self):
        if self.layout == "fsdp2":
            fsdp2(self.net, mesh=self.device_mesh["data_parallel"])
        elif self.layout == "tensor-parallel":
            tensor_parallel(self.net, self.device_mesh["tensor_parallel"])

    def training_step(self, tokens):
        loss = self.net(tokens)
        if not self.automatic_optimization:
            self.manual_backward(loss)
            self.optimizers().step()
            self.optimizers().zero_grad()
        return loss

    def on_before_optimizer_step(self, optimizer):
        if (self.global_step + 1, rank()) == (self.poisoned_at, 1):
            gradients = [p.grad for p in self.parameters() if p.grad is not None and p.grad.numel()]
            getattr(gradients[-1], "_local_tensor", gradients[-1]).fill_(torch.nan)

    def validation_step(self, tokens):
        self.net(tokens)

    def on_train_batch_end(self, *_):
        self.weights[self.global_step] = gathered(self.trainer.strategy.model)

    def configure_optimizers(self):
        held = self.named_parameters()
        return adamw([p for n, p in held if p.requires_grad and f".{self.left_out}." not in n])

    def train_dataloader(self):
        return DataLoader([batch(n, stream_of(self.layout)) for n in range(4)], batch_size=None)

    def val_dataloader(self):
        return DataLoader([batch(0, 0)], batch_size=None)


def fit(layout, *, left_out=None, finetune=False, manual=False, poisoned_at=None, **options):
    strategy = "ddp"
    if layout.startswith("fsdp1"):
        strategy = OnCpu(auto_wrap_policy={Block} if layout == "fsdp1-blocks" else None)
    elif layout != "ddp":
        sizes = (2, 1) if layout == "fsdp2" else (1, 2)
        strategy = ModelParallelStrategy(*sizes)
    module, monitor = Module(layout, left_out, poisoned_at), ParamUpdateMonitor(**OPTIONS | options)
    module.automatic_optimization = not manual
    callbacks = [monitor, ModelCheckpoint(save_top_k=1)]
    callbacks += [BackboneFinetuning(1)] if finetune else []
    try:
        L.Trainer(strategy=strategy, max_epochs=2, callbacks=callbacks, **QUIET).fit(module)
    except ParamUpdateError as error:
        return Outcome.of(monitor, error), module.weights
    return Outcome.of(monitor), module.weights


class PoisonedMonitor(ParamUpdateMonitor):
    """Plants a NaN on rank 1 at step 8. Spawned ranks return nothing, so each notes its error."""

    def on_train_batch_end(self, trainer, module, *args):
        if (trainer.global_step, trainer.global_rank) == (8, 1):
            module.net.side.bias.data[0] = torch.nan
        try:
            super().on_train_batch_end(trainer, module, *args)
        except ParamUpdateError as error:
            Path(f"raised-{trainer.global_rank}").write_text(error.findings[0].rule)
            distributed.barrier()  # the launcher kills the other rank when the first one exits
            raise


def fit_by_spawning():
    """Lightning starts the ranks itself, so this process must not look like one."""
    distributed.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE", "MASTER_PORT"):
        del os.environ[name]
    callbacks = [PoisonedMonitor(**OPTIONS)]
    trainer = L.Trainer(strategy="ddp_spawn", max_epochs=2, callbacks=callbacks, **QUIET)
    try:
        trainer.fit(Module("ddp"))
    except torch.multiprocessing.ProcessRaisedException as error:
        return str(error)
    return "nothing was raised"
