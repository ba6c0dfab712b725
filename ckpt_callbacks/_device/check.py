"""The check itself: on request, and as the monitor's start-up hook."""

from collections.abc import Iterable
from dataclasses import replace
from functools import cache

import torch

from ckpt_callbacks._core.arguments import checked_count
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.dtypes import dtype_name
from ckpt_callbacks._device.hardware import describe
from ckpt_callbacks._device.timing import Timing, fits, time_matmul
from ckpt_callbacks._rules.engine import Engine

_TIMED_TYPES = ("cpu", "cuda", "mps")
_STARTUP_SECONDS = 0.4
_REQUESTED_SECONDS = 3.0


def check_device(
    device: torch.device | str | int | None = None,
    *,
    size: int | None = None,
    iterations: int | None = None,
) -> DeviceReport:
    """Describe a device, and time a matrix product on it in bf16 and in fp32.

    Random streams and torch's settings end as they were found.

    Args:
        device: ``"cpu"``, ``"cuda:1"``, ``"mps"``, ... By default the current GPU, else the CPU.
        size: The side of the square matrices. By default 4096 on a GPU and 1024 on a CPU, or
            less where memory is short or the device is slow.
        iterations: Timed products per precision. By default 10, or fewer on a slow device.

    Raises:
        ValueError: The device is not available, or a number is out of range.

    Example:
        >>> report = check_device("cpu", size=256)
        >>> report.matrix_size
        256
    """
    size = None if size is None else checked_count("size", size)
    iterations = None if iterations is None else checked_count("iterations", iterations)
    chosen = _available(device)
    if size is not None and not fits(chosen, size):
        raise ValueError(f"size {size} needs more memory than {chosen} can spare")
    timing = _attempt(chosen, _REQUESTED_SECONDS, size, iterations)
    return _judged(_with_timing(describe(chosen), timing))


def startup_check(
    device: torch.device,
    parameter_dtypes: Iterable[torch.dtype],
    autocast_dtype: torch.dtype | None,
) -> DeviceReport:
    """The quick check for a run. It times each device once per process, and never raises."""
    try:
        device = _indexed(device)
        report = _with_timing(describe(device), _attempt_once(device, _STARTUP_SECONDS))
    except Exception as error:  # Whatever a driver throws, training goes on.
        report = DeviceReport(
            device=str(device),
            name=device.type,
            torch_version=str(torch.__version__),
            bf16_support="unknown",
            notes=[f"The device could not be examined: {_first_line(error)}"],
        )
    return _judged(
        replace(
            report,
            parameter_dtypes=sorted(set(map(dtype_name, parameter_dtypes))),
            autocast_dtype=None if autocast_dtype is None else dtype_name(autocast_dtype),
        )
    )


def _attempt(
    device: torch.device, seconds: float, size: int | None = None, runs: int | None = None
) -> Timing | str:
    """A timing, or the reason why there is none."""
    if device.type not in _TIMED_TYPES:
        return f"{device.type} devices are not supported"
    try:
        return time_matmul(device, seconds, size, runs, quick=seconds == _STARTUP_SECONDS)
    except (RuntimeError, MemoryError) as error:
        return _first_line(error)


_attempt_once = cache(_attempt)


def _with_timing(report: DeviceReport, timing: Timing | str) -> DeviceReport:
    if isinstance(timing, str):
        return replace(report, notes=[f"Nothing was timed: {timing}"])
    report = replace(
        report,
        matrix_size=timing.size,
        iterations=timing.runs,
        fp32_ms=1000 * timing.fp32_seconds,
        notes=list(timing.notes),
    )
    if not report.conclusive:
        report.notes.append("Matrices this small say little about the device's speed.")
    if timing.bf16_seconds is None:
        return replace(report, bf16_support="missing")
    speedup = timing.fp32_seconds / timing.bf16_seconds
    return replace(report, bf16_ms=1000 * timing.bf16_seconds, bf16_speedup=speedup)


def _judged(report: DeviceReport) -> DeviceReport:
    return replace(report, findings=Engine().judge(report))


def _available(device: torch.device | str | int | None) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    present = [
        *(gpus if torch.cuda.is_available() else []),
        *(["mps"] if torch.backends.mps.is_available() else []),
        "cpu",
    ]
    if device is None:
        device = present[0].partition(":")[0]
    name = str(device).strip().lower()
    name = f"cuda:{name}" if name.isdigit() else {"cpu:0": "cpu", "mps:0": "mps"}.get(name, name)
    if name not in present and f"{name}:0" not in present:
        raise ValueError(f"device {name!r} is not available; this machine has {', '.join(present)}")
    return _indexed(torch.device(name))


def _indexed(device: torch.device) -> torch.device:
    """One spelling for each device."""
    if device.type != "cuda":
        return torch.device(device.type)
    return torch.device("cuda", torch.cuda.current_device()) if device.index is None else device


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__
