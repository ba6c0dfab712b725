"""Where a format's own library reads a mutated file, our reader must find the same bytes."""

import zipfile
from contextlib import closing

import safetensors

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints.dtypes import DTYPES
from ckpt_callbacks._checkpoints.files import open_file
from ckpt_callbacks._checkpoints.formats.archive import Archive
from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._files.faults import FormatError


def agree_on_safetensors(path):
    try:
        expected = safetensors.deserialize(path.read_bytes())
    except safetensors.SafetensorError:
        return
    with closing(open_file(str(path))) as file:
        try:
            found = read_file(file)
        except CheckpointError as error:
            if "over the limit" in str(error) or "impossible size" in str(error):
                return
            raise
        for name, entry in expected:
            if entry["dtype"] in DTYPES:
                tensor = found[name]
                assert list(tensor.shape) == entry["shape"]
                values = tensor.read(0, tensor.numel).view(DTYPES["U8"])
                assert values.numpy().tobytes() == entry["data"]


def agree_on_zip(path):
    try:
        with zipfile.ZipFile(path) as archive:
            expected = {name: archive.read(name) for name in archive.namelist() if name.isascii()}
    except Exception:  # zipfile has many.
        return
    with closing(open_file(str(path))) as file:
        try:
            members = Archive(file)
            found = {name: member.read(0, member.size) for name, member in members.items()}
        except (CheckpointError, FormatError):  # zipfile forgives more, having checksums.
            return
    assert all(found[name] == expected[name] for name in found.keys() & expected.keys())
