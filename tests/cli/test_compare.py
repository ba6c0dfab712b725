from dataclasses import replace
from pathlib import Path

import pytest
import torch

from ckpt_callbacks import compare
from tests.cli.weights import adapter, save, state, strict_json, transformer

PAIR = "compare step10.pt step20.pt"


@pytest.fixture(autouse=True)
def _files(_own_working_directory):
    save(transformer(10), "step10.pt")
    save(transformer(20), "step20.pt")


def broken():
    tensors = transformer(20)
    tensors["layers.1.mlp.fc1.weight"][0, :3] = float("nan")
    tensors["embed.weight"] = torch.ones(32, 10)
    tensors["head.weight"] = tensors.pop("lm_head.weight")
    tensors["layers.0.norm.weight"] = tensors["layers.0.norm.weight"].half()
    return tensors


@pytest.mark.parametrize(
    ("name", "flags", "status"),
    [
        ("default", "", 0),
        ("all", "--all", 0),
        ("show", "--show layers.1 --top 2", 0),
        ("threshold", "--threshold 0.005 --top 0", 0),
        ("expect", "--expect-update embed --expect-update mlp --expect-frozen lm_head --top 0", 1),
        ("categories", "--categories ends=embed,lm_head --categories first=re:s.0 --top 0", 0),
    ],
)
def test_golden_flags(run, golden, name, flags, status):
    result = run(f"{PAIR} {flags}")
    golden(f"compare_{name}", result.stdout)
    assert (result.exit_code, result.stderr) == (status, "")


def camera_model(step):
    names = ("attn.q", "cam_encoder", "moe.expert", "projector")
    shapes = {f"blocks.{i}.{name}.weight": (4, 4) for i in range(2) for name in names}
    return state(shapes, step, still=names[1:])


@pytest.mark.parametrize(
    ("name", "sides", "flags", "status"),
    [
        ("adapter", lambda: (adapter(10), adapter(20)), "", 0),
        ("untrained", lambda: (adapter(10, ["lora_B"]), adapter(20, ["lora_B"])), "", 1),
        ("broken", lambda: (transformer(10), broken()), "", 1),
        ("framepack", lambda: (camera_model(10), camera_model(20)), "--categories framepack", 0),
    ],
)
def test_golden_models_fit_a_screen(run, golden, name, sides, flags, status):
    for tensors, path in zip(sides(), ("step10.pt", "step20.pt"), strict=True):
        save(tensors, path)
    result = run(f"{PAIR} {flags}")
    golden(f"compare_{name}", result.stdout)
    assert result.exit_code == status
    assert len(result.stdout.splitlines()) <= 55


def test_a_large_model_fits_a_screen_too(run):
    shapes = {f"part{i // 3}.{'abc'[i % 3]}.weight": (2, 2) for i in range(600)}
    save(state(shapes, 1), "step10.pt")
    save(state(shapes, 2, still=[".a."]), "step20.pt")
    assert len(run(f"{PAIR} --categories modules").stdout.splitlines()) <= 40
    assert all(name in run(f"{PAIR} --all").stdout for name in list(shapes)[::200])


def test_counters_do_not_pass_for_the_largest_change(run):
    for step in (10, 20):
        save(transformer(step) | {"bn.num_batches_tracked": torch.tensor(step)}, f"step{step}.pt")
    output = run(PAIR).stdout
    assert "Largest change 1.18e-02 in lm_head.weight" in output
    assert "num_batches_tracked" not in output


def test_a_live_report_shows_learning_frozen_categories_and_estimates(golden):
    report = compare(transformer(10), transformer(20), ignore="embed")
    live = {"learning_fraction": 0.5, "trainable_fraction": 0.25, "exact": False}
    categories = {name: replace(group, **live) for name, group in report.categories.items()}
    frozen = {"tensors": 0, "changed": 0, "update_rate": 0.0, "value_update_rate": 0.0}
    categories["embedding"] = replace(report.summary, **frozen)
    tensors = {name: replace(tensor, exact=False) for name, tensor in report.tensors.items()}
    summary = replace(report.summary, **live)
    report = replace(report, summary=summary, categories=categories, tensors=tensors, step=50)
    golden("live_report", f"{report}\n")


def test_json_is_the_report_and_is_strict(run):
    save(broken(), "step20.pt")
    result = run(f"{PAIR} --json")
    content = strict_json(result.stdout)
    assert content == compare("step10.pt", "step20.pt").to_dict()
    assert (next(iter(content)), content["tensors"]["embed.weight"]["max_delta"]) == (
        "schema",
        None,
    )
    assert result.exit_code == 1


@pytest.mark.parametrize(
    ("level", "statuses"), [("error", (1, 1, 0)), ("warning", (0, 1, 0)), ("info", (0, 0, 0))]
)
def test_fail_on(run, level, statuses):
    line = f"compare step10.pt step10.pt --severity nothing-updated={level} --fail-on"
    assert tuple(run(f"{line} {on}").exit_code for on in ("error", "warning", "never")) == statuses


def test_key_and_ignore(run):
    for step in (10, 20):
        save({"model": transformer(step), "ema": adapter(step)}, f"step{step}.pt")
    content = strict_json(run(f"{PAIR} --json --key ema --ignore lora_A").stdout)
    assert list(content["categories"]) == ["lora_b"]
    assert "chose 'model'" in run(PAIR).stdout


def test_html_goes_to_its_file_and_leaves_the_json_alone(run):
    result = run(f"{PAIR} --json --html out/report.html")
    assert strict_json(result.stdout)["summary"]["changed"] == 10
    assert "lm_head.weight" in Path("out/report.html").read_text(encoding="utf-8")
    result = run(f"{PAIR} --html out")
    assert result.exit_code == 2
    assert "cannot write out" in result.stderr


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("compare step10.pt absent.pt", "absent.pt: no such file"),
        ("compare step10.pt", "Missing argument"),
        (f"{PAIR} --threshold -1", "threshold"),
        (f"{PAIR} --threshold nan", "threshold"),
        (f"{PAIR} --top -1", "--top"),
        (f"{PAIR} --fail-on sometimes", "sometimes"),
        (f"{PAIR} --show atn", "attn.q_proj"),
        (f"{PAIR} --expect-update lm_hed", "lm_head.weight"),
        (f"{PAIR} --ignore re:(", "not a valid regular expression"),
        (f"{PAIR} --severity few-updated", "RULE=LEVEL"),
        (f"{PAIR} --severity few-updated=loud", "loud"),
        (f"{PAIR} --categories kind --categories a=b", "one preset"),
        (f"{PAIR} --key ema", "'ema'"),
    ],
)
def test_bad_input_exits_with_2(run, line, words):
    result = run(f"{line} --json")
    assert (result.exit_code, result.stdout) == (2, "")
    assert words in result.stderr


@pytest.mark.parametrize("coloured", [False, True])
def test_names_stay_whole_and_stay_text(run, monkeypatch, coloured):
    monkeypatch.setenv("COLUMNS", "40")
    if coloured:
        monkeypatch.setenv("FORCE_COLOR", "1")
    name = "[bold]:smile:" + "long_" * 40
    save({f"{name}\x1b[2J\n": torch.zeros(2), "\x1b[2J": torch.ones(1)}, "step10.pt")
    save({f"{name}\x1b[2J\n": torch.ones(2)}, "step20.pt")
    for line in (PAIR, "inspect step20.pt"):
        output = run(line).stdout
        assert name + r"\x1b[2J\n" in output
        assert "\x1b[2J" not in output
        assert ("\x1b" in output) == coloured
