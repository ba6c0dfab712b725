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


def _run_in_which(stops):
    """Each word's tensors stay as they were at its step."""
    for step in (0, 10, 20, 30, 40):
        state = transformer(step)
        for word, last in stops.items():
            state |= {n: t for n, t in transformer(min(step, last)).items() if word in n}
        save(state, f"run/step{step}.pt")


def test_tensors_that_stop_are_no_ok(run, golden):
    _run_in_which({"attn": 20, "mlp": 20})
    result = run("history run --html run.html --fail-on warning")
    golden("history_stopped", result.stdout)
    assert result.exit_code == 1
    assert 'id="verdict" data-level="warning"' in Path("run.html").read_text(encoding="utf-8")
    assert run("history run --html run.html --severity stopped-learning=off").exit_code == 0
    assert 'id="verdict" data-level="info"' in Path("run.html").read_text(encoding="utf-8")


def test_a_later_stop_of_other_tensors_is_named_too(run):
    _run_in_which({"attn": 10, "mlp": 30})
    text = run("history run").stdout
    assert text.index("by step 10") < text.index("attn") < text.index("by step 30")
    assert "mlp.fc1" in text


def test_a_page_that_cannot_be_written_loses_only_the_page(run):
    _run_in_which({})
    result = run("history run --html run/step0.pt/page.html --log-dir events")
    assert (result.exit_code, "cannot write" in result.stderr) == (2, True)
    assert len(EventAccumulator("events").Reload().Scalars("update_rate/all")) == 4
