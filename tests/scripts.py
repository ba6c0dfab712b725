"""Run a program as a user would."""

import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def run(*command, status=0, **options):
    """Standard output and error as one text, from a program that ends with this status."""
    done = subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        timeout=280,
        **options,
    )
    assert done.returncode == status, done.stdout
    # A fault of the monitor's own never changes the status.
    assert "switched itself off" not in done.stdout, done.stdout
    return done.stdout
