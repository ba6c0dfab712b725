"""The rule behind the start-up check."""

from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._rules.rule import Claims, Rule, claim

_WORTHWHILE_SPEEDUP = 1.5

SLOW_BF16 = Rule(
    name="slow-bf16",
    summary="bf16 gains little or nothing over fp32 on this device.",
    level="warning; info when the run does not use bf16. It never stops a run.",
    meaning=(
        "The start-up check times one matrix product in fp32, with TF32 off, and in bf16. It "
        f"reports a device that emulates bf16 or lacks it, and a speed-up under "
        f"{_WORTHWHILE_SPEEDUP}x. NVIDIA GPUs before Ampere (V100, T4) and most CPUs accept bf16 "
        "tensors without having bf16 arithmetic, so the run gives up precision and can be slower "
        "than in fp32."
    ),
    example=(
        "# On a V100 or a T4:\n"
        'trainer = L.Trainer(precision="bf16-mixed", callbacks=[ParamUpdateMonitor()])'
    ),
    fix=(
        "On an older GPU, use fp16 mixed precision. On a CPU, use fp32. If the device has native "
        "bf16, look for another job on it or for throttling, and compare it with a healthy "
        "machine: `ckpt-callbacks device --against OTHER.json`."
    ),
    off_when=(
        'When bf16 is there to save memory, not time: `severity={"slow-bf16": "off"}`. '
        "`device_check=False` skips the whole check."
    ),
    shows="other",
    per_process=True,
)


@SLOW_BF16.judges(DeviceReport)
def slow_bf16(report: DeviceReport) -> Claims:
    name, support = report.name, report.bf16_support
    speedup = report.bf16_speedup if report.conclusive else None
    slow = speedup is not None and speedup < _WORTHWHILE_SPEEDUP
    if support == "emulated":
        evidence = f"{name} only emulates bf16"
    elif support == "missing":
        evidence = f"{name} cannot multiply bf16 matrices"
    elif slow:
        evidence = f"{name} gains little from bf16"
    else:
        return
    if speedup is not None:
        evidence += f": a bf16 matmul runs at {speedup:.2g}x the speed of fp32"

    if support == "native":
        fix = (
            "check whether the device is shared or throttled, and time it again with "
            "`ckpt-callbacks device`. If it stays this slow, bf16 only saves memory here."
        )
    elif report.device_type == "cpu":
        fix = "train in fp32 on this CPU, unless you need the memory that bf16 saves."
    else:
        fix = "use fp16 mixed precision or fp32 on this device, or move to one with native bf16."

    if "bfloat16" in (*report.parameter_dtypes, report.autocast_dtype):
        yield claim("warning", [], f"This run uses bf16, but {evidence}.", fix)
    else:
        yield claim("info", [], f"{evidence}. This matters only to runs in bf16.", fix)
