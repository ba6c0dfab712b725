"""A plain training loop for the engine's tests."""

import torch
from torch import nn


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 16), nn.Dropout(0.1), nn.LayerNorm(16), nn.Linear(16, 2))


def loss_of(model):
    return model(torch.randn(4, 8)).square().mean()


def train(model, optimizer, monitor, steps, loss=loss_of):
    for _ in range(steps):
        loss(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        if monitor is not None:
            monitor.step()
