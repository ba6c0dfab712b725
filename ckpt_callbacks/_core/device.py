"""The result of the device check, and how it reads."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from ckpt_callbacks._core.dictlike import DictLike
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.parsing import parsed
from ckpt_callbacks._core.text import counted, printable

Support = Literal["native", "emulated", "missing", "unknown"]

_SCHEMA = 1
# Below these sizes a timing shows the cost of starting a product, not of the arithmetic.
_TELLING_CPU_SIZE = 256
_TELLING_GPU_SIZE = 2048


@dataclass(frozen=True, kw_only=True, repr=False)
class DeviceReport(DictLike):
    """A device, the software that drives it, and how fast it multiplies in bf16 and fp32.

    What does not apply to the device, or could not be measured, is ``None``.
    """

    schema: int = _SCHEMA
    device: str
    name: str
    compute_capability: str | None = None
    memory_bytes: int | None = None
    threads: int | None = None
    torch_version: str
    cuda_version: str | None = None
    rocm_version: str | None = None
    cudnn_version: str | None = None
    tf32_matmul: bool | None = None
    tf32_cudnn: bool | None = None
    bf16_support: Support
    parameter_dtypes: list[str] = field(default_factory=list)
    autocast_dtype: str | None = None
    matrix_size: int | None = None
    iterations: int | None = None
    fp32_ms: float | None = None
    bf16_ms: float | None = None
    bf16_speedup: float | None = None
    notes: list[str] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)

    @classmethod
    def from_dict(cls, data: object) -> DeviceReport:
        """The reverse of ``to_dict()``. Raises ValueError for anything else."""
        if isinstance(data, Mapping) and data.get("schema", _SCHEMA) != _SCHEMA:
            raise ValueError(f"its schema is {data['schema']!r}, and this version reads {_SCHEMA}")
        return parsed(data, cls)

    @property
    def device_type(self) -> str:
        return self.device.partition(":")[0]

    @property
    def conclusive(self) -> bool:
        """Whether the matrices were large enough to show the device's speed."""
        least = _TELLING_CPU_SIZE if self.device_type == "cpu" else _TELLING_GPU_SIZE
        return (self.matrix_size or 0) >= least

    @property
    def fp32_tflops(self) -> float | None:
        return self._tflops(self.fp32_ms)

    @property
    def bf16_tflops(self) -> float | None:
        return self._tflops(self.bf16_ms)

    def _tflops(self, milliseconds: float | None) -> float | None:
        if not (milliseconds and self.matrix_size):
            return None
        return 2 * self.matrix_size**3 / milliseconds / 1e9

    def rows(self) -> dict[str, str | None]:
        """Each fact under its label, as text. Every report has the same labels."""
        switch = {True: "on", False: "off", None: None}
        size, memory, speedup = self.matrix_size, self.memory_bytes, self.bf16_speedup
        return {
            "Device": f"{self.name} ({self.device})",
            "Compute capability": self.compute_capability,
            "Memory": f"{memory / 2**30:.1f} GiB" if memory else None,
            "Threads": str(self.threads) if self.threads else None,
            "PyTorch": self.torch_version,
            "CUDA": self.cuda_version,
            "ROCm": self.rocm_version,
            "cuDNN": self.cudnn_version,
            "TF32 matmul": switch[self.tf32_matmul],
            "TF32 cuDNN": switch[self.tf32_cudnn],
            "BF16": self.bf16_support,
            "Parameters": ", ".join(self.parameter_dtypes) or None,
            "Autocast": self.autocast_dtype or ("off" if self.parameter_dtypes else None),
            "Matrix size": f"{size} x {size}" if size else None,
            "Timing": f"best of {counted(self.iterations, 'run')}" if self.iterations else None,
            "FP32 matmul": _timing_text(self.fp32_ms, self.fp32_tflops),
            "BF16 matmul": _timing_text(self.bf16_ms, self.bf16_tflops),
            "BF16 speed-up": f"{speedup:.2f}x" if speedup else None,
        }

    def remarks(self) -> list[str]:
        """Notes and findings, a paragraph each."""
        return [
            *(f"Note: {printable(note)}" for note in self.notes),
            *(f"{finding.severity}: {finding}" for finding in self.findings),
        ]

    def __repr__(self) -> str:
        table = aligned([(label, text) for label, text in self.rows().items() if text])
        return "\n\n".join([table, *self.remarks()])


def aligned(rows: Sequence[Sequence[str]]) -> str:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def _timing_text(milliseconds: float | None, tflops: float | None) -> str | None:
    if milliseconds is None or tflops is None:
        return None
    rate = f"{tflops:.1f} TFLOPS" if tflops >= 1 else f"{tflops * 1000:.1f} GFLOPS"
    return f"{milliseconds:,.3f} ms ({rate})"
