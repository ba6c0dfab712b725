"""Compile the kernels as the backend launches them, and print what the machine code shows.

    python -m tests.diff.compile_kernels [--all]

Each target gets bf16 and one other case; ``--all`` gives each of them every case.
"""

import inspect
import json
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest.mock import patch

import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from ckpt_callbacks._diff import gpu, gpu_kernels
from ckpt_callbacks._diff.measure import fingerprint, measure, sample

POINTERS = {torch.int16: "*i16", torch.int32: "*i32", torch.int64: "*i64", torch.float32: "*fp32"}
CASES = {  # a dtype, and a size that is aligned or not
    GPUTarget("cuda", 80, 32): (torch.float16, 8),
    GPUTarget("cuda", 90, 32): (torch.float32, 8),
    GPUTarget("cuda", 100, 32): (torch.bfloat16, 7),
    GPUTarget("hip", "gfx942", 64): (torch.float32, 7),
}


def launches(dtype, size):
    calls, values = [], torch.ones(size, dtype=dtype)

    def note(name, dtype, programs, table, out, arguments):
        out.zero_()
        calls.append((name, {"table": table, "rows": len(table), "out": out, **arguments}))

    switches = {gpu.SWITCH: "1", "TRITON_INTERPRET": "1"}
    with patch.object(gpu, "_call", note), patch.dict(os.environ, switches):
        for refresh in (False, True):
            measure([(values, values)], refresh=refresh)
        fingerprint([values])
        sample([values], [4])
    return calls


def compiled(target, name, dtype, arguments):
    kernel, (block, warps) = getattr(gpu_kernels, name), gpu.TUNING[name]
    arguments = arguments | {"BITS": tl.int16 if dtype.itemsize == 2 else tl.int32, "BLOCK": block}
    constants = {key: value for key, value in arguments.items() if key.isupper()}
    signature, hints = {}, {}
    for place, key in enumerate(inspect.signature(kernel.fn).parameters):
        if isinstance(arguments[key], torch.Tensor):
            signature[key] = POINTERS[arguments[key].dtype]
            hints[place,] = [["tt.divisibility", 16]]  # as a launch finds of torch's allocations
        else:
            signature[key] = "constexpr" if key in constants else "i32"
    source = ASTSource(kernel, signature, constants, hints)
    return triton.compile(source, target=target, options={"num_warps": warps}).asm


def facts(code):
    """``wide`` says that no weight is loaded in less than 16 bytes. The table's words are 8."""
    if "amdgcn" in code:
        text = code["amdgcn"]
        loads = set(re.findall(r"(?:global|buffer|flat)_load_(\w+)", text))
        spilled = re.findall(r"\.(?:vgpr_spill_count|private_segment_fixed_size): +(\d+)", text)
        registers = re.search(r"\.vgpr_count: +(\d+)", text)[1]
        wide = "dwordx4" in loads and loads <= {"dwordx2", "dwordx4"}
    else:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(code["cubin"])
            tool = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"
            usage = subprocess.check_output([tool, "-res-usage", file.name], text=True)
        loads = set(re.findall(r"ld\.global\.([\w.]+)", code["ptx"]))
        spilled = re.findall(r"(?:STACK|LOCAL):(\d+)", usage)
        registers = re.search(r"REG:(\d+)", usage)[1]
        wide = "v4.b32" in loads and loads <= {"b64", "v4.b32"}
    assert len(spilled) == 2
    figures = {"registers": int(registers), "spilled": sum(map(int, spilled))}
    return figures | {"wide": wide, "loads": sorted(loads)}


if __name__ == "__main__":
    for target, own in CASES.items():
        for dtype, size in [(torch.bfloat16, 8), *(CASES.values() if sys.argv[1:] else [own])]:
            for name, arguments in launches(dtype, size):
                case = {"target": target.arch, "kernel": name, "dtype": str(dtype)}
                case["aligned"] = arguments.get("ALIGNED", False)
                print(
                    json.dumps(case | facts(compiled(target, name, dtype, arguments))), flush=True
                )
