"""Time the diff core beside one copy of the weights and beside the usual script.

    python benchmarks/diff.py [--rounds 7] [--dtypes float32 bfloat16 float16]

Methods take turns within each round, and the best round of each is reported.
"""

import argparse
import platform
import time
from importlib.util import find_spec
from unittest.mock import patch

import torch

from ckpt_callbacks import compare
from ckpt_callbacks._diff import fused
from ckpt_callbacks._diff.measure import fingerprint, measure


def distilgpt2_shapes():
    shapes = {"wte.weight": (50257, 768), "wpe.weight": (1024, 768)}
    layers = {
        "ln_1": (768,),
        "attn.c_attn": (768, 2304),
        "attn.c_proj": (768, 768),
        "ln_2": (768,),
        "mlp.c_fc": (768, 3072),
        "mlp.c_proj": (3072, 768),
    }
    for block in range(6):
        for layer, shape in layers.items():
            shapes[f"h.{block}.{layer}.weight"] = shape
            shapes[f"h.{block}.{layer}.bias"] = shape[-1:]
    return shapes


def many_small_shapes(count):
    return {f"layers.{i // 100}.experts.{i % 100}.weight": (16, 64) for i in range(count)}


def weights(shapes, dtype):
    torch.manual_seed(0)
    before = {name: torch.randn(shape).mul_(0.02).to(dtype) for name, shape in shapes.items()}
    after = {name: old + torch.randn_like(old).mul_(1e-3) for name, old in before.items()}
    return before, after


def usual_script(before, after):
    for name, old in before.items():
        delta = (after[name] - old).abs()
        delta.max().item(), delta.mean().item()


def run(title, shapes, dtype, rounds):
    before, after = weights(shapes, dtype)
    snapshot = {name: old.clone() for name, old in before.items()}

    def copy():
        for name, old in before.items():
            snapshot[name].copy_(old)

    def refresh():
        measure([(snapshot[name], new) for name, new in after.items()], refresh=True)

    ours = {
        "compare": lambda: compare(before, after),
        "measure and refresh": refresh,
        "fingerprint": lambda: fingerprint(list(after.values())),
    }
    methods = [
        ("one copy", copy, False),
        ("usual script", lambda: usual_script(before, after), False),
    ]
    for fast in (True, False) if find_spec("numba") else (False,):
        methods += [
            (f"{name}, {'fast' if fast else 'torch'}", call, fast) for name, call in ours.items()
        ]

    best = {}
    for _ in range(rounds):
        for name, call, fast in methods:
            if call is refresh:
                copy()  # so that there is something to refresh
            with patch.object(fused, "worthwhile", lambda values, fast=fast: fast):
                start = time.perf_counter()
                call()
                seconds = time.perf_counter() - start
            best[name] = min(seconds, best.get(name, seconds))

    values = sum(tensor.numel() for tensor in before.values())
    print(f"\n{title}: {len(before):,} tensors, {values:,} values, {dtype}")
    print(f"{'':28}{'ms':>9}{'x copy':>9}{'x script':>10}")
    for name, seconds in best.items():
        ratios = f"{seconds / best['one copy']:9.2f}{seconds / best['usual script']:10.2f}"
        print(f"{name:28}{seconds * 1e3:9.1f}{ratios}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--dtypes", nargs="*", default=["float32", "bfloat16", "float16"])
    parser.add_argument("--tensors", nargs="*", type=int, default=[2_000, 20_000])
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, {platform.machine()}, {torch.get_num_threads()} threads")
    print("Targets for compare: at most 2 x copy when fast, and 1.5 x script with torch alone.")
    for dtype in arguments.dtypes:
        run("distilgpt2", distilgpt2_shapes(), getattr(torch, dtype), arguments.rounds)
    for count in arguments.tensors:
        run("Small tensors", many_small_shapes(count), torch.float32, arguments.rounds)


if __name__ == "__main__":
    main()
