"""What a record holds, read with safetensors and json alone, and through `report`."""

import gc
import json
import re
import tracemalloc
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open
from torch import nn

from ckpt_callbacks import compare
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._outputs.record import RecordSink
from ckpt_callbacks._record.storage import Attempt
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.events import scalars
from tests.frameworks import runs as frameworks
from tests.outputs.test_html import embedded
from tests.record.runs import (
    QUIET,
    Stack,
    by_layer,
    command,
    detach,
    freeze,
    names_of,
    report,
    rules,
    spans,
    take_steps,
    train,
)


def test_the_numbers_open_without_us_and_match_float64():
    monitor = train("logs", steps=31, saves="saves")
    [path] = Path(monitor.record).glob("*.safetensors")
    with safe_open(path, "numpy") as block:
        checks = json.loads(block.metadata()["checks"])
        ends = block.get_tensor("rows")[:, 0].cumsum()
        ids, updates, largest = (
            np.split(block.get_tensor(f"tensors.{column}"), ends[:-1])
            for column in ("tensor", "relative_update", "max_delta")
        )
    table = json.loads(Path(monitor.record, "attempt-001-tensors-001.json").read_text())
    assert ([check["step"] for check in checks], table["version"]) == ([10, 20, 30, 31], 1)
    for index in range(3):
        old, new = (torch.load(f"saves/step-{10 * (index + later)}.pt") for later in (0, 1))
        assert len(ids[index]) == len(old)
        for row, name in enumerate(table["name"][each] for each in ids[index]):
            delta = new[name].double() - old[name].double()
            expected = float(delta.norm() / old[name].double().norm()), float(delta.abs().max())
            assert (updates[index][row], largest[index][row]) == pytest.approx(expected, rel=1e-5)


def test_report_has_every_check_with_the_figures_and_findings_of_the_run():
    checks, options = [], {"ignore": [re.compile("head.bias")], "device_check": True}
    monitor = train("logs", 95, {20: detach(1)}, on_check=checks.append, **options)
    content = report("logs")
    assert content == report(monitor.record) | {"record": content["record"]}
    assert Path(monitor.record).parent == Path("logs").absolute()
    assert spans(content) == [(check.step_before, check.step) for check in checks]
    assert content["findings"] == [finding.to_dict() for finding in monitor.findings]
    assert content["device"] == monitor.device_report.to_dict()
    assert (content["schema"], content["ended"], content["verdict"]) == (1, "finished", "warning")
    assert (content["options"]["ignore"], content["options"]["every_n_steps"]) == (
        ["re:head.bias"],
        10,
    )
    assert content["watched"]["trainable"].startswith("17 tensors")
    for figure, curve in content["curves"]["attention"].items():
        assert curve == [check.categories["attention"][figure] for check in checks]
    assert content["outcome"]["stopped"] == [{"step": 20, "check": "step 20", "names": names_of(1)}]
    assert content["tensors"]["layers.1.q_proj.bias"]["checks_learning"] == 2
    assert command("report", "logs", "--fail-on", "warning").exit_code == 1


@frameworks.each_framework
def test_each_framework_keeps_it_beside_its_events(framework):
    monitor = frameworks.train(framework, options={"every_n_steps": 2}, tensorboard=True)
    assert list(Path(monitor.record).parent.glob("events.out.tfevents.*"))
    assert spans(report("logs")) == [(0, 2), (2, 4), (4, 6)]


def test_an_early_check_stands_in_until_the_logged_one():
    model = Stack()
    optimizer = by_layer(model)
    with ParamUpdateMonitor(model, optimizer, log_dir="logs", **QUIET) as monitor:
        take_steps(model, optimizer, monitor, range(5))
        assert (spans(report("logs")), report("logs")["ended"]) == ([(0, 3)], None)
        take_steps(model, optimizer, monitor, range(5))
        assert spans(report("logs")) == [(0, 10)]


def test_a_model_that_grows_between_an_early_check_and_the_logged_one():
    def grow(model, optimizer):
        model.layers.append(Stack().layers[0])
        optimizer.add_param_group({"params": model.layers[-1].parameters()})

    train("logs", 40, {12: grow}, patience_steps=11)
    content = report("logs")
    assert spans(content) == [(0, 10), (10, 20), (20, 30), (30, 40)]
    assert set(names_of(4)) < set(content["outcome"]["learning"])


