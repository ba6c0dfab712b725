from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.cli.weights import save, strict_json, transformer

STEPS = (5, 40, 100, 1500)


def spans(result):
    return [(r["step_before"], r["step"]) for r in strict_json(result.stdout)["reports"]]


@pytest.mark.parametrize(
    "layout",
    [
        "step{}_origin_cam_4.ckpt",
        "epoch=3-step={}-v1.ckpt",
        "checkpoint-{}/model.safetensors",
        "checkpoint-{}/unet/diffusion_pytorch_model.safetensors",
    ],
)
def test_checkpoints_come_in_step_order(run, layout):
    for step in reversed(STEPS):
        save(transformer(step), f"run/{layout.format(step)}")
    result = run("history run --json")
    assert (spans(result), result.exit_code) == ([(5, 40), (40, 100), (100, 1500)], 0)
    assert strict_json(result.stdout)["schema"] == 1


def test_golden_run_that_stalls(run, golden):
    for step in (0, 10, 20, 30, 40):
        save(transformer(min(step, 20)), f"run/step{step}.pt")
    result = run("history run")
    golden("history", result.stdout)
    assert result.exit_code == 1
    assert run("history run --fail-on never").exit_code == 0


def test_a_corrupt_checkpoint_is_named_and_stepped_over(run):
    for step in STEPS:
        save(transformer(step), f"run/step{step}.pt")
    Path("run/step40.pt").write_bytes(Path("run/step5.pt").read_bytes()[:500])
    result = run("history run --json")
    assert (spans(result), result.exit_code) == ([(5, 100), (100, 1500)], 2)
    assert "step40.pt" in result.stderr
    assert "step40.pt" in strict_json(result.stdout)["errors"][0]


def test_html_and_tensorboard(run):
    for step in STEPS:
        save(transformer(step), f"run/step{step}.pt")
    assert run("history run --html run.html --log-dir events").exit_code == 0
    assert "step1500.pt" in Path("run.html").read_text(encoding="utf-8")
    points = EventAccumulator("events").Reload().Scalars("update_rate/attention")
    assert [(point.step, point.value) for point in points] == [(40, 1), (100, 1), (1500, 1)]


@pytest.mark.parametrize(
    ("steps", "flags", "words"),
    [
        ((), "", "run"),
        ((1,), "", "only one checkpoint"),
        ((1, 2), "--expect-update nothing", "matches no tensor"),
        ((1, 2), "--key ema", "could be compared"),
        ((1, 2), "--log-dir run/step1.pt", "cannot write TensorBoard events"),
    ],
)
def test_bad_input(run, steps, flags, words):
    for step in steps:
        save(transformer(step), f"run/step{step}.pt")
    result = run(f"history run {flags}")
    assert (result.exit_code, words in result.stderr) == (2, True)
