"""Experts and rows across shards, replicas outside DDP, and alarms that one rank raises."""

import math

import pytest
import torch
from torch import distributed, nn

from tests.distributed.launch import launch, quietly
from tests.distributed.training import (
    LAYOUTS,
    WIDTH,
    Net,
    adamw,
    agreed,
    batch,
    gathered,
    rank,
    stream_of,
    train,
)

SHARDED = ["ddp", "fsdp1-flat", "fsdp1-original", "fsdp2"]


def outcome_of(function, *args, **kwargs):
    return agreed([each.value for each in launch(function, *args, **kwargs)])


class Inside(Net):
    """Five experts, a fused qkv and three added tokens, none of which divide evenly."""

    def __init__(self, bug):
        super().__init__()
        self.bug, self.qkv = bug, nn.Linear(WIDTH, 3 * WIDTH)
        self.experts = nn.ParameterDict({"stack": torch.randn(5, WIDTH, WIDTH) / 3})
        self.table = nn.Embedding(19, 9)
        self.table.weight.data[-3:] = torch.randn(9)

    def forward(self, tokens):
        q, k, v = self.qkv(self.embed(tokens)).chunk(3, -1)
        x = (q @ (k.detach() if self.bug else k).T).softmax(-1) @ v
        x = x[:, None] @ self.experts["stack"][tokens % 2 * 3 if self.bug else tokens % 5]
        # Only the first rank meets the added token, and only the last holds its row.
        rows = self.table(torch.tensor([1, 3 if rank() else 17, 2, 4, 5]))
        rows = torch.cat([rows[:1], rows[1:2].detach() if self.bug else rows[1:2], rows[2:]])
        return super().forward(tokens) + x.square().mean() + rows.sin().mean()


def _inside(layout, bug):
    model = LAYOUTS[layout](Inside(bug))
    return train(model, adamw(model.parameters()), 16)


@pytest.mark.parametrize("layout", SHARDED)
def test_parts_are_followed_across_shards(layout):
    said = {finding.rule: finding.message for finding in outcome_of(_inside, layout, True).findings}
    assert said.keys() == {"idle-experts", "idle-slice", "untrained-rows"}
    assert "experts 1-2, 4 of 5 have had no gradient since step 0" in said["idle-experts"]
    assert said["idle-slice"].startswith("The key slice")
    assert said["untrained-rows"].startswith("Row 17 is used")
    assert agreed(quietly(_inside, layout, False)).findings == []


def _one_step(layout):
    model = LAYOUTS[layout](Net())
    optimizer, weights = adamw(model.parameters()), []
    optimizer.param_groups[0]["weight_decay"] = 0.0
    each_step = lambda _: weights.append(gathered(model))  # noqa: E731
    figures = train(
        model, optimizer, 4, stream=stream_of(layout), each_step=each_step
    ).report.summary
    squares = [
        sum(float((each**2).sum()) for each in part)
        for part in (
            [weights[3][name].astype(float) - weights[2][name] for name in weights[3]],
            weights[2].values(),
        )
    ]
    return figures.step_update, math.sqrt(squares[0] / squares[1]), figures.gradient_norm


def _whole_gradient_norm():
    model = Net()
    optimizer = adamw(model.parameters())
    optimizer.param_groups[0]["weight_decay"] = 0.0
    for step in range(1, 5):
        optimizer.zero_grad()
        (sum(model(batch(step, stream)) for stream in (0, 1)) / 2).backward()
        optimizer.step()
    return math.sqrt(sum(float(p.grad.double().square().sum()) for p in model.parameters()))


@pytest.mark.parametrize("layout", SHARDED)
def test_the_figures_of_one_step_are_those_of_the_whole_model(layout):
    found, expected, gradient_norm = agreed(quietly(_one_step, layout))
    assert found == pytest.approx(expected, rel=1e-4)
    assert gradient_norm == pytest.approx(_whole_gradient_norm(), rel=1e-3)


def _clipped_on_one_rank(layout, bug):
    model = LAYOUTS[layout](Net())
    optimizer = adamw(model.parameters())

    def clip(*_):
        for name, parameter in model.named_parameters():
            if "norm" in name and parameter.grad is not None and not (bug and rank()):
                getattr(parameter.grad, "_local_tensor", parameter.grad).mul_(torch.rand(()))

    optimizer.register_step_pre_hook(clip)
    return train(model, optimizer, stream=stream_of(layout))


@pytest.mark.parametrize(("layout", "ranks"), [("tensor-parallel", 2), ("hybrid-fsdp2", 4)])
def test_norms_that_are_clipped_on_one_rank_alone(layout, ranks):
    outcome = outcome_of(_clipped_on_one_rank, layout, True, ranks=ranks)
    [finding] = outcome.findings
    assert (finding.rule, finding.severity, outcome.steps) == ("replica-drift", "warning", 8)
    assert "blocks.0.norm.weight" in finding.names
    assert not any(".up." in name for name in finding.names) or layout != "tensor-parallel"
    assert agreed(quietly(_clipped_on_one_rank, layout, False, ranks=ranks)).findings == []


