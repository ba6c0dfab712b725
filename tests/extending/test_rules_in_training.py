"""Users' rules and ``on_check`` in a run."""

import copy
import pickle
import warnings
from functools import partial

import numpy as np
import pytest
import torch
from lightning.pytorch.cli import LightningCLI

from ckpt_callbacks import ParamUpdateError, ParamUpdateMonitor, ParamUpdateWarning, Report
from ckpt_callbacks.rules import rule
from tests.events import texts
from tests.extending.rules import always, broken, found, head_runs_away, yielding
from tests.frameworks.runs import QUIET, Lit, Net, adamw, each_framework, loader, train
from tests.live import loops

OWN = {"every_n_steps": 2, "rules": [head_runs_away]}


def with_head_rate(rate, model):
    rest = [*model.body.parameters(), *model.norm.parameters()]
    groups = [{"params": rest}, {"params": list(model.head.parameters()), "lr": rate}]
    return torch.optim.AdamW(groups, lr=1e-3)


wild, calm = partial(with_head_rate, 0.5), partial(with_head_rate, 1e-3)


def looped(watch, steps=6, **options):
    model = loops.network()
    optimizer = adamw(model)
    with watch(model, optimizer, **{"every_n_steps": 2} | options) as monitor:
        loops.train(model, optimizer, monitor, steps)
    return monitor


@each_framework
def test_a_rule_warns_once_and_its_healthy_twin_is_quiet(framework):
    assert train(framework, options=OWN, optimizer=calm).findings == []

    with pytest.warns(ParamUpdateWarning) as caught:
        monitor = train(framework, options=OWN | {"log_dir": "events"}, optimizer=wild)

    [finding] = monitor.findings
    assert found(monitor) == found(monitor.report) == [("head-runs-away", "warning", 2)]
    assert [name.rpartition(".")[2] for name in finding.names] == ["weight", "bias"]
    assert [str(w.message) for w in caught if w.category is ParamUpdateWarning] == [str(finding)]
    assert "Fix: lower the head's rate." in str(finding)
    assert "The head moved by over half its size" in str(texts("events"))


@each_framework
def test_severity_knows_a_rule_of_the_users(framework):
    with pytest.raises(ParamUpdateError, match="step 2: head-runs-away"):
        train(framework, options=OWN | {"severity": {"head-runs-away": "error"}}, optimizer=wild)

    options = OWN | {"severity": {"head-runs-away": "off"}}
    assert train(framework, options=options, optimizer=wild).findings == []


@each_framework
def test_on_check_gets_each_logged_check(framework):
    checks = []
    options = {"every_n_steps": 3, "on_check": checks.append, "rules": [always]}

    monitor = train(framework, options=options, steps=7)

    assert [(check.step_before, check.step) for check in checks] == [(0, 3), (3, 6), (6, 7)]
    assert all(isinstance(check, Report) for check in checks)
    assert found(checks[0]) == [("always", "info", 3)]
    assert checks[-1].to_dict() == monitor.report.to_dict()


@each_framework
def test_a_rule_that_raises_is_dropped_and_the_rest_go_on(framework):
    with pytest.warns(ParamUpdateWarning) as caught:
        monitor = train(framework, options={"every_n_steps": 2, "rules": [broken, always]})

    [warning] = [str(w.message) for w in caught if w.category is ParamUpdateWarning]
    assert "'broken' raised, and is dropped" in warning
    assert 'in broken\n    raise ZeroDivisionError("planted")' in warning
    assert (found(monitor), monitor.report.step) == ([("always", "info", 2)], 6)
    assert monitor.report.notes == ["Not checked: the rule 'broken', which raised."]


@each_framework
def test_both_work_on_saved_checkpoints(framework):
    checks = []
    own = rule("moves")(lambda check: [(check.tensors, "It moved.")])
    options = {"every_n_steps": 2, "source": "checkpoints", "rules": [own]}
    with pytest.warns(ParamUpdateWarning, match="It moved."):
        monitor = train(framework, options=options | {"on_check": checks.append}, save_every=2)

    assert found(monitor) == found(checks[0]) == [("moves", "warning", 4)]
    assert [(check.step, dict(check.parameters)) for check in checks] == [(4, {}), (6, {})]


