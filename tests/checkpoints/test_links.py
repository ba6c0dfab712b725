"""A checkpoint outlives its name without any file being open."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from ckpt_callbacks._checkpoints import open_checkpoint
from tests.checkpoints.helpers import assert_same, save, values, weights

KILLED = """
import os, signal
from pathlib import Path
from ckpt_callbacks._checkpoints.links import Link
link = Link(Path("a.pt"))
os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.fixture
def temporary(monkeypatch):
    folder = Path("temporary").absolute()
    folder.mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    monkeypatch.setenv("TMPDIR", str(folder))
    return folder


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions and signals")
def test_a_link_is_private_and_goes_with_its_checkpoint_or_after_a_kill(temporary):
    path = save(weights(1.0), "a.pt")
    subprocess.run([sys.executable, "-c", KILLED], check=False)
    assert path.stat().st_nlink == 2
    with open_checkpoint(path):
        [folder] = temporary.iterdir()
        assert (folder.stat().st_mode & 0o077, path.stat().st_nlink) == (0, 2)
    assert (list(temporary.iterdir()), path.stat().st_nlink) == ([], 1)


def test_without_a_link_it_is_read_in_place(temporary):
    temporary.rmdir()
    with open_checkpoint(save(weights(1.0), "a.pt")) as checkpoint:
        assert_same(values(checkpoint), weights(1.0))
