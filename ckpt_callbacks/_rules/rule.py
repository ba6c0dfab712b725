"""A rule."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from ckpt_callbacks._core.finding import Finding, Severity


@dataclass(frozen=True, kw_only=True)
class Rule:
    """A rule's public name and its explanation, for the ``rules`` command and docs/rules.md."""

    name: str
    summary: str
    level: str
    meaning: str
    example: str
    fix: str
    switch_off: str

    def finding(
        self,
        severity: Severity,
        names: Iterable[str],
        message: str,
        fix: str,
        step: int | None = None,
    ) -> Finding:
        return Finding(self.name, severity, list(names), step, message, fix)
