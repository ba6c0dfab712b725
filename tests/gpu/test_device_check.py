import pytest
import torch

from ckpt_callbacks import check_device
from ckpt_callbacks._device.check import startup_check


@pytest.mark.cuda
def test_cuda_check_describes_the_gpu_and_leaves_nothing_behind():
    check_device(size=64)  # cuBLAS keeps a workspace from its first call.
    random_state, allocated = torch.cuda.get_rng_state(), torch.cuda.memory_allocated()
    with torch.autocast("cuda", torch.bfloat16):
        report = check_device()
    assert (report.name, report.matrix_size) == (torch.cuda.get_device_name(), 4096)
    native = torch.cuda.is_bf16_supported(including_emulation=False)
    assert torch.version.hip or (report.bf16_support == "native") == native
    assert torch.equal(torch.cuda.get_rng_state(), random_state)
    assert torch.cuda.memory_allocated() == allocated


@pytest.mark.cuda
def test_cuda_check_shrinks_under_a_memory_cap():
    check_device(size=64)
    total = torch.cuda.mem_get_info()[1]
    torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + 2**26) / total)
    try:
        report = startup_check(torch.device("cuda"), [torch.float32], None)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert report.matrix_size < 4096
