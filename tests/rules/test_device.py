import pytest

from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._rules.engine import Engine


@pytest.mark.parametrize(
    ("support", "speedup", "evidence"),
    [
        ("native", 1.5, None),
        ("native", None, None),
        ("native", 1.2, "gains little from bf16: a bf16 matmul runs at 1.2x"),
        ("unknown", 0.3, "gains little"),
        ("emulated", 2.0, "only emulates bf16"),
    ],
)
def test_slow_bf16(support, speedup, evidence):
    report = DeviceReport(
        device="cuda:0",
        name="GPU",
        torch_version="2",
        bf16_support=support,
        bf16_speedup=speedup,
        matrix_size=4096,
        autocast_dtype="bfloat16",
    )
    found = Engine().judge(report)
    assert [evidence in finding.message for finding in found] == ([True] if evidence else [])
