"""The exceptions and the warning that users meet."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.text import printable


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

    def __init__(self, *args: object, path: str = "") -> None:
        super().__init__(*args)
        self.path = path  # the file at fault, where it is just one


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


def _monitor_warning(text: str) -> None:
    warn(f"ParamUpdateMonitor {text}")


class Failsafe:
    """Around an output. One that fails loses its own content and nothing else."""

    def __init__(self, name: str, warn: Callable[[str], None] = _monitor_warning) -> None:
        self._name, self._warn = name, warn
        self._has_warned = False

    @contextmanager
    def writing(self) -> Iterator[None]:
        """A failure is reported once. The next write is tried, since a full disk may clear."""
        try:
            yield
        except ParamUpdateWarning:  # one of ours, which the user has made an error
            raise
        except Exception as error:
            self._report(f"cannot write to {self._name}", error)

    def _report(self, what: str, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            self._warn(printable(f"{what}; the checks go on. {type(error).__name__}: {error}"))
