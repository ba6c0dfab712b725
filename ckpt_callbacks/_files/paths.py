"""Local paths and fsspec URLs, behind the same few functions."""

import os
import re
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Any
from urllib.parse import unquote

from ckpt_callbacks._files import hub
from ckpt_callbacks._files.faults import describe, fault

_URL = re.compile(r"([a-z][a-z0-9+.-]+)(::.*)?://", re.IGNORECASE)
_REMOTE_TIMES = ("LastModified", "last_modified", "mtime", "updated", "created")
_REMOTE_VERSIONS = ("ETag", "etag", "generation", "blob_id", "ino")


@dataclass(frozen=True)
class Entry:
    """A file or folder at one moment. Two entries of a file differ once it has been rewritten."""

    path: str
    is_folder: bool
    size: int
    modified: float
    version: object

    @property
    def name(self) -> str:
        return segments(self.path)[-1]


def as_text(path: str | os.PathLike[str]) -> str:
    # The fspath of a remote pathlib look-alike drops its protocol, or downloads the file.
    text = str(path) if is_remote(str(path)) else os.fsdecode(path)
    if text.startswith("file://"):
        # Path.as_uri() escapes spaces and the like, and fsspec does not.
        text = text.removeprefix("file://")
        return text if os.path.exists(text) else unquote(text)  # noqa: PTH110
    return os.path.expanduser(text) if text.startswith("~") else text  # noqa: PTH111


def is_remote(path: str) -> bool:
    return _URL.match(path) is not None


def segments(path: str) -> list[str]:
    return path.replace(os.sep, "/").rstrip("/").split("/")


def join(folder: str, name: str) -> str:
    return f"{folder.rstrip('/')}/{name}" if is_remote(folder) else str(Path(folder, name))


def parent(path: str) -> str:
    return path.rstrip("/").rpartition("/")[0] if is_remote(path) else str(Path(path).parent)


@contextmanager
def remote(url: str) -> Iterator[tuple[Any, str]]:
    """The URL's filesystem and its path there. Every backend has exceptions of its own."""
    from fsspec.core import url_to_fs

    try:
        yield url_to_fs(url)
    except ImportError as error:
        protocol = url.partition(":")[0]
        remedy = "Run `pip install huggingface_hub`." if protocol == "hf" else error
        raise fault(url, f"the fsspec backend for {protocol}:// is missing. {remedy}") from error
    except FileNotFoundError:
        raise
    except Exception as error:
        cause = hub.cause_of(error) or f"cannot be reached ({describe(error)})"
        raise fault(url, cause) from error


def look_up(path: str) -> Entry:
    if cause := hub.misspelling(path):
        raise fault(path, cause)
    if not is_remote(path):
        return local_entry(path, os.stat(path))  # noqa: PTH116 (Path("") would mean ".")
    with remote(path) as (filesystem, inner):
        filesystem.invalidate_cache()
        return _remote_entry(path, filesystem.info(inner))


def listing(folder: str) -> dict[str, Entry]:
    """A folder's files and folders by name, sorted. What vanishes meanwhile is left out."""
    entries = []
    if is_remote(folder):
        with remote(folder) as (filesystem, inner):
            filesystem.invalidate_cache()
            for info in filesystem.ls(inner, detail=True):
                if info["name"].strip("/") != inner.strip("/"):
                    entries.append(_remote_entry(join(folder, segments(info["name"])[-1]), info))
    else:
        for child in Path(folder).iterdir():
            with suppress(OSError):
                status = child.stat()
                if stat.S_ISDIR(status.st_mode) or stat.S_ISREG(status.st_mode):
                    entries.append(local_entry(str(child), status))
    return {entry.name: entry for entry in sorted(entries, key=lambda entry: entry.path)}


def absolute(path: str) -> str:
    return path if is_remote(path) else os.path.abspath(path)  # noqa: PTH100


def server_of(path: str) -> str:
    """``s3://bucket``, with any user and password. Nothing for a local path."""
    return "/".join(segments(path)[:3]) if is_remote(path) else ""


def without_password(path: str) -> str:
    return re.sub(r"://[^/]*@", "://", path) if is_remote(path) else path


def is_same(path: str, other: str) -> bool:
    if is_remote(path) or is_remote(other):
        return path.rstrip("/") == other.rstrip("/")
    return os.path.realpath(path) == os.path.realpath(other)


def read_bytes(path: str) -> bytes:
    if not is_remote(path):
        return Path(path).read_bytes()
    with remote(path) as (filesystem, inner):
        return bytes(filesystem.cat_file(inner))


def read_range(url: str, start: int, stop: int) -> bytes:
    """Fetches these bytes and no others."""
    from fsspec.spec import AbstractBufferedFile, AbstractFileSystem

    with remote(url) as (filesystem, inner):
        if type(filesystem).cat_file is not AbstractFileSystem.cat_file:
            return bytes(filesystem.cat_file(inner, start=start, end=stop))
        with filesystem.open(inner, "rb") as file:
            if isinstance(file, AbstractBufferedFile):  # Its read() would fetch megabytes more.
                return bytes(file.cache.fetcher(start, stop))
            file.seek(start)
            return bytes(file.read(stop - start))


def make_folder(path: str) -> None:
    if is_remote(path):
        with remote(path) as (filesystem, inner):
            filesystem.makedirs(inner, exist_ok=True)
    else:
        Path(path).mkdir(parents=True, exist_ok=True)


def write_bytes(path: str, content: bytes) -> None:
    """A reader finds the old file or the new one, never a part of either."""
    if is_remote(path):
        with remote(path) as (filesystem, inner):
            filesystem.pipe_file(inner, content)
    else:
        partial = Path(f"{path}.partial")
        partial.write_bytes(content)
        partial.replace(path)


def local_entry(path: str, status: os.stat_result) -> Entry:
    # Not ctime: deleting or renaming a file changes that, and leaves its bytes alone.
    version = (status.st_ino, status.st_mtime_ns)
    return Entry(path, stat.S_ISDIR(status.st_mode), status.st_size, status.st_mtime, version)


def _remote_entry(url: str, info: dict[str, Any]) -> Entry:
    time = next((info[key] for key in _REMOTE_TIMES if info.get(key)), None)
    # An ETag wins over the time, which listings and look-ups round differently.
    version = next((info[key] for key in _REMOTE_VERSIONS if info.get(key)), time)
    if isinstance(time, datetime):
        time = time.timestamp()
    modified = float(time) if isinstance(time, int | float) else 0.0
    return Entry(url, info["type"] == "directory", info.get("size") or 0, modified, version)
