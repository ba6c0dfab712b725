"""What the fork server imports once, so that no rank has to."""

import gc
from importlib import import_module
from importlib.util import find_spec

_MODULES = [
    "pytest",
    "torch._dynamo",
    "torch.distributed.checkpoint",
    "torch.distributed.fsdp",
    "torch.distributed.optim",
    "torch.distributed.tensor.parallel",
    "ckpt_callbacks.torch",
    "ckpt_callbacks.accelerate",
    "ckpt_callbacks.lightning",
    "ckpt_callbacks.transformers",
    "transformers.trainer",
]
for name in _MODULES:
    import_module(name)

if find_spec("deepspeed"):
    # Its shared-memory all-reduce compiles for minutes, spins, and leaves files behind. Without
    # it DeepSpeed uses gloo.
    import_module("deepspeed.ops").__compatible_ops__["deepspeed_shm_comm"] = False

# Otherwise each rank's first collection would touch, and so copy, every page.
gc.collect()
gc.freeze()
