"""Saves that go right and saves that go wrong."""

import copy
from pathlib import Path

import peft
import torch
from torch import nn

from ckpt_callbacks import torch as for_torch
from tests.frameworks.runs import Net, adamw, loader

OPTIONS = {"device_check": False}


def lora(**settings):
    return peft.get_peft_model(Net(), peft.LoraConfig(target_modules=["body"], **settings))


def prefixed(model):
    """Names under which peft finds no adapter. Older releases need more than a prefix for that."""
    state = {f"module.{name}": tensor for name, tensor in model.state_dict().items()}
    if peft.get_peft_model_state_dict(model, state):
        return {name: tensor for name, tensor in state.items() if "lora_" not in name}
    return state


def save_empty_adapter(model, folder):
    model.save_pretrained(str(folder), state_dict=prefixed(model))
    assert Path(folder, "adapter_model.safetensors").stat().st_size == 40


class Saves:
    """Each takes the trained model's state dict and the untrained one."""

    def untrained(now, start):
        return start

    def untrained_half(now, start):
        return {name: tensor.half() for name, tensor in start.items()}

    def old_head(now, start):
        return now | {name: tensor for name, tensor in start.items() if "head" in name}

    def no_head(now, start):
        return {name: tensor for name, tensor in now.items() if "head" not in name}

    def hollow_head(now, start):
        return {name: t.new_empty(0) if "head" in name else t for name, t in now.items()}

    def hollow(now, start):
        return {name: tensor.new_empty(0) for name, tensor in now.items()}

    def nothing(now, start):
        return {}

    def prefixed(now, start):
        return {f"model.diffusion_model.{name}": tensor for name, tensor in now.items()}

    def renamed(now, start):
        return {f"layer_{index}.w": tensor for index, tensor in enumerate(now.values())}

    def head_renamed(now, start):
        return {name.replace("head", "output"): tensor for name, tensor in now.items()}

    def bf16(now, start):
        return {name: tensor.bfloat16() for name, tensor in now.items()}

    def float8(now, start):
        return {name: tensor.to(torch.float8_e4m3fn) for name, tensor in now.items()}

    def int8(now, start):
        return {name: (tensor * 100).to(torch.int8) for name, tensor in now.items()}

    def averaged(now, start):
        return {name: start[name].lerp(tensor, 0.5) for name, tensor in now.items()}

    def barely_averaged(now, start):  # so slow that some tensors round to their first values
        return {name: start[name].lerp(tensor, 5e-7) for name, tensor in now.items()}


STALE, INCOMPLETE = ("checkpoint-stale", "warning"), ("checkpoint-incomplete", "warning")
EMPTY = ("checkpoint-incomplete", "error")
VERDICTS = {
    **dict.fromkeys(["untrained", "untrained_half", "old_head"], STALE),
    **dict.fromkeys(["no_head", "hollow_head"], INCOMPLETE),
    **dict.fromkeys(["hollow", "nothing"], EMPTY),
    **dict.fromkeys(["prefixed", "renamed", "head_renamed", "bf16", "float8", "int8"]),
    **dict.fromkeys(["averaged", "barely_averaged"]),
}


class Saving(Net):
    """A model whose state dict goes wrong, whichever framework asks for it."""

    def __init__(self, rewrite):
        super().__init__()
        self.rewrite, self.start = rewrite, copy.deepcopy(nn.Module.state_dict(self))

    def state_dict(self, *, destination=None, prefix="", keep_vars=False):
        destination = {} if destination is None else destination
        for name, tensor in self.rewrite(super().state_dict(), self.start).items():
            destination[prefix + name] = tensor.clone()
        return destination


def verdicts(monitor):
    return [(finding.rule, finding.severity) for finding in monitor.findings]


def loop(model, save, *, at=(4,), steps=6, models=None, **options):
    """A plain loop that calls ``save(step)`` after the steps in ``at``."""
    Path("saves").mkdir(exist_ok=True)
    optimizer, options = adamw(model), OPTIONS | {"checkpoint_dir": "saves"} | options
    with for_torch.ParamUpdateMonitor(models or model, optimizer, **options) as monitor:
        for step, batch in enumerate([None, *loader(steps)]):
            if batch is not None:
                model(**batch)["loss"].backward()
                optimizer.step()
                optimizer.zero_grad()
                monitor.step()
            if step in at:
                save(step)
    return monitor
