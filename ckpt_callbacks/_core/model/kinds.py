"""What kind of layer a tensor belongs to."""

import re
from collections.abc import Mapping, Sequence
from functools import lru_cache

from ckpt_callbacks._core.model.roles import lora_half

KINDS = (
    *("lora_a", "lora_b", "moe", "attention", "mlp", "norm"),
    *("embedding", "conv", "linear", "head", "other"),
)


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])")


_ZEROS = str.maketrans("123456789", "0" * 9)  # so that layers share an entry in the cache
# These all read names in snake case, with every number replaced by 0.
_MOE = _words(r"moe|mo_e|experts?|router")
_GATE = re.compile(r"(?<![^.])(?:mlp|ffn|feed_forward)\.gate\.[^.]+$")
# What one segment says. The segment nearest the tensor wins, so a norm inside attention is a norm.
_SEGMENTS = {
    "norm": _words(
        r"[a-z]*norm(?:s|ali[sz]ation|ali[sz]er)?|ln|bn|gn|ada_?ln|running_(?:mean|var)"
    ),
    "moe": _MOE,
    "attention": _words(
        r"[a-z]*(?:attn|attentions?)|att|mha|w?qkv|[qkvo]_(?:proj|lin)|to_[qkv]|^w[qkv]$"
        r"|^(?:query|key|value)$|in_proj_(?:weight|bias)"
    ),
    "mlp": _words(
        r"mlps?|ffn?|feed_?forward|dense_relu_dense|intermediate|c_fc|(?:gate|up|down)_proj"
    ),
    "head": _words(
        r"heads?$|classifier|pooler|qa_outputs|unembed|embed_out|^(?:cls|score|logits)$"
    ),
    "embedding": _words(r"[a-z]*embed[a-z]*|embd?|wte|wpe|(?:cls|class|mask|register)_tokens?"),
    "conv": _words(r"[a-z]*conv(?:s|olution|0d)?"),
}
# Names that say something only in their place.
_PLACES = {
    "mlp": re.compile(r"\.0\.(?:(?:fc|linear)0|output\.dense)\."),
    "head": re.compile(r"^(?:(?:base_)?model\.)*(?:output|proj_out(?:_0)?|final_layer)\."),
    "embedding": re.compile(r"(?<![^.])shared\.weight$"),
}
_LINEAR = _words(r"linears?|fc|dense|proj|projection|projector|(?:weight|bias)_(?:ih|hh|hr)")


def kind_of(name: str, module: object = None) -> str:
    """The kind of a tensor, by its name and then by the type of the module that owns it."""
    by_type = "other" if module is None else _kind_of_class(type(module).__mro__)
    return _kind(name.translate(_ZEROS), by_type)


def kinds_of(
    shapes: Mapping[str, Sequence[int]], owners: Mapping[str, object] | None = None
) -> dict[str, str]:
    """The kinds of a whole model's tensors. Shapes and neighbours settle what names leave open."""
    owners = owners or {}
    kinds = {name: kind_of(name, owners.get(name)) for name in shapes}
    has_experts = any("expert" in name.lower() for name in shapes)
    for name, kind in kinds.items():
        if kind == "moe" and not has_experts and _GATE.search(name):
            kinds[name] = "mlp"
        elif kind == "other" and name not in owners:
            stem = name[: name.rfind(".") + 1]
            if f"{stem}running_mean" in shapes:
                kinds[name] = "norm"
            elif dimensions := len(shapes.get(f"{stem}weight", ())):
                kinds[name] = {1: "norm", 2: "linear"}.get(dimensions, "conv")
    return kinds


@lru_cache(maxsize=4096)
def _kind(name: str, by_type: str) -> str:
    if half := lora_half(name):
        return half
    name = _snake_case(re.sub(r"\d+", "0", name))
    kind = next(filter(None, map(_kind_of_segment, reversed(name.split(".")))), None)
    if "norm" in (kind, by_type):
        return "norm"
    if kind != "attention" and (_MOE.search(name) or _GATE.search(name)):
        return "moe"
    kind = kind or next((each for each, place in _PLACES.items() if place.search(name)), None)
    return kind or ("linear" if by_type == "other" and _LINEAR.search(name) else by_type)


def _kind_of_segment(segment: str) -> str | None:
    return next((kind for kind, words in _SEGMENTS.items() if words.search(segment)), None)


@lru_cache(maxsize=1024)
def _kind_of_class(lineage: tuple[type, ...]) -> str:
    for base in lineage:
        name = _snake_case(re.sub(r"\d+", "0", base.__name__))
        # transformers' Conv1D is a linear layer with its weight transposed.
        if base.__name__ in ("Conv1D", "Bilinear", "RNNBase", "RNNCellBase") or "linear" in name:
            return "linear"
        if kind := _kind_of_segment(name):
            return kind
    return "other"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()
