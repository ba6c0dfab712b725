"""Patterns over tensor names, as the options take them."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from ckpt_callbacks._core.model.names import strip_wrappers
from ckpt_callbacks._core.text import printable

Pattern = str | re.Pattern[str]
PatternList = Pattern | Sequence[Pattern]


class NoMatchError(ValueError):
    """A pattern that declares something matches no tensor."""


class Patterns:
    """One or more patterns. Text matches whole dotted segments; a regex is searched for.

    A regex comes compiled, or as ``re:REGEX`` where only text can be written.
    """

    def __init__(self, value: Pattern | Iterable[Pattern] | None, option: str = "pattern") -> None:
        self._option, self.given = option, _as_list(value, option)
        self._regexes = [item for item in self.given if not isinstance(item, str)]
        if texts := [_translate(item, option) for item in self.given if isinstance(item, str)]:
            whole_segments = rf"(?:^|\.)(?:{'|'.join(texts)})(?:\.|\Z)"
            self._regexes.append(re.compile(whole_segments, re.IGNORECASE | re.DOTALL))

    def matches(self, name: str) -> bool:
        return any(regex.search(name) for regex in self._regexes)

    def among(self, names: Iterable[str]) -> list[str]:
        return list(filter(self.matches, names)) if self else []

    def require_matches(self, names: Iterable[str]) -> None:
        """Raise ``ValueError``, with the nearest real names, if a pattern matches no name."""
        names = list(names)
        for pattern in self:
            if any(map(pattern.matches, names)):
                continue
            nearest = ", ".join(map(printable, _nearest(str(pattern), names)))
            hint = f"The nearest names are: {nearest}." if names else "There are no tensors."
            raise NoMatchError(
                f"{self._option} pattern {str(pattern)!r} matches no tensor. {hint} "
                "A pattern matches whole dotted segments; use * for part of one."
            )

    def texts(self) -> list[str]:
        return [item if isinstance(item, str) else f"re:{item.pattern}" for item in self.given]

    def __bool__(self) -> bool:
        return bool(self.given)

    def __iter__(self) -> Iterator[Patterns]:
        return (Patterns(item, self._option) for item in self.given)

    def __str__(self) -> str:
        return ", ".join(item if isinstance(item, str) else item.pattern for item in self.given)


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
