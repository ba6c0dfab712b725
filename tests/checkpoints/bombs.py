"""Checkpoints that cost far more to parse than they store. Each is written into an empty folder.

``size`` is roughly the bytes of junk. The tests use a little, and benchmarks/limits.py a lot.
"""

import io
import json
import struct
import zipfile

import torch
from safetensors.torch import save_file

from tests.checkpoints.helpers import repack, save, save_legacy, weights

BOMBS = {}
_STORAGE = b"(U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x0ctQ"
# Leaves the rebuilder in the memo at 0, and its arguments at 1.
_TENSOR = (
    b"ctorch._utils\n_rebuild_tensor_v2\nq\0(" + _STORAGE + b"K\0K\x04\x85K\x01\x85\x89}tq\x01R"
)
_JUNK = {
    "objects": b"\x82\x01",
    "lists": b"]",
    "dicts": b"}",
    "filled lists": b"]Na",
    "tuples": b"N\x85",
    "nothing": b"N",
    "memo entries": b"N\x94",
    "pops": b"N0",
    "floats": b"G" + bytes(8),
    "strings": b"U\x02ab",
    "wide strings": b"U\xff" + "\N{BOMB}".encode() + b"\xff" * 251,
    "long numbers": b"L" + b"9" * 4000 + b"\n",
    "calls": b"h\0h\x01R",
    "dict items": b"}NNs",
}


def bomb(function):
    BOMBS[function.__name__.replace("_", " ")] = function
    return function


def with_pickle(folder, body, compression=zipfile.ZIP_DEFLATED):
    repack(save(weights(), folder / "model.pt"), {"data.pkl": body + b"."}, compression)
    return folder / "model.pt"


def with_header(path, text, data=b""):
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)
    return path


def repeated(junk, size):
    return junk * (size // len(junk))


def pickled(junk, size):
    return b"](" + _TENSOR + repeated(junk, size) + b"e"


for _name, _junk in _JUNK.items():
    BOMBS[f"pickle of {_name}"] = lambda folder, size, junk=_junk: with_pickle(
        folder, pickled(junk, size), zipfile.ZIP_STORED
    )

for _name, _junk in {"lists": b"[],", "objects": b"{},", "strings": b'"ab",'}.items():
    BOMBS[f"header of {_name}"] = lambda folder, size, junk=_junk: with_header(
        folder / "model.safetensors", b'{"a":[' + repeated(junk, size) + b"0]}"
    )


@bomb
def tiny_pickle_of_objects(folder, size):
    return with_pickle(folder, pickled(b"\x82\x01", size // 4))


@bomb
def references_to_one_tensor(folder, size):
    return with_pickle(folder, b"](" + _TENSOR + b"2" * 900_000 + b"e")


@bomb
def references_through_shared_lists(folder, size):
    return save([[[torch.ones(4)] * 100] * 100] * 90, folder / "model.pt")


@bomb
def deep_shared_lists(folder, size):
    return with_pickle(folder, b"](" + _TENSOR + b"\x85" * 190 + b"2" * 20_000 + b"e")


@bomb
def long_shared_names(folder, size):
    return save([{"w" * 60_000: torch.ones(4)}] * 1000, folder / "model.pt")


@bomb
def shared_pairs(folder, size):
    pairs = b"](K\x01K\x01\x86" + b"2" * 10_000 + b"e\x85q\x00"
    return with_pickle(folder, pairs + repeated(b"Nh\0R", size // 100))


@bomb
def view_that_overlaps_itself(folder, size):
    view = torch.zeros(2**23, dtype=torch.uint8).as_strided([2] * 30, [2**18] * 30)
    return save({"w": view}, folder / "model.pt")


@bomb
def value_repeated_by_a_view(folder, size):
    return save({"w": torch.ones(1, dtype=torch.uint8).expand(2**30)}, folder / "model.pt")


@bomb
def deflated_zeros_in_a_pickle(folder, size):
    archive = zipfile.ZipFile(folder / "model.pt", "w", zipfile.ZIP_DEFLATED)
    with archive, archive.open("a/data.pkl", "w") as member:
        for _ in range(10):
            member.write(b"B" + struct.pack("<I", size) + bytes(size))
    return folder / "model.pt"


@bomb
def legacy_pickle(folder, size):
    save_legacy({}, buffer := io.BytesIO())
    (folder / "model.pt").write_bytes(buffer.getvalue()[:15] + repeated(b"}", size))
    return folder / "model.pt"


@bomb
def header_of_one_entry_repeated(folder, size):
    entry = b'"a":{"dtype":"U8","shape":[1],"data_offsets":[0,1]},'
    text = b"{" + repeated(entry, size // 2)[:-1] + b"}"
    return with_header(folder / "model.safetensors", text, bytes(size // 50))


@bomb
def header_of_empty_tensors(folder, size):
    entry = b'"%d":{"dtype":"U8","shape":[0],"data_offsets":[0,0]}'
    text = b"{" + b",".join(entry % i for i in range(size // 100)) + b"}"
    return with_header(folder / "model.safetensors", text)


@bomb
def header_of_wide_text(folder, size):
    text = b'{"__metadata__":{"a":"\\ud83d\\udca3' + b"a" * size + b'"}}'
    return with_header(folder / "model.safetensors", text)


@bomb
def zip_directory(folder, size):
    entry = struct.pack("<4s24xH16x", b"PK\x01\x02", 7)
    directory = b"".join(entry + b"%07d" % i for i in range(size // 53))
    end = struct.pack("<4s8xII2x", b"PK\x05\x06", len(directory), 4)
    (folder / "model.pt").write_bytes(b"PK\x03\x04" + directory + end)
    return folder / "model.pt"


@bomb
def zip_of_small_bombs(folder, size):
    inner = with_pickle(folder, pickled(b"}", size // 1000)).read_bytes()
    with zipfile.ZipFile(folder / "model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        for i in range(200):
            archive.writestr(f"{i}.pth", inner)
    return folder / "model.zip"


@bomb
def shards_of_small_bombs(folder, size):
    for i in range(1, 201):
        text = b'{"__metadata__":{"a":[' + repeated(b"[],", size // 200) + b"0]}}"
        with_header(folder / f"model-{i:05}-of-00200.safetensors", text)
    return folder


@bomb
def shard_index(folder, size):
    save_file(weights(), folder / "a.safetensors")
    places = json.dumps(dict.fromkeys(weights(), "a.safetensors")).encode()
    text = b'{"weight_map":%b,"metadata":[%b0]}' % (places, repeated(b"[],", size))
    (folder / "model.safetensors.index.json").write_bytes(text)
    return folder / "model.safetensors.index.json"


@bomb
def distributed_metadata(folder, size):
    (folder / "__0_0.distcp").write_bytes(bytes(size // 10))
    (folder / ".metadata").write_bytes(pickled(b"}", size))
    return folder


@bomb
def distributed_metadata_of_chunks(folder, size):
    (folder / "__0_0.distcp").write_bytes(bytes(size // 10))
    start = b"cm\nChunkStorageMetadata\nq\0}U\x05sizes)sq\x01"
    (folder / ".metadata").write_bytes(start + repeated(b"h\0)Rh\x01b", size))
    return folder


def trainer_state(folder, size):
    """This one costs only the step."""
    save_file(weights(), folder / "model.safetensors")
    (folder / "trainer_state.json").write_bytes(b'{"a":[' + repeated(b"[],", size) + b"0]}")
    return folder
