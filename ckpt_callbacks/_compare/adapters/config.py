"""An adapter's own scaling, and whether it is plain LoRA at all."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass
from typing import Any

from ckpt_callbacks._checkpoints.files import open_file, read_json
from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._checkpoints.json_text import parse_json
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import fault, some

CONFIG = "adapter_config.json"
_DIFFUSERS_METADATA = "lora_adapter_metadata"
# Without that header, diffusers loads the file that it calls so at a scale of 1.
_DIFFUSERS_FILE = "pytorch_lora_weights"
# Each of peft's variants has a switch or a section of its own, so one that is added later is
# refused too. These are the exceptions, either way.
_VARIANT = re.compile(
    r"use_(?!rslora$).*|(?!(eva|runtime|megatron)_).*_config"
    r"|alora_invocation_tokens|layer_replication|target_parameters|trainable_token_indices"
)
_KNOWN_AS = {"use_dora": "DoRA", "use_qalora": "QALoRA", "alora_invocation_tokens": "aLoRA"}
# The others, such as PiSSA's, rewrite the base or keep a part of the update elsewhere.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
# A pattern is a regular expression from a file. One that repeats much can run for years.
_REPETITION = re.compile(r"[*+?{|]")
_MOST_REPETITIONS, _MOST_ENDLESS = 12, 3


@dataclass(frozen=True)
class LoraConfig:
    alpha: float | None  # None for a scale of 1
    alphas: Mapping[re.Pattern[str], float]
    is_rank_stabilised: bool
    is_transposed: bool

    def scale(self, module: str, rank: int) -> float:
        if self.alpha is None:
            return 1.0
        own = (alpha for pattern, alpha in self.alphas.items() if pattern.fullmatch(module))
        return next(own, self.alpha) / (math.sqrt(rank) if self.is_rank_stabilised else rank)


def read_configs(weights_path: str) -> dict[str, LoraConfig]:
    """By component, from the header that diffusers writes. peft's own is under the empty name."""
    beside = paths.listing(paths.parent(weights_path))
    if CONFIG in beside:
        path = beside[CONFIG].path
        return {"": _parsed(path, read_json(path, "the adapter's configuration"))}
    with closing(open_file(weights_path)) as file:
        content = read_file(file) if weights_path.endswith(".safetensors") else {}
    components: dict[str, dict[str, Any]] = defaultdict(dict)
    header = content.get("__metadata__", {}).get(_DIFFUSERS_METADATA, "{}")
    for key, value in parse_json(header.encode(), _DIFFUSERS_METADATA, file.budget).items():
        component, _, field = key.rpartition(".")
        components[component][field] = value
    if not components and paths.segments(weights_path)[-1].startswith(_DIFFUSERS_FILE):
        return {"": LoraConfig(None, {}, is_rank_stabilised=False, is_transposed=False)}
    return {component: _parsed(weights_path, fields) for component, fields in components.items()}


def _parsed(path: str, fields: Mapping[str, Any]) -> LoraConfig:
    if variants := list(_variants(fields)):
        raise fault(
            path,
            f"this adapter uses {' and '.join(variants)}, whose change to the base is not "
            "modelled. Merge it with peft's merge_and_unload(), and compare that model instead",
        )
    alphas = fields.get("alpha_pattern") or {}
    if not isinstance(alphas, dict):
        raise fault(path, "alpha_pattern must map modules to numbers")
    return LoraConfig(
        _number(path, "lora_alpha", fields.get("lora_alpha")),
        {_pattern(path, key): _number(path, "alpha_pattern", v) for key, v in alphas.items()},
        is_rank_stabilised=bool(fields.get("use_rslora")),
        is_transposed=bool(fields.get("fan_in_fan_out")),
    )


def _variants(fields: Mapping[str, Any]) -> Iterator[str]:
    if (method := fields.get("peft_type") or "LORA") != "LORA":
        yield f"the method {method}"
        return
    for key, value in fields.items():
        if value and _VARIANT.fullmatch(key):
            yield f"{_KNOWN_AS[key]} ({key})" if key in _KNOWN_AS else key
    if (start := fields.get("init_lora_weights")) not in _PLAIN_STARTS:
        yield f"init_lora_weights={start!r}"


def _number(path: str, field: str, value: Any) -> float:
    if type(value) not in (int, float) or not abs(value) < 1e30:
        raise fault(path, f"{field} must be a number, not {value!r}")
    return float(value)


def _pattern(path: str, key: str) -> re.Pattern[str]:
    marks = _REPETITION.findall(key)
    is_long = len(marks) > _MOST_REPETITIONS or sum(m in "*+{" for m in marks) > _MOST_ENDLESS
    if is_long or re.search(r"\)[*+{]", key):
        raise fault(path, f"the alpha_pattern {some([key])} repeats too much to be run safely")
    try:
        return re.compile(rf"(.*\.)?({key})")
    except re.error as error:
        raise fault(path, f"the alpha_pattern {some([key])} is not valid: {error}") from None
