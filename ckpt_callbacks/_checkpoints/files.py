"""Local and remote files. Never mmap: a mapped file that is truncated kills the process."""

import io
import os
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.json_text import parse_json
from ckpt_callbacks._checkpoints.links import Link
from ckpt_callbacks._checkpoints.ranges import Bytes
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import TRUNCATED, DeletedError, FormatError, blaming, fault
from ckpt_callbacks._files.read_ahead import Blocks, Ranges

LFS_POINTER = b"version https://git-lfs"
LFS_CAUSE = "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
_CHANGED = "the file changed while it was being read"
_DELETED = "it was deleted before it could be compared"
_MOST_HELD = 8  # for each thread
_TAIL_BYTES = 2**12


class File(Bytes):
    closed = False

    @abstractmethod
    def verify_unchanged(self) -> None: ...

    def close(self) -> None:
        self.closed = True


class LocalFile(File):
    """Open only while it is read: on NFS and Windows, an open file cannot be deleted."""

    cheap_gap = 2**14

    def __init__(self, path: str) -> None:
        self.path = path
        self._absolute = Path(path).absolute()
        if self._absolute.exists() and not self._absolute.is_file():
            raise FormatError("not a regular file")  # Opening a pipe would block.
        self._link: Link | None = None
        with suppress(OSError):  # Without a link it can still be read for as long as it is there.
            self._link = Link(self._absolute)
        with io.FileIO(self._source) as handle:
            self._entry = paths.local_entry(path, os.fstat(handle.fileno()))
        self.size = self._entry.size

    def read_into(self, offset: int, target: memoryview) -> None:
        if self.closed:
            raise fault(self.path, "the checkpoint has been closed")
        if (held := _held.get()) is None:
            with reading_together():
                return self.read_into(offset, target)
        if (handle := held.get(self)) is None:
            if len(held) == _MOST_HELD:
                _release(held)
            handle = held[self] = self._open()
        handle.seek(offset)
        while target and (count := handle.readinto(target)):
            target = target[count:]
        if target:
            self.verify(handle)
            raise fault(self.path, TRUNCATED)
        return None

    def verify_unchanged(self) -> None:
        with self._open() as handle:
            self.verify(handle)

    def close(self) -> None:
        super().close()
        self._link = None

    @property
    def _source(self) -> Path:
        return self._link.path if self._link else self._absolute

    def _open(self) -> io.FileIO:
        try:
            return io.FileIO(self._source)
        except FileNotFoundError:
            raise fault(self.path, _DELETED, DeletedError) from None

    def verify(self, handle: io.FileIO) -> None:
        status = os.fstat(handle.fileno())
        if status.st_size < self.size:
            raise fault(self.path, f"{_CHANGED}: it was truncated")
        if (
            status.st_size != self.size
            or (status.st_ino, status.st_mtime_ns) != self._entry.version
        ):
            raise fault(self.path, _CHANGED)


_held: ContextVar[dict[LocalFile, io.FileIO] | None] = ContextVar("held", default=None)


@contextmanager
def reading_together() -> Iterator[None]:
    """This thread's reads share their open files, which are verified and closed at the end."""
    held: dict[LocalFile, io.FileIO] = {}
    token = _held.set(held)
    try:
        yield
    finally:
        _held.reset(token)
        _release(held)


def _release(held: dict[LocalFile, io.FileIO]) -> None:
    with ExitStack() as stack:
        handles = {file: stack.enter_context(handle) for file, handle in held.items()}
        held.clear()
        for file, handle in handles.items():
            with blaming(file.path):
                file.verify(handle)


class RemoteFile(File):
    def __init__(self, url: str, blocks: Blocks) -> None:
        self._entry = paths.look_up(url)
        self.path, self.size = url, self._entry.size
        self._ranges = Ranges(self._fetch, self.size, blocks)

    def read_into(self, offset: int, target: memoryview) -> None:
        if self.closed:
            raise fault(self.path, "the checkpoint has been closed")
        self.require(offset, len(target))
        self._ranges.read_into(offset, target)

    def verify_unchanged(self) -> None:
        if paths.look_up(self.path) != self._entry:
            raise fault(self.path, _CHANGED)

    def close(self) -> None:
        super().close()
        self._ranges.release()

    def _fetch(self, start: int, stop: int) -> bytes:
        data = paths.read_range(self.path, start, stop)
        if len(data) != stop - start:
            self.verify_unchanged()
            raise fault(self.path, "the server does not answer range requests; download the file")
        return data


def open_file(path: str) -> File:
    """A file by itself. The caller closes it."""
    return OpenFiles().open(path)


class OpenFiles:
    """The files of one checkpoint: each opened once, all verified and closed together."""

    def __init__(self) -> None:
        self._files: dict[str, File] = {}
        self._blocks = Blocks()
        self.budget = limits.Budget()

    def open(self, path: str) -> File:
        if path not in self._files:
            with blaming(path):
                file = RemoteFile(path, self._blocks) if paths.is_remote(path) else LocalFile(path)
            self._files[path], file.budget = file, self.budget
            self.budget.add_file(path, file.size)
        return self._files[path]

    @property
    def size(self) -> int:
        return sum(file.size for file in self._files.values())

    def verify_unchanged(self) -> None:
        for file in self._files.values():
            with blaming(file.path):
                file.verify_unchanged()

    def any_ends_in_zeros(self) -> bool:
        large = (file for file in self._files.values() if file.size > _TAIL_BYTES)
        return any(not any(file.read(file.size - _TAIL_BYTES, _TAIL_BYTES)) for file in large)

    def close(self) -> None:
        for file in self._files.values():
            file.close()


def read_whole(file: Bytes) -> bytes:
    """A small text file."""
    limits.check("its size in bytes", file.size, limits.MAX_HEADER_BYTES)
    data = file.read(0, file.size)
    if data.startswith(LFS_POINTER):
        raise FormatError(LFS_CAUSE)
    return data


def read_json(path: str, what: str) -> dict[str, Any]:
    """The object in a small JSON file. ``what`` names it in a ``CheckpointError``."""
    with closing(open_file(path)) as file, blaming(path):
        return parse_json(read_whole(file), what, file.budget)
