"""Loading numba, and living without it, in real processes."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import ckpt_callbacks
from ckpt_callbacks._diff import fused
from ckpt_callbacks._diff.measure import fingerprint

pytest.importorskip("numba")

PRELUDE = """
import json, os, random, sys, torch
from ckpt_callbacks._diff import fused
from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._diff.fused import expect_work
from ckpt_callbacks._diff.measure import fingerprint, measure

def max_delta(size=10):
    return measure([(torch.ones(size), torch.full((size,), 3.0))])[0, Total.MAX_DELTA]
"""


def run(script, **environment):
    done = subprocess.run(
        [sys.executable, "-W", "error::RuntimeWarning", "-c", PRELUDE + script],
        env={**os.environ, **environment},
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout), done.stderr


def test_when_numba_is_worth_loading(monkeypatch):
    monkeypatch.setattr(fused, "_values_seen", 0)
    assert [fused.worthwhile(2**23) for _ in range(32)] == [False] * 31 + [True]
    monkeypatch.setattr(fused, "_values_seen", 0)
    assert fused.worthwhile(2**24)
    assert fused.worthwhile(1)
    monkeypatch.setattr(fused, "_values_seen", 0)
    fused.expect_work(1000)
    assert not fused.worthwhile(1)
    fused.expect_work(2**24)
    assert fused.worthwhile(1)


def test_loads_late_from_the_cache_and_survives_a_fork(monkeypatch):
    monkeypatch.setattr(fused, "worthwhile", lambda values: True)
    (here,) = fingerprint([torch.arange(2.0**21)])
    result, _ = run("""
max_delta()
early, state = "numba" in sys.modules, random.getstate()
values = torch.arange(2.0**21)
torch.set_num_threads(2)
expect_work(2**30)
(first,) = fingerprint([values])
(kernel,) = fused._kernels.values()
untouched = random.getstate() == state
if not os.fork():
    os._exit(fingerprint([values]) != [first])
print(json.dumps([early, first.digest, len(kernel.stats.cache_hits), untouched, os.wait()[1]]))
""")
    assert result == [False, here.digest, 1, True, 0]


def test_broken_numba_falls_back_with_one_line(tmp_path):
    (tmp_path / "numba.py").write_text("raise OSError('libllvmlite.so is missing')")
    result, errors = run("expect_work(2**30); print(json.dumps([max_delta(), max_delta()]))")
    assert result == [2, 2]
    (line,) = errors.splitlines()
    assert "libllvmlite.so is missing" in line


def test_missing_numba_is_silent():
    script = "sys.modules['numba'] = None; expect_work(2**30); print(max_delta())"
    assert run(script) == (2, "")


def test_nowhere_to_cache_on_a_cpu_without_half_instructions(tmp_path):
    """Files stand where the cache folders would go, since permissions do not stop root."""
    package = tmp_path / "ckpt_callbacks"
    source = Path(ckpt_callbacks.__file__).parent
    shutil.copytree(source, package, ignore=shutil.ignore_patterns("__pycache__"))
    blocked = package / "_diff" / "__pycache__"
    blocked.touch()
    result, errors = run(
        """
expect_work(2**30)
values = torch.arange(-2**15, 2**15).short().view(torch.half)
rows = measure([(torch.tensor(2.0**-14).half(), value) for value in values[::7]])
deltas = (values[::7].double() - 2**-14).nan_to_num(0, 0, 0)
right = deltas.allclose(torch.tensor(rows[:, Total.DELTA_DOT_BEFORE]) * 2**14, 1e-6, 0)
(kernel,) = fused._kernels.values()
print(json.dumps([fused.__file__, kernel.stats.cache_path, right]))
""",
        NUMBA_CPU_NAME="generic",
        **dict.fromkeys(["HOME", "XDG_CACHE_HOME", "NUMBA_CACHE_DIR"], str(blocked)),
    )
    assert Path(result[0]).resolve().is_relative_to(package.resolve())
    assert (result[1:], errors) == ([None, True], "")
