"""What holds under every framework."""

import functools
import gc
import pickle
import random
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.optim import optimizer as optimizer_module

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from tests.events import scalars, texts
from tests.frameworks.runs import (
    Net,
    Run,
    adamw,
    each_framework,
    rules,
    steps_of,
    train,
    without_head,
)

FIGURES = (
    *("update_rate", "value_update_rate", "relative_update", "max_delta", "mean_delta"),
    *("learning_fraction", "trainable_fraction"),
)


def loss_steps(curves):
    return steps_of(curves.get("loss") or curves["train/loss"])


@each_framework
@pytest.mark.parametrize("accumulate", [1, 3])
def test_points_line_up_with_the_loss(framework, accumulate, event_folders):
    monitor = train(
        framework, options={"every_n_steps": 3}, steps=7, accumulate=accumulate, tensorboard=True
    )

    curves = scalars("logs")
    loss = loss_steps(curves)
    assert len(loss) == 7
    for figure in FIGURES:
        for category in ("all", "linear", "norm", "head"):
            assert steps_of(curves[f"{figure}/{category}"]) == [loss[2], loss[5], loss[6]]
    assert [value for _, value in curves["learning_fraction/all"]] == [1, 1, 1]
    assert (monitor.report.step_before, monitor.report.step) == (6, 7)
    assert len(event_folders()) == 1
    assert monitor.findings == []


@each_framework
@pytest.mark.parametrize("fused", [False, True], ids=["unfused", "fused"])
@pytest.mark.parametrize("accumulate", [1, 2])
def test_a_skipped_step_counts_once(framework, fused, accumulate):
    model = Net(overflows={1 * accumulate, 4 * accumulate, 5 * accumulate})
    optimizers = []

    def optimizer(model):
        optimizers.append(adamw(model, fused=fused))
        return optimizers[0]

    settings = {"steps": 9, "accumulate": accumulate, "scaler": True, "tensorboard": True}
    monitor = train(framework, model, {"every_n_steps": 3}, optimizer=optimizer, **settings)

    assert optimizers[0].state[model.head.weight]["step"] == 6
    curves = scalars("logs")
    assert steps_of(curves["update_rate/all"]) == loss_steps(curves)[2::3]
    assert (monitor.report.step, monitor.findings) == (9, [])


@each_framework
def test_the_figures_are_those_of_the_weights(framework):
    model = Net()
    before = model.head.weight.detach().double()

    monitor = train(framework, model)

    delta = (model.head.weight.detach().double() - before).abs()
    [figures] = [t for name, t in monitor.report.tensors.items() if name.endswith("head.weight")]
    assert figures.max_delta == pytest.approx(delta.max().item(), rel=1e-5)
    assert figures.mean_delta == pytest.approx(delta.mean().item(), rel=1e-5)


@each_framework
@pytest.mark.parametrize("mode", [{"bf16": True}, {"scaler": True}], ids=["bf16", "scaler"])
def test_it_only_watches(framework, mode):
    def outcome(options):
        random.seed(0)
        np.random.seed(0)
        model, optimizers = Net(overflows={4} if "scaler" in mode else ()), []

        def optimizer(model):
            optimizers.append(adamw(model))
            return optimizers[0]

        train(framework, model, options, optimizer=optimizer, accumulate=2, save_every=2, **mode)
        tensors = model.state_dict(), optimizers[0].state_dict()["state"], torch.get_rng_state()
        return tensors, random.getstate(), np.random.get_state()[1].tolist()

    options = {"every_n_steps": 2, "device_check": True, "severity": {"slow-bf16": "off"}}
    watched, plain = outcome(options), outcome(None)

    torch.testing.assert_close(watched[0], plain[0], rtol=0, atol=0)
    assert watched[1:] == plain[1:]


@each_framework
def test_the_error_is_in_tensorboard_before_it_is_raised(framework):
    run = Run(model=Net(), options={}, optimizer=without_head, tensorboard=True)

    with pytest.raises(ParamUpdateError, match="not-in-optimizer") as raised:
        getattr(run, framework)()

    [finding] = raised.value.findings
    assert finding.step <= 3
    assert run.monitor.findings == [finding]
    assert "not-in-optimizer" in texts("logs")["findings"][-1]
    assert scalars("logs")["update_rate/head"][-1][1] == 0
    copy = pickle.loads(pickle.dumps(raised.value))
    assert (copy.findings, str(copy)) == ([finding], str(raised.value))


