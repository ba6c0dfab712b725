"""Bytes by range. Never mmap: a mapped file that is truncated kills the process."""

import io
import os
import sys
from abc import ABC, abstractmethod
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.json_text import parse_json
from ckpt_callbacks._checkpoints.links import Link
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import TRUNCATED, DeletedError, FormatError, blaming, fault
from ckpt_callbacks._files.read_ahead import Blocks, Ranges

LFS_POINTER = b"version https://git-lfs"
LFS_CAUSE = "this is a Git LFS pointer, not the file itself; run `git lfs pull`"
_CHANGED = "the file changed while it was being read"
_DELETED = "it was deleted before it could be compared"
_STREAM_BYTES = 2**16
_TAIL_BYTES = 2**12


class Bytes(ABC):
    """A file, or a part of one. Reads are thread-safe."""

    path: str
    size: int
    budget: limits.Budget
    # Reading through a gap of this many bytes costs about as much as one more read.
    cheap_gap = sys.maxsize
    is_deflated = False

    @abstractmethod
    def read_into(self, offset: int, target: memoryview) -> None:
        """Fill all of ``target``, or raise."""

    def read(self, offset: int, count: int) -> bytes:
        self.require(offset, count)
        buffer = bytearray(count)
        self.read_into(offset, memoryview(buffer))
        return bytes(buffer)

    def require(self, offset: int, count: int) -> None:
        if offset < 0 or count < 0 or offset + count > self.size:
            raise fault(self.path, TRUNCATED)

    def stream(self) -> io.BufferedReader:
        return io.BufferedReader(_Stream(self), max(1, min(self.size, _STREAM_BYTES)))


class Window(Bytes):
    def __init__(self, whole: Bytes, offset: int, size: int) -> None:
        whole.require(offset, size)
        self.path, self.size, self.cheap_gap = whole.path, size, whole.cheap_gap
        self._whole, self._offset, self.budget = whole, offset, whole.budget

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        self._whole.read_into(self._offset + offset, target)


class File(Bytes):
    closed = False

    @abstractmethod
    def verify_unchanged(self) -> None: ...

    def close(self) -> None:
        self.closed = True


class LocalFile(File):
    """Open only during a read. On NFS and Windows, an open file makes its owner's delete fail."""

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
        with self._open() as handle:
            handle.seek(offset)
            while target and (count := handle.readinto(target)):
                target = target[count:]
            self._verify(os.fstat(handle.fileno()))
        if target:
            raise fault(self.path, TRUNCATED)

    def verify_unchanged(self) -> None:
        with self._open() as handle:
            self._verify(os.fstat(handle.fileno()))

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

    def _verify(self, status: os.stat_result) -> None:
        if status.st_size < self.size:
            raise fault(self.path, f"{_CHANGED}: it was truncated")
        if (
            status.st_size != self.size
            or (status.st_ino, status.st_mtime_ns) != self._entry.version
        ):
            raise fault(self.path, _CHANGED)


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


class _Stream(io.RawIOBase):
    """The file interface that a buffered reader expects."""

    def __init__(self, source: Bytes) -> None:
        self._source, self._position = source, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        if position < 0:
            raise OSError("seek before the start of the file")
        self._position = position
        return position

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer)[: max(0, self._source.size - self._position)]
        if target:
            self._source.read_into(self._position, target)
        self._position += len(target)
        return len(target)
