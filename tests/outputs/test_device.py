from dataclasses import replace
from itertools import product

from ckpt_callbacks import DeviceReport
from ckpt_callbacks._outputs.device import odd_ranks

A100 = DeviceReport(
    device="cuda:0",
    name="NVIDIA A100",
    torch_version="2.13.0",
    tf32_matmul=False,
    bf16_support="native",
    matrix_size=4096,
    fp32_ms=8.0,
    bf16_ms=0.5,
    bf16_speedup=16.0,
)


def slowed(report, fp32, bf16):
    return replace(report, fp32_ms=report.fp32_ms * fp32, bf16_ms=report.bf16_ms * bf16)


def test_like_ranks_are_not_odd_despite_noise():
    noisy = [slowed(A100, *factors) for factors in product((1, 1.3), repeat=2)]
    assert odd_ranks([replace(r, device=f"cuda:{i}") for i, r in enumerate(noisy)]) is None
    assert odd_ranks([A100, slowed(A100, 1, 5)]) is None
    assert odd_ranks([A100, replace(A100, matrix_size=256)]) is None
    assert odd_ranks([A100, replace(A100, fp32_ms=None, bf16_ms=None)]) is None
    cpu = replace(A100, device="cpu")
    assert odd_ranks([cpu, slowed(cpu, 2.5, 2.5)]) is None
    assert odd_ranks([A100]) is None


def test_odd_ranks_are_named():
    assert odd_ranks([slowed(A100, 2, 2), A100]) == (
        "The ranks differ: rank 0 multiplies matrices at 50% of the usual speed."
    )
    old = replace(A100, name="Tesla V100", bf16_support="emulated")
    assert odd_ranks([old, old, A100, A100, A100]) == (
        "The ranks differ: device is Tesla V100 on ranks 0-1, not NVIDIA A100; "
        "BF16 is emulated on ranks 0-1, not native."
    )
    assert "ranks 56-63 are slow" in odd_ranks([A100] * 56 + [slowed(A100, 4, 4)] * 8)
