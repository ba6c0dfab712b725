"""The truth about a pair comes from tensors in memory, in float64, never from a file."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import save_file
from torch import Tensor

State = dict[str, Tensor]
Saver = Callable[[Any, Path], None]


@dataclass
class Case:
    """A pair that a comparer should accept, and what it should find."""

    name: str
    a: str  # POSIX path relative to the catalog, as a user would pass it
    b: str
    note: str
    common: int  # model tensors named on both sides, wrapper prefixes aside
    changed: int  # of those: any value or the shape differs; NaN equals NaN
    max_abs_delta: float  # over elements that are finite on both sides
    changed_names: list[str]  # names as in the unwrapped model
    only_a: list[str]
    only_b: list[str]
    shape_mismatch: list[str]  # counted in common and in changed
    nonfinite_b: list[str]  # common tensors that hold NaN or Inf in b


@dataclass
class Bad:
    """A pair that a comparer should refuse, and a phrase that the refusal must hold."""

    name: str
    a: str
    b: str
    culprit: str | None  # the path the message should name; None when it is the pairing
    cause: str


def widen(tensor: Tensor) -> np.ndarray[Any, Any]:
    return tensor.to(torch.complex128 if tensor.is_complex() else torch.float64).numpy()


@dataclass
class Catalog:
    """Collects the entries of cases.json. Paths are relative to the working directory."""

    cases: list[Case] = field(default_factory=list)
    bad: list[Bad] = field(default_factory=list)

    def add(self, paths: tuple[Path, Path], a: State, b: State, note: str) -> None:
        """Record a pair that is already on disk."""
        common = sorted(a.keys() & b.keys())
        changed, reshaped, nonfinite, largest = [], [], [], 0.0
        for key in common:
            x, y = widen(a[key]), widen(b[key])
            if not np.array_equal(x, y, equal_nan=True):
                changed.append(key)
            if not np.isfinite(y).all():
                nonfinite.append(key)
            if x.shape != y.shape:
                reshaped.append(key)
                continue
            finite = np.isfinite(x) & np.isfinite(y)
            largest = max(largest, float(np.abs(y[finite] - x[finite]).max(initial=0.0)))
        self.cases.append(
            Case(
                name=paths[0].parts[0],
                a=paths[0].as_posix(),
                b=paths[1].as_posix(),
                note=note,
                common=len(common),
                changed=len(changed),
                max_abs_delta=largest,
                changed_names=changed,
                only_a=sorted(a.keys() - b.keys()),
                only_b=sorted(b.keys() - a.keys()),
                shape_mismatch=reshaped,
                nonfinite_b=nonfinite,
            )
        )

    def write(
        self, name: str, suffix: str, a: State, b: State, note: str, save: Saver = torch.save
    ) -> None:
        """Save both sides the same way and record the pair."""
        paths = pair(name, suffix)
        save(a, paths[0])
        save(b, paths[1])
        self.add(paths, a, b, note)

    def write_both(self, name: str, a: State, b: State, note: str) -> None:
        """Write one case with torch.save and one with safetensors."""
        self.write(f"{name}_pt", ".pt", a, b, note)
        self.write(f"{name}_safetensors", ".safetensors", a, b, note, save_file)

    def refuse(self, paths: tuple[Path, Path], culprit: Path | None, cause: str) -> None:
        a, b = paths
        named = culprit.as_posix() if culprit else None
        self.bad.append(Bad(a.parts[0], a.as_posix(), b.as_posix(), named, cause))


def pair(name: str, suffix: str = "", suffix_b: str | None = None) -> tuple[Path, Path]:
    Path(name).mkdir()
    return Path(name, f"a{suffix}"), Path(name, f"b{suffix if suffix_b is None else suffix_b}")
