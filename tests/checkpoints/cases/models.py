"""Tiny models, and two steps of training."""

from __future__ import annotations

from typing import Any

import torch
from torch import nn

from tests.checkpoints.cases.catalog import State


def snapshot(model: nn.Module) -> State:
    return {key: value.detach().clone() for key, value in model.state_dict().items()}


def cast(state: State, dtype: torch.dtype) -> State:
    return {key: value.to(dtype) for key, value in state.items()}


def mlp() -> nn.Sequential:
    """Six tensors; the first layer is frozen, so training changes four."""
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 16), nn.Linear(16, 4))
    model[0].requires_grad_(False)
    return model


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-2)


def train(model: nn.Module, optimizer: torch.optim.Optimizer, tokens: bool = False) -> None:
    for _ in range(2):
        optimizer.zero_grad()
        if tokens:
            ids = torch.randint(0, 32, (4, 8))
            loss = model(input_ids=ids, labels=ids).loss
        else:
            loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()


def before_and_after(model: nn.Module) -> tuple[State, State]:
    before = snapshot(model)
    train(model, adam(model))
    return before, snapshot(model)


def llama(tied: bool = False) -> Any:
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    config = LlamaConfig(
        vocab_size=32,
        hidden_size=16,
        intermediate_size=32,
        num_hidden_layers=2,
        num_attention_heads=2,
        tie_word_embeddings=tied,
    )
    model = LlamaForCausalLM(config)
    model.model.layers[0].requires_grad_(False)
    return model
