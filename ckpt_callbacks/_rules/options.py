"""The options of ``compare()``, checked before anything is read."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import filterfalse
from typing import Any

from ckpt_callbacks._core.arguments import checked_amount, checked_count
from ckpt_callbacks._core.categories import Categories, CategorySpec
from ckpt_callbacks._core.model.patterns import Pattern, PatternList, Patterns
from ckpt_callbacks._rules.catalog import checked_severity
from ckpt_callbacks._rules.user import checked_rules

Rules = Sequence[Callable[..., Any]] | None
# Patterns that must learn from the start, or each by its step.
Expectations = PatternList | Mapping[str, int] | Mapping[Pattern, int]


class CompareOptions:
    """What to compare, and how to judge it. The monitor's options include these."""

    def __init__(
        self,
        *,
        threshold: float = 0.0,
        categories: CategorySpec = None,
        ignore: PatternList | None = None,
        expect_update: Expectations | None = None,
        expect_frozen: PatternList | None = None,
        severity: Mapping[str, object] | None = None,
        key: str | None = None,
        rules: Rules = None,
    ) -> None:
        self.threshold = checked_amount("threshold", threshold)
        self.categories = Categories(categories)
        self.ignore = Patterns(ignore, "ignore")
        steps: Mapping[Any, int] = expect_update if isinstance(expect_update, Mapping) else {}
        patterns: Any = list(steps) if isinstance(expect_update, Mapping) else expect_update
        self.expect_update = Patterns(patterns, "expect_update")
        self.deadlines = {
            str(pattern): checked_count(f"The step of expect_update[{str(pattern)!r}]", step)
            for pattern, step in zip(self.expect_update, steps.values(), strict=False)
            if step != 0 or isinstance(step, bool)
        }
        self.expect_frozen = Patterns(expect_frozen, "expect_frozen")
        self.rules = checked_rules(rules)
        self.severity = checked_severity(severity, [rule.name for rule in self.rules])
        if key is not None and not isinstance(key, str):
            raise TypeError(f"key takes text, not {type(key).__name__}")
        self.key = key

    def described(self) -> dict[str, Any]:
        """As plain values, for a run's record."""
        given = self.categories.given
        if isinstance(given, Mapping):
            given = {name: Patterns(patterns).texts() for name, patterns in given.items()}
        return {
            "threshold": self.threshold,
            "categories": given,
            "ignore": self.ignore.texts(),
            "expect_update": self.expect_update.texts(),
            "deadlines": self.deadlines,
            "expect_frozen": self.expect_frozen.texts(),
            "severity": dict(self.severity),
            "rules": [rule.name for rule in self.rules],
        }

    def due_by(self, step: int | None) -> list[Patterns]:
        """The expect_update patterns whose time has come, or may have."""
        deadlines = ((each, self.deadlines.get(str(each), 0)) for each in self.expect_update)
        return [pattern for pattern, deadline in deadlines if step is None or step >= deadline]

    def kept(self, names: Iterable[str]) -> list[str]:
        return list(filterfalse(self.ignore.matches, names) if self.ignore else names)
