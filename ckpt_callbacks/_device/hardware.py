"""What a device is, read without timing it."""

import os
import platform
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ckpt_callbacks._core.device import DeviceReport, Support

_CPU_BF16_FEATURES = ("avx512_bf16", "amx_bf16", "bf16", "sve_bf16")
_FIRST_NVIDIA_WITH_BF16 = 8  # Ampere
_AMD_WITHOUT_BF16 = re.compile(r"gfx(8..|90[02469c]|10..)\b")  # before CDNA and RDNA 3


def describe(device: torch.device) -> DeviceReport:
    """A report without timings."""
    report = DeviceReport(
        device=str(device),
        name=device.type,
        torch_version=str(torch.__version__),
        cuda_version=torch.version.cuda,
        rocm_version=torch.version.hip,
        cudnn_version=_cudnn_version(),
        tf32_matmul=tf32_matmul(),
        tf32_cudnn=_tf32_cudnn(),
        bf16_support="unknown",
    )
    if device.type == "cuda":
        gpu = torch.cuda.get_device_properties(device)
        amd_architecture = gpu.gcnArchName if torch.version.hip else None
        return replace(
            report,
            name=gpu.name,
            compute_capability=amd_architecture or f"{gpu.major}.{gpu.minor}",
            memory_bytes=gpu.total_memory,
            bf16_support=gpu_bf16_support(gpu.major, amd_architecture),
        )
    if device.type == "mps":
        return replace(
            report,
            name=getattr(torch.backends.mps, "get_name", lambda: "Apple GPU")(),
            memory_bytes=torch.mps.recommended_max_memory(),
            bf16_support="native" if torch.backends.mps.is_macos_or_newer(14, 0) else "missing",
        )
    if device.type == "cpu":
        features = _cpu_features()
        return replace(
            report,
            name=features.get("cpu_name") or platform.processor() or "CPU",
            memory_bytes=_host_memory(),
            threads=torch.get_num_threads(),
            bf16_support=cpu_bf16_support(features),
        )
    return report


def gpu_bf16_support(major: int, amd_architecture: str | None) -> Support:
    # torch.cuda.is_bf16_supported() accepts any GPU that can hold a bf16 tensor.
    if amd_architecture is not None:
        return "emulated" if _AMD_WITHOUT_BF16.match(amd_architecture) else "native"
    return "native" if major >= _FIRST_NVIDIA_WITH_BF16 else "emulated"


def cpu_bf16_support(features: Mapping[str, Any]) -> Support:
    # oneDNN's own check says yes on CPUs where it widens every value to fp32.
    if not features:
        return "unknown"
    return "native" if any(map(features.get, _CPU_BF16_FEATURES)) else "emulated"


def free_memory(device: torch.device) -> int | None:
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        return torch.cuda.mem_get_info(device)[0] + cached
    if device.type == "mps":
        return torch.mps.recommended_max_memory() - torch.mps.current_allocated_memory()
    return _host_memory()


def tf32_matmul() -> bool:
    # allow_tf32 raises once fp32_precision has been used; fp32_precision reflects both.
    matmul = torch.backends.cuda.matmul
    if hasattr(torch.backends, "fp32_precision"):
        return bool(matmul.fp32_precision == "tf32")
    return bool(matmul.allow_tf32)


def _tf32_cudnn() -> bool:
    cudnn: Any = torch.backends.cudnn
    if hasattr(torch.backends, "fp32_precision"):
        return bool(cudnn.conv.fp32_precision == "tf32")
    return bool(cudnn.allow_tf32)


def _cudnn_version() -> str | None:
    if not torch.version.cuda:
        return None
    try:
        number = torch.backends.cudnn.version()
    except RuntimeError:
        return "incompatible with this PyTorch"
    if not number:
        return None
    major, rest = divmod(number, 10_000 if number >= 90_000 else 1_000)
    return f"{major}.{rest // 100}.{rest % 100}"


def _cpu_features() -> Mapping[str, Any]:
    if hasattr(torch.cpu, "get_capabilities"):
        return torch.cpu.get_capabilities()
    with suppress(OSError):
        return parse_cpuinfo(Path("/proc/cpuinfo").read_text(errors="replace"))
    return {}


def parse_cpuinfo(text: str) -> dict[str, Any]:
    """Linux's description of a CPU, in the form of ``torch.cpu.get_capabilities()``."""
    features: dict[str, Any] = {}
    if flags := re.search(r"^(?:flags|Features)\s*:(.*)", text, re.MULTILINE):
        features = dict.fromkeys(flags[1].split(), True)
        if name := re.search(r"^model name\s*:(.*)", text, re.MULTILINE):
            features["cpu_name"] = name[1].strip()
    return features


def _host_memory() -> int | None:
    with suppress(AttributeError, ValueError, OSError):  # Windows has no sysconf.
        return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    return None
