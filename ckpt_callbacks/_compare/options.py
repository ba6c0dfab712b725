"""The options of ``compare()``, checked before anything is read."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from numbers import Real

from ckpt_callbacks._core.categories import Categories, CategorySpec
from ckpt_callbacks._core.patterns import Pattern, Patterns
from ckpt_callbacks._rules.catalog import checked_severity

CategoriesLike = Categories | CategorySpec
PatternsLike = Patterns | Pattern | Iterable[Pattern] | None


class CompareOptions:
    def __init__(
        self,
        *,
        threshold: float = 0.0,
        categories: CategoriesLike = None,
        ignore: PatternsLike = None,
        expect_update: PatternsLike = None,
        expect_frozen: PatternsLike = None,
        severity: Mapping[str, str] | None = None,
        key: str | None = None,
    ) -> None:
        self.threshold = _checked_threshold(threshold)
        self.categories = Categories(categories)
        self.ignore = Patterns(ignore, "ignore")
        self.expect_update = Patterns(expect_update, "expect_update")
        self.expect_frozen = Patterns(expect_frozen, "expect_frozen")
        self.severity = checked_severity(severity)
        if key is not None and not isinstance(key, str):
            raise TypeError(f"key takes text, not {type(key).__name__}")
        self.key = key

    def kept(self, names: Iterable[str]) -> list[str]:
        return [name for name in names if not self.ignore.matches(name)]


def _checked_threshold(value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"threshold takes a number, not {type(value).__name__}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"threshold must be finite and at least 0, not {value}")
    return float(value)
