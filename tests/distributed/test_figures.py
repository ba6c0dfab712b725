"""Healthy runs under every layout: quiet, and with the figures of the gathered weights."""

from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from torch import distributed, nn
from torch.distributed.optim import ZeroRedundancyOptimizer

from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.distributed.launch import quietly
from tests.distributed.training import (
    LAYOUTS,
    OPTIONS,
    Net,
    adamw,
    agreed,
    assert_figures,
    batch,
    checkpoint_activations,
    device,
    gathered,
    stream_of,
    train,
    trainable_names,
)
from tests.record.runs import report as reported

SHARDED = ["fsdp1-flat", "fsdp1-original", "fsdp2"]
COMMON = ["ddp", *SHARDED, "tensor-parallel"]
MESHES = ["hybrid-fsdp1", "hybrid-fsdp2", "fsdp2-over-tensor-parallel"]


def _run(layout, net=None, wrap=None, recompute=False, evaluate=False, zero=False, **options):
    model = Net(**net or {}).to(device())
    names = trainable_names(model)
    if recompute:
        checkpoint_activations(model)
    model = LAYOUTS[layout](model, **wrap or {})
    if zero:
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW, lr=0.01)
    else:
        optimizer = adamw(model.parameters())
    weights = {}

    def each_step(step):
        weights[step] = gathered(model) if step in (4, 8) else None
        if evaluate and step in (0, 3, 8):
            with torch.no_grad():
                model.eval()(batch(0).to(device()))
            model.train()

    each_step(0)
    outcome = train(model, optimizer, stream=stream_of(layout), each_step=each_step, **options)
    return outcome, weights[4], weights[8], names


def check(layout, **arguments):
    results = quietly(_run, layout, **arguments)
    outcome = agreed([result[0] for result in results])
    assert outcome.findings == []
    assert (outcome.report.step_before, outcome.report.step) == (4, 8)
    assert outcome.report.summary.learning_fraction == 1
    assert_figures(outcome.report, *results[0][1:])
    return outcome.report


@pytest.mark.parametrize("layout", [*COMMON, "fsdp1-grad-op", "fsdp1-no-shard"])
def test_figures_equal_those_of_the_gathered_weights(layout):
    check(layout)


@pytest.mark.parametrize("layout", SHARDED)
def test_three_ranks_with_uneven_and_empty_shards(layout):
    check(layout, ranks=3)


@pytest.mark.parametrize("layout", MESHES)
def test_replicated_shards_count_once(layout):
    check(layout, ranks=4)


def test_zero_redundancy_optimizer():
    [note] = check("ddp", zero=True).notes
    assert note.startswith("Not checked: Adam's moments and eps")


def test_gradients_that_are_views_of_buckets():
    check("ddp", wrap={"gradient_as_bucket_view": True, "static_graph": True})


@pytest.mark.parametrize("layout", ["ddp", "fsdp1-original", "fsdp2"])
def test_lora(layout):
    report = check(layout, net={"lora": True}, expect_update="lora_B", expect_frozen="embed")
    values = [parameter.numel() for parameter in Net(lora=True).parameters()]
    assert report.summary.trainable_fraction == report.summary["values"] / sum(values)


@pytest.mark.parametrize("layout", SHARDED)
def test_tied_weights_count_once_and_answer_to_both_names(layout):
    assert check(layout, net={"tied": True}, expect_update="head").components == {"head": True}


@pytest.mark.parametrize("layout", SHARDED)
def test_activation_checkpointing_adds_nothing_to_names(layout):
    check(layout, recompute=True)


@pytest.mark.parametrize("mixed", [False, True], ids=["fp32", "mixed"])
@pytest.mark.parametrize("layout", [*SHARDED, "fsdp1-grad-op"])
def test_an_evaluation_pass_just_before_a_check(layout, mixed):
    report = check(layout, wrap={"mixed": mixed}, evaluate=True)
    assert {figures.dtype for figures in report.tensors.values()} == {"float32"}


def _one_value_moves(layout):
    model = Net()
    model.table = nn.Parameter(torch.ones(300, 100))
    model.register_forward_hook(lambda net, _, loss: loss + net.table[-1, -3])
    model.side_branch = "zeroed"
    model = LAYOUTS[layout](model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    before = gathered(model)
    options = {"memory_budget": 0, "severity": {"zero-gradient": "off"}}
    outcome = train(model, optimizer, steps=4, stream=stream_of(layout), **options)
    return outcome, before, gathered(model)


@pytest.mark.parametrize("layout", COMMON)
def test_changed_stays_exact_without_any_budget(layout):
    results = quietly(_one_value_moves, layout)
    report, (_, before, after) = agreed([result[0] for result in results]).report, results[0]
    assert np.count_nonzero(before["table"] != after["table"]) == 1
    assert {name: (t.changed, t["values"], t.exact) for name, t in report.tensors.items()} == {
        name: ((before[name] != after[name]).any(), after[name].size, False) for name in after
    }
    assert not report.tensors["side.weight"].changed


def _traffic(rows):
    """The bytes of the monitor's collectives. FSDP2's own are other kinds."""
    model = Net()
    model.embed = nn.Embedding(rows, model.embed.embedding_dim)
    model = LAYOUTS["fsdp2"](model)
    with mock.patch.object(distributed, "all_reduce", wraps=distributed.all_reduce) as spy:
        train(model, adamw(model.parameters()))
    return [call.args[0].nbytes for call in spy.call_args_list]


def test_traffic_does_not_depend_on_the_size_of_the_weights():
    small, large = (quietly(_traffic, rows)[0] for rows in (20, 20_000))
    assert small == large
    assert 0 < max(large) < 8 * 120 * len(Net().state_dict())  # about 100 numbers a tensor


def _final_weights(layout, watched):
    model = LAYOUTS[layout](Net())
    optimizer = adamw(model.parameters())
    if watched:
        train(model, optimizer, stream=stream_of(layout))
    for step in () if watched else range(1, 9):
        model(batch(step, stream_of(layout))).backward()
        optimizer.step()
        optimizer.zero_grad()
    return gathered(model) | {"random state": torch.get_rng_state().numpy()}


def _with_and_without(layout):
    return [_final_weights(layout, watched) for watched in (True, False)]


@pytest.mark.parametrize("layout", COMMON)
def test_it_only_watches(layout):
    for watched, unwatched in quietly(_with_and_without, layout):
        np.testing.assert_equal(watched, unwatched)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
@pytest.mark.parametrize("layout", COMMON)
def test_nccl(layout):
    check(layout, backend="nccl")


def _recorded(layout):
    model = LAYOUTS[layout](Net())
    optimizer = adamw(model.parameters())
    with ParamUpdateMonitor(model, optimizer, **OPTIONS | {"log_dir": "logs"}) as monitor:
        for step in range(8):
            model(batch(step)).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
    distributed.barrier()
    content = monitor.record and reported("logs")
    return content, monitor.report, len(list(Path("logs").glob("param-updates-*")))


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_rank_0_alone_keeps_the_record_and_it_holds_whole_tensors(layout):
    (content, last, records), (other, _, _) = quietly(_recorded, layout)
    assert (records, other, content["step"]) == (1, None, 8)
    assert content["curves"]["all"]["relative_update"][-1] == last.summary.relative_update