def test_a_tensor_is_named_once(watch):
    answers = [(["a"], "first")], [(["a", "b"], "second")], [(["b", "a"], "old")]

    monitor = looped(watch, rules=[yielding(*answers, level="info")])

    assert [(f.step, f.names, f.message) for f in monitor.findings] == [
        (2, ["a"], "first\n  a"),
        (4, ["b"], "second\n  b"),
    ]


def test_a_resumed_run_does_not_repeat_a_finding(watch):
    state = looped(watch, rules=[always]).state_dict()
    model = loops.network()
    optimizer = adamw(model)

    with watch(model, optimizer, every_n_steps=2, rules=[always]) as monitor:
        monitor.load_state_dict(state)
        loops.train(model, optimizer, monitor, 4)

    assert (found(monitor), monitor.report.step) == ([("always", "info", 2)], 10)


def test_a_run_resumes_without_the_rule_that_spoke(watch):
    state = looped(watch, rules=[always]).state_dict()
    model = loops.network()
    optimizer = adamw(model)

    with watch(model, optimizer) as monitor:
        monitor.load_state_dict(state)
        loops.train(model, optimizer, monitor, 4)

    assert "It has been asked." in monitor.report.to_html()


def test_a_level_that_is_raised_for_a_resume_stops_the_run(watch):
    state = looped(watch, rules=[always]).state_dict()
    model = loops.network()
    optimizer = adamw(model)
    monitor = watch(model, optimizer, every_n_steps=2, rules=[always], severity={"always": "error"})
    monitor.load_state_dict(state)

    with pytest.raises(ParamUpdateError, match="step 8: always"):
        loops.train(model, optimizer, monitor, 4)


def test_text_of_numpys_leaves_the_checkpoint_loadable(watch):
    name, message, fix, level = np.array(["0.weight", "So.", "Thus.", "info"])
    own = yielding([(np.array([name]), message), (fix, message)], name=name, level=level, fix=fix)
    torch.save(looped(watch, rules=[own]).state_dict(), "state.pt")

    findings = torch.load("state.pt", weights_only=True)["findings"]

    assert [finding["names"] for finding in findings] == [["0.weight"], ["Thus."]]


def test_a_failure_that_is_made_an_error_does_not_cut_the_check_short(watch):
    model = loops.network()
    optimizer = adamw(model)
    monitor = watch(model, optimizer, every_n_steps=2, rules=[broken, always])

    with pytest.raises(ParamUpdateWarning, match="'broken' raised"):
        loops.train(model, optimizer, monitor, 2)
    loops.train(model, optimizer, monitor, 2)

    assert (found(monitor), monitor.report.step_before) == ([("always", "info", 2)], 2)


def test_an_error_waits_for_fail_on(watch):
    stop = partial(yielding, [("0.weight", "No.")], level="error")
    with pytest.raises(ParamUpdateError, match="step 2: scripted") as raised:
        looped(watch, rules=[stop()])
    assert pickle.loads(pickle.dumps(raised.value)).findings[0].names == ["0.weight"]

    with pytest.warns(ParamUpdateWarning, match="scripted"):
        assert looped(watch, rules=[stop()], fail_on="never").report.step == 6


