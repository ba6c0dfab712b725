"""How the command behaves as a process: imports, pipes, encodings and terminals."""

import os
import subprocess
import sys

import pytest
import torch

from ckpt_callbacks import __version__
from ckpt_callbacks._cli import console
from tests.cli.weights import COMMAND, save

HELP = """
import sys
from ckpt_callbacks._cli import app
for command in ([], ["compare"], ["history"], ["watch"], ["inspect"], ["device"], ["rules"]):
    app([*command, "--help"], standalone_mode=False)
assert "torch" not in sys.modules
"""


def test_help_loads_no_torch():
    result = subprocess.run([sys.executable, "-c", HELP], capture_output=True, check=True)
    assert result.stdout.count(b"Usage") == 7


def test_version(run):
    assert run("--version").stdout == f"ckpt-callbacks {__version__}\n"


def test_an_ascii_pipe_that_closes_early_changes_nothing():
    for step in (1, 2):
        save({f"层.{i}.weight": torch.full((1,), step / 2) for i in range(3000)}, f"路径{step}.pt")
    with subprocess.Popen(
        [*COMMAND, "compare", "路径1.pt", "路径2.pt", "--all"],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    ) as process:
        verdict, before = process.stdout.readline(), process.stdout.readline()
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == (b"", 0)
    assert verdict.startswith(b"OK: 3,000 of 3,000")
    assert rb"\u8def\u5f841.pt" in before


@pytest.mark.parametrize(("quiet_seconds", "is_shown"), [(0, True), (1000, False)])
def test_the_bar_shows_on_a_terminal_for_long_work(monkeypatch, quiet_seconds, is_shown):
    screen, terminal = pytest.importorskip("pty").openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "_QUIET_SECONDS", quiet_seconds)
    with os.fdopen(terminal, "w", encoding="utf-8") as stderr, os.fdopen(screen, "rb", 0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        with console.ProgressBar("Comparing") as bar:
            bar(0.25)
        print("end", file=stderr, flush=True)
        output = b""
        while b"end" not in output:
            output += shown.read(4096)
    assert (b"Comparing" in output, b"25%" in output) == (is_shown, is_shown)


def test_the_bar_stays_out_of_a_pipe(monkeypatch, capsys):
    monkeypatch.setattr(console, "_QUIET_SECONDS", 0)
    with console.ProgressBar("Comparing") as bar:
        bar(0.25)
    assert tuple(capsys.readouterr()) == ("", "")
