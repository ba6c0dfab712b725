"""`report A B`: each planted difference, and its healthy twin."""

from functools import partial
from pathlib import Path

import pytest
import torch

from tests.outputs.test_html import embedded
from tests.record.runs import (
    Stack,
    by_layer,
    command,
    detach,
    freeze,
    names_of,
    report,
    rules,
    scale_rate,
    train,
)

OPTIMIZERS = {"adam": by_layer, "sgd": partial(by_layer, kind=torch.optim.SGD, lr=3e-3)}
each_optimizer = pytest.mark.parametrize("optimizer", OPTIMIZERS.values(), ids=OPTIMIZERS)


def first_finding(content):
    return tuple(content["findings"][0][key] for key in ("rule", "severity", "names"))


@each_optimizer
@pytest.mark.parametrize(
    "twin",
    [{}, {"model": 1}, {"model": 2, "steps": 21}, {"every_n_steps": 25}, {"every_n_steps": 3}],
    ids=str,
)
def test_healthy_twins_do_not_differ(optimizer, twin):
    train("a", 100, optimizer=optimizer)
    train(
        "b",
        **{"steps": 100} | twin | {"model": Stack(seed=twin.get("model", 0))},
        optimizer=optimizer,
    )
    report("a", "b", "--fail-on", "warning")
    assert command("report", "b", "a").stdout.startswith("OK: ")


@each_optimizer
@pytest.mark.parametrize("start", [0, 30])
@pytest.mark.parametrize("source", ["live", "files"])
@pytest.mark.parametrize("layer", [0, 2])
def test_a_layer_at_30_times_the_rate_comes_first(optimizer, start, source, layer):
    for name, events in {"a": {}, "b": {start: scale_rate(layer, 30)}}.items():
        train(f"live/{name}", 81, events, optimizer=optimizer, saves=name)
        command("history", name, "--log-dir", f"files/{name}")
    content = report(f"{source}/a", f"{source}/b")
    worst = content["layers"][0]
    assert first_finding(content) == ("pace-differs", "warning", names_of(layer))
    assert (worst["layer"], worst["step"]) == (f"layers.{layer}", start)
    assert worst["learning_rate_ratio"] == (pytest.approx(30) if source == "live" else None)
    backwards = report(f"{source}/b", f"{source}/a", "--fail-on", "warning", status=1)["layers"][0]
    assert (backwards["layer"], backwards["ratio"]) == (
        worst["layer"],
        pytest.approx(1 / worst["ratio"]),
    )


def test_the_ratio_is_that_of_the_mean_changes_in_float64():
    train("a", 11, saves="saves-a")
    train("b", 11, {0: scale_rate(4, 5)}, saves="saves-b")

    def moved(run):
        old, new = (torch.load(f"saves-{run}/step-{step}.pt") for step in (0, 10))
        return sum((new[n].double() - old[n].double()).abs().sum() for n in old if "head" in n)

    [pace] = report("a", "b")["layers"]
    assert (pace["layer"], pace["ratio"]) == (
        "head",
        pytest.approx(float(moved("b") / moved("a")), rel=1e-4),
    )


def test_it_comes_first_also_when_the_runs_check_at_other_steps():
    train("a", 100, every_n_steps=25)
    train("b", 100, {0: scale_rate(3, 30)}, every_n_steps=7)
    content = report("a", "b")
    assert content["layers"][0]["layer"] == "layers.3"
    assert "The option every_n_steps is 25 in A and 7 in B." in content["notes"]


@pytest.mark.parametrize(
    ("events", "rule", "words"),
    [
        ({0: freeze(1)}, "trainable-differs", "trainable in A, but frozen in B"),
        ({0: detach(1)}, "learning-differs", "learned in A, but never in B"),
        ({20: detach(1)}, "learning-differs", "but stopped by step 20 in B"),
        ({20: freeze(1)}, "learning-differs", "but stopped by step 20 in B"),
    ],
)
def test_the_gate_fails_on_a_layer_that_no_longer_learns(events, rule, words):
    train("stored", 200)
    train("new", 60, events)
    content = report("stored", "new", "--html", "page.html", status=1)
    assert first_finding(content) == (rule, "error", names_of(1))
    assert words in content["findings"][0]["message"]
    assert words in (page := Path("page.html").read_text())
    assert embedded(page, "run")["periods"][-1]["ratios"][1] == 0.001
    assert first_finding(report("new", "stored", status=1)) == first_finding(content)
    assert rules(report("stored", "new", "--ignore", "layers.1")) == []
    report("stored", "new", "--severity", f"{rule}=warning")


def test_a_fault_that_both_have_is_no_difference_and_is_still_mentioned():
    for folder in "ab":
        train(folder, 60, {0: detach(1)})
    content = report("a", "b", "--fail-on", "warning")
    assert content["notes"] == ["Both runs have findings of: no-gradient."]


def test_what_the_stored_run_does_after_the_new_one_ends_does_not_count():
    train("stored", 150, {60: detach(1)})
    train("new", 40)
    assert rules(report("stored", "new")) == []


def test_a_missing_layer_fails_and_another_model_is_refused():
    train("a", 10)
    train("b", 10, model=Stack(depth=3))
    assert first_finding(report("a", "b", status=1)) == ("trainable-differs", "error", names_of(3))
    other = torch.nn.ModuleDict({"net": Stack()})
    other.forward = other.net.forward
    train("c", 10, model=other, optimizer=lambda model: by_layer(model.net))
    result = command("report", "a", "c")
    assert (result.exit_code, "no tensors in common" in result.stderr) == (2, True)


def test_a_layer_that_starts_late_is_named():
    train("a", 80)
    train("b", 80, {0: detach(1), 30: detach(None)}, severity={"no-gradient": "off"})
    message = report("a", "b")["findings"][0]["message"]
    assert message.startswith(
        "layers.1 moves in A while it stands still in B, from step 0 to step 30:"
    )


def thaw(model, optimizer):
    model.requires_grad_(True)


@pytest.mark.parametrize(
    ("events", "first", "second"),
    [
        ({32: scale_rate(1, 0)}, {"every_n_steps": 4}, {"every_n_steps": 50}),
        ({25: freeze(1)}, {"every_n_steps": 10}, {"every_n_steps": 50}),
        ({0: freeze(1), 40: thaw}, {"every_n_steps": 25}, {"every_n_steps": 25, "steps": 35}),
    ],
)
def test_the_same_training_passes_however_it_was_checked(events, first, second):
    quiet = dict.fromkeys(["zero-lr", "frozen-mid-run"], "off")
    for folder, options in (("a", first), ("b", second)):
        train(folder, **{"steps": 60} | options, events=events, severity=quiet)
    report("a", "b")
    report("b", "a")


def test_no_difference_is_no_pass_where_nothing_could_be_seen():
    train("whole", 60)
    with pytest.raises(ZeroDivisionError):
        train("crashed", 60, {15: lambda *_: 1 / 0})
    for folder in "ab":
        train(folder, 30, optimizer=partial(by_layer, lr=0))
    assert report("whole", "crashed", status=2)["summary"].endswith("B was not watched to its end")
    assert report("a", "b", status=2)["summary"].endswith("nothing learned in A")
