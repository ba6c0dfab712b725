"""Checks on the values of options. Each returns the value, or names the option in its error."""

import inspect
import math
from contextlib import suppress
from numbers import Integral, Real
from typing import Any, get_args


def checked_count(option: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{option} must be at least 1, not {value}")
    return int(value)


def checked_amount(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{option} must be finite and at least 0, not {value}")
    return float(value)


def checked_choice(option: str, value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        listed = ", ".join(map(repr, get_args(choices)))
        raise ValueError(f"{option} must be one of {listed}, not {value!r}")
    return value


def checked_function(option: str, value: Any) -> Any:
    """Its first call comes many steps into the run, which is late to hear of a slip."""
    try:
        if inspect.iscoroutinefunction(value) or inspect.isasyncgenfunction(value):
            raise TypeError("it is async")
        with suppress(ValueError):  # not every built-in has a signature
            inspect.signature(value, follow_wrapped=False).bind(None)
    except TypeError as error:
        raise TypeError(f"{option} must be a plain function of one check: {error}") from None
    return value
