"""Write rules of your own. See docs/custom-rules.md."""

from collections.abc import Callable
from functools import partial
from typing import TypeVar

from ckpt_callbacks._core.arguments import checked_choice
from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._rules.catalog import RULES
from ckpt_callbacks._rules.user import RuleFunction, marked

__all__ = ["rule"]
_Rule = TypeVar("_Rule", bound=RuleFunction)


def rule(name: str, *, level: Severity = "warning", fix: str = "") -> Callable[[_Rule], _Rule]:
    """Make a function a rule, for the ``rules`` option of a monitor or of ``compare()``.

    The function gets a read-only ``Report``, and yields ``(names, message)`` for each finding.

    Args:
        name: What findings and the ``severity`` option call it.
        level: ``"error"``, ``"warning"`` or ``"info"``.
        fix: What to do about it.

    Example::

        @rule("head-runs-away", fix="lower the head's rate.")
        def head_runs_away(check):
            if (check.tensors["head.weight"].relative_update or 0) > 0.5:
                yield ["head.weight"], "The head moved by over half its size."
    """
    if not (isinstance(name, str) and isinstance(fix, str)):
        raise TypeError('A rule\'s name and fix are text, as in @rule("my-rule", fix="do this.")')
    if not (name.strip() and name.isprintable()):
        raise ValueError(f"A rule needs a name of one line, not {name!r}")
    if name in RULES:
        raise ValueError(f"{name!r} is a built-in rule. Give yours another name.")
    return partial(marked, name, checked_choice("level", level, Severity), fix)
