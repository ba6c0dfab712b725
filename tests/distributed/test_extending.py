"""Users' rules, and a new probe, on several ranks."""

import time
from unittest import mock

import pytest

from ckpt_callbacks._live.distributed import ranks
from ckpt_callbacks.rules import rule
from tests.distributed.launch import launch, quietly
from tests.distributed.training import LAYOUTS, Net, adamw, agreed, gathered, rank, stream_of, train
from tests.extending.probes import Signs, with_new_parts
from tests.extending.rules import always, found


def _trained(layout="ddp", **options):
    model = LAYOUTS[layout](Net())
    return train(model, adamw(model.parameters()), **options)


@rule("head-moves", level="error")
def head_moves(check):
    if check.step == 8:
        yield "head.weight", f"By {check.tensors['head.weight'].max_delta}."


@pytest.mark.parametrize("layout", ["ddp", "fsdp1-flat", "fsdp2"])
def test_ranks_raise_together_on_the_whole_tensors_figures(layout):
    outcome = agreed(quietly(_trained, layout, steps=12, rules=[head_moves]))
    assert (outcome.steps, outcome.raised) == (7, outcome.findings)
    assert f"By {outcome.report.tensors['head.weight'].max_delta}." in outcome.raised[0].message


@rule("local", level="error")
def on_rank_1(check):
    if rank() == 1:
        yield "head.weight", "Only one rank thinks so."


def _with_rules_on(chosen):
    return _trained(rules=[on_rank_1] if rank() in chosen else [])


@pytest.mark.parametrize("chosen", [(0, 1), (1,)])
def test_what_one_rank_finds_stops_all(chosen):
    outcome = agreed(quietly(_with_rules_on, chosen))
    assert (outcome.steps, outcome.found) == (3, [("local", ["head.weight"])])


@rule("by-rank")
def by_rank(check):
    yield "head.weight", f"Rank {rank()} says so."
    yield f"blocks.{rank()}.gain", "And this."


def test_a_tensor_is_named_once_whichever_ranks_find_it():
    main, other = launch(_trained, rules=[by_rank])
    names = [finding.names for finding in agreed([main.value, other.value]).findings]
    assert names == [["head.weight"], ["blocks.0.gain"], ["blocks.1.gain"]]
    assert (len(main.warnings), other.warnings) == (3, [])


def _failing_on(faulty_rank):
    calls = []

    @rule("fragile")
    def fragile(check):
        calls.append(check.step)
        assert rank() != faulty_rank, "planted"

    return _trained(rules=[fragile, always]), calls


@pytest.mark.parametrize("faulty_rank", [0, 1])
def test_a_rule_that_raises_on_one_rank_is_dropped_on_all(faulty_rank):
    main, other = launch(_failing_on, faulty_rank)
    outcome, calls = agreed([main.value, other.value])
    assert (found(outcome), outcome.steps, calls) == ([("always", "info", 4)], 8, [4])
    (warning,) = main.warnings + other.warnings
    assert "AssertionError: planted" in warning


@rule("slow")
def slow_on_rank_0(check):
    time.sleep(0 if rank() else 3)


def _with_a_slow_rule():
    model = LAYOUTS["ddp"](Net())
    with mock.patch.object(ranks, "PATIENCE_SECONDS", 1.5):
        return train(model, adamw(model.parameters()), steps=4, rules=[slow_on_rank_0])


def test_ranks_wait_for_a_slow_rule():
    assert agreed(quietly(_with_a_slow_rule)).findings == []


def _steps_heard():
    checks = []
    _trained(on_check=checks.append)
    return [check.step for check in checks]


def test_on_check_runs_on_the_main_rank():
    assert quietly(_steps_heard) == [[4, 8], []]


def _signs(layout):
    model = LAYOUTS[layout](Net())
    with with_new_parts() as seen:
        train(model, adamw(model.parameters()), stream=stream_of(layout))
    read = {name: tuple(tensor.readings[Signs]) for name, tensor in seen[-1].tensors.items()}
    return read, {name: ((w < 0).sum(), w.max()) for name, w in gathered(model).items()}


@pytest.mark.parametrize("layout", ["ddp", "fsdp1-flat", "fsdp2", "tensor-parallel"])
def test_a_probes_columns_merge_as_they_declare(layout):
    read, expected = agreed(quietly(_signs, layout))
    assert read == expected
