"""Bytes that are read by range: a file, or a part of one."""

import io
import os
import sys
from abc import ABC, abstractmethod
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._files.faults import TRUNCATED, fault

_STREAM_BYTES = 2**16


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
