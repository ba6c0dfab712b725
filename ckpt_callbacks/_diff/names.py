"""Patterns over tensor names, and names without the segments that wrappers add."""

from __future__ import annotations

import difflib
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from ckpt_callbacks._diff.text import printable

if TYPE_CHECKING:
    from torch import nn

Pattern = str | re.Pattern[str]

# Wrapper class -> the attribute that holds the wrapped module. By name, so that none is imported.
_WRAPPERS = {
    "DistributedDataParallel": "module",
    "DataParallel": "module",
    "DeepSpeedEngine": "module",
    "OptimizedModule": "_orig_mod",
    "FullyShardedDataParallel": "_fsdp_wrapped_module",
    "ActivationWrapper": "_checkpoint_wrapped_module",
    "_FabricModule": "_forward_module",
}
_WRAPPER_SEGMENTS = frozenset({*_WRAPPERS.values(), "_original_module"} - {"module"})


class Patterns:
    """One or more patterns. Text matches whole dotted segments; a regex is searched for.

    A regex comes compiled, or as ``re:REGEX`` where only text can be written.
    """

    def __init__(
        self, value: Patterns | Pattern | Iterable[Pattern] | None, option: str = "pattern"
    ) -> None:
        self._option = option
        self.given: list[Pattern] = (
            value.given if isinstance(value, Patterns) else _as_list(value, option)
        )
        self._regexes = [item for item in self.given if not isinstance(item, str)]
        if texts := [_translate(item, option) for item in self.given if isinstance(item, str)]:
            whole_segments = rf"(?:^|\.)(?:{'|'.join(texts)})(?:\.|\Z)"
            self._regexes.append(re.compile(whole_segments, re.IGNORECASE | re.DOTALL))

    def matches(self, name: str) -> bool:
        return any(regex.search(name) for regex in self._regexes)

    def require_matches(self, names: Iterable[str]) -> None:
        """Raise ``ValueError``, with the nearest real names, if a pattern matches no name."""
        names = list(names)
        for pattern in self:
            if any(map(pattern.matches, names)):
                continue
            nearest = ", ".join(map(printable, _nearest(str(pattern), names)))
            hint = f"The nearest names are: {nearest}." if names else "There are no tensors."
            raise ValueError(
                f"{self._option} pattern {str(pattern)!r} matches no tensor. {hint} "
                "A pattern matches whole dotted segments; use * for part of one."
            )

    def __bool__(self) -> bool:
        return bool(self.given)

    def __iter__(self) -> Iterator[Patterns]:
        return (Patterns(item, self._option) for item in self.given)

    def __str__(self) -> str:
        return ", ".join(item if isinstance(item, str) else item.pattern for item in self.given)

    def __repr__(self) -> str:
        return f"Patterns({self.given!r})"


def _as_list(value: Any, option: str) -> list[Pattern]:
    if value is None:
        return []
    several = isinstance(value, Iterable) and not isinstance(value, str | bytes | dict)
    items = list(value) if several else [value]
    for item in items:
        if not isinstance(item.pattern if isinstance(item, re.Pattern) else item, str):
            raise TypeError(
                f"{option} takes a name pattern, a compiled regex or a list of them, "
                f"not {type(item).__name__}"
            )
    return [_compiled(item, option) for item in items]


def _compiled(item: Pattern, option: str) -> Pattern:
    if not (isinstance(item, str) and item.startswith("re:")):
        return item
    try:
        return re.compile(item.removeprefix("re:"))
    except re.error as error:
        raise ValueError(f"{option}: {item!r} is not a valid regular expression: {error}") from None


def _translate(text: str, option: str) -> str:
    core = strip_wrappers(text.strip().strip("."))
    if not core:
        raise ValueError(f"{option} has an empty pattern: {text!r}")
    return ".*".join(map(re.escape, re.split(r"\*+", core)))


def _nearest(text: str, names: list[str], most: int = 3) -> list[str]:
    """The names holding the runs of segments that look most like the pattern."""
    text = text.lower().replace("*", "")
    width = text.count(".") + 1
    holders: dict[str, str] = {}
    for name in names:
        segments = name.lower().split(".")
        for start in range(max(1, len(segments) - width + 1)):
            holders.setdefault(".".join(segments[start : start + width]), name)
    runs = [run for run in holders if text in run][:most]
    runs += difflib.get_close_matches(text, holders, n=most, cutoff=0.5)
    return list(dict.fromkeys(holders[run] for run in runs))[:most] or names[:most]


def strip_wrappers(name: str) -> str:
    """Drop the segments that only a wrapper adds. ``module`` may be real, so it stays."""
    if "_mod" not in name:
        return name
    return ".".join(part for part in name.split(".") if part not in _WRAPPER_SEGMENTS)


def _wrapped_attribute(cls: type) -> str | None:
    return next((_WRAPPERS[b.__name__] for b in cls.__mro__ if b.__name__ in _WRAPPERS), None)


def _unwrap(module: nn.Module) -> tuple[nn.Module, list[str]]:
    """The module inside any wrappers, and the segments that they add."""
    segments = []
    while (attribute := _wrapped_attribute(type(module))) and hasattr(module, attribute):
        module = getattr(module, attribute)
        segments.append(attribute)
    return module, segments


def unwrapped(module: nn.Module) -> nn.Module:
    return _unwrap(module)[0]


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, named as it would be without DDP, ``torch.compile`` and the like."""
    seen: set[int] = set()
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        module, _ = _unwrap(module)
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield name, module
        prefix = f"{name}." if name else ""
        pending += [(prefix + key, child) for key, child in module.named_children()][::-1]


def locate(model: nn.Module, key: str) -> tuple[str, nn.Module]:
    """A state dict key's name without wrappers, and the module that owns its tensor."""
    rest = key.split(".")
    kept: list[str] = []
    while True:
        model, added = _unwrap(model)
        for segment in added:
            # Some wrappers leave their segment out of the state dict.
            if len(rest) > 1 and rest[0] == segment:
                del rest[0]
        child = model._modules.get(rest[0]) if len(rest) > 1 else None
        if child is None:
            return ".".join(kept + rest), model
        kept.append(rest.pop(0))
        model = child


class Matched(NamedTuple):
    """Each mapping goes from a name as reported to the key, or keys, as stored."""

    common: dict[str, tuple[str, str]]
    only_before: dict[str, str]
    only_after: dict[str, str]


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


def match_names(before: dict[str, str], after: dict[str, str]) -> Matched:
    """Pair up two sides' names, also where only one has a wrapper's ``module`` segment."""
    spare_before = _by_bare_name(name for name in before if name not in after)
    spare_after = _by_bare_name(name for name in after if name not in before)
    partners = {
        name: spare_before[bare] for bare, name in spare_after.items() if bare in spare_before
    }
    only_before, only_after, common = dict(before), {}, {}
    for name, key in after.items():
        partner = partners.get(name, name)
        if partner in only_before:
            common[min(name, partner, key=len)] = (only_before.pop(partner), key)
        else:
            only_after[name] = key
    return Matched(common, only_before, only_after)


def _by_bare_name(names: Iterable[str]) -> dict[str, str]:
    bare = {name: re.sub(r"(?<![^.])module\.", "", name) for name in names}
    uses = Counter(bare.values())
    return {short: name for name, short in bare.items() if uses[short] == 1}
