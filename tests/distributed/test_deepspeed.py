"""DeepSpeed ZeRO 1, 2 and 3. Run by ``make test-deepspeed``."""

import os
from functools import partial
from unittest import mock

import pytest
import torch

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.distributed.launch import launch, quietly
from tests.distributed.test_frameworks import train_with_transformers
from tests.distributed.training import (
    OPTIONS,
    SIDE,
    Net,
    Outcome,
    adamw,
    agreed,
    assert_figures,
    batch,
    rank,
    trainable_names,
)

pytestmark = pytest.mark.deepspeed
stages = pytest.mark.parametrize("stage", [1, 2, 3])
NAMES = trainable_names(Net())
NOT_CHECKED = "Not checked: gradients"


def _config(stage, precision=None, accumulate=1, **more):
    # By default, parameters as small as these would stay whole and share one sub-group.
    zero = {"stage3_param_persistence_threshold": 8, "sub_group_size": 100} if stage == 3 else {}
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": accumulate,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000, **zero},
        **({precision: {"enabled": True}} if precision else {}),
        **more,
    }


def _engine(model, stage, optimizer, **config):
    import deepspeed

    # DeepSpeed wants native fp16, and torch's slower fallback does as well here.
    with mock.patch.object(deepspeed.get_accelerator(), "is_fp16_supported", return_value=True):
        config = _config(stage, **config)
        return deepspeed.initialize(model=model, optimizer=optimizer, config=config)


def _masters(model):
    from deepspeed.utils import safe_get_full_fp32_param

    named = [(name, p) for name, p in model.named_parameters() if p.requires_grad]
    whole = {name: safe_get_full_fp32_param(p) for name, p in named}
    return {name: t.detach().numpy().copy() for name, t in whole.items() if t is not None}


