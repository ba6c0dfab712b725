"""Rules that users write."""

import operator
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import update_wrapper
from typing import Any

from ckpt_callbacks._core.check import Check, read_only
from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._core.text import listed, printable
from ckpt_callbacks._rules.rule import Claim

RuleFunction = Callable[[Any], Iterable[tuple[Iterable[str], str]] | None]


class UserRule:
    """What ``@rule`` makes of a function. Calling it still calls the function."""

    def __init__(self, function: RuleFunction, name: str, level: Severity, fix: str) -> None:
        if not callable(function):
            raise TypeError(f"The rule {name!r} must be a function of one check, not {function!r}")
        update_wrapper(self, function, updated=())
        self.function, self.name, self.level, self.fix = function, name, level, fix

    def __call__(self, check: Check) -> Iterable[tuple[Iterable[str], str]] | None:
        return self.function(check)

    def __reduce__(self) -> str | tuple[Any, ...]:
        # Pickle finds a function by its name, which a decorator has given to this object.
        name = getattr(self, "__qualname__", "")
        with suppress(AttributeError, KeyError):
            if operator.attrgetter(name)(sys.modules[self.__module__]) is self:
                return name
        return UserRule, (self.function, self.name, self.level, self.fix)

    def claims(self, check: Check) -> list[Claim]:
        return list(map(self._claim, self(read_only(check)) or ()))

    def _claim(self, item: object) -> Claim:
        match item:
            case (str() as name, str() as message):
                names = [name]
            case (Iterable() as several, str() as message):
                names = list(dict.fromkeys(several))
            case _:
                raise TypeError(f"a rule must yield (names, message), not {item!r:.80}")
        if wrong := [type(name).__name__ for name in names if not isinstance(name, str)]:
            raise TypeError(f"a rule must yield the names of tensors as text, not {wrong[0]}")

        def explain(names: list[str]) -> tuple[str, str]:
            return f"{_as_text(message)}\n{listed(names)}".rstrip(), _as_text(self.fix)

        return Claim(self.level, names, explain, "tensor" if names else "group")


def _as_text(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))


def checked_rules(value: Any) -> list[UserRule]:
    """Validate the ``rules`` option."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    rules: dict[str, UserRule] = {}
    for rule in () if value is None else value if several else [value]:
        if not isinstance(rule, UserRule):
            raise TypeError(
                f"rules takes functions decorated with ckpt_callbacks.rules.rule, not {rule!r}"
            )
        if rules.setdefault(rule.name, rule) is not rule:
            raise ValueError(f"rules has two rules called {rule.name!r}")
    return list(rules.values())