def _nudged_replica(layout):
    model = LAYOUTS[layout](Net())

    def nudge(step):
        if step == 6 and rank() == 3:
            for parameter in model.parameters():
                getattr(parameter, "_local_tensor", parameter).data += 1e-3

    return train(model, adamw(model.parameters()), stream=stream_of(layout), each_step=nudge)


@pytest.mark.parametrize("layout", ["hybrid-fsdp1", "fsdp2-over-tensor-parallel"])
def test_one_replica_of_a_shard_parts_from_the_others(layout):
    [finding] = outcome_of(_nudged_replica, layout, ranks=4).findings
    assert (finding.rule, finding.step) == ("replica-drift", 8)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, in_backward):
        ctx.in_backward, x = in_backward, x.clone()
        if not in_backward:
            distributed.all_reduce(x)
        return x

    @staticmethod
    def backward(ctx, gradient):
        gradient = gradient.clone()
        if ctx.in_backward:
            distributed.all_reduce(gradient)
        return gradient, None


class SplitByHand(nn.Module):
    """As in Megatron: plain tensors, of which the matrices and one bias of zeros are shards."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(rank())
        self.norm, self.up = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 6)
        self.down = nn.Linear(6, WIDTH, bias=False)
        nn.init.zeros_(self.up.bias)

    def forward(self, tokens):
        x = (tokens[:, None] * torch.arange(WIDTH)).sin()
        hidden = self.up(_AllReduce.apply(self.norm(x), True)).tanh()
        return (_AllReduce.apply(self.down(hidden), False) - x).square().mean()


def _split_by_hand(bug):
    model = SplitByHand()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    if not (bug and rank()):
        optimizer.register_step_pre_hook(lambda *_: _clip(model.norm))
    return train(model, optimizer, stream=0)


def _clip(module):
    nn.utils.clip_grad_norm_(module.parameters(), 1e-3)


def test_replicas_of_a_model_that_is_split_by_hand():
    found = outcome_of(_split_by_hand, True).found
    assert found == [("replica-drift", ["norm.bias", "norm.weight"])]
    assert agreed(quietly(_split_by_hand, False)).findings == []


def _alarmed(layout, fault):
    model = Net()
    model.side.requires_grad_(fault != "unfreeze")
    side, model = model.side, LAYOUTS[layout](model)
    optimizer = adamw([p for p in model.parameters() if p.requires_grad])

    def harm(step):
        if step == 57 and fault == "unfreeze":
            side.requires_grad_(True)
        elif step == 57 and rank():
            last = list(model.parameters())[-1]
            getattr(last, "_local_tensor", last).data.fill_(torch.nan)

    return train(model, optimizer, 90, each_step=harm, every_n_steps=50, patience_steps=20)


@pytest.mark.parametrize(
    ("layout", "fault", "rule"),
    [
        ("ddp", "nan", "non-finite"),
        ("fsdp1-flat", "nan", "non-finite"),
        ("fsdp2", "nan", "non-finite"),
        ("ddp", "unfreeze", "not-in-optimizer"),
    ],
)
def test_all_ranks_stop_together_within_ten_steps(layout, fault, rule):
    outcomes = quietly(_alarmed, layout, fault)
    [(found, step)] = {(f.rule, f.step) for outcome in outcomes for f in outcome.raised}
    assert (found, 57 < step <= 67) == (rule, True)
    assert outcomes[0].steps == outcomes[1].steps == step - 1


def _nan_under_local_steps():
    model = LAYOUTS["ddp"](Net())

    def harm(step):
        if step == 7 and rank():
            list(model.parameters())[-1].data.fill_(torch.nan)

    with model.no_sync():
        optimizer = adamw(model.parameters())
        return train(model, optimizer, 30, each_step=harm, every_n_steps=20, patience_steps=20)


def test_ranks_that_step_by_themselves_keep_to_the_planned_check():
    found = [(f.rule, f.step) for each in quietly(_nan_under_local_steps) for f in each.raised]
    assert found == [("non-finite", 20)] * 2


def _never_cleared(layout, bug):
    model = LAYOUTS[layout](Net())
    optimizer = adamw(model.parameters())
    clear = optimizer.zero_grad
    optimizer.zero_grad = lambda: bug or clear(set_to_none=False)
    return train(model, optimizer)


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_a_missing_zero_grad(layout):
    assert [f.rule for f in outcome_of(_never_cleared, layout, True).findings] == [
        "gradient-not-cleared"
    ]
    healthy = agreed(quietly(_never_cleared, layout, False))
    assert healthy.findings == healthy.report.notes == []


@pytest.mark.parametrize("layout", ["fsdp1-flat", "fsdp1-original"])
def test_fsdp1_says_that_it_hides_a_missing_zero_grad(layout):
    [note] = outcome_of(_never_cleared, layout, True).report.notes
    assert note.startswith("Not checked: a missing zero_grad()")
