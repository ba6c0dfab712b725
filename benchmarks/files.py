"""Time ``compare`` on two safetensors files, beside the usual script and weightscope.

    python benchmarks/files.py --gigabytes 1
    python benchmarks/files.py --gigabytes 10 --folder /a/disk/with/21GB/free

Each method runs in a fresh process, which reports its time and peak memory after its imports and
again after its work. numba loads on demand, so the plain `compare` row counts it as work.
Linux and macOS only.
"""

from __future__ import annotations

import argparse
import importlib.util
import json
import mmap
import os
import resource
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

MIB = 2**20
COLUMNS = 4096
FILE_NAME = "model.safetensors"
Work = Callable[[Path, Path], float]


def import_compare() -> Work:
    from ckpt_callbacks import compare

    return lambda a, b: compare(a, b).summary.max_delta


def import_compare_and_numba() -> Work:
    import torch

    from ckpt_callbacks._diff.fused import expect_work
    from ckpt_callbacks._diff.measure import measure

    # numba imports most of itself only when the first loop is loaded.
    expect_work(sys.maxsize)
    measure([(torch.ones(1).bfloat16(),) * 2])
    return import_compare()


def import_compare_without_numba() -> Work:
    sys.modules["numba"] = None
    return import_compare()


def import_usual_script() -> Work:
    from safetensors.torch import load_file

    def work(a: Path, b: Path) -> float:
        before, after = load_file(a / FILE_NAME), load_file(b / FILE_NAME)
        figures = []
        for name in before:
            delta = (before[name] - after[name]).abs()
            figures.append((delta.max().item(), delta.mean().item()))
        return max(figures)[0]

    return work


def import_weightscope() -> Work:
    from weightscope import diff_models

    return lambda a, b: max(t.max_delta for t in diff_models(str(a), str(b)).tensors)


def import_reading() -> Work:
    def work(a: Path, b: Path) -> float:
        buffer = mmap.mmap(-1, 4 * MIB)  # aligned, which some CPUs copy much faster
        for folder in (a, b):
            with (folder / FILE_NAME).open("rb", buffering=0) as file:
                while file.readinto(buffer):
                    pass
        return float("nan")

    return work


METHODS = {
    "reading alone": import_reading,
    "compare": import_compare,
    "compare, numba among the imports": import_compare_and_numba,
    "compare, without numba": import_compare_without_numba,
    "usual script": import_usual_script,
    "weightscope": import_weightscope,
}


def peak_mib() -> float:
    status = Path("/proc/self/status")
    if status.exists():  # On Linux, getrusage would start from the parent's peak.
        return int(status.read_text().partition("VmHWM:")[2].split()[0]) / 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / MIB


def run_here(method: str, folder: Path) -> None:
    work = METHODS[method]()
    imported, start = peak_mib(), time.perf_counter()
    answer = work(folder / "a", folder / "b")
    seconds = time.perf_counter() - start
    print(json.dumps({"work": seconds, "mib": peak_mib() - imported, "answer": answer}))


def run_in_new_process(method: str, folder: Path) -> dict[str, float]:
    command = [sys.executable, __file__, "--run", method, "--folder", str(folder)]
    start = time.perf_counter()
    offline = os.environ | {"HF_HUB_OFFLINE": "1"}
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, env=offline).stdout
    return {"process": time.perf_counter() - start, **json.loads(output.splitlines()[-1])}


def write_pair(folder: Path, tensors: int, rows: int) -> None:
    """bf16 weights and the same after a small update, written a block at a time."""
    import torch

    size = rows * COLUMNS * 2
    entry = {"dtype": "BF16", "shape": [rows, COLUMNS]}
    names = (f"layers.{i}.mlp.weight" for i in range(tensors))
    header = {n: entry | {"data_offsets": [i * size, (i + 1) * size]} for i, n in enumerate(names)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    torch.manual_seed(0)
    before = torch.randn(min(rows, 1024), COLUMNS) * 0.02
    for side, values in (("a", before), ("b", before + torch.randn_like(before) * 1e-3)):
        block = values.bfloat16().view(torch.uint8).numpy().tobytes()
        (folder / side).mkdir()
        with (folder / side / FILE_NAME).open("wb") as file:
            file.write(struct.pack("<Q", len(text)) + text)
            for written in range(0, tensors * size, len(block)):
                file.write(block[: tensors * size - written])
            os.fsync(file.fileno())


def reason_to_skip(method: str, file_bytes: int, tensor_bytes: int) -> str | None:
    package = {"weightscope": "weightscope", "compare, numba among the imports": "numba"}.get(
        method
    )
    if package and not importlib.util.find_spec(package):
        return f"{package} is not installed"
    needed = {"usual script": 2 * file_bytes + 3 * tensor_bytes, "weightscope": 12 * tensor_bytes}
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed.get(method, 0) > 0.75 * memory:
        return f"needs about {needed[method] / 1e9:.0f} GB of this machine's {memory / 1e9:.0f} GB"
    return None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--gigabytes", type=float, default=1.0, help="size of each file")
    parser.add_argument("--tensor-megabytes", type=float, default=100.0, help="size of a tensor")
    parser.add_argument("--repeats", type=int, default=3, help="runs; the fastest is shown")
    parser.add_argument("--folder", type=Path, help="where to put the files for a while")
    parser.add_argument("--run", choices=METHODS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.run:
        run_here(options.run, options.folder)
        return

    rows = max(1, round(options.tensor_megabytes * 1e6 / (COLUMNS * 2)))
    tensor_bytes = rows * COLUMNS * 2
    tensors = max(1, round(options.gigabytes * 1e9 / tensor_bytes))
    skipped = {name: reason_to_skip(name, tensors * tensor_bytes, tensor_bytes) for name in METHODS}
    runs: dict[str, list[dict[str, float]]] = {name: [] for name in METHODS if not skipped[name]}
    with tempfile.TemporaryDirectory(dir=options.folder) as folder:
        write_pair(Path(folder), tensors, rows)
        for _ in range(options.repeats):
            for name, results in runs.items():
                results.append(run_in_new_process(name, Path(folder)))

    gigabytes = tensors * tensor_bytes / 1e9
    print(f"Two bf16 files of {gigabytes:.2f} GB, {tensors:,} tensors, {os.cpu_count()} cores\n")
    print("| Method | Process, s | Imports aside, s | Peak MiB above imports | Max delta |")
    print("|---|---|---|---|---|")
    work = {name: min(run["work"] for run in results) for name, results in runs.items()}
    for name in METHODS:
        if skipped[name]:
            print(f"| {name} | skipped: {skipped[name]} | | | |")
            continue
        process, mib = min(r["process"] for r in runs[name]), max(r["mib"] for r in runs[name])
        answer = f"{runs[name][0]['answer']:.3g}".replace("nan", "")
        print(f"| {name} | {process:.2f} | {work[name]:.2f} | {mib:,.0f} | {answer} |")
    if "usual script" in work:
        print("\nSpeed as a multiple of the usual script's, imports aside:")
        for name in (name for name in work if name.startswith("compare")):
            print(f"  {name}: {work['usual script'] / work[name]:.1f}")


if __name__ == "__main__":
    main()