def test_parameters_say_what_the_run_knows(watch):
    model, checks = Net(), []
    model.norm.requires_grad_(False)
    model.spare = torch.nn.Linear(2, 2)
    groups = [{"params": model.body.parameters(), "lr": 0.5}, {"params": model.spare.parameters()}]
    optimizer = torch.optim.SGD(groups, lr=0.125)
    options = {"every_n_steps": 4, "on_check": checks.append, "fail_on": "never"}
    monitor = watch(model, optimizer, **options)

    with pytest.warns(ParamUpdateWarning, match="not-in-optimizer"):
        loops.train(model, optimizer, monitor, 4, lambda m: m(**next(iter(loader())))["loss"])

    states = checks[0].parameters
    assert list(states) == [name for name, _ in model.named_parameters()]
    assert states["norm.weight"][:4] == ((16,), "float32", "norm", "norm")
    assert {name: state[4:] for name, state in states.items() if "weight" in name} == {
        "body.weight": (True, True, 0.5, "present", True, 0),
        "norm.weight": (False, None, None, None, False, 0),
        "head.weight": (True, False, None, "present", False, 4),
        "spare.weight": (True, True, 0.125, "none", False, 4),
    }


def test_a_callback_that_raises_is_dropped(watch):
    steps = []

    def on_check(check):
        steps.append(check.step)
        raise KeyError("planted")

    with pytest.warns(ParamUpdateWarning, match=r"(?s)on_check raised.*in on_check") as caught:
        monitor = looped(watch, on_check=on_check)

    assert (steps, len(caught), monitor.report.step, monitor.findings) == ([2], 1, 6, [])


def test_a_check_that_stops_the_run_reaches_the_callback(watch):
    model, checks = loops.network(), []
    optimizer = adamw(model[0])
    monitor = watch(model, optimizer, on_check=checks.append)

    with pytest.raises(ParamUpdateError):
        loops.train(model, optimizer, monitor, 6)
    monitor.close()

    assert [found(check) for check in checks] == [[("not-in-optimizer", "error", 3)]]


def test_users_code_cannot_change_the_results(watch):
    def vandal(check):
        for finding in check.findings:
            finding.names.append("planted")
        check.findings.clear()
        check.notes.append("planted")
        with pytest.raises(TypeError, match="read-only"):
            check.tensors.clear()
        with pytest.raises(AttributeError):
            check.summary.changed = 0
        seen.append(check.step)

    seen = []
    expected = looped(watch, rules=[always]).report

    report = looped(watch, rules=[always, rule("vandal")(vandal)], on_check=vandal).report

    assert (report.to_dict(), seen) == (expected.to_dict(), [2, 2, 4, 4, 6, 6])


def test_a_check_can_be_kept(watch):
    checks = []
    looped(watch, on_check=checks.append)

    for kept in (pickle.loads(pickle.dumps(checks[0])), copy.deepcopy(checks[0])):
        assert (kept, kept.parameters) == (checks[0], checks[0].parameters)
    assert checks[0].tensors != checks[1].tensors


def test_a_rule_that_is_off_is_never_called(watch):
    assert looped(watch, rules=[broken], severity={"broken": "off"}).findings == []


def test_a_monitor_with_rules_can_be_sent_to_a_spawned_process():
    monitor = pickle.loads(pickle.dumps(ParamUpdateMonitor(rules=[head_runs_away], on_check=print)))

    assert (monitor._options.rules[0].function, monitor._options.on_check) == (
        head_runs_away,
        print,
    )


class Plain(Lit):
    def __init__(self):  # Lightning 2.5 cannot write Lit's untyped defaults as YAML.
        super().__init__()


def test_a_lightning_config_names_them_by_import_path(monkeypatch, capsys):
    settings = {
        "rules": ["tests.extending.rules.always"],
        "on_check": "pprint.pprint",
        "device_check": False,
    }
    callbacks = [{"class_path": "ckpt_callbacks.ParamUpdateMonitor", "init_args": settings}]
    trainer = QUIET | {"callbacks": callbacks, "max_steps": 2, "logger": False}
    monkeypatch.setattr("sys.argv", ["train.py"])

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cli = LightningCLI(Plain, run=False, args={"trainer": trainer}, save_config_callback=None)
    cli.trainer.fit(cli.model, loader())

    assert found(cli.trainer.callbacks[0]) == [("always", "info", 2)]
    assert "It has been asked." in capsys.readouterr().out
