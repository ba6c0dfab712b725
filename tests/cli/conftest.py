from pathlib import Path

import pytest
from typer.testing import CliRunner

from ckpt_callbacks._cli import app

GOLDEN = Path(__file__).parent / "golden"


@pytest.fixture
def run(monkeypatch):
    """Run a command line in this process, as if its output went to a pipe."""
    for name in ("FORCE_COLOR", "TTY_COMPATIBLE"):
        monkeypatch.delenv(name, raising=False)
    return lambda line: CliRunner().invoke(app, line.split(), catch_exceptions=False)


@pytest.fixture
def golden(request):
    def check(name, text):
        path = GOLDEN / f"{name}.txt"
        if request.config.getoption("--update-golden"):
            path.write_text(text, encoding="utf-8")
        assert text == path.read_text(encoding="utf-8")

    return check
