"""What the checkpoint rules know about two sets of weights."""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpt_callbacks._diff.figures import TensorFigures

_STATISTIC = re.compile(
    r"(^|\.)(running_(mean|var)|moving_(mean|var|variance)|num_batches_tracked|n_averaged"
    r"|(global_|num_)?(steps?|updates|iterations?)|\w*step_count(er)?|epoch|(min|max)_val)$"
)
_POWER_ITERATION = re.compile(r"(?P<owner>.*_)[uv]")
_ADAPTER = re.compile(
    r"(^|[._])(lora|adapters?|ia3|lokr|hada|b?oft|vera|fourierft|adaption"
    r"|prompt_(embeddings|encoder))([._]|$)"
)
_WEIGHT = re.compile(r"(^|[._])weight(_[a-z0-9_]+)?$|(^|\.)lora_[^.]*$")
# The gap between neighbouring values, relative to their size, at its widest.
_ROUNDING_STEP = {"bfloat16": 2.0**-7, "float16": 2.0**-10, "float32": 2.0**-23}


@dataclass(frozen=True, kw_only=True)
class PairEvidence:
    """Figures for an earlier and a later checkpoint, and what the user declared about them."""

    tensors: Mapping[str, TensorFigures]
    only_before: Sequence[str] = ()
    #: Tensors that only the later side holds, each measured against itself.
    only_after: Mapping[str, TensorFigures] = field(default_factory=dict)
    #: One-sided names that repeat a tensor which both sides hold.
    tied: Collection[str] = ()
    #: NaN values before and after, for the tensors that hold any NaN or Inf.
    nans: Mapping[str, tuple[int, int]] = field(default_factory=dict)
    #: The share of values that differ at all, given where ``threshold`` hides some of them.
    differing: Mapping[str, float] = field(default_factory=dict)
    expect_update: Mapping[str, Sequence[str]] = field(default_factory=dict)
    critical: Mapping[str, Sequence[str]] = field(default_factory=dict)
    expect_frozen: frozenset[str] = frozenset()
    threshold: float = 0.0
    step: int | None = None

    @cached_property
    def weights(self) -> dict[str, TensorFigures]:
        """The tensors that training could have changed: no counters, statistics or empty ones."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if (tensor.values or tensor.changed) and not is_statistic(name, tensor, self.tensors)
        }

    @cached_property
    def trainable(self) -> dict[str, TensorFigures]:
        """The weights that were not declared frozen."""
        return {n: t for n, t in self.weights.items() if n not in self.expect_frozen}

    @cached_property
    def moved(self) -> dict[str, TensorFigures]:
        return {name: tensor for name, tensor in self.trainable.items() if tensor.changed}


def is_statistic(name: str, tensor: TensorFigures, names: Collection[str]) -> bool:
    """Whether the tensor moves without any learning. ``names`` holds all of its model's."""
    if _STATISTIC.search(name) or (tensor.values == 1 and "int" in tensor.dtype):
        return True
    # Spectral norm keeps a pair of vectors that every forward pass moves. Weight norm has no `u`.
    vector = _POWER_ITERATION.fullmatch(name)
    return (
        vector is not None
        and len(tensor.shape) == 1
        and vector["owner"].endswith(("weight_", "._"))
        and f"{vector['owner']}u" in names
    )


def is_adapter(name: str, tensor: TensorFigures) -> bool:
    return tensor.kind in ("lora_a", "lora_b") or bool(_ADAPTER.search(name.lower()))


def starts_at_zero(name: str, tensor: TensorFigures) -> bool:
    """Whether this is the half of a LoRA pair that is initialised to zero."""
    if len(tensor.shape) < 2 or not tensor.values:
        return False
    if "lora_embedding_" in name:  # For embeddings the roles are swapped.
        return "lora_embedding_A" in name
    return tensor.kind == "lora_b"


def may_hold_inf(name: str, tensor: TensorFigures) -> bool:
    """Additive masks and quantisation observers hold Inf on purpose; weights never do."""
    if "mask" in name.rpartition(".")[2] or _STATISTIC.search(name):
        return not name.endswith(("running_mean", "running_var"))
    is_bias = name.rpartition(".")[2] == "bias" and len(tensor.shape) == 1
    return not (is_bias or _WEIGHT.search(name))


def rounding_step(dtype: str) -> float:
    return 2.0**-2 if dtype.startswith("float8") else _ROUNDING_STEP.get(dtype, 0.0)


def is_reshaped(tensor: TensorFigures) -> bool:
    return tensor.shape_before is not None and tensor.shape_before != tensor.shape


def is_recast(tensor: TensorFigures) -> bool:
    return tensor.dtype_before is not None and tensor.dtype_before != tensor.dtype
