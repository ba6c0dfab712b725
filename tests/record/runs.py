"""A small stack of layers, runs of it with a fault to choose, and their reports."""

import json
from pathlib import Path

import torch
from torch import nn
from typer.testing import CliRunner

from ckpt_callbacks._cli import app
from ckpt_callbacks.torch import ParamUpdateMonitor

QUIET = {"every_n_steps": 10, "device_check": False, "fail_on": "never"}


class Stack(nn.Module):
    def __init__(self, depth=4, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.layers = nn.ModuleList(
            nn.ModuleDict({"q_proj": nn.Linear(8, 8), "v_proj": nn.Linear(8, 8)})
            for _ in range(depth)
        )
        self.head = nn.Linear(8, 8)
        self.detached = None

    def forward(self, x):
        hidden = x
        for index, layer in enumerate(self.layers):
            branch = layer.v_proj(layer.q_proj(hidden).tanh())
            hidden = hidden + (branch.detach() if index == self.detached else branch)
        return (self.head(hidden) - x.flip(1).sin()).square().mean()


def names_of(layer):
    return [f"layers.{layer}.{p}_proj.{leaf}" for p in "qv" for leaf in ("weight", "bias")]


def by_layer(model, kind=torch.optim.AdamW, lr=1e-3):
    return kind([{"params": part.parameters()} for part in (*model.layers, model.head)], lr)


def detach(layer):
    return lambda model, optimizer: setattr(model, "detached", layer)


def freeze(layer):
    return lambda model, optimizer: model.layers[layer].requires_grad_(False)


def scale_rate(layer, factor):
    def scale(model, optimizer):
        optimizer.param_groups[layer]["lr"] *= factor

    return scale


def take_steps(model, optimizer, monitor, steps, events=None, saves=None):
    """``events`` says what to do before a step. ``saves`` is a folder for every tenth."""
    for step in steps:
        if step in (events or {}):
            events[step](model, optimizer)
        if saves and step % 10 == 0:
            Path(saves).mkdir(exist_ok=True)
            torch.save(model.state_dict(), f"{saves}/step-{step}.pt")
        model(torch.randn(16, 8)).backward()
        optimizer.step()
        optimizer.zero_grad()
        monitor.step()


def train(log_dir, steps=60, events=None, *, model=None, optimizer=by_layer, saves=None, **options):
    model, events = model or Stack(), dict(events or {})
    optimizer = optimizer(model)
    if 0 in events:
        events.pop(0)(model, optimizer)
    with ParamUpdateMonitor(model, optimizer, log_dir=log_dir, **QUIET | options) as monitor:
        take_steps(model, optimizer, monitor, range(steps), events, saves)
    return monitor


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def report(*arguments, status=0):
    result = command("report", *arguments, "--json")
    assert result.exit_code == status, result.output
    return json.loads(result.stdout, parse_constant=lambda name: 1 / 0)


def spans(content):
    return [(check["step_before"], check["step"]) for check in content["checks"]]


def rules(content):
    return [finding["rule"] for finding in content["findings"]]
