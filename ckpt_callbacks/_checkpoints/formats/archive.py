"""The members of a zip file, each readable by range, whether stored or deflated."""

from __future__ import annotations

import struct
import threading
import zipfile
import zlib
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.files import Bytes, Window
from ckpt_callbacks._files.faults import TRUNCATED, FormatError

ZIP_MAGIC = b"PK\x03\x04"
_LOCAL_HEADER = struct.Struct("<4s22xHH")
_PIECE_BYTES = 2**18
_BOOKMARKS = 64  # Each holds about 40 KB of zlib state and a piece of input.


def zip_members(file: Bytes) -> dict[str, Bytes]:
    try:
        with zipfile.ZipFile(_DirectoryReader(file)) as archive:
            return {info.filename: _Member(file, info) for info in archive.infolist()}
    except zipfile.BadZipFile:
        raise FormatError(f"{TRUNCATED}: its zip directory is missing or damaged") from None


class _DirectoryReader:
    """zipfile reads the directory in one piece, of whatever size the file declares."""

    def __init__(self, file: Bytes) -> None:
        self._stream = file.stream()
        self.seek, self.tell = self._stream.seek, self._stream.tell

    def read(self, count: int = -1) -> bytes:
        limits.check("the size of the zip directory in bytes", count, limits.MAX_HEADER_BYTES)
        return self._stream.read(count)


class _Member(Bytes):
    def __init__(self, file: Bytes, info: zipfile.ZipInfo) -> None:
        if info.flag_bits & 1:
            raise FormatError("the zip file is encrypted")
        if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise FormatError("the zip file uses a compression other than deflate; repack it")
        file.require(info.header_offset, info.compress_size)
        self.path, self.size = file.path, info.file_size
        self._file, self._header, self._stored_size = file, info.header_offset, info.compress_size
        self._deflated = info.compress_type == zipfile.ZIP_DEFLATED
        if not self._deflated:
            self.cheap_gap = file.cheap_gap

    @cached_property
    def _stored(self) -> Bytes:
        """Found on first use: most members of a training checkpoint are never read."""
        header = self._file.read(self._header, _LOCAL_HEADER.size)
        magic, name_length, extra_length = _LOCAL_HEADER.unpack(header)
        if magic != ZIP_MAGIC:
            raise FormatError("the file is damaged: a zip member is not where it should be")
        start = self._header + _LOCAL_HEADER.size + name_length + extra_length
        return Window(self._file, start, self._stored_size)

    def read_into(self, offset: int, target: memoryview) -> None:
        self.require(offset, len(target))
        if self._deflated:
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
        piece: bytes = cursor.zlib_state.decompress(self._stored.read(cursor.consumed, count), most)
        used = count - len(cursor.zlib_state.unconsumed_tail)
        if not piece and (cursor.zlib_state.eof or not used):
            raise FormatError("the file is damaged: a compressed member ends early")
        cursor.consumed += used
        cursor.position += len(piece)
        if cursor.position >= self._bookmarks[-1].position + self._spacing:
            self._bookmarks.append(cursor.copy())
        return piece


# Only the members being read keep their bookmarks.
_inflater = lru_cache(maxsize=6)(_Inflater)
