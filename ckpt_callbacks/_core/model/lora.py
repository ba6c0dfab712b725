"""LoRA's two halves, in every library's spelling."""

from __future__ import annotations

import re
from collections.abc import Iterable

LORA_KINDS = ("lora_a", "lora_b")
# lora_A, lora_a, loraA, LoRA_A, lora_down, lora.down, lora_linear_layer.down, lora_embedding_A.
_HALF = re.compile(
    r"(?:(?<![A-Za-z])(?i:lora)|Lo(?:ra|RA))\d*(?:[._]|(?=[A-Z]))"
    r"(?i:(?P<embedding>embedding_?)|linear_layer\.)?(?P<half>(?i:a|down|b|up))(?![a-z])"
)


def lora_half(name: str) -> str | None:
    """``lora_a`` for the down projection, ``lora_b`` for the up projection."""
    if not (match := _HALF.search(name)):
        return None
    return "lora_a" if match["half"].lower() in ("a", "down") else "lora_b"


def starts_at_zero(name: str) -> bool:
    """Whether this half is initialised to zero. That is B, except in an embedding's adapter."""
    match = _HALF.search(name)
    return match is not None and (lora_half(name) == "lora_b") != bool(match["embedding"])


def zero_partners(names: Iterable[str]) -> dict[str, str]:
    """Each random half's partner. While that is still zero, the random half gets no gradient."""
    random: dict[str, str] = {}
    zero: dict[str, str] = {}
    for name in names:
        if match := _HALF.search(name):
            pair = name[: match.start("half")] + name[match.end("half") :]
            (zero if starts_at_zero(name) else random)[pair] = name
    return {name: zero[pair] for pair, name in random.items() if pair in zero}


def lora_pattern(name: str) -> str | None:
    """A pattern for every LoRA tensor that is spelt like this one."""
    if ".lora_" in f".{name.lower()}":
        return "lora_*"
    return "*lora*" if _HALF.search(name) else None
