"""A long run's record: its size, the cost of adding a check, and the time and memory to open it.

The checks are made up, from a few real ones that take turns. They go through the monitor's own
writer, and each command runs in a new process, with its start and its imports counted. The best of
three has compiled bytecode, as an installed package does.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from itertools import cycle
from multiprocessing import get_context
from pathlib import Path

PARTS = ("attn.q_proj", "attn.k_proj", "attn.v_proj", "mlp.fc1", "input_norm")
COMMANDS = {
    "report": [],
    "report --json": ["--json"],
    "report --html": ["--html", "page.html"],
    "report A B": ["."],
}


def real_checks(tensors):
    import torch

    from ckpt_callbacks.torch import ParamUpdateMonitor

    model = torch.nn.ModuleDict({"layers": torch.nn.ModuleList()})
    for _ in range(tensors // (2 * len(PARTS))):
        model.layers.append(layer := torch.nn.ModuleDict())
        for parent, _, child in (part.rpartition(".") for part in PARTS):
            if parent and parent not in layer:
                layer[parent] = torch.nn.ModuleDict()
            (layer[parent] if parent else layer)[child] = torch.nn.Linear(4, 4)
    optimizer, checks = torch.optim.AdamW(model.parameters()), []
    options = {"every_n_steps": 1, "device_check": False, "on_check": checks.append}
    with (
        tempfile.TemporaryDirectory() as folder,
        ParamUpdateMonitor(model, optimizer, log_dir=folder, **options) as monitor,
    ):
        for _ in range(5):
            for weight in model.parameters():
                weight.grad = torch.randn_like(weight)
            optimizer.step()
            monitor.step()
    return checks


def write(folder, tensors, count):
    from contextlib import redirect_stdout

    from ckpt_callbacks._core.model.patterns import Patterns
    from ckpt_callbacks._outputs.record import RecordSink
    from ckpt_callbacks._record.storage import Attempt

    with redirect_stdout(None):
        checks = cycle(real_checks(tensors))
    sink = RecordSink(Attempt(source="memory", started=time.time()), Patterns(None), lambda: True)
    sink.open(lambda: folder, folder)
    start = time.perf_counter()
    for index in range(count):
        sink.add(replace(next(checks), step_before=50 * index, step=50 * index + 50))
    sink.end("finished")
    milliseconds = 1000 * (time.perf_counter() - start) / count
    files = list(Path(sink.path).iterdir())
    size = sum(file.stat().st_size for file in files)
    print(
        f"{tensors:,} tensors, {count:,} checks: {size / tensors / count:.0f} bytes a tensor a "
        f"check in {len(files):,} files; {milliseconds:.1f} ms to add a check",
        flush=True,
    )


def open_it(folder, flags):
    start = time.perf_counter()
    command = [sys.executable, "-m", "ckpt_callbacks", "report", ".", *flags]
    cached = {"PYTHONPYCACHEPREFIX": f"{folder}/.bytecode", "PYTHONDONTWRITEBYTECODE": ""}
    process = subprocess.Popen(
        command,
        cwd=folder,
        env=os.environ | cached,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    output = process.stdout.read()
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(output.decode())
    return time.perf_counter() - start, usage.ru_maxrss / 1024


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sizes", nargs="*", default=["1000x2000", "1000x20000"])
    for size in parser.parse_args().sizes:
        with tempfile.TemporaryDirectory() as folder:
            # In a process of its own, since a child starts with its parent's peak of memory.
            arguments = (folder, *map(int, size.split("x")))
            writer = get_context("spawn").Process(target=write, args=arguments)
            writer.start()
            writer.join()
            for name, flags in COMMANDS.items():
                seconds, mebibytes = min(open_it(folder, flags) for _ in range(3))
                print(f"  {name:15} {seconds:6.2f} s {mebibytes:7.0f} MiB", flush=True)
