"""What `inspect` takes to refuse each crafted file, and to read real ones of 200,000 tensors.

python -m benchmarks.limits [WORD...]
"""

import json
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp

from tests.checkpoints import bombs
from tests.checkpoints.helpers import SAVERS

JUNK_BYTES = 90_000_000
TENSORS = 200_000
# A child's own ru_maxrss starts from its parent's size.
INSPECT = """
import atexit, runpy, sys
atexit.register(lambda: print(*(x for x in open("/proc/self/status") if "VmHWM" in x), end=""))
runpy.run_module("ckpt_callbacks", run_name="__main__")
"""


def real(saver):
    def write(folder, _):
        name = "model.layers.{}.mlp.experts.{}.down_proj.weight"
        saver({name.format(*divmod(i, 256)): torch.randn(2) for i in range(TENSORS)}, folder / "a")
        return folder / "a"

    return write


def save_distributed(state, path):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        dcp.save(state, checkpoint_id=path)


def long_trainer_state(folder, size):
    bombs.trainer_state(folder, 0)
    entry = {"epoch": 0.123456, "grad_norm": 1.2345678, "learning_rate": 1.2345e-5, "loss": 2.3456}
    log = [{**entry, "step": step} for step in range(size // 150)]
    state = {"global_step": len(log), "log_history": log, "max_steps": len(log)}
    (folder / "trainer_state.json").write_text(json.dumps(state, indent=2))
    return folder


CASES = {
    "real, two tensors": lambda folder, _: bombs.save(bombs.weights(), folder / "a.pt"),
    **bombs.BOMBS,
    "trainer state of lists": bombs.trainer_state,
    "real, long trainer state": long_trainer_state,
    **{f"real, {name}": real(saver) for name, saver in SAVERS.items()},
    "real, distributed": real(save_distributed),
}


def measure(name, write):
    with tempfile.TemporaryDirectory() as folder:
        path = write(Path(folder), JUNK_BYTES)
        files = [path] if path.is_file() else path.iterdir()
        size = sum(file.stat().st_size for file in files)
        start = time.perf_counter()
        command = [sys.executable, "-c", INSPECT, "inspect", path]
        result = subprocess.run(command, capture_output=True, text=True, check=False)
        seconds = time.perf_counter() - start
    peak = int(result.stdout.split()[-2]) // 1024
    if "over the limit" in result.stderr + result.stdout:
        outcome = "refused" if result.returncode else "noted"
    else:
        outcome = result.stderr.strip() if result.returncode else "read"
    print(f"{name:34} {size:>12,} {seconds:8.1f} {peak:9,}  {outcome}", flush=True)


if __name__ == "__main__":
    print(f"{'':34} {'bytes':>12} {'seconds':>8} {'peak MiB':>9}")
    for name, write in CASES.items():
        if all(word in name for word in sys.argv[1:]):
            measure(name, write)
