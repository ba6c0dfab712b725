"""One matrix product, timed in fp32 and in bf16."""

from contextlib import suppress
from dataclasses import dataclass, replace
from math import inf
from time import perf_counter

import torch

from ckpt_callbacks._compat.torch_tensors import full_fp32_precision
from ckpt_callbacks._device.hardware import free_memory, tf32_matmul

_BYTES_PER_VALUE = 2 * (4 + 2)  # an operand and a result, in both precisions
_SMALLEST_SIZE = 64
_USUAL_RUNS = 10
_QUICK_RUNS = 6
_QUICK_SIZE = 512
_RUNS_WORTH_A_LARGER_SIZE = 4  # the warm-up included


@dataclass(frozen=True)
class Timing:
    """The fastest of ``runs`` products, since other work can only slow one down."""

    size: int
    runs: int
    fp32_seconds: float
    bf16_seconds: float | None  # None when the device cannot multiply bf16
    notes: tuple[str, ...] = ()


def fits(device: torch.device, size: int) -> bool:
    free = free_memory(device)
    return free is None or size * size * _BYTES_PER_VALUE <= free // 2


def time_matmul(
    device: torch.device,
    seconds: float,
    size: int | None = None,
    runs: int | None = None,
    *,
    quick: bool = False,
) -> Timing:
    """Whichever of ``size`` and ``runs`` is not given is chosen so as to take ``seconds``."""
    try:
        with full_fp32_precision():
            # Loading the maths libraries is no measure of speed, and training pays for it anyway.
            _time_size(device, _SMALLEST_SIZE, 1, inf)
            deadline = perf_counter() + seconds
            # A GPU takes milliseconds for the full check, and a CPU most of the time allowed.
            quick &= device.type == "cpu"
            plan = (runs, inf) if runs else (_QUICK_RUNS if quick else _USUAL_RUNS, deadline)
            if size is None:
                timing = _time_or_shrink(device, _affordable_size(device, deadline, quick), *plan)
            else:
                timing = _time_size(device, size, *plan)
            if device.type == "cuda" and tf32_matmul():
                return replace(timing, notes=("The environment forces TF32 on the FP32 timing.",))
            return timing
    finally:
        if device.type != "cpu":
            torch.get_device_module(device).empty_cache()


def _affordable_size(device: torch.device, deadline: float, quick: bool) -> int:
    """Double the size while there is time and room: emulated bf16 can be 100 times slower."""
    # Twice the size is 8 times the work, and on a CPU it may also outgrow a cache.
    size, largest, growth = (128, 1024, 16) if device.type == "cpu" else (1024, 4096, 8)
    largest = _QUICK_SIZE if quick else largest
    while size > _SMALLEST_SIZE and not fits(device, size):
        size //= 2
    while size < largest and fits(device, 2 * size):
        trial = _time_or_shrink(device, size, 2, deadline)
        if trial.size < size:
            return trial.size
        next_run = growth * (trial.fp32_seconds + (trial.bf16_seconds or 0))
        if perf_counter() + _RUNS_WORTH_A_LARGER_SIZE * next_run > deadline:
            break
        size *= 2
    return size


def _time_or_shrink(device: torch.device, size: int, runs: int, deadline: float) -> Timing:
    """Free memory can be out of reach: fragmented, capped, or just taken by another process."""
    while size > _SMALLEST_SIZE:
        with suppress(torch.OutOfMemoryError):
            return _time_size(device, size, runs, deadline)
        size //= 2
    return _time_size(device, size, runs, deadline)


def _time_size(device: torch.device, size: int, runs: int, deadline: float) -> Timing:
    # Varied values that need no random numbers. A GPU multiplies zeros faster than real data.
    matrix = torch.arange(size * size, dtype=torch.float32, device=device).sin_().view(size, size)
    products = [_Product(matrix)]
    try:
        products.append(_Product(matrix.bfloat16()))
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        pass  # The device has no bf16, which the missing timing tells the caller.
    # The precisions take turns, so that a busy moment slows both.
    rounds = [[product.seconds() for product in products]]
    while len(rounds) < runs and perf_counter() + sum(rounds[-1]) < deadline:
        rounds.append([product.seconds() for product in products])
    fp32, *bf16 = map(min, zip(*rounds, strict=True))
    return Timing(size, len(rounds), fp32, bf16[0] if bf16 else None)


class _Product:
    """A matrix times itself, warmed up."""

    def __init__(self, matrix: torch.Tensor) -> None:
        self.matrix = matrix
        self.result = torch.empty_like(matrix)
        self.seconds()

    def seconds(self) -> float:
        self._wait()
        start = perf_counter()
        # Autocast leaves calls with out= alone, so the dtype is the one that was asked for.
        torch.mm(self.matrix, self.matrix, out=self.result)
        self._wait()
        return perf_counter() - start

    def _wait(self) -> None:
        if self.matrix.is_cuda:
            torch.cuda.synchronize(self.matrix.device)
        elif self.matrix.is_mps:
            torch.mps.synchronize()
