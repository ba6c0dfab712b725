"""Tensor names without the segments that wrappers and savers add."""

import re
from collections import Counter
from collections.abc import Iterable

# Wrapper class -> the attribute that holds the wrapped module. By name, so that none is imported.
WRAPPED_ATTRIBUTES = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}
_WRAPPER_SEGMENTS = frozenset({*WRAPPED_ATTRIBUTES.values(), "_original_module"} - {"module"})
# What peft adds around a base model's names, and the adapter's name, which its saves leave out.
_PEFT_PARTS = re.compile(
    r"(?<![^.])(base_model\.model|base_layer|modules_to_save|default)\.|\.default$"
)
# peft leaves the adapter's name out of what it saves, and wrappers add segments of their own.
_UNSTABLE_SEGMENTS = re.compile(
    r"(?<=\.)(?:(lora_(?:embedding_)?[AB]|lora_magnitude_vector)\.(?!weight$|bias$)[^.]+"
    r"|(?:modules_to_save\.[^.]+|default|base_layer|module)\.)"
)
# Older spellings of the same tensor, each with today's.
_SPELLINGS = {
    "gamma": "weight",
    "beta": "bias",
    r"embed_out\.weight": "lm_head.weight",
    r"(?:(?:gate|experts|moe_statics)\.)*(?:e_score_correction|expert)_bias": "gate.expert_bias",
    r"(weight\w*)_g": r"parametrizations.\1.original0",
    r"(weight\w*)_v": r"parametrizations.\1.original1",
    # Spectral norm's `v` is called as weight norm's is.
    r"parametrizations\.(weight\w*)\.0\._v": r"parametrizations.\1.original1",
    r"(weight\w*)_u": r"parametrizations.\1.0._u",
    r"(weight\w*)_orig": r"parametrizations.\1.original",
}
_ANY_SPELLING = re.compile(r"(gamma|beta|_[guv]|_orig|_bias|_out\.weight)$")


def respelt(name: str) -> str:
    """One spelling for the names that torch and transformers have changed."""
    name = name.replace(".block_sparse_moe.", ".mlp.")
    for old, new in _SPELLINGS.items() if _ANY_SPELLING.search(name) else ():
        name, found = re.subn(rf"(?<![^.]){old}$", new, name)
        if found:
            break
    return name


def strip_wrappers(name: str) -> str:
    """Drop the segments that only a wrapper adds. ``module`` may be real, so it stays."""
    if "_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_SEGMENTS)


def without_peft(name: str) -> str:
    return _PEFT_PARTS.sub("", name)


def canonical(name: str) -> str:
    """Without peft's segments, and in today's spelling."""
    return respelt(without_peft(name))


def as_saved(name: str) -> str:
    """What is left of a name whichever wrappers and adapter the model was saved through."""
    return _UNSTABLE_SEGMENTS.sub(r"\1", f".{strip_wrappers(name)}")[1:]


def without_module(name: str) -> str:
    return re.sub(r"(?<![^.])module\.", "", name)


def owner_of(name: str) -> str:
    """The path of the module that holds a tensor."""
    return name.rpartition(".")[0]


def plain_names(keys: Iterable[str]) -> dict[str, str]:
    """Name -> stored key. A ``module.`` in front of every key is taken for a wrapper's."""
    stripped = {key: strip_wrappers(key) for key in keys}
    while stripped and all(name.startswith("module.") for name in stripped.values()):
        stripped = {key: name.removeprefix("module.") for key, name in stripped.items()}
    uses = Counter(stripped.values())
    if len(uses) == len(stripped):
        return {name: key for key, name in stripped.items()}
    return {
        name if uses[name] == 1 and name not in stripped else key: key
        for key, name in stripped.items()
    }
