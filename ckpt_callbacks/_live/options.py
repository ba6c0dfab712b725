"""The options that every adapter takes, and their validation."""

from __future__ import annotations

import difflib
import functools
import math
import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, ParamSpec, TypedDict, get_args

from ckpt_callbacks._checkpoints.paths import as_text
from ckpt_callbacks._core.categories import Categories
from ckpt_callbacks._core.finding import FailOn, Override
from ckpt_callbacks._core.patterns import PatternList, Patterns
from ckpt_callbacks._rules.catalog import checked_severity

Source = Literal["memory", "checkpoints"]
Folder = str | os.PathLike[str]

_Arguments = ParamSpec("_Arguments")
_SIZE = re.compile(r"(\d+\.?\d*|\.\d+) *(?:([kmgt])(i?))?b?")


class OptionArguments(TypedDict, total=False):
    """The keyword arguments of ``Configured``, for adapters that take others first."""

    every_n_steps: int
    fail_on: FailOn
    expect_update: PatternList | None
    expect_frozen: PatternList | None
    ignore: PatternList | None
    categories: str | Mapping[str, PatternList] | None
    severity: Mapping[str, Override] | None
    patience_steps: int
    threshold: float
    source: Source
    checkpoint_dir: Folder | None
    memory_budget: int | str | None
    log_dir: Folder | None
    device_check: bool


@dataclass(frozen=True, kw_only=True)
class MonitorOptions:
    every_n_steps: int
    fail_on: FailOn
    expect_update: Patterns
    expect_frozen: Patterns
    ignore: Patterns
    categories: Categories
    severity: Mapping[str, Override]
    patience_steps: int
    threshold: float
    source: Source
    checkpoint_dir: str | None
    memory_budget: float
    log_dir: str | None
    device_check: bool


def _explain_misuse(init: Callable[_Arguments, None]) -> Callable[_Arguments, None]:
    """A wrapper, so that LightningCLI and editors still see the plain signature."""

    @functools.wraps(init)
    def checked(*args: _Arguments.args, **kwargs: _Arguments.kwargs) -> None:
        if len(args) > 1 or {"accelerator", "model", "optimizer"} & kwargs.keys():
            raise TypeError(
                "This ParamUpdateMonitor is a Trainer's callback, and takes only keyword options. "
                "For a loop of your own, use one of:\n"
                "    from ckpt_callbacks.torch import ParamUpdateMonitor\n"
                "    from ckpt_callbacks.accelerate import ParamUpdateMonitor"
            )
        known = list(OptionArguments.__annotations__)
        for name in (name for name in kwargs if name not in known):
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"Did you mean {close[0]}?" if close else f"It has: {', '.join(known)}."
            raise TypeError(f"ParamUpdateMonitor has no option {name!r}. {hint}")
        init(*args, **kwargs)

    return checked


class Configured:
    """Takes the options and checks them at once, before any training time is spent."""

    @_explain_misuse
    def __init__(
        self,
        *,
        every_n_steps: int = 50,
        fail_on: FailOn = "error",
        expect_update: PatternList | None = None,
        expect_frozen: PatternList | None = None,
        ignore: PatternList | None = None,
        categories: str | Mapping[str, PatternList] | None = None,
        severity: Mapping[str, Override | Literal[False]] | None = None,
        patience_steps: int = 20,
        threshold: float = 0.0,
        source: Source = "memory",
        checkpoint_dir: Folder | None = None,
        memory_budget: int | str | None = "1GiB",
        log_dir: Folder | None = None,
        device_check: bool = True,
    ) -> None:
        """Watch which parameters learn.

        Args:
            every_n_steps: Steps between logged checks.
            fail_on: The lowest level of finding that raises ``ParamUpdateError``.
            expect_update: Patterns under each of which something must learn.
            expect_frozen: Patterns that must not change.
            ignore: Patterns left out altogether.
            categories: A preset's name, or an ordered mapping of category to patterns.
            severity: Levels by rule, such as ``{"precision-loss": "off"}``.
            patience_steps: How many of its optimizer's steps a tensor may stay idle.
            threshold: In the figures, a value has changed when it moved by more than this.
            source: Diff snapshots in memory, or the checkpoints that the run saves.
            checkpoint_dir: Where saved checkpoints appear; by default, the framework's folder.
            memory_budget: Most memory per process for snapshots; ``None`` for no limit.
            log_dir: Where TensorBoard events go.
            device_check: Whether to run the device and BF16 check at start.
        """
        if not isinstance(device_check, bool):
            raise TypeError(f"device_check must be True or False, not {device_check!r}")
        self._options = MonitorOptions(
            every_n_steps=_count("every_n_steps", every_n_steps),
            fail_on=_choice("fail_on", fail_on, FailOn),
            expect_update=Patterns(expect_update, "expect_update"),
            expect_frozen=Patterns(expect_frozen, "expect_frozen"),
            ignore=Patterns(ignore, "ignore"),
            categories=Categories(categories),
            severity=checked_severity(severity),
            patience_steps=_count("patience_steps", patience_steps),
            threshold=_amount("threshold", threshold),
            source=_choice("source", source, Source),
            checkpoint_dir=_folder("checkpoint_dir", checkpoint_dir),
            memory_budget=_bytes(memory_budget),
            log_dir=_folder("log_dir", log_dir),
            device_check=device_check,
        )


def _count(option: str, value: Any) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{option} must be a whole number, not {value!r}")
    if int(value) < 1:
        raise ValueError(f"{option} must be at least 1, not {value}")
    return int(value)


def _amount(option: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{option} must be a number, not {value!r}")
    if not 0 <= float(value) < math.inf:
        raise ValueError(f"{option} must be finite and not negative, not {value}")
    return float(value)


def _choice(option: str, value: Any, choices: Any) -> Any:
    if value not in get_args(choices):
        listed = ", ".join(map(repr, get_args(choices)))
        raise ValueError(f"{option} must be one of {listed}, not {value!r}")
    return value


def _folder(option: str, value: Any) -> str | None:
    if value is None:
        return None
    if not isinstance(value, str | os.PathLike):
        raise TypeError(f"{option} must be a path, not {value!r}")
    path = as_text(value)
    if not path or os.path.isfile(path):  # noqa: PTH113
        raise ValueError(f"{option} must be a folder, and {path!r} is not one")
    return path


def _bytes(value: Any) -> float:
    if value is None:
        return math.inf
    if not isinstance(value, str):
        return _amount("memory_budget", value)
    if not (match := _SIZE.fullmatch(value.strip().lower())):
        raise ValueError(f'memory_budget must be a size like "512MiB" or "2GB", not {value!r}')
    number, prefix, binary = match.groups()
    return float(float(number) * (1024 if binary else 1000) ** " kmgt".index(prefix or " "))
