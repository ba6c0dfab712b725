"""What a logged check asks of a GPU, counted without one on a stand-in device.

    python -m benchmarks.counts [1B] [7B] ["7B LoRA"]

It covers the whole step that ends in the check: gradients, Adam's state, fingerprints, samples, the
diff and the refresh. Two ranks are real processes, over gloo.
"""

import contextlib
import os
import sys
import tempfile
from unittest.mock import patch

import torch
from torch import distributed, multiprocessing

from benchmarks.llama import SHAPES, Run, llama
from ckpt_callbacks._diff import gpu
from tests.stand_in import CUDA, StandIn


def counted_triton(device):
    """Kernels cannot run on hollow tensors, so count them and make up a healthy result."""

    def call(name, dtype, programs, table, out, arguments):
        costs, passes = device.costs, 2 + arguments.get("REFRESH", 0) if name == "totals" else 1
        launches, traffic = costs.launches, costs.traffic
        out.uniform_(1, 1.01) if name == "totals" else out.random_(
            2**13, 2**13 + 99 if name == "samples" else 2**62
        )
        if name != "samples":
            out[:, 8 if name == "totals" else 1].zero_()  # no ties, and no NaN
        with torch._C.DisableTorchFunction():
            read = out.numel() if name == "samples" else passes * sum(table.numpy()[:, 2].tolist())
        costs.launches, costs.traffic = launches + 1, traffic + read * dtype.itemsize + out.nbytes

    stack = contextlib.ExitStack()
    stack.enter_context(patch.dict(os.environ, {gpu.SWITCH: "1", "TRITON_INTERPRET": "0"}))
    stack.enter_context(patch.object(gpu, "_call", call))
    stack.enter_context(patch.object(torch.cuda, "device", contextlib.nullcontext))
    return stack


def count(name, backend, *, shrink=1, hollow=True, **options):
    """The costs of a check, the bytes of the trainable weights, and those held between checks."""
    with StandIn(hollow) as device, contextlib.ExitStack() as stack:
        if backend == "Triton":
            stack.enter_context(counted_triton(device))
        model = llama(name, CUDA, shrink)
        size = sum(weight.nbytes for weight in model.parameters() if weight.requires_grad)
        before = device.allocated + size  # with the gradients
        with Run(model, **options) as run:
            run.until_a_check()
            held = device.allocated - before
            costs = device.count(run.step)
            assert not run.monitor.findings, run.monitor.findings
            return costs, size, held


def show(name, ranks=1):
    for backend in ("torch", "Triton"):
        costs, size, held = count(name, backend)
        if ranks == 1 or distributed.get_rank() == 0:
            print(
                f"{name:8} {backend:7} {ranks:5} {costs.launches:9,} {costs.traffic / 1e9:8.1f} "
                f"{costs.traffic / size:6.1f} {costs.waits:6} "
                f"{(costs.to_device + costs.to_host) / 2**20:9.1f} "
                f"{costs.peak / 2**20:12.0f} {held / 2**20:9.0f}",
                flush=True,
            )


def on_a_rank(rank, store, name):
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{store}/store", rank=rank, world_size=2)
    show(name, ranks=2)
    distributed.destroy_process_group()


if __name__ == "__main__":
    print(
        "Model    Backend Ranks  Launches       GB  Reads  Waits  PCIe MiB  Scratch MiB  Held MiB"
    )
    for name in sys.argv[1:] or SHAPES:
        show(name)
        with tempfile.TemporaryDirectory() as store:
            multiprocessing.spawn(on_a_rank, (store, name), nprocs=2)
