import pytest

from ckpt_callbacks._rules.device import slow_bf16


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
    found = slow_bf16(name="GPU", is_cpu=False, support=support, speedup=speedup, in_use=True)
    assert [evidence in finding.message for finding in found] == ([True] if evidence else [])
