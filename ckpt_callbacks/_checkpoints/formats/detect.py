"""Tell a file's format from its first bytes, and read what it holds."""

from collections.abc import Callable
from contextlib import closing, suppress
from typing import Any

from ckpt_callbacks._checkpoints.files import LFS_CAUSE, LFS_POINTER, open_file
from ckpt_callbacks._checkpoints.formats import bundle
from ckpt_callbacks._checkpoints.formats.archive import ZIP_MAGIC, Archive
from ckpt_callbacks._checkpoints.formats.safetensors_file import read_safetensors
from ckpt_callbacks._checkpoints.formats.torch_file import LEGACY_MAGIC, read_legacy, root_of
from ckpt_callbacks._checkpoints.formats.torchscript import read_torch_zip
from ckpt_callbacks._checkpoints.ranges import Bytes
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files.faults import TRUNCATED, NotWeightsError, blaming, fault

_HEAD_BYTES = 32
_LONGEST_MAGIC = 23
_MISTAKES = {
    LFS_POINTER: LFS_CAUSE,
    b"<!doctype": "a web page, not a checkpoint; the download probably failed",
    b"<html": "a web page, not a checkpoint; the download probably failed",
    b"\x1f\x8b": "a gzip file; unpack it first",
    b"gguf": "a GGUF file; only safetensors and torch.save files can be read",
    b"\x89hdf": "an HDF5 file; only safetensors and torch.save files can be read",
}


def read_file(file: Bytes) -> Any:
    """The file's content as plain data, with a StoredTensor or Unreadable for each tensor."""
    with blaming(file.path):
        head = _head(file)
        if reader := _reader(head):
            return reader(file)
    if not head:
        raise fault(file.path, "the file is empty (0 bytes)")
    for start, cause in _MISTAKES.items():
        if head.lstrip().lower().startswith(start):
            raise fault(file.path, cause)
    if len(head) < _LONGEST_MAGIC or not any(head):
        raise fault(file.path, f"not a checkpoint, or {TRUNCATED}")
    if head[0] == 0x80 and 2 <= head[1] <= 5:
        cause = "a plain pickle, not a checkpoint that torch.save wrote"
        raise fault(file.path, cause, NotWeightsError)
    raise fault(file.path, "not a checkpoint: neither safetensors nor a torch.save file")


def has_known_format(path: str) -> bool:
    with suppress(CheckpointError), closing(open_file(path)) as file, blaming(path):
        reader = _reader(_head(file))
        if reader is _read_zip and path.lower().endswith(".zip"):
            return bundle.is_a_save(file)
        return reader is not None
    return False


def _head(file: Bytes) -> bytes:
    return file.read(0, min(file.size, _HEAD_BYTES))


def _read_zip(file: Bytes) -> Any:
    archive = Archive(file)
    if (root := root_of(archive)) is not None:
        return read_torch_zip(archive, root)
    return bundle.read_bundle(archive, _read_member)


def _read_member(member: Bytes) -> Any:
    """None for what is no checkpoint. A zip of zips goes no deeper."""
    reader = _reader(_head(member))
    if reader is not _read_zip:
        return reader(member) if reader else None
    archive = Archive(member)
    return None if (root := root_of(archive)) is None else read_torch_zip(archive, root)


def _reader(head: bytes) -> Callable[[Bytes], Any] | None:
    # First, since a header's length can look like any magic number. Text has no zero bytes.
    if head[8:9] == b"{" and (0 in head[:8] or not head[:8].isascii()):
        return read_safetensors
    if head.startswith(ZIP_MAGIC):
        return _read_zip
    if head.startswith(b"\x80") and LEGACY_MAGIC in head:
        return read_legacy
    return None
