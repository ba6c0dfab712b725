"""Tensors that stop between a run's checkpoints, from real training, beside healthy twins."""

from contextlib import closing

import pytest
import torch
from torch import nn

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._compare import CompareOptions, Series

EVERY = 20


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(nn.Linear(32, 64), nn.LayerNorm(64), nn.Linear(64, 32))
        self.experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(3))
        self.head = nn.Linear(32, 32)
        nn.init.uniform_(self.body[1].weight, 0.2, 2.0)  # as in a pretrained model

    def forward(self, x):
        hidden = self.body(x)
        return self.head(hidden + sum(expert(hidden) for expert in self.experts))


def history(frozen=(), *, rate=lambda step: 1.0, dtype=None, saved_as=None, steps=100, **options):
    """Each report's findings, by step. ``frozen`` maps steps to what is (un)frozen after them."""
    model = Net().to(dtype)
    optimizer = torch.optim.AdamW(model.parameters(), options.pop("lr", 1e-3))
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, rate)
    found = {}
    with closing(Series(CompareOptions(**options))) as series:
        for step in range(steps + 1):
            if step % EVERY == 0 or step == steps:
                state = {name: t.to(saved_as) for name, t in model.state_dict().items()}
                torch.save(state, f"step{step}.pt")
                if report := series.add(open_checkpoint(f"step{step}.pt")):
                    found[step] = [f for f in report.findings if f.rule != "precision-loss"]
            if step in frozen:
                for weight in model.get_submodule(frozen[step]).parameters():
                    weight.requires_grad_(not weight.requires_grad)
            x = torch.randn(8, 32).to(dtype)
            (model(x) - x.flip(1)).float().square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            scheduler.step()
    return {step: findings for step, findings in found.items() if findings}


def names(module):
    return sorted(name for name in Net().state_dict() if name.startswith(f"{module}."))


def levels(found):
    return {step: [(f.rule, f.severity) for f in findings] for step, findings in found.items()}


def linear_to_zero(end):
    return lambda step: max(0.0, 1 - step / end)


PRECISIONS = [{}, {"saved_as": torch.bfloat16}, {"dtype": torch.bfloat16}, {"threshold": 1e-4}]


@pytest.mark.parametrize("settings", PRECISIONS, ids=str)
@pytest.mark.parametrize("rate", [lambda step: 1.0, linear_to_zero(100)], ids=["constant", "decay"])
def test_a_part_that_stops_is_named_with_its_step(settings, rate):
    found = history({30: "body"}, rate=rate, **settings)
    assert levels(found) == {step: [("stopped-learning", "warning")] for step in (60, 80, 100)}
    [finding] = found[60]
    # In pure bf16 the norm's weight never moved in the first place.
    assert set(names("body")) - {"body.1.weight"} <= set(finding.names) <= set(names("body"))
    assert "by step 40" in finding.message


@pytest.mark.parametrize("settings", PRECISIONS, ids=str)
@pytest.mark.parametrize("lr", [1e-2, 3e-3, 1e-3, 1e-4])
@pytest.mark.parametrize("power", [1, 4])
def test_the_tail_of_a_schedule_is_no_stop(settings, lr, power):
    found = history(rate=lambda step: linear_to_zero(100)(step) ** power, lr=lr, **settings)
    assert "stopped-learning" not in [f.rule for findings in found.values() for f in findings]


def test_a_schedule_that_ends_at_zero_is_excused_once_and_a_sudden_stop_is_not():
    assert levels(history(rate=linear_to_zero(60))) == {
        80: [("nothing-updated", "warning")],
        100: [("nothing-updated", "error")],
    }
    assert levels(history(rate=lambda step: step < 80)) == {100: [("nothing-updated", "error")]}


def test_a_stop_after_ordinary_drops_of_the_rate_is_not_excused():
    found = history(rate=lambda step: 0.2 ** (step // 20) * (step < 60), lr=1e-2, steps=80)
    assert levels(found) == {80: [("nothing-updated", "error")]}


def test_one_expert_is_info_and_all_of_a_layer_a_warning():
    assert levels(history({60: "experts.1"}, steps=80)) == {80: [("stopped-learning", "info")]}
    [finding] = history({60: "experts"}, steps=80)[80]
    assert (finding.severity, sorted(finding.names)) == ("warning", names("experts"))


def test_each_stop_keeps_its_own_step_until_it_learns_again():
    found = history({20: "body", 40: "head", 80: "body"})
    stops = {step: [f.message.split(" by ")[1][:7] for f in found[step]] for step in found}
    both = ["step 20", "step 40"]
    assert stops == {40: ["step 20"], 60: both, 80: both, 100: ["step 40"]}


def test_what_never_learned_or_is_ignored_has_not_stopped():
    assert history({0: "body"}) == {}
    assert history({40: "body"}, ignore="body") == {}


def test_a_last_save_just_after_the_one_before_proves_nothing():
    assert history({60: "head"}, steps=62) == {}
