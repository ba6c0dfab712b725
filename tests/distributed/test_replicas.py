"""DistributedDataParallel: replicas that drift apart, by mistake and on purpose."""

from contextlib import nullcontext

import pytest
import torch
from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook as local_sgd
from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
from torch.distributed.fsdp.sharded_grad_scaler import ShardedGradScaler
from torch.distributed.optim import PostLocalSGDOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.distributed.launch import launch, quietly
from tests.distributed.training import (
    LAYOUTS,
    OPTIONS,
    SIDE,
    Net,
    Outcome,
    adamw,
    agreed,
    batch,
    gathered,
    rank,
    train,
    trainable_names,
)

VALUES = sum(parameter.numel() for parameter in Net().parameters())


def _bypass(bypassed, monitor_gets_wrapper):
    model = Net()
    wrapper = DDP(model)
    watched = wrapper if monitor_gets_wrapper else model
    return train(watched, adamw(model.parameters()), forward=model if bypassed else wrapper)


@pytest.mark.parametrize("monitor_gets_wrapper", [True, False])
def test_a_bypassed_wrapper(monitor_gets_wrapper):
    outcome = agreed(quietly(_bypass, True, monitor_gets_wrapper))
    assert [(finding.rule, finding.step) for finding in outcome.raised] == [("rank-divergence", 1)]
    # Adam's first step keeps only the gradient's sign, so a tensor of one value may still agree.
    matrices = {name for name in trainable_names(Net()) if name.endswith("weight")}
    assert matrices <= set(outcome.raised[0].names)
    assert "call the DDP wrapper" in outcome.raised[0].fix
    assert agreed(quietly(_bypass, False, monitor_gets_wrapper)).findings == []


def _unfreeze(frozen_before_wrapping, at):
    model = Net()
    model.side.requires_grad_(not frozen_before_wrapping)
    wrapper = DDP(model, find_unused_parameters=True)
    model.side.requires_grad_(False)
    optimizer = adamw(model.parameters())
    return train(wrapper, optimizer, each_step=lambda step: model.side.requires_grad_(step >= at))


@pytest.mark.parametrize("at", [2, 6], ids=["early", "after the last but one check"])
def test_a_layer_that_was_frozen_when_the_wrapper_was_built(at):
    outcome = agreed(quietly(_unfreeze, True, at))
    assert outcome.found == [("rank-divergence", sorted(SIDE))]
    assert "trainable when it was built" in outcome.raised[0].fix
    assert agreed(quietly(_unfreeze, False, at)).findings == []


def _exempt(name):
    model = Net()
    if name in SIDE:
        DDP._set_params_and_buffers_to_ignore_for_model(model, SIDE)
    else:
        model.embed.max_norm = 1.0
    return train(DDP(model), adamw(model.parameters())), gathered(model)[name].tolist()


@pytest.mark.parametrize("name", ["side.bias", "embed.weight"], ids=["ignored", "max_norm"])
def test_parameters_that_ddp_does_not_keep_equal_may_differ(name):
    outcomes, values = zip(*quietly(_exempt, name), strict=True)
    assert values[0] != values[1]
    assert agreed(list(outcomes)).findings == []


def _local_sgd(way):
    model = DDP(Net())
    optimizer, averager = adamw(model.parameters()), PeriodicModelAverager(period=5)

    def unsynchronised(tokens):
        with model.no_sync():
            return model(tokens)

    if way == "optimizer":
        model.register_comm_hook(
            local_sgd.PostLocalSGDState(None, torch.distributed.new_subgroups(1)[0], 2),
            local_sgd.post_localSGD_hook,
        )
        optimizer = PostLocalSGDOptimizer(optimizer, averager)
    with model.no_sync() if way == "no_sync throughout" else nullcontext():
        forward = unsynchronised if way == "no_sync each step" else None
        return train(model, optimizer, forward=forward), gathered(model)["side.bias"].tolist()


@pytest.mark.parametrize("way", ["optimizer", "no_sync throughout", "no_sync each step"])
def test_local_sgd_may_drift(way):
    outcomes, biases = zip(*quietly(_local_sgd, way), strict=True)
    outcome = agreed(list(outcomes))
    assert biases[0] != biases[1]
    assert (outcome.findings, outcome.report.summary["values"]) == ([], VALUES)


def _used_on_one_rank():
    model = Net()
    model.side_branch = "used" if rank() else "unused"
    return train(DDP(model, find_unused_parameters=True), adamw(model.parameters()))


def test_a_layer_that_only_one_rank_uses_learns():
    outcome = agreed(quietly(_used_on_one_rank))
    assert (outcome.findings, outcome.report.summary.learning_fraction) == ([], 1)


def _scaled(layout, *, overflows=(), accumulate=1, fused=False, steps=8, **wrap):
    """In the steps of ``overflows``, only rank 1's loss is infinite."""
    model = LAYOUTS[layout](Net(), **wrap)
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler_class = ShardedGradScaler if "fsdp1" in layout else torch.amp.GradScaler
    scaler = scaler_class("cpu", enabled=bool(overflows), growth_interval=2)
    try:
        with ParamUpdateMonitor(model, optimizer, **OPTIONS) as monitor:
            for step in range(1, steps + 1):
                for part in range(1, accumulate + 1):
                    last = part == accumulate
                    with nullcontext() if last or layout == "fsdp2" else model.no_sync():
                        factor = torch.inf if step in overflows and rank() == 1 else 1
                        scaler.scale(model(batch(10 * step + part)) * factor).backward()
                    if last:
                        scaler.step(optimizer)
                        scaler.update()
                        optimizer.zero_grad()
                    monitor.step()
    except ParamUpdateError as error:
        return Outcome.of(monitor, error)
    return Outcome.of(monitor)


@pytest.mark.parametrize("layout", ["ddp", "fsdp1-flat", "fsdp1-original", "fsdp2"])
def test_accumulation_counts_one_step(layout):
    outcome = agreed(quietly(_scaled, layout, accumulate=7, steps=2))
    assert (outcome.findings, outcome.report.step) == ([], 2)


@pytest.mark.parametrize(
    "arguments",
    [{}, {"accumulate": 3}, {"fused": True}, {"gradient_as_bucket_view": True}],
    ids=lambda arguments: next(iter(arguments), "plain"),
)
def test_an_overflow_on_one_rank_is_a_step_on_all(arguments):
    outcome = agreed(quietly(_scaled, "ddp", overflows=(1, 2, 5), **arguments))
    assert (outcome.findings, outcome.report.step) == ([], 8)


@pytest.mark.parametrize("layout", ["fsdp1-flat", "fsdp1-original"])
def test_overflows_under_the_sharded_scaler(layout):
    outcome = agreed(quietly(_scaled, layout, overflows=(1, 2, 5)))
    assert (outcome.findings, outcome.report.step) == ([], 8)


def _after_an_earlier_run():
    earlier = torch.amp.GradScaler("cpu")
    earlier.scale(torch.ones(()))
    earlier.update(new_scale=4.0)
    return _scaled("ddp", accumulate=2)


def test_a_scaler_left_from_an_earlier_run_adds_no_step():
    assert agreed(quietly(_after_an_earlier_run)).report.step == 8


def test_overflows_without_end_stop_all_ranks():
    main, other = launch(_scaled, "ddp", overflows=range(3, 70), steps=60)
    outcome = agreed([main.value, other.value])
    assert [(finding.rule, finding.step) for finding in outcome.raised] == [("steps-skipped", 52)]
