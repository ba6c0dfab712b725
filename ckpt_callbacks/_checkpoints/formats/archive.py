"""The members of a zip file, each readable by range, whether stored or deflated.

``zipfile`` takes seconds and gigabytes to list a directory of millions, and cannot be stopped.
"""

from __future__ import annotations

import struct
import threading
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.ranges import Bytes, Window
from ckpt_callbacks._files.faults import TRUNCATED, FormatError

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_END = struct.Struct("<12xII2x")  # Each end record gives the directory's size and position.
_END_64 = struct.Struct("<4s36xQQ4s16x")  # With the locator that follows it.
_ENTRY = struct.Struct("<4s4xHH8xIIHHH8xI")
_LONGEST_COMMENT = 2**16
_IN_ZIP64 = 2**32 - 1
_WORK_PER_ENTRY = 8
_NO_DIRECTORY = f"{TRUNCATED}: its zip directory is missing or damaged"
_PIECE_BYTES = 2**18
_BOOKMARKS = 64  # Each holds about 40 KB of zlib state and a piece of input.


class Archive(Mapping[str, Bytes]):
    """The members by name."""

    def __init__(self, file: Bytes) -> None:
        self.file = file
        self._entries: dict[str, bytes] = {}
        try:
            self._list(*_directory_place(file))
        except struct.error:
            raise FormatError(_NO_DIRECTORY) from None

    def __getitem__(self, name: str) -> _Member:
        return _Member(self.file, self._entries[name])

    def __contains__(self, name: object) -> bool:
        return name in self._entries

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def _list(self, size: int, start: int) -> None:
        stream = Window(self.file, start, size).stream()
        while entry := stream.read(_ENTRY.size):
            magic, _, _, _, _, name, extra, comment, _ = _ENTRY.unpack(entry)
            if magic != b"PK\x01\x02":
                raise FormatError(_NO_DIRECTORY)
            rest = stream.read(name + extra + comment)
            self.file.budget.spend(_WORK_PER_ENTRY + len(rest) // 16)
            self._entries[rest[:name].decode(errors="replace")] = entry + rest[name : name + extra]


def first_name(file: Bytes) -> str:
    """The name of the first member, which is there before the directory has been written."""
    _, length, _ = _LOCAL_HEADER.unpack(file.read(0, _LOCAL_HEADER.size))
    return file.read(_LOCAL_HEADER.size, length).decode(errors="replace")


def _directory_place(file: Bytes) -> tuple[int, int]:
    for comment in (0, _LONGEST_COMMENT):
        length = min(file.size, _END_64.size + _END.size + comment)
        tail = file.read(file.size - length, length)
        at = tail.rfind(b"PK\x05\x06", 0, max(0, length - _END.size + 4))
        if at >= _END_64.size or (at >= 0 and length == file.size):
            break
    else:
        raise FormatError(_NO_DIRECTORY)
    size, start = _END.unpack_from(tail, at)
    if at >= _END_64.size:
        magic, *place, locator = _END_64.unpack_from(tail, at - _END_64.size)
        if (magic, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            (size, start), at = place, at - _END_64.size
    # A zip that is cut short may end in the directory of a zip inside it.
    if start + size != file.size - len(tail) + at:
        raise FormatError(_NO_DIRECTORY)
    return size, start


def _widened(numbers: tuple[int, int, int], extra: bytes) -> Iterator[int]:
    """Numbers that do not fit in four bytes are in the zip64 field, in this order."""
    at = 0
    while extra[at : at + 2] not in (b"\x01\x00", b""):
        at += 4 + int.from_bytes(extra[at + 2 : at + 4], "little")
    for number in numbers:
        if number == _IN_ZIP64 and at < len(extra):
            number, at = int.from_bytes(extra[at + 4 : at + 12], "little"), at + 8
        yield number


class _Member(Bytes):
    def __init__(self, file: Bytes, entry: bytes) -> None:
        _, flags, method, stored_size, size, _, _, _, header = _ENTRY.unpack_from(entry)
        if flags & 1:
            raise FormatError("the zip file is encrypted")
        if method not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError("the zip file uses a compression other than deflate; repack it")
        if _IN_ZIP64 in (numbers := (size, stored_size, header)):
            file.budget.spend(len(entry) // 4)
            size, stored_size, header = _widened(numbers, entry[_ENTRY.size :])
        self.size, self.stored_size, self._header = size, stored_size, header
        file.require(self._header, self.stored_size)
        self._file, self.path, self.budget = file, file.path, file.budget
        self.is_deflated = method == zipfile.ZIP_DEFLATED
        if size > stored_size * (limits.MAX_EXPANSION if self.is_deflated else 1):
            raise FormatError("the file is damaged: a zip member declares more than it can hold")
        if not self.is_deflated:
            self.cheap_gap = file.cheap_gap

    @cached_property
    def _stored(self) -> Bytes:
        """Found on first use: most members of a training checkpoint are never read."""
        header = self._file.read(self._header, _LOCAL_HEADER.size)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != ZIP_MAGIC:
            raise FormatError("the file is damaged: a zip member is not where it should be")
        start = self._header + _LOCAL_HEADER.size + name_length + extra_length
        return Window(self._file, start, self.stored_size)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        if self.is_deflated:
            _inflater(self._stored, self.size).read_into(offset, target)
        else:
            self._stored.read_into(offset, target)


@dataclass
class _Cursor:
    zlib_state: Any
    consumed: int = 0
    position: int = 0

    def copy(self) -> _Cursor:
        return replace(self, zlib_state=self.zlib_state.copy())


class _Inflater:
    """Deflate only runs forwards, so bookmarks let a read start near its offset."""

    def __init__(self, stored: Bytes, size: int) -> None:
        self._stored = stored
        self._spacing = max(_PIECE_BYTES, size // _BOOKMARKS)
        self._cursor = _Cursor(zlib.decompressobj(-zlib.MAX_WBITS))
        self._bookmarks = [self._cursor.copy()]
        self._lock = threading.Lock()

    def read_into(self, offset: int, target: memoryview) -> None:
        with self._lock:
            nearest = next(mark for mark in reversed(self._bookmarks) if mark.position <= offset)
            if not nearest.position <= self._cursor.position <= offset:
                self._cursor = nearest.copy()
            while self._cursor.position < offset:
                self._advance(offset - self._cursor.position)
            while target:
                piece = self._advance(len(target))
                target[: len(piece)] = piece
                target = target[len(piece) :]

    def _advance(self, most: int) -> bytes:
        cursor, most = self._cursor, min(most, _PIECE_BYTES)
        count = min(_PIECE_BYTES // 4, self._stored.size - cursor.consumed)
        data = self._stored.read(cursor.consumed, count)
        try:
            piece: bytes = cursor.zlib_state.decompress(data, most)
        except zlib.error:
            raise FormatError("the file is damaged: a member cannot be inflated") from None
        used = count - len(cursor.zlib_state.unconsumed_tail)
        if not piece and (cursor.zlib_state.eof or not used):
            raise FormatError("the file is damaged: a compressed member ends early")
        if used > 2 * len(piece) + 1024:  # Empty blocks take time, and give nothing.
            self._stored.budget.spend(used // 4)
        cursor.consumed += used
        cursor.position += len(piece)
        if cursor.position >= self._bookmarks[-1].position + self._spacing:
            self._bookmarks.append(cursor.copy())
        return piece


# Only the members being read keep their bookmarks.
_inflater = lru_cache(maxsize=6)(_Inflater)
