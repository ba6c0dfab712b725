"""Fine-tune distilgpt2 with LoRA under Lightning.

    python examples/lora_lightning.py          # healthy
    python examples/lora_lightning.py --bug    # the optimizer misses the first block

Needs peft and the `lightning` extra. The first run downloads the model (350 MB).
"""

import argparse
from pathlib import Path

import lightning as L
import torch
from lightning.pytorch.loggers import TensorBoardLogger
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, RandomSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckpt_callbacks import ParamUpdateMonitor

MODEL = "distilbert/distilgpt2"
LORA = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)


class FineTune(L.LightningModule):
    def __init__(self, bug):
        super().__init__()
        self.model = get_peft_model(AutoModelForCausalLM.from_pretrained(MODEL), LORA).train()
        self.bug = bug

    def training_step(self, tokens):
        loss = self.model(input_ids=tokens, labels=tokens).loss
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self):
        # The bug: an off-by-one slice. The other five blocks learn, so the loss still falls.
        blocks = self.model.transformer.h[1:] if self.bug else self.model.transformer.h
        return torch.optim.AdamW([p for p in blocks.parameters() if p.requires_grad], lr=2e-3)


def text_loader(batches):
    text = Path(__file__).with_name("lighthouse.txt").read_text(encoding="utf-8")
    windows = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids).unfold(0, 16, 1)
    return DataLoader(windows, 2, sampler=RandomSampler(windows, num_samples=2 * batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bug", action="store_true", help="leave one block out of the optimizer")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    L.seed_everything(0, verbose=False)
    trainer = L.Trainer(
        max_epochs=1,
        devices=1,
        logger=TensorBoardLogger("runs", name="lora-lightning"),
        log_every_n_steps=1,
        enable_checkpointing=False,
        enable_model_summary=False,
        callbacks=[ParamUpdateMonitor(every_n_steps=5)],
    )
    trainer.fit(FineTune(args.bug), text_loader(args.steps))


if __name__ == "__main__":
    main()
