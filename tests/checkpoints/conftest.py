import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def cases(tmp_path_factory):
    """A folder of real checkpoints, from a process of its own: trainers leave global state."""
    folder = tmp_path_factory.mktemp("cases")
    command = [sys.executable, "-m", "tests.checkpoints.cases", str(folder)]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    return folder
