"""Time the monitor on a GPU, with each backend. Without one, rehearse on small models.

python -m benchmarks.gpu check      a logged check, beside one read of the weights
python -m benchmarks.gpu finetune   a 1B Llama with random weights, with and without it
"""

import contextlib
import gc
import io
import os
import sys
import tempfile
import time
from importlib.util import find_spec

import torch

from benchmarks.llama import EVERY, SHAPES, Run, llama
from ckpt_callbacks._diff import gpu
from ckpt_callbacks._diff.measure import fingerprint
from ckpt_callbacks.torch import ParamUpdateMonitor

HAS_GPU = torch.cuda.is_available()
DEVICE, SHRINK = ("cuda", 1) if HAS_GPU else ("cpu", 32)
GIB_NEEDED = {"1B": 6, "7B": 28, "7B LoRA": 15, "fine-tune": 40}


def timed(call):
    finish = torch.cuda.synchronize if HAS_GPU else int
    finish()
    start = time.perf_counter()
    call()
    finish()
    return time.perf_counter() - start


def backends():
    for name in ["torch", *["Triton"] * bool(HAS_GPU and find_spec("triton"))]:
        os.environ[gpu.SWITCH] = str(int(name == "Triton"))
        yield name
        assert not gpu._problems, gpu._problems


def fits(name):
    gc.collect()
    torch.cuda.empty_cache()
    if HAS_GPU and torch.cuda.mem_get_info()[0] < GIB_NEEDED[name] << 30:
        print(f"{name}: left out, since it needs {GIB_NEEDED[name]} GiB")
        return False
    return True


def time_a_check(name, backend):
    with Run(llama(name, DEVICE, SHRINK)) as run:
        weights, times, before = [weight.detach() for weight in run.weights], [], 0
        if HAS_GPU:
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
        for _ in range(3):
            run.until_a_check()
            times.append(timed(run.step))
        scratch = (torch.cuda.max_memory_allocated() - before) / 2**20 if HAS_GPU else float("nan")
        read = min(timed(lambda: torch._foreach_norm(weights)) for _ in range(3))
        prints = min(timed(lambda: fingerprint(weights)) for _ in range(3))
    print(
        f"{name:8} {backend:7} {read * 1e3:8.2f} {prints * 1e3:16.2f} {min(times) * 1e3:9.1f} "
        f"{min(times) / read:6.1f} {scratch:12.0f}"
    )


def check():
    print("The best of 3. One read is torch._foreach_norm, and the target for a check is 3 reads.")
    print("Model    Backend  Read ms  Fingerprints ms  Check ms  Reads  Scratch MiB")
    for name in filter(fits, SHAPES):
        for backend in backends():
            time_a_check(name, backend)
            gc.collect()


def finetune():
    from transformers import LlamaConfig, LlamaForCausalLM

    if not fits("fine-tune"):
        return
    layers, width, _, mlp, tokens, _ = (size // SHRINK or 2 for size in SHAPES["1B"])
    sizes = {"vocab_size": tokens, "hidden_size": width, "intermediate_size": mlp}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=layers, tie_word_embeddings=True, **sizes, **heads)
    with torch.device(DEVICE):
        model = LlamaForCausalLM(config)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def steps(count, after_step=int):
        for _ in range(count):
            batch = torch.randint(tokens, (4, 1024 // SHRINK), device=DEVICE)
            with torch.autocast(DEVICE, torch.bfloat16, enabled=HAS_GPU):
                loss = model(input_ids=batch, labels=batch).loss
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            after_step()

    def watched():
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            start = time.perf_counter()
            with ParamUpdateMonitor(model, optimizer, log_dir=folder) as monitor:
                first = time.perf_counter() - start + timed(lambda: steps(EVERY, monitor.step))
                later = timed(lambda: steps(EVERY, monitor.step))
                plain = min(timed(lambda: steps(1, monitor.step)) for _ in range(EVERY - 1))
                return first, later, timed(lambda: steps(1, monitor.step)) - plain

    steps(5)
    alone = [timed(lambda: steps(EVERY))]
    results = {backend: watched() for backend in backends()}
    alone.append(timed(lambda: steps(EVERY)))
    print(f"{sum(map(torch.numel, model.parameters())):,} values, {4096 // SHRINK} tokens a step")
    print(f"{EVERY} steps alone: {alone[0]:.3f} s before the others, and {alone[1]:.3f} s after")
    for backend, (first, later, check) in results.items():
        print(
            f"{backend}: the start adds {first - later:.2f} s, and {EVERY} later steps with their "
            f"check take {later:.3f} s, or {2 * later / sum(alone) - 1:+.2%}.\n"
            f"  The step with the check takes {check * 1e3:.1f} ms longer than the fastest other, "
            f"which is {2 * check / sum(alone):.2%} of {EVERY} steps. The target is 0.1%."
        )


if __name__ == "__main__":
    if not HAS_GPU:
        print(f"A rehearsal on the CPU, {SHRINK} times narrower. It says nothing of a GPU.")
    {"check": check, "finetune": finetune}[sys.argv[1]]()
