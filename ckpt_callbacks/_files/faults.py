"""Whatever goes wrong in a reader leaves it as a CheckpointError that names the file."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath

from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import hub

TRUNCATED = "the file is truncated or still being written"
_LONGEST_CAUSE = 600


class FormatError(Exception):
    """A cause, raised by code that does not know the file's name."""


class NotWeightsError(CheckpointError):
    """The path is sound but holds something else, so a scan of a run's folder passes over it."""


class DeletedError(CheckpointError):
    """A file has gone since its checkpoint was opened."""


def fault(path: str, cause: str, kind: type[CheckpointError] = CheckpointError) -> CheckpointError:
    if len(cause) > _LONGEST_CAUSE:
        cause = cause[:_LONGEST_CAUSE] + "..."
    return kind(printable(f"{path}: {cause}"), path=path)


def concerns(error: CheckpointError, checkpoint_path: str) -> bool:
    return PurePath(error.path).is_relative_to(checkpoint_path)


def some(names: Sequence[str], most: int = 6) -> str:
    shown = ", ".join(repr(name[:100]) for name in names[:most])
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


@contextmanager
def blaming(path: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except FormatError as error:
        raise fault(path, str(error)) from None
    except OSError as error:
        raise fault(path, describe(error)) from error
    except Exception as error:
        # Damage can put any value anywhere, and checking the type of each would bury the readers.
        raise fault(path, f"the file is damaged ({type(error).__name__}: {error})") from error


def describe(error: Exception) -> str:
    if cause := hub.cause_of(error):
        return cause
    if isinstance(error, FileNotFoundError):
        return "no such file or directory"
    if isinstance(error, OSError) and error.strerror:
        return error.strerror[0].lower() + error.strerror[1:]
    return f"{type(error).__name__}: {error}"
