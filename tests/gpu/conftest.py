"""What `make gpu` runs. Without a GPU the same tests rehearse on the CPU or on a stand-in.

`make gpu` does not load the conftest above this one, which needs the development tools.
"""

import os
import warnings
from contextlib import contextmanager, nullcontext

import pytest
import torch

from ckpt_callbacks import ParamUpdateWarning
from ckpt_callbacks._diff import gpu
from tests.stand_in import CUDA, StandIn

HAS_GPU = torch.cuda.is_available()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def _no_silent_fallback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ParamUpdateWarning)
        warnings.filterwarnings("ignore", "slow-bf16")  # which speaks of the machine
        yield
    assert not gpu._problems


@pytest.fixture
def device():
    return CUDA if HAS_GPU else torch.device("cpu")


class RealGpu:
    def waits(self, call):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            torch.cuda.set_sync_debug_mode("warn")
            try:
                call()
            finally:
                torch.cuda.set_sync_debug_mode("default")
        return sum("called a synchronizing" in str(warning.message) for warning in caught)

    @contextmanager
    def with_only(self, free):
        torch.cuda.empty_cache()
        share = (torch.cuda.memory_reserved() + free) / torch.cuda.mem_get_info()[1]
        torch.cuda.set_per_process_memory_fraction(share)
        try:
            yield
        finally:
            torch.cuda.set_per_process_memory_fraction(1.0)

    @property
    def allocated(self):
        return torch.cuda.memory_allocated()


@pytest.fixture
def accelerator():
    """While it lasts, tensors can be put on "cuda". It counts waits and allocated bytes."""
    with nullcontext(RealGpu()) if HAS_GPU else StandIn() as found:
        yield found


@pytest.fixture
def kernel_device(request):
    """Where the backend under test runs. Triton's interpreter needs the CPU."""
    if os.environ.get(gpu.SWITCH) == os.environ.get("TRITON_INTERPRET") == "1":
        return torch.device("cpu")
    request.getfixturevalue("accelerator")
    return CUDA
