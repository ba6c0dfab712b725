"""Weights that use no random numbers, so that golden output holds on every version of torch."""

import json
import math
import sys
from pathlib import Path

import torch
from safetensors.torch import save_file

COMMAND = [sys.executable, "-m", "ckpt_callbacks"]


def _wave(shape, phase):
    return torch.arange(math.prod(shape), dtype=torch.float64).mul(phase).sin().view(shape)


def state(shapes, step, still=()):
    """Each tensor moves at its own pace, but for those whose names hold a word of ``still``."""
    tensors = {}
    for index, (name, shape) in enumerate(shapes.items(), 1):
        start = 0 if "lora_B" in name else 0.1 * _wave(shape, index)
        pace = 0 if any(word in name for word in still) else 1.07e-4 * index
        tensors[name] = (start + step * pace * _wave(shape, index + 0.37)).float()
    return tensors


def transformer(step, still=("embed",)):
    block = {"attn.q_proj.weight": (8, 8), "mlp.fc1.weight": (16, 8), "norm.weight": (8,)}
    blocks = {f"layers.{i}.{name}": shape for i in range(3) for name, shape in block.items()}
    return state({"embed.weight": (32, 8), **blocks, "lm_head.weight": (32, 8)}, step, still)


def adapter(step, still=()):
    halves = {"A": (2, 8), "B": (8, 2)}
    shapes = {f"layers.{i}.q_proj.lora_{h}.weight": s for i in range(12) for h, s in halves.items()}
    return state(shapes, step, still)


def save(tensors, path):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    (save_file if str(path).endswith(".safetensors") else torch.save)(tensors, path)


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)
