"""A new probe, rule and sink, each added as docs/architecture.md says and with nothing else."""

from unittest import mock

import pytest
import torch

from ckpt_callbacks import ParamUpdateWarning
from ckpt_callbacks._live import publisher
from ckpt_callbacks._outputs.sinks import Sink
from ckpt_callbacks._rules.catalog import RULES
from tests.events import scalars
from tests.extending.probes import NEGATIVE, Signs, Updates, with_new_parts
from tests.extending.rules import found
from tests.frameworks.runs import Net, each_framework, train


def with_sink(sink):
    def open_sinks(*args, original=publisher.open_sinks):
        sinks, folder = original(*args)
        return [sink, *sinks], folder

    return mock.patch.object(publisher, "open_sinks", open_sinks)


@each_framework
def test_a_probes_readings_reach_a_rule(framework):
    model = Net()
    with with_new_parts() as seen:
        assert train(framework, model).findings == []
    last = seen[-1]
    [head] = [tensor for name, tensor in last.tensors.items() if name.endswith("head.weight")]
    assert head.readings[Signs] == ((model.head.weight < 0).sum(), model.head.weight.max())
    assert last.readings[Updates].count == 6

    torch.nn.init.constant_(model.norm.weight, -1)
    with with_new_parts(), pytest.warns(ParamUpdateWarning, match=r"1 trainable tensor \(16 val"):
        assert found(train(framework, model)) == [(NEGATIVE.name, "warning", 0)]
    assert NEGATIVE.name not in RULES


class Steps(Sink):
    name = "a list"

    def __init__(self, fails_at=None):
        self.steps, self.fails_at = [], fails_at

    def write_check(self, check, step):
        if check.step == self.fails_at:
            raise OSError("planted")
        self.steps.append(check.step)


@each_framework
def test_a_sink_gets_the_logged_checks(framework):
    with with_sink(sink := Steps()):
        train(framework, options={"every_n_steps": 4})
    assert sink.steps == [4, 6]


def test_a_sink_that_fails_costs_the_others_nothing():
    with with_sink(sink := Steps(fails_at=2)), pytest.warns(ParamUpdateWarning, match="a list"):
        monitor = train("torch", options={"every_n_steps": 2})
    assert [step for step, _ in scalars("runs")["update_rate/all"]] == [2, 4, 6]
    assert (sink.steps, monitor.findings) == ([4, 6], [])
