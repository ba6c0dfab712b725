"""The plain data that stands for a pickle's objects."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name only."""

    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """What a call would have been given, and what would have been put into its result."""

    maker: Any
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


def attributes(value: Any) -> Mapping[Any, Any]:
    """What a pickled object would have had in its ``__dict__`` and its slots."""
    state = value.state if isinstance(value, Instance) else None
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        return ChainMap(state[1], state[0]) if isinstance(state[0], dict) else state[1]
    return state if isinstance(state, dict) else {}


def mapping(value: Any) -> dict[Any, Any]:
    """The items of a dict, or of a pickled subclass of one."""
    if isinstance(value, Instance):
        return value.items
    return value if isinstance(value, dict) else {}
