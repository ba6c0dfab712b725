"""The closing lines, and what loggers are told."""

import csv
import warnings
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.loggers import CSVLogger

from ckpt_callbacks import ParamUpdateError, compare
from ckpt_callbacks import lightning as for_lightning
from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.reader import open_record
from tests.events import scalars, texts
from tests.frameworks import runs as frameworks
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


def closing(capsys):
    return "ParamUpdateMonitor: " + capsys.readouterr().out.rpartition("ParamUpdateMonitor: ")[2]


def test_they_say_what_learned_what_did_not_and_since_when_with_warnings_filtered(capsys):
    warnings.simplefilter("ignore")
    monitor = train("my logs", 100, {0: freeze(0), 40: detach(2)})
    assert closing(capsys).splitlines() == [
        "ParamUpdateMonitor: WARNING (no-gradient): 14 of 14 trainable tensors learned "
        "in steps 0 to 100; 4 then stopped",
        "  learning   10 tensors: attention, head",
        "  stopped    4 tensors, by step 40:",
        "               layers.2.{q,v}_proj.{weight,bias}",
        "  frozen     4 tensors: attention",
        f"  warning    no-gradient at step {monitor.findings[0].step}, on 4 tensors",
        f"  more       ckpt-callbacks report '{monitor.record}'",
    ]


def test_a_last_step_at_rate_zero_does_not_speak_for_the_run(capsys):
    def stop(model, optimizer):
        for group in optimizer.param_groups:
            group["lr"] = 0

    monitor = train("logs", 51, {50: stop}, every_n_steps=50)
    assert monitor.report.summary.changed == 0
    assert closing(capsys).startswith(
        "ParamUpdateMonitor: OK: 18 of 18 trainable tensors learned in steps 0 to 51\n"
    )
    command("report", "logs", "--html", "page.html")
    assert "<h1>The weights are updating</h1>" in Path("page.html").read_text()


def test_layers_that_train_in_turns_have_not_stopped():
    turns = {step: detach(step // 30 % 2) for step in range(0, 120, 30)}
    train("logs", 120, turns, severity={"no-gradient": "off"})
    assert report("logs")["outcome"]["stopped"] == []


def test_a_layer_that_learns_again_is_not_drawn_as_idle():
    train("logs", 80, {0: detach(1), 40: detach(None)})
    run = History.read(*open_record("logs"))
    assert rules(report("logs")) == ["no-gradient"]
    assert run.states[:, run.column_of[names_of(1)[0]]].tolist() == [3] * 4 + [4] * 4


def test_with_its_rules_off_a_run_that_learns_nothing_is_not_ok(capsys):
    off = dict.fromkeys(["zero-lr", "nothing-learning", "not-updating"], "off")
    train("logs", 30, optimizer=lambda model: by_layer(model, lr=0), severity=off)
    assert closing(capsys).startswith("ParamUpdateMonitor: INCONCLUSIVE: 0 of 18 trainable")


def test_what_was_declared_frozen_is_not_reported_as_idle():
    train("logs", 30, {0: scale_rate(1, 0)}, expect_frozen="layers.1")
    outcome = report("logs")["outcome"]
    assert (outcome["frozen"], outcome["never_learned"]) == (names_of(1), [])


@frameworks.each_framework
def test_a_run_that_the_monitor_stops_has_its_lines_and_its_record(framework, capsys):
    with pytest.raises(ParamUpdateError):
        frameworks.train(framework, options={"log_dir": "logs"}, optimizer=frameworks.without_head)
    lines, content = closing(capsys), report("logs", status=1)
    assert "ERROR (not-in-optimizer): 4 of 6 trainable tensors learned in steps 0 to 3" in lines
    assert (content["ended"], len(content["outcome"]["never_learned"])) == ("stopped", 2)
    assert scalars("logs")["Verdict/errors"][-1][1] == 1
    assert "ERROR (not-in-optimizer)" in texts("logs")["findings"][-1]


def test_an_exception_of_the_users_comes_through_after_the_lines(capsys):
    with pytest.raises(ZeroDivisionError):
        train("logs", 30, {25: lambda *_: 1 / 0})
    assert "An exception or an interrupt ended the run" in closing(capsys)
    assert (report("logs")["ended"], report("logs")["step"]) == ("interrupted", 20)


def test_a_finding_on_a_save_after_the_run_is_recorded():
    model = Stack()
    monitor = train("logs", 10, model=model)
    torch.save(model.head.state_dict(prefix="head."), "head.pt")
    monitor.check_save("head.pt")
    assert rules(report("logs", "--fail-on", "never")) == ["checkpoint-incomplete"]


def test_every_logger_gets_the_counts():
    net = frameworks.Net()
    net.spare = torch.nn.Linear(2, 2)
    monitor = for_lightning.ParamUpdateMonitor(
        every_n_steps=4, patience_steps=6, device_check=False
    )
    logger = CSVLogger("csv")
    trainer = frameworks.lightning_trainer(monitor, logger=logger, max_steps=12)
    trainer.fit(frameworks.Lit(net), frameworks.loader())
    rows = list(csv.DictReader(Path(logger.log_dir, "metrics.csv").read_text().splitlines()))
    counts = [
        (r["step"], r["Verdict/errors"], r["Verdict/warnings"]) for r in rows if r["Verdict/errors"]
    ]
    assert counts == [
        ("3", "0.0", "0.0"),
        ("5", "0.0", "1.0"),
        ("7", "0.0", "1.0"),
        ("11", "0.0", "1.0"),
    ]


ONE = torch.arange(1.0, 9.0)
MOVES = {
    moves: compare({"a": ONE, "b": ONE}, {"a": ONE.flip(0) if moves else ONE, "b": -ONE})
    for moves in (False, True)
}


@given(st.lists(st.booleans(), min_size=1, max_size=30))
def test_a_stop_is_a_pause_over_twice_as_long_as_any_before(moves):
    checks = [replace(MOVES[m], step_before=50 * i, step=50 * i + 50) for i, m in enumerate(moves)]
    outcome = History.of(checks).verdict.outcome
    *pauses, last = map(len, "".join("x" if m else "." for m in moves).lstrip(".").split("x"))
    stopped = any(moves) and last > 2 * max(pauses)
    assert outcome.never_learned == ([] if any(moves) else ["a"])
    expected = [(50 * (len(moves) - last), ["a"])] if stopped else []
    assert [(stop.step, stop.names) for stop in outcome.stopped] == expected


def test_nan_is_said_as_such_and_comes_first_between_runs(capsys):
    train("healthy", 60)
    train("nan", 60, {25: lambda model, _: model.head.weight.data.fill_(torch.nan)})
    assert "learned in steps 0 to 60; 18 ended with NaN or Inf" in closing(capsys)
    assert rules(report("healthy", "nan", status=1)) == ["non-finite"]


def test_a_mask_of_inf_in_a_checkpoint_is_no_fault():
    mask = {"attn.mask": torch.full((2, 2), -torch.inf).triu(1)}
    check = compare({"fc.weight": ONE} | mask, {"fc.weight": ONE.flip(0)} | mask)
    assert History.of([check]).verdict.level == "ok"


def test_nan_in_the_first_window_is_not_called_a_failure_to_learn(capsys):
    train("nan", 8, {4: lambda model, _: model.head.weight.data.fill_(torch.nan)})
    assert "trainable tensors turned NaN or Inf in steps 0 to 8\n" in closing(capsys)
