"""Every part of the package knows a LoRA pair by the same spellings."""

import copy

import pytest
import torch
from torch import nn

from ckpt_callbacks import compare
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._core.model.roles import lora_half, lora_pattern, zero_partners
from ckpt_callbacks.torch import ParamUpdateMonitor

each_spelling = pytest.mark.parametrize(
    ("down", "up"),
    [
        ("lora_A", "lora_B"),
        ("lora_a", "lora_b"),
        ("loraA", "loraB"),
        ("LoRA_A", "LoRA_B"),
        ("lora_down", "lora_up"),
        ("lora.down", "lora.up"),
        ("to_q_lora.down", "to_q_lora.up"),
        ("lora_linear_layer.down", "lora_linear_layer.up"),
        ("lora_A.default", "lora_B.default"),
    ],
)


def adapted(down, up):
    """The model, and its three layers."""
    torch.manual_seed(0)
    model, layers = nn.Module(), [nn.Linear(8, 2, False), nn.Linear(2, 8, False), nn.Linear(8, 8)]
    nn.init.zeros_(layers[1].weight)
    for name, layer in zip((down, up, "head"), layers, strict=True):
        *parents, last = name.split(".")
        owner = model
        for parent in parents:
            owner.add_module(parent, getattr(owner, parent, nn.Module()))
            owner = getattr(owner, parent)
        owner.add_module(last, layer)
    return model, *layers


@each_spelling
def test_a_pair_is_known_by_name(down, up):
    a, b = f"h.0.{down}.weight", f"h.0.{up}.weight"
    assert (lora_half(a), lora_half(b)) == ("lora_a", "lora_b")
    assert zero_partners([a, b, f"h.1.{down}.weight"]) == {a: b}
    assert all(map(Patterns(lora_pattern(a)).matches, (a, b)))


@pytest.mark.parametrize("parent", ["unet_lora.up_blocks.0", "lora.down_blocks.0", "lora_a.q"])
def test_a_parents_name_does_not_decide(parent):
    a, b = f"{parent}.lora_A.weight", f"{parent}.lora_B.weight"
    assert (lora_half(a), lora_half(b), zero_partners([a, b])) == ("lora_a", "lora_b", {a: b})


def test_an_embeddings_adapter_starts_with_the_other_half_at_zero():
    a, b = "wte.lora_embedding_A.default", "wte.lora_embedding_B.default"
    assert zero_partners([a, b]) == {b: a}


@pytest.mark.parametrize("name", ["flora_a.w", "lora_bias", "lora.up_blocks.0.w", "mlp.up.weight"])
def test_a_lookalike_is_no_half(name):
    assert lora_half(name) is None


@each_spelling
def test_a_half_that_waits_for_its_partner_is_not_blamed(down, up):
    model, a, b, head = adapted(down, up)
    groups = [{"params": [a.weight, *head.parameters()]}, {"params": [b.weight], "lr": 0.0}]
    optimizer, before = torch.optim.AdamW(groups), copy.deepcopy(model.state_dict())

    with ParamUpdateMonitor(model, optimizer, device_check=False) as monitor:
        for x in torch.randn(25, 4, 8):
            head(x + b(a(x))).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()

    assert monitor.findings == []
    assert {"lora_a", "lora_b"} < monitor.report.categories.keys()
    found = {finding.rule: finding.names for finding in compare(before, model).findings}
    assert found["adapter-untrained"] == [f"{up}.weight"]