def test_history_watch_and_the_checkpoint_source_leave_the_same_record():
    options = {"source": "checkpoints", "checkpoint_dir": "saves"}
    train("live", 51, {20: detach(2)}, saves="saves", **options)
    command("history", "saves", "--log-dir", "history", "--html", "history.html")
    command("watch", "saves", "--log-dir", "watch", "--stop-after-idle", "0.1")
    live, *others = (report(folder) for folder in ("live", "history", "watch"))
    assert (len(live["checks"]), rules(live)) == (5, ["stopped-learning"])
    for other in others:
        for key in ("curves", "outcome", "tensors", "findings", "source", "summary"):
            assert other[key] == live[key], key
    command("report", "history", "--html", "report.html")
    assert Path("report.html").read_text() == Path("history.html").read_text()


def test_a_record_among_checkpoints_is_not_taken_for_one():
    train("saves/logs", 21, saves="saves")
    result = command("history", "saves", "--json")
    assert (len(json.loads(result.stdout)["reports"]), result.exit_code) == (2, 0)


def test_it_takes_about_100_bytes_a_tensor_a_check_and_frozen_ones_take_none():
    def size(folder, frozen):
        model = Stack(depth=25 + frozen)
        model.layers[25:].requires_grad_(False)
        files = Path(train(folder, 120, model=model, every_n_steps=1).record).glob("*.safetensors")
        return sum(file.stat().st_size for file in files) / 120 / 102

    assert 80 < size("plain", 0) < 105
    assert size("adapter", 25) < 105


def test_memory_does_not_grow_with_the_run():
    before = Stack().state_dict()
    check = compare(before, {name: weight + 1 for name, weight in before.items()})
    sink = RecordSink(Attempt(source="checkpoints", started=0), Patterns(None), lambda: True)
    sink.open(lambda: "logs", "logs")
    held = []
    tracemalloc.start()
    try:
        for step in range(1000, 1400):
            sink.add(replace(check, step_before=step, step=step + 1))
            if step % 100 == 99:
                gc.collect()
                held.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    # 100 checks hold over 500 kB. The least counts: Python may once resize a table of its own.
    assert np.diff(held).min() < 15_000
    assert len(report("logs")["checks"]) == 400


def test_categories_by_layer_are_the_rows_of_the_map():
    monitor = train("logs", 20, {0: freeze(1)}, model=Stack(depth=14), categories="layers")
    layers = [*(f"layers.{index}" for index in range(14)), "head"]
    command("report", "logs", "--html", "page.html")
    for page in (Path("page.html").read_text(), monitor.report.to_html()):
        assert embedded(page, "run")["layer"]["words"] == list(monitor.report.categories) == layers
    assert [value for _, value in scalars("logs")["learning_fraction/layers.1"]] == [0, 0]
    assert re.search(r"\n  layers.13 +4 +0 +100% +100% +100% +\d\.\d\de-0\d ", repr(monitor.report))


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["m.h.10.fc.weight", "m.h.2.fc.weight", "m.ln.weight"], ["h.2", "h.10", "ln"]),
        (["all.weight", "fc.weight"], ["all_", "fc"]),
    ],
)
def test_files_by_layer_come_in_model_order(names, expected):
    before = dict.fromkeys(names, torch.zeros(2))
    assert list(compare(before, before, categories="layers").categories) == expected


def test_a_layer_keeps_its_tag_when_the_model_grows():
    model = nn.ModuleDict({"body": Stack()})
    model.forward = model.body.forward
    events = {12: lambda model, _: model.add_module("extra", nn.Linear(2, 2))}
    optimizer = lambda model: by_layer(model.body)  # noqa: E731
    train("logs", 30, events, model=model, optimizer=optimizer, categories="layers")
    assert len(scalars("logs")["update_rate/layers.0"]) == 3


def test_a_base_that_is_frozen_in_every_layer_does_not_mark_them_all():
    model = Stack()
    for layer in model.layers:
        layer.q_proj.requires_grad_(False)
    model.layers[1].v_proj.bias.requires_grad_(False)
    train("logs", 10, model=model)
    command("report", "logs", "--html", "page.html")
    [period] = embedded(Path("page.html").read_text(), "run")["history"]["periods"]
    assert [cell["never"] for cell in period["cells"]] == [0, 1, 0, 0, 0]
