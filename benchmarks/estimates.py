"""How far the figures from a sample are from the exact ones, in a real fine-tune.

Two monitors watch one run of distilgpt2: one with exact copies, and one with none.
"""

import contextlib
import io
import pydoc_data.topics
import tempfile

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from ckpt_callbacks.torch import ParamUpdateMonitor

NAME, STEPS = "distilbert/distilgpt2", 50
FIGURES = ("value_update_rate", "relative_update", "mean_delta", "max_delta")


def reports(folder):
    torch.manual_seed(0)
    text = "\n".join(pydoc_data.topics.topics.values())[:100_000]  # Python's own manual
    tokens = torch.tensor(AutoTokenizer.from_pretrained(NAME)(text, verbose=False)["input_ids"])
    windows, model = tokens.unfold(0, 64, 64), AutoModelForCausalLM.from_pretrained(NAME).train()
    optimizer = torch.optim.AdamW(model.parameters(), 5e-5, fused=True)
    monitors = [
        ParamUpdateMonitor(model, optimizer, memory_budget=size, log_dir=f"{folder}/{size}")
        for size in (None, 0)
    ]
    for _ in range(STEPS):
        batch = windows[torch.randint(len(windows), (2,))]
        model(input_ids=batch, labels=batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        for monitor in monitors:
            monitor.step()
    for monitor in monitors:
        monitor.close()
    return [monitor.report for monitor in monitors]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        exact, sampled = reports(folder)
    matrices = [name for name, tensor in exact.tensors.items() if len(tensor.shape) > 1]
    print(f"The estimate's error over {STEPS} steps, for {len(matrices)} matrices")
    for figure in FIGURES:
        errors = [sampled.tensors[n][figure] / exact.tensors[n][figure] - 1 for n in matrices]
        worst = int(np.abs(errors).argmax())
        print(
            f"  {figure:18} median {np.median(np.abs(errors)):6.1%}, "
            f"worst {errors[worst]:+6.1%} in {matrices[worst]}"
        )
