"""What a tensor is for: half of a LoRA pair, a statistic, an expert, a copy, a mask."""

import re
from collections.abc import Collection, Iterable, Sequence

from ckpt_callbacks._core.figures import TensorFigures

LORA_KINDS = ("lora_a", "lora_b")
LEAST_TOKENS = 16  # in a vocabulary
# lora_A, lora_a, loraA, LoRA_A, lora_down, lora.down, lora_linear_layer.down, lora_embedding_A.
# The last in a name counts, since a parent may be called unet_lora.
_HALF = re.compile(
    r".*(?:(?<![A-Za-z])(?i:lora)|Lo(?:ra|RA))\d*(?:[._]|(?=[A-Z]))"
    r"(?i:(?P<embedding>embedding_?)|linear_layer\.)?(?P<half>(?i:a|down|b|up))(?![a-z]|_block)"
)
_STATISTIC = re.compile(
    r"running_(mean|var)|moving_(mean|var|variance)|num_batches_tracked|n_averaged"
    r"|(global_|num_)?(steps?|updates|iterations?)|\w*step_count(er)?|epoch|(min|max)_val"
)
_ADAPTER = re.compile(
    r"(^|[._])(lora|adapters?|ia3|lokr|hada|b?oft|vera|fourierft|adaption"
    r"|prompt_(embeddings|encoder))([._]|$)"
)
_WEIGHT = re.compile(r"(^|[._])weight(_[a-z0-9_]+)?$|(^|\.)lora_[^.]*$")
_ROUTER = re.compile(r"(^|\.)(gate|router|gating)[^.]*\.(\w+\.)?(weight|bias)$", re.IGNORECASE)
_EXPERT = re.compile(r"(.*expert\w*?)[._](\d{1,9})(\.|$)", re.IGNORECASE)
_HEAD = re.compile(
    r"(?:\w+_)?(?:heads?|classifier|logits)(?:_\w+)?|cls|pooler|score|qa_outputs|embed_out|unembed"
    r"|vocab_(?:transform|projector|layer_norm)|fc|last_linear",
    re.IGNORECASE,
)
# Buffers that a model works out for itself, and that only some versions of a library save.
_CONSTANT = re.compile(
    r"(^|\.)(position_ids|token_type_ids|inv_freq|masked_bias|causal_mask|num_batches_tracked"
    r"|relative_position_index|attn_mask|(attn|attention)\.bias)$"
)
_STORE = re.compile(r"queue|bank|memory|cache|buffer|codebook", re.IGNORECASE)
_MOST_EXPERTS = 4096
_FUSED = {
    ("query", "key", "value"): r"w?qkv|to_qkv|qkv_\w+|c_attn|in_proj_weight|query_key_value|w_pack",
    ("key", "value"): r"w?kv|to_kv|kv_proj|key_value",
    ("gate", "up"): r"gate_up|gate_up_proj|w12|w13",
}
_FUSED_NAMES = {
    slices: re.compile(rf"(^|\.)({words})(\.|$)", re.IGNORECASE) for slices, words in _FUSED.items()
}
_COPY = re.compile(
    r"(?<![a-z])(ema|swa|avg|averaged?|shadow|target|momentum|teacher|polyak)(?![a-z])",
    re.IGNORECASE,
)
# What a bias's weight is called: plain, pruned or normalised, and parametrised.
_SIBLINGS = (
    "weight",
    "weight_orig",
    "weight_v",
    *(f"parametrizations.weight.original{i}" for i in ("", 1)),
)


def _as_half(name: str) -> re.Match[str] | None:
    return _HALF.match(name) if "lora" in name.lower() else None


def _names_a_statistic(name: str) -> bool:
    return bool(_STATISTIC.fullmatch(name.rpartition(".")[2]))


def lora_half(name: str) -> str | None:
    """``lora_a`` for the down projection, ``lora_b`` for the up projection."""
    if not (match := _as_half(name)):
        return None
    return "lora_a" if match["half"].lower() in ("a", "down") else "lora_b"


def starts_at_zero(name: str) -> bool:
    """Whether this half is initialised to zero. That is B, except in an embedding's adapter."""
    match = _as_half(name)
    return match is not None and (lora_half(name) == "lora_b") != bool(match["embedding"])


