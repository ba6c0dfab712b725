"""A broken trainer_state.json costs the step, and the user is told."""

from pathlib import Path

import pytest
from typer.testing import CliRunner

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._cli import app
from tests.checkpoints.helpers import save, weights


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not valid JSON"),
        (b'{"global_step": 60, "log', "not valid JSON"),
        (b'{"global_step": 60, "a": "\xff"}', "not valid JSON"),
        (bytes(64), "not valid JSON"),
        (b"[60]", "not a JSON object"),
        (b'{"epoch": 1}', "no global_step"),
        *((b'{"global_step": %b}' % v, "is no step") for v in (b"null", b"-1", b"1.5", b"NaN")),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    ],
)
def test_each_fault_is_named(data, cause):
    save(weights(), "checkpoint-5/model.safetensors")
    Path("checkpoint-5/trainer_state.json").write_bytes(data)
    with open_checkpoint("checkpoint-5") as checkpoint:
        [note] = checkpoint.notes
        assert "trainer_state.json" in note
        assert cause in note
        assert checkpoint.step == 5


@pytest.mark.parametrize(
    "command",
    [
        "compare run/checkpoint-1 run/checkpoint-2",
        "inspect run/checkpoint-1",
        "history run",
        "watch run --stop-after-idle 0.01",
    ],
)
def test_every_command_shows_the_note(command):
    for step, text in ((1, "{}"), (2, '{"global_step": 2}')):
        save(weights(float(step)), f"run/checkpoint-{step}/model.safetensors")
        Path(f"run/checkpoint-{step}/trainer_state.json").write_text(text)
    assert "trainer_state.json" in CliRunner().invoke(app, command.split()).stdout
