"""Every rule by name."""

from __future__ import annotations

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any, get_args

from ckpt_callbacks._core.finding import Override
from ckpt_callbacks._rules import (
    checkpoint_drift,
    checkpoint_layout,
    checkpoint_trend,
    checkpoint_updates,
    coverage,
    declarations,
    device,
    freezing,
    gradients,
    membership,
    precision,
    saves,
    stepping,
    updates,
    weights,
)
from ckpt_callbacks._rules.rule import Rule

_SECTIONS = {
    "The optimizer": (membership, stepping),
    "Gradients": (gradients,),
    "Updates": (updates, precision, weights),
    "Freezing and declarations": (freezing, declarations),
    "The monitor's reach": (coverage,),
    "Saves": (saves,),
    "The device": (device,),
    "Checkpoint files": (checkpoint_updates, checkpoint_drift, checkpoint_trend, checkpoint_layout),
}


def _collect() -> dict[str, list[Rule]]:
    # A rule belongs to the first module that has it; later ones may import it.
    homes: dict[Rule, str] = {}
    for title, modules in _SECTIONS.items():
        for module in modules:
            for value in vars(module).values():
                if isinstance(value, Rule):
                    homes.setdefault(value, title)
    return {title: [rule for rule in homes if homes[rule] == title] for title in _SECTIONS}


SECTIONS = _collect()
RULES = {rule.name: rule for rules in SECTIONS.values() for rule in rules}


def find_rule(name: str) -> Rule:
    if name in RULES:
        return RULES[name]
    nearest = get_close_matches(str(name), RULES, n=1)
    hint = f"Did you mean {nearest[0]!r}?" if nearest else "`ckpt-callbacks rules` lists them."
    raise ValueError(f"There is no rule called {name!r}. {hint}")


def checked_severity(value: Any) -> dict[str, Override]:
    """Validate the ``severity`` option."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(
            f'severity must map rules to levels, like {{"no-gradient": "error"}}, not {value!r}'
        )
    # YAML reads an unquoted `off` as False.
    levels = {name: "off" if level is False else level for name, level in value.items()}
    checked: dict[str, Any] = {}
    for name, level in levels.items():
        try:
            find_rule(name)
        except ValueError as error:
            raise ValueError(f"severity: {error}") from None
        if level not in get_args(Override):
            choices = ", ".join(map(repr, get_args(Override)))
            raise ValueError(f"severity[{name!r}] must be one of {choices}, not {level!r}")
        checked[name] = level
    return checked
