"""JSON that was stored, checked against the annotations of the dataclass that it came from."""

import sys
from collections.abc import Mapping
from dataclasses import MISSING, fields, is_dataclass
from functools import cache
from types import UnionType
from typing import Any, Literal, TypeVar, Union, cast, get_args, get_origin, get_type_hints

_Class = TypeVar("_Class")
_hints = cache(get_type_hints)


def parsed(data: object, kind: type[_Class]) -> _Class:
    """Raises ValueError, which names the key. Keys that the class lacks are passed over."""
    return cast("_Class", _parsed(data, kind, "the top level"))


def _parsed(value: Any, hint: Any, key: str) -> Any:
    if hint is Any or (hint in (str, bool) and isinstance(value, hint)):
        return value
    # Tools that rewrite JSON turn 2.0 into 2, and the reverse.
    is_number = type(value) in (int, float) and 0 <= value <= sys.maxsize
    if hint in (int, float) and is_number and hint(value) == value:
        return hint(value)
    origin, arguments = get_origin(hint), get_args(hint)
    if origin in (Union, UnionType):
        return None if value is None else _parsed(value, arguments[0], key)
    if origin in (list, tuple) and isinstance(value, list):
        return origin(_parsed(item, arguments[0], key) for item in value)
    if origin is dict and isinstance(value, Mapping):
        return {name: _parsed(item, arguments[1], key) for name, item in value.items()}
    if origin is Literal and value in arguments:
        return value
    if isinstance(hint, type) and is_dataclass(hint) and isinstance(value, Mapping):
        for spec in fields(hint):
            if spec.name not in value and spec.default is spec.default_factory is MISSING:
                raise ValueError(f"{key} has no {spec.name!r}")
        known = [spec.name for spec in fields(hint) if spec.name in value]
        return hint(**{n: _parsed(value[n], _hints(hint)[n], repr(n)) for n in known})
    raise ValueError(f"{key} cannot be {value!r:.40}")
