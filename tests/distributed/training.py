"""A small model, the ways to spread it over ranks, and a loop that watches it."""

from dataclasses import dataclass, field
from functools import cache, partial

import torch
from torch import distributed, nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel as FSDP
from torch.distributed.fsdp import (
    MixedPrecision,
    MixedPrecisionPolicy,
    ShardingStrategy,
    fully_shard,
)
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.nn.parallel import DistributedDataParallel as DDP

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.diff.reference import assert_right
from tests.fsdp2 import skip_without_fsdp2

WORDS, WIDTH = 11, 7  # odd, so that shards are uneven
OPTIONS = {"every_n_steps": 4, "patience_steps": 5, "device_check": False}


class Block(nn.Module):
    def __init__(self, lora):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 12), nn.Linear(12, WIDTH)
        self.gain = nn.Parameter(torch.ones(1))  # its shard is empty on all ranks but one
        self.lora = lora
        if lora:
            self.lora_A = nn.Linear(WIDTH, 1, bias=False)
            self.lora_B = nn.Linear(1, WIDTH, bias=False)
            nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        x = x + self.gain * self.down(self.up(self.norm(x)).tanh())
        return x + self.lora_B(self.lora_A(x)) if self.lora else x


class Net(nn.Module):
    def __init__(self, *, lora=False, tied=False):
        super().__init__()
        torch.manual_seed(0)
        self.embed = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.Sequential(Block(lora), Block(lora))
        self.side = nn.Linear(WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.side_branch = "used"
        if tied:
            self.head.weight = self.embed.weight
        for name, parameter in self.named_parameters():
            parameter.requires_grad_(not lora or "lora" in name)

    def forward(self, tokens):
        x = self.blocks(self.embed(tokens))
        if self.side_branch != "unused":
            side = self.side(x)
            x = x + {"used": side, "detached": side.detach(), "zeroed": 0 * side}[self.side_branch]
        return nn.functional.cross_entropy(self.head(x).float(), tokens.roll(1))


SIDE = ["side.weight", "side.bias"]


def rank():
    return distributed.get_rank()


def device():
    on_gpu = distributed.get_backend() == "nccl"
    return torch.device("cuda", rank()) if on_gpu else torch.device("cpu")


def batch(step, stream=None):
    """Each rank has its own data, unless they are given the same stream."""
    generator = torch.Generator().manual_seed(1000 * step + (rank() if stream is None else stream))
    return torch.randint(WORDS, (16,), generator=generator)


@cache  # each mesh makes process groups of its own
def _mesh(*shape):
    names = ("outer", "inner") if shape else None
    shape = shape or (distributed.get_world_size(),)
    return init_device_mesh(device().type, shape, mesh_dim_names=names)


def fsdp1(model, *, mixed=False, **arguments):
    return FSDP(
        model,
        device_id=device(),
        auto_wrap_policy=ModuleWrapPolicy([Block]),
        mixed_precision=MixedPrecision(param_dtype=torch.bfloat16) if mixed else None,
        **arguments,
    )


def fsdp2(model, *, mixed=False, mesh=None):
    skip_without_fsdp2(device())
    mesh = mesh or _mesh()
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if mixed else None)
    for module in (*model.blocks, model):
        fully_shard(module, mesh=mesh, mp_policy=policy)
    return model


def tensor_parallel(model, mesh=None):
    plan = {"blocks.*.up": ColwiseParallel(), "blocks.*.down": RowwiseParallel()}
    return parallelize_module(model, mesh or _mesh(), plan)


def _two_dimensional(model):
    mesh = _mesh(2, 2)
    return fsdp2(tensor_parallel(model, mesh["inner"]), mesh=mesh["outer"])


def _hybrid_fsdp1(model):
    return fsdp1(model, device_mesh=_mesh(2, 2), sharding_strategy=ShardingStrategy.HYBRID_SHARD)


LAYOUTS = {
    "ddp": DDP,
    "fsdp1-flat": fsdp1,
    "fsdp1-original": partial(fsdp1, use_orig_params=True),
    "fsdp1-grad-op": partial(
        fsdp1, sharding_strategy=ShardingStrategy.SHARD_GRAD_OP, use_orig_params=True
    ),
    "fsdp1-no-shard": partial(fsdp1, sharding_strategy=ShardingStrategy.NO_SHARD),
    "fsdp2": fsdp2,
    "tensor-parallel": tensor_parallel,
    "hybrid-fsdp1": _hybrid_fsdp1,
    "hybrid-fsdp2": lambda model: fsdp2(model, mesh=_mesh(2, 2)),
    "fsdp2-over-tensor-parallel": _two_dimensional,
}


def stream_of(layout):
    """Ranks that split a layer between them must see the same batch."""
    return {"tensor-parallel": 0, "fsdp2-over-tensor-parallel": rank() // 2}.get(layout)


def checkpoint_activations(model):
    for index, block in enumerate(model.blocks):
        model.blocks[index] = checkpoint_wrapper(block)


def adamw(parameters, lr=0.01):
    # foreach cannot mix distributed and plain tensors.
    return torch.optim.AdamW(parameters, lr=lr, foreach=False)


def gathered(model):
    """Whole weights by way of the wrapper's own state dict, as the tests' independent answer."""
    state = (model.module if isinstance(model, DDP) else model).state_dict()
    whole = {n: t.full_tensor() if isinstance(t, DTensor) else t for n, t in state.items()}
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in whole.items()}


@dataclass
class Outcome:
    findings: list = field(default_factory=list)
    report: object = None
    raised: list = field(default_factory=list)
    steps: int = 0  # that the loop completed

    @property
    def found(self):
        return [(finding.rule, sorted(finding.names)) for finding in self.findings]

    @classmethod
    def of(cls, monitor, error=None, steps=0):
        return cls(monitor.findings, monitor.report, error.findings if error else [], steps)


def train(model, optimizer, steps=8, *, stream=None, forward=None, each_step=None, **options):
    """``each_step(number)`` runs between the optimizer's step and the monitor's."""
    forward, done = forward or model, 0
    monitor = ParamUpdateMonitor(model, optimizer, **OPTIONS | options)
    try:
        with monitor:
            for step in range(1, steps + 1):
                forward(batch(step, stream).to(device())).backward()
                optimizer.step()
                optimizer.zero_grad()
                if each_step:
                    each_step(step)
                monitor.step()
                done = step
    except ParamUpdateError as error:
        return Outcome.of(monitor, error, done)
    return Outcome.of(monitor, steps=done)


def agreed(outcomes):
    """The outcome, once it is shown to be the same on every rank."""
    assert outcomes == [outcomes[0]] * len(outcomes), [each.findings for each in outcomes]
    return outcomes[0]


def trainable_names(model):
    return [name for name, parameter in model.named_parameters() if parameter.requires_grad]


def assert_figures(report, before, after, names):
    """Each tensor's figures, and the summary's, against float64 on whole weights."""
    before, after = ({n: torch.from_numpy(side[n]) for n in names} for side in (before, after))
    assert sorted(report.tensors) == sorted(names)
    for name in names:
        assert report.tensors[name].shape == after[name].shape
        assert_right(report.tensors[name], before[name], after[name])
    joined = [torch.cat([side[name].flatten() for name in names]) for side in (before, after)]
    assert_right({**report.summary, "changed": report.summary.changed > 0}, *joined)
