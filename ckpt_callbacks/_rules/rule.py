"""What a rule is, and what its functions yield."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, TypeVar

from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._rules.causes import Cause
from ckpt_callbacks._rules.evidence import RunEvidence

_Evidence = TypeVar("_Evidence")

# When a claim is news. "tensor": for the tensors that have not been reported, and it is narrowed
# to those. "group": as a whole, if any of them has not been. "run": if the rule has not spoken.
Once = Literal["tensor", "group", "run"]


class Claim(NamedTuple):
    """What the evidence supports. The engine decides whether it becomes a finding."""

    level: Severity
    names: list[str]
    explain: Callable[[list[str]], tuple[str, str]]  # the message and the fix, for these names
    once: Once


Claims = Iterator[Claim]
Judge = Callable[[_Evidence], Claims]
Timer = Callable[[RunEvidence], Iterable[int]]


def claim(
    level: Severity, names: Iterable[str], message: str, fix: str, once: Once = "group"
) -> Claim:
    return Claim(level, list(names), lambda _: (message, fix), once)


@dataclass(frozen=True, kw_only=True, eq=False)
class Rule:
    """One kind of fault: its explanation, the functions that find it, and how it is treated."""

    name: str
    summary: str
    level: str
    meaning: str
    example: str
    fix: str
    switch_off: str
    # What it says of the tensors that it names, which is how a page draws them.
    shows: Literal["not learning", "wrong change", "other"] = "not learning"
    # Rules with one cause report a tensor once between them. Until then its gradient is followed.
    cause: Cause | None = None
    outranks: bool = False  # as an error, it stands in for milder findings on the same tensors
    per_process: bool = False  # after a resume it is found afresh
    urgent: bool = False  # its timers earn extra checks however old the run is
    functions: list[tuple[type, Judge[Any]]] = field(default_factory=list)
    timers: list[Timer] = field(default_factory=list)

    def judges(self, evidence: type[_Evidence]) -> Callable[[Judge[_Evidence]], Judge[_Evidence]]:
        """Decorates a function from this kind of evidence to claims."""

        def register(function: Judge[_Evidence]) -> Judge[_Evidence]:
            self.functions.append((evidence, function))
            return function

        return register

    def due(self, timer: Timer) -> Timer:
        """Decorates a function that says in how many steps a check could settle something."""
        self.timers.append(timer)
        return timer