def zero_partners(names: Iterable[str]) -> dict[str, str]:
    """Each random half's partner. While that is still zero, the random half gets no gradient."""
    random: dict[str, str] = {}
    zero: dict[str, str] = {}
    for name in names:
        if match := _as_half(name):
            pair = name[: match.start("half")] + name[match.end("half") :]
            (zero if starts_at_zero(name) else random)[pair] = name
    return {name: zero[pair] for pair, name in random.items() if pair in zero}


def lora_pattern(name: str) -> str | None:
    """A pattern for every LoRA tensor that is spelt like this one."""
    if ".lora_" in f".{name.lower()}":
        return "lora_*"
    return "*lora*" if _as_half(name) else None


def is_running_statistic(name: str) -> bool:
    """BatchNorm's mean or variance."""
    return name.endswith(("running_mean", "running_var"))


def is_statistic(name: str, tensor: TensorFigures, names: Collection[str]) -> bool:
    """Whether the tensor moves without any learning. ``names`` holds all of its model's."""
    if _names_a_statistic(name) or (tensor.values == 1 and "int" in tensor.dtype):
        return True
    # Spectral norm keeps a pair of vectors that every forward pass moves. Weight norm has no `u`.
    is_vector = name.endswith(("weight_u", "weight_v", "._u", "._v")) and len(tensor.shape) == 1
    return is_vector and f"{name[:-1]}u" in names


def may_hold_inf(name: str, tensor: TensorFigures) -> bool:
    """Additive masks and quantisation observers hold Inf on purpose; weights never do."""
    if "mask" in name.rpartition(".")[2] or _names_a_statistic(name):
        return not is_running_statistic(name)
    is_bias = name.rpartition(".")[2] == "bias" and len(tensor.shape) == 1
    return not (is_bias or _WEIGHT.search(name))


def is_adapter(name: str, kind: str) -> bool:
    return kind in LORA_KINDS or bool(_ADAPTER.search(name.lower()))


def is_expert(name: str, kind: str) -> bool:
    return "expert" in name.lower() or (kind == "moe" and not _ROUTER.search(name))


def is_stack_of_experts(name: str, shape: Sequence[int]) -> bool:
    """A matrix for each expert. A convolution within one expert has three dimensions too."""
    if len(shape) != 3 or not 2 <= shape[0] <= _MOST_EXPERTS or shape[1] < 2:
        return False
    lower = name.lower()
    is_called_so = "experts" in lower or "moe" in lower
    return is_called_so and "conv" not in lower and not _EXPERT.match(name)


def is_head(name: str) -> bool:
    """Part of what a task puts on top of a model: called so, and within no numbered layer."""
    for segment in name.split("."):
        if segment.isdigit():
            break
        if _HEAD.fullmatch(segment):
            return True
    return False


def is_store(name: str) -> bool:
    """A buffer that is overwritten as a run goes, such as MoCo's queue of features."""
    return not _WEIGHT.search(name) and bool(_STORE.search(name))


def is_constant(name: str) -> bool:
    return bool(_CONSTANT.search(name))


def expert_layer(name: str) -> str | None:
    """What the numbered experts of one layer have in common."""
    return match[1] if (match := _EXPERT.match(name)) else None


def numbered_expert(name: str) -> tuple[str, int] | None:
    """The layer and the number of the separate expert that holds a tensor."""
    return (match[1], int(match[2])) if (match := _EXPERT.match(name)) else None


def fused_slices(name: str) -> tuple[str, ...]:
    """What a fused projection's outputs are split into. Empty for any other tensor."""
    return next((slices for slices, words in _FUSED_NAMES.items() if words.search(name)), ())


def is_copy_of(copy: str, name: str) -> bool:
    """Whether two names differ only in a segment that makes the first an average or a target."""
    ours, theirs = copy.split("."), name.split(".")
    unlike = [pair for pair in zip(ours, theirs, strict=False) if pair[0] != pair[1]]
    if len(ours) != len(theirs) or len(unlike) != 1:
        return False
    own, other = unlike[0]
    # Translation and domain adaptation share an encoder between a source and a target.
    return is_called_a_copy(own) and not (is_called_a_copy(other) or re.search("source|src", other))


def is_called_a_copy(name: str) -> bool:
    """Such as an EMA, a teacher or a target network."""
    return bool(_COPY.search(name))


def weight_names(bias: str) -> list[str]:
    """What the weight beside a bias may be called. Empty for any other tensor."""
    stem = bias.removesuffix("bias")
    return [stem + weight for weight in _SIBLINGS] if stem != bias else []
