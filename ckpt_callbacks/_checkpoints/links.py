"""Hard links in the temporary folder, by which a file outlives its name without being open.

They are never put beside the file: trainers rotate whatever they find in their own folders.
"""

import os
import shutil
import tempfile
import weakref
from contextlib import suppress
from functools import cache
from itertools import chain
from pathlib import Path

_PREFIX = "ckpt-callbacks-link"
ADVICE = (
    "Keep one more checkpoint, or set TMPDIR to a folder on the checkpoints' file system, where a "
    "hard link can then keep it."
)


class Link:
    """Lasts as long as this object. Raises ``OSError`` across file systems."""

    def __init__(self, file: Path) -> None:
        _remove_orphans(Path(tempfile.gettempdir()))
        # A private folder, since the file's own permissions may rely on those of its folder.
        folder = tempfile.mkdtemp(prefix=f"{_PREFIX}-{os.getpid()}-")
        weakref.finalize(self, _remove, folder, os.getpid())
        self.path = Path(folder, "link")
        os.link(file.resolve(), self.path)


def can_link(path: str | os.PathLike[str]) -> bool:
    """Whether a checkpoint can be kept. Only an attempt tells, since mounts can share a device."""
    with suppress(OSError, StopIteration):
        Link(next(filter(Path.is_file, chain([Path(path)], Path(path).rglob("*")))))
        return True
    return False


def _remove(folder: str, owner: int) -> None:
    if os.getpid() == owner:  # and not a DataLoader's forked worker
        shutil.rmtree(folder, ignore_errors=True)


@cache
def _remove_orphans(parent: Path) -> None:
    """The links of a process that was killed would keep their disk space."""
    # On Windows, signal 0 is Ctrl-C.
    for folder in parent.glob(f"{_PREFIX}-*-*") if os.name == "posix" else ():
        with suppress(OSError, ValueError, OverflowError):
            try:
                os.kill(int(folder.name.split("-")[-2]), 0)
            except ProcessLookupError:
                shutil.rmtree(folder)
