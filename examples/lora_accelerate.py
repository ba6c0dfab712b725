"""Fine-tune distilgpt2 with LoRA under Accelerate.

    python examples/lora_accelerate.py          # healthy
    python examples/lora_accelerate.py --bug    # the optimizer is built before the adapters exist

Needs peft and the `accelerate` extra. The first run downloads the model (350 MB).
"""

import argparse
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import set_seed
from peft import LoraConfig, get_peft_model
from torch.utils.data import DataLoader, RandomSampler
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckpt_callbacks.accelerate import ParamUpdateMonitor

MODEL = "distilbert/distilgpt2"
LORA = LoraConfig(task_type="CAUSAL_LM", r=8, target_modules=["c_attn"], fan_in_fan_out=True)


def model_and_optimizer(bug):
    model = AutoModelForCausalLM.from_pretrained(MODEL)
    # The bug: a list made before get_peft_model holds only the base weights, which it freezes.
    too_early = list(model.parameters())
    model = get_peft_model(model, LORA).train()
    return model, torch.optim.AdamW(too_early if bug else model.parameters(), lr=2e-3)


def text_loader(batches):
    text = Path(__file__).with_name("lighthouse.txt").read_text(encoding="utf-8")
    windows = torch.tensor(AutoTokenizer.from_pretrained(MODEL)(text).input_ids).unfold(0, 16, 1)
    return DataLoader(windows, 2, sampler=RandomSampler(windows, num_samples=2 * batches))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--bug", action="store_true", help="build the optimizer too early")
    parser.add_argument("--steps", type=int, default=60)
    args = parser.parse_args()

    set_seed(0)
    accelerator = Accelerator(log_with="tensorboard", project_dir="runs/lora-accelerate")
    accelerator.init_trackers(time.strftime("%Y%m%d-%H%M%S"))
    model, optimizer = model_and_optimizer(args.bug)
    model, optimizer, loader = accelerator.prepare(model, optimizer, text_loader(args.steps))

    with ParamUpdateMonitor(accelerator, model, optimizer, every_n_steps=5) as monitor:
        for step, tokens in enumerate(loader, start=1):
            loss = model(input_ids=tokens, labels=tokens).loss
            accelerator.backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            monitor.step(step)
            accelerator.log({"loss": loss.item()}, step=step)
            if step % 10 == 0:
                accelerator.print(f"step {step}: loss {loss.item():.2f}")
    accelerator.end_training()


if __name__ == "__main__":
    main()
