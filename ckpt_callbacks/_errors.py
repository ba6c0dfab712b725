"""The exceptions and the warning that users meet."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ckpt_callbacks._core.finding import Finding


class ParamUpdateError(RuntimeError):
    """Training was stopped. ``findings`` holds the findings at or above ``fail_on``."""

    __module__ = "ckpt_callbacks"

    def __init__(self, findings: Iterable[Finding] | str) -> None:
        # Launchers and DataLoader workers rebuild an exception from its text alone.
        self.findings = [] if isinstance(findings, str) else list(findings)
        super().__init__("\n\n".join(map(str, self.findings)) or findings)


class CheckpointError(Exception):
    """A checkpoint cannot be read or compared. The message names the file and the cause."""

    __module__ = "ckpt_callbacks"


class ParamUpdateWarning(UserWarning):
    """A finding below ``fail_on``, or a note that the monitor cannot do its whole job."""

    __module__ = "ckpt_callbacks"


def warn(text: str) -> None:
    # The caller's own line would vary with the framework, and would be echoed.
    warnings.warn_explicit(text, ParamUpdateWarning, "ckpt_callbacks", 0, "ckpt_callbacks")


def missing_extra(extra: str) -> ImportError:
    return ImportError(
        f"ckpt_callbacks.{extra} needs {extra}, which is not installed. "
        f'Install the extra: pip install "ckpt-callbacks[{extra}]"'
    )
