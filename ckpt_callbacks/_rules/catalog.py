"""Every rule by name."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches
from typing import Any

from ckpt_callbacks._core.arguments import checked_choice
from ckpt_callbacks._core.finding import Override
from ckpt_callbacks._rules import declarations, device, precision, runs, saves, weights
from ckpt_callbacks._rules.files import grown, inside, layout, redrawn, small, trend, unchanged
from ckpt_callbacks._rules.live import (
    coverage,
    freezing,
    gradients,
    instability,
    membership,
    parts,
    rates,
    replicas,
    state,
    stepping,
    structure,
    updates,
)
from ckpt_callbacks._rules.rule import Rule

# Each module with its section of the manual. Findings of one level come in this order.
_SUBJECTS = {
    weights: "Updates",
    replicas: "Updates",
    membership: "The optimizer",
    stepping: "The optimizer",
    state: "The optimizer",
    gradients: "Gradients",
    instability: "Gradients",
    parts: "Inside a tensor",
    inside: "Inside a tensor",
    redrawn: "Checkpoint files",
    grown: "Checkpoint files",
    unchanged: "Checkpoint files",
    precision: "Updates",
    small: "Checkpoint files",
    updates: "Updates",
    rates: "Updates",
    structure: "The model as built",
    freezing: "Freezing and declarations",
    declarations: "Freezing and declarations",
    coverage: "The monitor's reach",
    saves: "Saves",
    device: "The device",
    layout: "Checkpoint files",
    trend: "Checkpoint files",
    runs: "Two runs",
}
_TITLES = {
    value: title
    for module, title in _SUBJECTS.items()
    for value in vars(module).values()
    if isinstance(value, Rule)
}
RULES = {rule.name: rule for rule in _TITLES}
# In the order of each section's last module.
SECTIONS = {
    title: [rule for rule in _TITLES if _TITLES[rule] == title]
    for title in reversed(dict.fromkeys(reversed(_SUBJECTS.values())))
}


def require_rule(name: str, own: Collection[str] = (), option: str = "") -> None:
    if name not in RULES and name not in own:
        nearest = get_close_matches(str(name), [*RULES, *own], n=1)
        hint = f"Did you mean {nearest[0]!r}?" if nearest else "`ckpt-callbacks rules` lists them."
        raise ValueError(f"{option}There is no rule called {name!r}. {hint}")


def checked_severity(value: Any, own: Collection[str] = ()) -> dict[str, Override]:
    """Validate the ``severity`` option."""
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise TypeError(
            f'severity must map rules to levels, like {{"no-gradient": "error"}}, not {value!r}'
        )
    # YAML reads an unquoted `off` as False.
    levels = {name: "off" if level is False else level for name, level in value.items()}
    for name in levels:
        require_rule(name, own, "severity: ")
    return {name: checked_choice(f"severity[{name!r}]", levels[name], Override) for name in levels}