def _run(stage, *, net=None, rates=(0.01,), left_out=None, options=None, overflows=(), **config):
    """With two rates, the side layer has a parameter group of its own."""
    model = Net(**net or {})
    held = {n: p for n, p in model.named_parameters() if p.requires_grad}
    held = {name: p for name, p in held.items() if not (left_out and left_out in name)}
    groups = [{"params": [], "lr": rate} for rate in rates]
    for name, parameter in held.items():
        groups[-1 if name in SIDE else 0]["params"].append(parameter)
    engine, optimizer, *_ = _engine(model, stage, adamw(groups), **config)
    accumulate, masters = config.get("accumulate", 1), {}
    try:
        with ParamUpdateMonitor(engine, optimizer, **OPTIONS | (options or {})) as monitor:
            for number in range(1, 8 * accumulate + 1):
                factor = torch.inf if number in overflows and rank() == 1 else 1 / 256
                engine.backward(engine(batch(number)) * factor)
                engine.step()
                monitor.step()
                if number % (4 * accumulate) == 0 and not left_out:
                    masters[number // accumulate] = _masters(model)
    except ParamUpdateError as error:
        return Outcome.of(monitor, error), masters
    return Outcome.of(monitor), masters


def healthy(stage, names=NAMES, function=_run, **arguments):
    results = quietly(function, stage, **arguments)
    outcome, masters = agreed([outcome for outcome, _ in results]), results[0][1]
    assert (outcome.findings, outcome.report.step) == ([], 8)
    assert_figures(outcome.report, masters[4], masters[8], names)
    assert [note for note in outcome.report.notes if note.startswith(NOT_CHECKED)]
    return outcome.report


@stages
def test_figures_are_those_of_the_master_weights(stage):
    assert healthy(stage).summary.learning_fraction == 1


@stages
def test_masters_move_where_bf16_weights_stand_still(stage):
    assert healthy(stage, precision="bf16", rates=(1e-5,)).summary.update_rate == 1


@stages
def test_accumulation(stage):
    healthy(stage, accumulate=7)


@stages
def test_three_ranks(stage):
    healthy(stage, ranks=3)


@stages
@pytest.mark.parametrize("rates", [(0.01, 0.001), (0.01, 0.0), (0.0, 0.01)], ids=str)
def test_each_parameter_group_has_its_own_rate(stage, rates):
    report = healthy(stage, rates=rates)
    moved = {name for name, figures in report.tensors.items() if figures.changed}
    assert moved == {name for name in NAMES if rates[name in SIDE]}


@stages
def test_lora_on_a_frozen_base(stage):
    names = trainable_names(Net(lora=True))
    healthy(stage, names, net={"lora": True}, precision="bf16", options={"expect_frozen": "embed"})


@stages
def test_tied_weights(stage):
    healthy(stage, trainable_names(Net(tied=True)), net={"tied": True})


@stages
def test_fp16_overflows_count_as_steps(stage):
    healthy(stage, precision="fp16", overflows=(1, 2, 3, 6))


def test_the_bf16_optimizer():
    healthy(1, precision="bf16", rates=(1e-5, 1e-4), data_types={"grad_accum_dtype": "fp32"})


@pytest.mark.parametrize("precision", [None, "bf16"])
def test_without_zero(precision):
    results = quietly(_run, 0, precision=precision, rates=(1e-5, 1e-4))
    outcome = agreed([outcome for outcome, _ in results])
    assert (outcome.findings, outcome.report.step) == ([], 8)


def _swapped_out():
    """With NVMe offload, the masters are in files between steps."""
    engine, optimizer, *_ = _engine(model := Net(), 3, adamw(model.parameters()))
    masters = optimizer.fp32_partitioned_groups_flat
    away = partial(mock.patch.object, optimizer, "fp32_partitioned_groups_flat")
    with (
        away([torch.empty(0)] * len(masters)),
        ParamUpdateMonitor(engine, optimizer, **OPTIONS) as monitor,
    ):
        for number in range(30):
            with away(masters):
                engine.backward(engine(batch(number)))
                engine.step()
            monitor.step()
    return Outcome.of(monitor)


def test_masters_that_cannot_be_read_are_said_to_be_unwatched():
    outcome = agreed([each.value for each in launch(_swapped_out)])
    assert (outcome.found, outcome.report.tensors) == ([("not-watched", sorted(NAMES))], {})
    assert f"Not checked: {len(NAMES)} tensors" in " ".join(outcome.report.notes)


@stages
def test_a_layer_left_out_of_the_optimizer(stage):
    outcome = agreed([outcome for outcome, _ in quietly(_run, stage, left_out="side")])
    assert outcome.found == [("not-in-optimizer", sorted(SIDE))]


@stages
def test_a_rate_of_zero(stage):
    outcome = agreed([outcome for outcome, _ in quietly(_run, stage, rates=(0.0,))])
    assert [finding.rule for finding in outcome.raised] == ["zero-lr"]


def _accelerate(stage):
    from accelerate import Accelerator, DeepSpeedPlugin

    from ckpt_callbacks.accelerate import ParamUpdateMonitor

    os.environ["ACCELERATE_USE_DEEPSPEED"] = "true"
    plugin = DeepSpeedPlugin(hf_ds_config=_config(stage, "bf16", accumulate=2))
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=2)
    net, masters = Net(), {}
    model, optimizer = accelerator.prepare(net, adamw(net.parameters(), 1e-5))
    assert type(model).__name__ == "DeepSpeedEngine"
    with ParamUpdateMonitor(accelerator, model, optimizer, **OPTIONS) as monitor:
        for number in range(1, 17):
            with accelerator.accumulate(model):
                accelerator.backward(model(batch(number)))
                optimizer.step()
                optimizer.zero_grad()
            monitor.step()
            if number % 8 == 0:
                masters[number // 2] = _masters(net)
                accelerator.save_state(f"step-{number // 2}")
    return Outcome.of(monitor), masters


@stages
def test_through_accelerate(stage):
    healthy(stage, function=_accelerate, fresh=True)


@stages
def test_through_the_transformers_trainer(stage):
    config = _config(stage, accumulate=2)
    outcome = agreed(quietly(train_with_transformers, deepspeed=config, fresh=True))
    assert (outcome.findings, outcome.report.step) == ([], 8)
    assert outcome.report.summary.update_rate == 1
