"""`make gpu`: run everything that needs a GPU, and write a report to paste into a bug report.

Each part has a process of its own, since a CUDA fault spoils the one that it happens in.
"""

import os
import platform
import signal
import subprocess
import sys
import tempfile
import time
from importlib.metadata import PackageNotFoundError, version
from importlib.util import find_spec
from pathlib import Path

import torch

from ckpt_callbacks import __version__
from ckpt_callbacks._diff.gpu import SWITCH

ROOT = Path(__file__).parents[2]
REPORT = ROOT / "gpu-report.md"
SECONDS = 450  # for all parts together
MOST_LINES = 150
HAS_GPU = torch.cuda.is_available()


def tests(*names):
    options = f"-q -rfEs --tb=short --show-capture=log --confcutdir={ROOT / 'tests/gpu'}".split()
    options += ["--disable-warnings", f"--rootdir={ROOT}", "-p", "no:cacheprovider"]
    return ["-m", "pytest", *options, *(str(ROOT / f"tests/gpu/test_{name}.py") for name in names)]


TRITON = {SWITCH: "1", "TRITON_INTERPRET": "0" if HAS_GPU else "1"}
# A title, Python's arguments, its environment and its most seconds. The most telling come first.
PARTS = [
    ("Device check", ["-m", "ckpt_callbacks", "device"], {}, 40),
    ("The diff, placement and waits", tests("diff", "placement", "device_check"), {}, 100),
    ("Training, compile, graphs and FSDP", tests("training", "fsdp"), {}, 180),
    ("Triton", tests("diff", *["placement"] * HAS_GPU), TRITON, 120),
    ("The cost of a check", ["-m", "benchmarks.gpu", "check"], {}, 90),
    ("The cost in a fine-tune", ["-m", "benchmarks.gpu", "finetune"], {}, 120),
    ("Demo", [str(ROOT / "examples/demo.py")], {}, 60),
]


def run(arguments, environment, seconds):
    """How it ended, and what it printed."""
    paths = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    common = {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1", "HF_HUB_OFFLINE": "1", SWITCH: "0"}
    with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=folder,
            env=os.environ | common | environment,
            stdout=log,
            stderr=log,
            start_new_session=True,  # so that a compiler's workers can be stopped with it
        )
        try:
            result = "FAILED" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            result = "OUT OF TIME"
        finally:
            if process.poll() is None:
                os.killpg(process.pid, signal.SIGKILL)
                process.wait()
        log.seek(0)
        return result, log.read().decode(errors="replace")


def installed(name):
    try:
        return f"{name} {version(name)}"
    except PackageNotFoundError:
        return f"no {name}"


def shortened(output):
    for path, name in ((sys.prefix, "<python>"), (ROOT, "."), (Path.home(), "~")):
        output = output.replace(f"{path}/", f"{name}/")
    lines = output.strip().splitlines()
    if len(lines) > MOST_LINES:
        lines[MOST_LINES // 2 : -MOST_LINES // 2] = ["..."]
    return "\n".join(f"    {line}".rstrip() for line in lines)


def main():
    device = torch.cuda.get_device_name() if HAS_GPU else "**no GPU: a rehearsal on the CPU**"
    libraries = map(installed, ["triton", "lightning", "accelerate", "transformers"])
    head = [
        f"# ckpt-callbacks {__version__} on {device}\n",
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, {', '.join(libraries)}\n",
        "| Part | Result | Seconds |\n|---|---|---|",
    ]
    print(head[0].replace("*", "").lstrip("# "), flush=True)
    details, failed, end = [], False, time.monotonic() + SECONDS
    for title, arguments, environment, seconds in PARTS:
        start, result, output = time.monotonic(), "skipped", "Triton is not installed."
        if environment is not TRITON or find_spec("triton"):
            result, output = run(arguments, environment, max(0, min(seconds, end - start)))
        failed |= result.isupper()
        head.append(f"| {title} | {result} | {time.monotonic() - start:.0f} |")
        details.append(f"\n## {title}\n\n{shortened(output)}")
        REPORT.write_text("\n".join([*head, *details, ""]), encoding="utf-8")
        print(f"{title}: {result}", flush=True)
    print(f"The report is in {REPORT.name}.")
    return failed


if __name__ == "__main__":
    sys.exit(main())
