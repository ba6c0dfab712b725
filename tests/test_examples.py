"""The scripts in examples/, each run as it is, with its event files read back."""

import os
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from tests.events import scalars, texts
from tests.scripts import ROOT, run

EXAMPLES = ROOT / "examples"


def values(points):
    return [value for _, value in points]


def tensorboard_command(output):
    """The words of the last TensorBoard command that was printed."""
    line = [line for line in output.splitlines() if "--logdir" in line][-1]
    return shlex.split(line)[-3:]


def test_demo_shows_a_healthy_run_then_the_error_then_the_way_to_the_curves():
    output = run(sys.executable, EXAMPLES / "demo.py")

    before_error, error = output.split("ParamUpdateError: ")
    assert "no error or warning" in before_error
    assert "not-in-optimizer" in error
    assert "blocks.{0-1}.attn.in_proj_weight" in error
    assert "Traceback" not in output
    assert "ParamUpdateWarning" not in output

    program, _, folder = tensorboard_command(output)
    assert shutil.which(program)
    healthy, broken = scalars(Path(folder, "healthy")), scalars(Path(folder, "broken"))
    assert healthy["update_rate/attention"] == [(step, 1) for step in range(10, 201, 10)]
    assert broken["update_rate/attention"] == [(step, 0) for step in range(10, 201, 10)]
    assert broken["update_rate/mlp"] == healthy["update_rate/mlp"]
    losses = values(broken["loss"])
    assert losses[-1] < losses[0] / 2, "the demo says that the loss hides this bug"
    assert "not-in-optimizer" in texts(Path(folder, "stopped"))["findings"][-1]


@pytest.fixture(scope="module")
def _reachable_model():
    from huggingface_hub import hf_hub_download

    try:
        hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError as error:
        if os.environ.get("CI"):
            raise
        pytest.skip(f"distilgpt2 cannot be downloaded: {error}")


@pytest.mark.usefixtures("_reachable_model")
@pytest.mark.parametrize(
    ("script", "logged_steps"),
    [("lora_lightning.py", [4, 9]), ("lora_accelerate.py", [5, 10])],
    ids=["lightning", "accelerate"],
)
def test_healthy_lora_logs_its_adapters_beside_the_loss(script, logged_steps):
    output = run(sys.executable, EXAMPLES / script, "--steps", 10)

    assert "ParamUpdateWarning" not in output
    folder = tensorboard_command(output)[-1]
    logged = scalars(folder)
    assert logged["loss"][-1][0] == logged_steps[-1]
    for category in ("lora_a", "lora_b", "all"):
        assert logged[f"update_rate/{category}"] == [(step, 1) for step in logged_steps]
        # Adam moves a value by about the learning rate, 2e-3, in each of the five steps.
        assert all(2e-3 < delta < 2e-2 for delta in values(logged[f"max_delta/{category}"]))
    assert values(logged["update_rate/mlp"]) == [0, 0]
    adapters = 6 * 8 * (768 + 2304)
    assert values(logged["trainable_fraction/all"]) == pytest.approx(
        [adapters / (adapters + 81_912_576)] * 2
    )
    assert "device" in texts(folder)


@pytest.mark.usefixtures("_reachable_model")
@pytest.mark.parametrize(
    ("script", "culprits"),
    [
        ("lora_lightning.py", "h.0.attn.c_attn.lora_{A,B}"),
        ("lora_accelerate.py", "h.{0-5}.attn.c_attn.lora_{A,B}"),
    ],
    ids=["lightning", "accelerate"],
)
def test_planted_bug_stops_lora_in_its_first_steps(script, culprits):
    output = run(sys.executable, EXAMPLES / script, "--bug", status=1)

    error = output.rpartition("ParamUpdateError: ")[2]
    assert "not-in-optimizer" in error
    assert culprits in error
    folder = tensorboard_command(output)[-1]
    assert len(scalars(folder).get("loss", [])) <= 5
    assert "not-in-optimizer" in texts(folder)["findings"][-1]
