"""Rules that users write."""

from collections.abc import Callable, Iterable
from functools import partial
from types import FunctionType
from typing import Any, NamedTuple

from ckpt_callbacks._core.arguments import checked_function
from ckpt_callbacks._core.check import Check, read_only
from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._core.text import listed, printable
from ckpt_callbacks._rules.rule import Claim

RuleFunction = Callable[..., Iterable[tuple[Iterable[str], str]] | None]
_MARK = "__ckpt_callbacks_rule__"


def marked(name: str, level: Severity, fix: str, function: Any) -> Any:
    """A function stays itself, so that it binds as a method and pickles as before."""
    if not isinstance(function, FunctionType) or hasattr(function, _MARK):
        function = partial(function)
    setattr(function, _MARK, tuple(map(_plain, (name, level, fix))))
    return function


class UserRule(NamedTuple):
    """A function of the user's, with what ``@rule`` was told about it."""

    function: RuleFunction
    name: str
    level: Severity
    fix: str

    def claims(self, check: Check) -> list[Claim]:
        answers = self.function(read_only(check)) or ()
        return list(map(self._claim, _listed(answers)))

    def _claim(self, item: object) -> Claim:
        match item:
            case (Iterable() as given, str() as message):
                names = list(dict.fromkeys(map(_plain, _listed(given))))
            case _:
                raise TypeError(f"a rule must `yield names, message`, and it gave {item!r:.80}")

        def explain(names: list[str]) -> tuple[str, str]:
            return f"{_as_text(message)}\n{listed(names)}".rstrip(), _as_text(self.fix)

        return Claim(self.level, names, explain, "tensor" if names else "group")


def _listed(value: Any) -> Iterable[Any]:
    return value if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def _plain(name: object) -> str:
    """Findings go into checkpoints, which would not load with a subclass such as numpy's."""
    if not isinstance(name, str):
        raise TypeError(f"a rule must yield names as text, not {type(name).__name__}")
    return str.__str__(name)


def _as_text(text: str) -> str:
    return "\n".join(map(printable, text.splitlines()))


def checked_rules(value: Any) -> list[UserRule]:
    """Validate the ``rules`` option."""
    rules: dict[str, UserRule] = {}
    for item in () if value is None else _listed(value):
        if not hasattr(item, _MARK):
            raise TypeError(
                f"rules takes functions decorated with ckpt_callbacks.rules.rule, not {item!r}"
            )
        rule = UserRule(item, *getattr(item, _MARK))
        checked_function(f"The rule {rule.name!r}", item)
        if rules.setdefault(rule.name, rule) != rule:
            raise ValueError(f"rules has two rules called {rule.name!r}")
    return list(rules.values())
