import gc
import os
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import HealthCheck, settings

from tests.s3 import s3  # noqa: F401 (a fixture)

os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
# Test models are tiny, and thread pools only make parallel workers fight for the cores.
os.environ.setdefault("OMP_NUM_THREADS", "1")
torch.set_num_threads(1)
# Triton reads this when it is first imported, which torch may do at any time.
os.environ.setdefault("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")

# These start ranks, browsers, servers or other programs, compile, or time the device.
SLOW = [
    Path(__file__).parent / name
    for name in (
        "checkpoints/test_cases.py",
        "checkpoints/test_remote.py",
        "cli/test_pipes.py",
        "cli/test_watch.py",
        "diff/test_fused.py",
        "diff/test_triton.py",
        "distributed",
        "frameworks/test_misuse.py",
        "gpu",
        "launch/test_commands.py",
        "launch/test_process.py",
        "live/test_gpu_costs.py",
        "live/test_only_watches.py",
        "outputs/test_html_browser.py",
        "outputs/test_html_experts.py",
        "outputs/test_html_exploring.py",
        "outputs/test_tab.py",
        "outputs/test_tensorboard_served.py",
        "record/test_processes.py",
        "scenarios/test_architectures.py",
        "test_device.py",
        "test_docs.py",
        "test_examples.py",
        "test_packaging.py",
    )
]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=HealthCheck
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--update-golden", action="store_true", help="rewrite the golden files")
    parser.addoption("--quick", action="store_true", help="leave out the slow tests")


def pytest_ignore_collect(collection_path, config):
    return (config.getoption("--quick") and collection_path in SLOW) or None


def pytest_collection_modifyitems(items, config):
    if config.getoption("--quick"):
        items[:] = [item for item in items if not _repeats_a_scenario(item)]


def _repeats_a_scenario(item):
    """Each scenario still runs once, in a plain loop with the default options."""
    parameters = getattr(item, "callspec", None) and item.callspec.params
    if not parameters or "scenario" not in parameters:
        return False
    return parameters.get("framework") != "torch"


def pytest_collection_finish():
    # Trainers collect garbage as they start, which would walk every imported library each time.
    gc.freeze()


@pytest.fixture(autouse=True)
def _own_working_directory(tmp_path, monkeypatch):
    """Monitors write under the working directory by default."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _fresh_accelerate_state(monkeypatch):
    """Accelerate keeps its settings per process, and the Trainer puts some in the environment."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
