"""What kind of layer a tensor belongs to, and the categories that figures are grouped by."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING

from ckpt_callbacks._diff.names import Pattern, Patterns

if TYPE_CHECKING:
    from torch import nn

KINDS = (
    *("lora_a", "lora_b", "moe", "attention", "mlp", "norm"),
    *("embedding", "conv", "linear", "head", "other"),
)
PRESETS = ("kind", "modules", "framepack")

_FRAMEPACK = {
    "moe": "moe|gate|expert|processor",
    "camera": "cam_encoder|projector|camera",
    "framepack": "clean_x_embedder|framepack",
    "attention": "attn|attention",
}
_FRAMEPACK_CRITICAL = ("moe", "cam_encoder", "projector", "clean_x_embedder")


def _words(alternatives: str) -> re.Pattern[str]:
    return re.compile(rf"(?<![a-z])(?:{alternatives})(?![a-z])")


# These all read names in snake case, with every number replaced by 0.
_LORA_A = _words(r"lora0?[._](?:embedding_|linear_layer\.)?(?:a|down)")
_LORA_B = _words(r"lora0?[._](?:embedding_|linear_layer\.)?(?:b|up)")
_MOE = _words(r"moe|mo_e|experts?|router")
_GATE = re.compile(r"(?<![^.])(?:mlp|ffn|feed_forward)\.gate\.[^.]+$")
# What one segment says. The segment nearest the tensor wins, so a norm inside attention is a norm.
_ROLES = {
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


def kind_of(name: str, module: nn.Module | None = None) -> str:
    """The kind of a tensor, by its name and then by the type of the module that owns it."""
    by_type = "other" if module is None else _kind_of_class(type(module).__mro__)
    return _kind(re.sub(r"\d+", "0", name), by_type)


def kinds_of(
    shapes: Mapping[str, Sequence[int]], owners: Mapping[str, nn.Module] | None = None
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
    name = _snake_case(name)
    if _LORA_A.search(name):
        return "lora_a"
    if _LORA_B.search(name):
        return "lora_b"
    role = next(filter(None, map(_role, reversed(name.split(".")))), None)
    if "norm" in (role, by_type):
        return "norm"
    if role != "attention" and (_MOE.search(name) or _GATE.search(name)):
        return "moe"
    role = role or next((kind for kind, place in _PLACES.items() if place.search(name)), None)
    return role or ("linear" if by_type == "other" and _LINEAR.search(name) else by_type)


def _role(segment: str) -> str | None:
    return next((kind for kind, words in _ROLES.items() if words.search(segment)), None)


@lru_cache(maxsize=1024)
def _kind_of_class(lineage: tuple[type, ...]) -> str:
    for base in lineage:
        name = _snake_case(re.sub(r"\d+", "0", base.__name__))
        # transformers' Conv1D is a linear layer with its weight transposed.
        if base.__name__ in ("Conv1D", "Bilinear", "RNNBase", "RNNCellBase") or "linear" in name:
            return "linear"
        if role := _role(name):
            return role
    return "other"


def _snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])", "_", name).lower()


class Categories:
    """The ``categories`` option: by kind, a preset, or the user's own ordered patterns."""

    def __init__(
        self, spec: Categories | str | Mapping[str, Pattern | Iterable[Pattern]] | None
    ) -> None:
        self._spec: str | dict[str, Patterns] = (
            spec._spec if isinstance(spec, Categories) else _checked(spec)
        )
        self.critical: tuple[str, ...] = _FRAMEPACK_CRITICAL if self._spec == "framepack" else ()
        if self._spec == "framepack":
            self._patterns = {
                category: Patterns(re.compile(substrings, re.IGNORECASE))
                for category, substrings in _FRAMEPACK.items()
            }
        else:
            self._patterns = {} if isinstance(self._spec, str) else self._spec

    def of(self, name: str, kind: str) -> str:
        if self._spec == "kind":
            return kind
        if self._spec == "modules":
            top, dot, _ = name.partition(".")
            # "all" stands for the whole model in tags.
            return "other" if not (top and dot) else "all_" if top == "all" else top
        return next((key for key, group in self._patterns.items() if group.matches(name)), "other")

    def order(self, found: Iterable[str]) -> list[str]:
        """Each category once, as declared or else as found, with ``other`` last."""
        present = dict.fromkeys(found)
        declared = KINDS if self._spec == "kind" else self._patterns
        ordered = dict.fromkeys([*(key for key in declared if key in present), *present])
        return sorted(ordered, key=lambda category: category == "other")


def _checked(spec: object) -> str | dict[str, Patterns]:
    if spec is None:
        return "kind"
    if isinstance(spec, str):
        if spec not in PRESETS:
            raise ValueError(f"categories has no preset {spec!r}; choose from {', '.join(PRESETS)}")
        return spec
    if not isinstance(spec, Mapping):
        raise TypeError(
            "categories takes a preset's name or a mapping of category to patterns, "
            f"not {type(spec).__name__}"
        )
    checked = {}
    for category, value in spec.items():
        if not isinstance(category, str):
            raise TypeError(f"categories needs text for a category's name, not {category!r}")
        if not category.strip():
            raise ValueError("categories has a category with an empty name")
        if category == "all":
            raise ValueError('categories cannot have one called "all": that is the whole model')
        checked[category] = Patterns(value, f"categories[{category!r}]")
        if not checked[category]:
            raise ValueError(f"categories[{category!r}] has no patterns")
    return checked
