"""The tensors of Llama-shaped models, with gradients and Adam's state but no forward pass."""

import contextlib
import io
import tempfile

import torch
from torch import nn

from ckpt_callbacks.torch import ParamUpdateMonitor

# Layers, width, the width of keys and of the MLP, tokens, and LoRA's rank.
SHAPES = {
    "1B": (16, 2048, 512, 8192, 128256, 0),
    "7B": (32, 4096, 4096, 11008, 32000, 0),
    "7B LoRA": (32, 4096, 4096, 11008, 32000, 16),
}
EVERY = 50


def _layer(kind, shape, dtype, device):
    layer = kind(*shape[::-1] if kind is nn.Linear else shape, device="meta")
    layer.weight = nn.Parameter(torch.empty(shape, dtype=dtype, device=device))
    layer.bias = None
    return layer


def llama(name, device, shrink=1):
    """In bf16, with adapters in fp32. ``shrink`` divides every width. The 1B's head is tied."""
    layers, *widths, rank = SHAPES[name]
    width, keys, mlp, tokens = (each // shrink for each in widths)

    def layer(kind, *shape):
        return _layer(kind, shape, torch.bfloat16, device).requires_grad_(not rank)

    def linear(outputs, inputs):
        base = layer(nn.Linear, outputs, inputs)
        for half, shape in {"lora_A": (rank, inputs), "lora_B": (outputs, rank)}.items():
            if rank:
                base.add_module(half, _layer(nn.Linear, shape, torch.float32, device))
        return base

    def block():
        shapes = {"q": width, "k": keys, "v": keys, "o": width, "gate": mlp, "up": mlp}
        parts = {f"{key}_proj": linear(outputs, width) for key, outputs in shapes.items()}
        parts["down_proj"] = linear(width, mlp)
        return nn.ModuleDict(parts | {f"norm{i}": layer(nn.LayerNorm, width) for i in (1, 2)})

    model = nn.Module()
    model.embed_tokens = layer(nn.Embedding, tokens, width)
    model.layers = nn.ModuleList(block() for _ in range(layers))
    model.norm = layer(nn.LayerNorm, width)
    if name != "1B":
        model.lm_head = layer(nn.Linear, tokens, width)
    return model


class Idle(torch.optim.Optimizer):
    """Has Adam's state and fires the hooks, but does no work: every cost is the monitor's."""

    def __init__(self, weights):
        super().__init__(weights, {"lr": 1e-2, "betas": (0.9, 0.999), "eps": 1e-8})
        for weight in weights:
            self.state[weight] = {"exp_avg": weight.grad, "exp_avg_sq": weight.grad, "step": 1}

    def step(self, closure=None):
        pass


class Run(contextlib.ExitStack):
    """A healthy run, past its early checks."""

    def __init__(self, model, **options):
        super().__init__()
        torch.manual_seed(0)
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        for weight in model.parameters():
            weight.data.normal_(0, 0.02)
        for weight in self.weights:
            weight.grad = weight.detach().clone().fill_(1e-3)
        self.optimizer, self.steps = Idle(self.weights), 0
        self.enter_context(contextlib.redirect_stdout(io.StringIO()))
        options |= {"log_dir": self.enter_context(tempfile.TemporaryDirectory())}
        self.monitor = ParamUpdateMonitor(
            model, self.optimizer, every_n_steps=EVERY, device_check=False, **options
        )
        self.push(self.monitor)
        self.until_a_check()
        self.step()

    def step(self):
        self.steps += 1
        self.optimizer.step()
        self.monitor.step()

    def until_a_check(self):
        """Take the steps before the next logged check, and move the weights for it."""
        while True:
            is_next = (self.steps + 1) % EVERY == 0
            if is_next or self.steps + 1 in (1, 3, 20):
                with torch.no_grad():
                    torch._foreach_add_(self.weights, 1e-3 * (-1) ** (self.steps // EVERY))
            if is_next:
                assert not self.monitor.findings, self.monitor.findings
                return
            self.step()