@each_framework
def test_a_warning_comes_once_and_the_run_goes_on(framework):
    options = {"fail_on": "never", "every_n_steps": 2}

    with pytest.warns(ParamUpdateWarning) as caught:
        monitor = train(framework, options=options, optimizer=without_head, steps=12)

    ours = [str(w.message) for w in caught if w.category is ParamUpdateWarning]
    assert ours == [str(finding) for finding in monitor.findings]
    assert (rules(monitor), monitor.report.step) == (["not-in-optimizer"], 12)


@each_framework
@pytest.mark.parametrize("optimizer", [adamw, without_head], ids=["healthy", "stopped"])
def test_no_hook_is_left_behind(framework, optimizer):
    gc.collect()
    hooks_before = len(optimizer_module._global_optimizer_pre_hooks)
    model = Net()
    run = Run(model=model, options={"device_check": True}, optimizer=optimizer)

    try:
        getattr(run, framework)()
    except ParamUpdateError:
        assert optimizer is without_head

    assert len(optimizer_module._global_optimizer_pre_hooks) <= hooks_before
    assert not any(module._forward_pre_hooks for module in model.modules())
    assert not any(p._post_accumulate_grad_hooks for p in model.parameters())
    assert pickle.loads(pickle.dumps(run.monitor.findings)) == run.monitor.findings


@each_framework
def test_without_tensorboard_events_go_under_runs(framework, capsys, event_folders):
    model = Net()
    model.norm.requires_grad_(False)

    monitor = train(framework, model, {"device_check": True, "every_n_steps": 2})

    [folder] = event_folders()
    assert Path(folder).parent == Path("runs")
    curves, printed = scalars(folder), capsys.readouterr().out
    assert len(curves["update_rate/all"]) == 3
    assert [value for _, value in curves["update_rate/norm"]] == [0, 0, 0]
    [(_, speedup)] = curves["device/bf16_speedup"]
    assert speedup == pytest.approx(monitor.device_report.bf16_speedup)
    assert torch.__version__ in texts(folder)["device"][0]
    assert printed.count(f"{folder}\n") == 1
    assert "trainable  4 tensors, 280 values (89.7%): linear, head" in printed
    assert "frozen     2 tensors, 32 values (10.3%): norm" in printed
    assert monitor.device_report.name in printed


@each_framework
def test_log_dir_is_used_as_given(framework, event_folders):
    train(framework, options={"log_dir": Path("my curves")})

    assert event_folders() == ["my curves"]
    assert len(scalars("my curves")["max_delta/all"]) == 1


@each_framework
def test_a_folder_that_cannot_be_written_costs_only_the_curves(framework):
    Path("runs").write_text("a file is in the way")

    with (
        pytest.warns(ParamUpdateWarning, match="cannot write events"),
        pytest.raises(ParamUpdateError, match="not-in-optimizer"),
    ):
        train(framework, optimizer=without_head)


@each_framework
@pytest.mark.parametrize("bf16", [True, False], ids=["bf16", "fp32"])
def test_slow_bf16_never_raises(framework, bf16, monkeypatch):
    from ckpt_callbacks._rules import device

    monkeypatch.setattr(device, "_WORTHWHILE_SPEEDUP", float("inf"))  # slow on any machine
    options = {"device_check": True, "fail_on": "warning"}

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", ParamUpdateWarning)
        monitor = train(framework, options=options, bf16=bf16)

    [finding] = monitor.findings
    assert (finding.rule, finding.severity) == ("slow-bf16", "warning" if bf16 else "info")
    assert sum(w.category is ParamUpdateWarning for w in caught) == bf16
    assert monitor.device_report.autocast_dtype == ("bfloat16" if bf16 else None)
    assert monitor.report.step == 6


@each_framework
def test_a_pattern_that_matches_nothing_fails_at_start(framework):
    model = Net()
    before = model.head.weight.clone()

    with pytest.raises(ValueError, match=r"(?s)expect_update.*haed.*head"):
        train(framework, model, {"expect_update": ["haed"]})

    assert torch.equal(model.head.weight, before)


@each_framework
def test_a_compiled_model_keeps_its_names_and_is_compiled_once(framework):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    def compilations(options):
        torch.compiler.reset()
        graphs.clear()
        model = torch.compile(Net(), backend=backend)
        run = functools.partial(train, framework, model, save_every=2)
        return run(options), len(graphs)

    monitor, watched = compilations({"every_n_steps": 2, "device_check": True})

    assert watched == compilations(None)[1] > 0
    assert {name.removeprefix("net.") for name in monitor.report.tensors} == {*Net().state_dict()}
    assert rules(monitor) == []
