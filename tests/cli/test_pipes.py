"""Status 1 means a finding, whatever happens to the command's output."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from ckpt_callbacks._cli import console
from tests.cli.weights import COMMAND, save

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs bash and /dev/full")


def status(line):
    command = ["bash", "-o", "pipefail", "-c", f"{shlex.join(COMMAND)} {line}"]
    return subprocess.run(command, capture_output=True, check=False).returncode


@pytest.mark.parametrize(
    ("after", "tail", "expected"),
    [(2, "2>&1 | true", 0), (1, "2>&1 | true", 1), (2, ">&- 2>&-", 0)],
)
def test_a_closed_pipe_changes_neither_status_nor_page(after, tail, expected):
    for step in (1, 2):
        save({"w": torch.full((4,), step / 2)}, f"{step}.pt")
    assert status(f"compare 1.pt {after}.pt --html page.html {tail}") == expected
    assert Path("page.html").exists()


@pytest.mark.parametrize(("line", "expected"), [("--help", 0), ("rules", 0), ("nonsense", 2)])
def test_nor_that_of_the_other_commands(line, expected):
    assert status(f"{line} 2>&1 | true") == expected


def test_output_that_cannot_be_written_is_neither_fine_nor_a_finding():
    assert status("--version > /dev/full") not in (0, 1)


def test_the_page_is_written_although_the_terminal_report_is_not():
    for step in (1, 2):
        save({"w": torch.full((4,), step / 2)}, f"{step}.pt")
    assert status("compare 1.pt 2.pt --html page.html > /dev/full") not in (0, 1)
    assert Path("page.html").exists()


def test_ctrl_c_just_after_a_line_does_not_repeat_it(monkeypatch):
    def interrupted(pipe, data):
        monkeypatch.undo()
        pipe.write(data)
        raise KeyboardInterrupt

    path = Path("out").absolute()
    with path.open("w") as file, console.forgiving(file) as stream:
        monkeypatch.setattr(console._Pipe, "write", interrupted)
        with pytest.raises(KeyboardInterrupt):
            stream.write("line\n")
    assert path.read_text() == "line\n"
