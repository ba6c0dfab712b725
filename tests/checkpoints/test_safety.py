"""No code from a file runs, and no file gets more than its share of time or memory."""

import collections
import enum
import functools
import json
import os
import pickle
import struct
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from ckpt_callbacks._checkpoints import limits
from tests.checkpoints.helpers import (
    assert_same,
    load,
    refusal,
    repack,
    save,
    save_distributed,
    save_legacy,
    save_sharded,
    weights,
)


class Marker:
    """Unpickling this makes a folder."""

    def __reduce__(self):
        return os.mkdir, ("marker",)


class Colour(enum.Enum):
    RED = 1


class Settings(dict):
    pass


class Layers(list):
    pass


def with_pickle(data):
    repack(save(weights(), "a.pt"), {"data.pkl": data}, zipfile.ZIP_DEFLATED)
    return "a.pt"


def with_header(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    Path("a.safetensors").write_bytes(struct.pack("<Q", len(text)) + text + data)
    return "a.safetensors"


@pytest.mark.parametrize("saver", [torch.save, save_legacy])
def test_code_beside_the_weights_does_not_run(saver):
    saver({"state_dict": weights(), "hyper_parameters": Marker()}, "a.pt")
    assert_same(load("a.pt"), weights())
    assert not Path("marker").exists()
    torch.load("a.pt", weights_only=False)
    assert Path("marker").exists()


def test_code_in_distributed_metadata_does_not_run():
    save_distributed({"model": weights(), "step": Marker()}, "dcp")
    metadata = pickle.loads(Path("dcp/.metadata").read_bytes())
    metadata.extra = Marker()
    Path("dcp/.metadata").write_bytes(pickle.dumps(metadata))
    assert_same(load("dcp"), weights())
    assert not Path("marker").exists()


def test_a_module_that_the_file_names_is_not_imported(monkeypatch):
    Path("planted.py").write_text("import os\nos.mkdir('marker')\nclass Config: pass\n")
    monkeypatch.syspath_prepend(".")
    assert "no tensors" in refusal(with_pickle(b"cplanted\nConfig\n)R."))
    assert "planted" not in sys.modules
    assert not Path("marker").exists()


def test_plain_pickles_are_refused():
    Path("a.pkl").write_bytes(pickle.dumps(Marker()))
    assert "plain pickle" in refusal("a.pkl")
    assert not Path("marker").exists()


@pytest.mark.parametrize("protocol", [2, 5])
def test_any_object_may_sit_beside_the_weights(protocol):
    loop = {}
    loop["self"] = loop
    objects = [
        *(Path("data"), np.float64(1), np.arange(50_000), Colour.RED, 10**5000, -(2**70), 1j),
        *(Settings(a=1), Layers([1]), collections.defaultdict(list, a=[1]), collections.deque([1])),
        *(functools.partial(max, 1), os.getcwd, range(3), frozenset([(1, 2)]), bytearray(3), loop),
        *(torch.device("cpu"), torch.bfloat16, torch.Size([2]), torch.nn.GELU, {(1, 2): 3, 0.5: 1}),
        *(
            collections.Counter("aab"),
            collections.OrderedDict(),
            slice(1),
            ValueError("x"),
            "\udc80",
        ),
    ]
    torch.save({"state_dict": weights(), "config": objects}, "a.pt", pickle_protocol=protocol)
    assert_same(load("a.pt"), weights())


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        pytest.param(b"Nr\xff\xff\xff\xff.", "over the limit", id="huge memo index"),
        pytest.param(b"\x96" + struct.pack("<Q", 2**40) + b".", "truncated", id="huge bytearray"),
        pytest.param(b"})" + b"2\x86" * 100 + b"Ns.", "no tensors", id="key that doubles"),
        pytest.param(b")" + b"2\x86" * 100 + b".", "no tensors", id="value that doubles"),
        pytest.param(b"})" + b"\x85" * 200_000 + b"Ns.", "no tensors", id="deep key"),
        pytest.param(b")" + b"\x85" * 200_000 + b".", "depth of nesting", id="deep value"),
        pytest.param(b"(" * 2_000_000, "over the limit", id="endless marks"),
        pytest.param(b"cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R.", "no tensors", id="call"),
    ],
)
def test_bombs_are_harmless(data, cause):
    assert cause in refusal(with_pickle(data))


def test_shared_containers_cannot_multiply_tensors():
    content = {"w": torch.ones(1)}
    for _ in range(60):
        content = {"": content, "b": content}
    assert "over the limit" in refusal(save(content, "a.pt"))


def test_a_tiny_file_cannot_declare_endless_values():
    assert load(save({"w": torch.ones(1).expand(1000, 100)}, "a.pt"))["w"].sum() == 100_000
    assert "bytes that its tensors declare" in refusal(save(torch.ones(1).expand(2**36), "a.pt"))
    assert "values in a tensor" in refusal(save(torch.ones(1).expand(2**50), "a.pt"))
    assert "dimensions" in refusal(save(torch.ones([1] * 40), "a.pt"))


@pytest.mark.parametrize(
    ("limit", "value", "name"),
    [
        ("MAX_TENSORS", 100, "a.pt"),
        ("MAX_TENSORS", 100, "a.safetensors"),
        ("MAX_HEADER_BYTES", 1000, "a.safetensors"),
    ],
)
def test_a_limit_is_stated_when_it_is_passed(limit, value, name, monkeypatch):
    save({f"layer.{i}": torch.ones(1) for i in range(500)}, name)
    assert len(load(name)) == 500
    monkeypatch.setattr(limits, limit, value)
    assert f"over the limit of {value:,}" in refusal(name)


def test_the_manual_states_every_limit():
    manual = (Path(__file__).parents[2] / "docs/formats.md").read_text()
    stated = manual.partition("## Limits")[2].split()
    for name, value in vars(limits).items():
        if name.startswith("MAX_"):
            assert f"{value:,}" in (word.rstrip(",") for word in stated), name


def entry(shape, start, stop, dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.mark.parametrize(
    ("header", "cause"),
    [
        ({"a": entry([3], 0, 8), "b": entry([1], 8, 12)}, "does not fit its bytes"),
        ({"a": entry([3], 0, 12), "b": entry([3], 0, 12)}, "out of place"),
        ({"a": entry([-3], 0, 12)}, "impossible size"),
        ({"a": entry([2], 0, 8)}, "bytes after the last tensor"),
        ({"a": entry([2**30], 0, 2**32)}, "truncated"),
        ({"a": entry([24], 0, 12, "F4")}, "dtype F4 is not supported"),
        (b'{"a":' + b"[" * 100_000, "nesting"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_safetensors_header_must_add_up(header, cause):
    assert cause in refusal(with_header(header, bytes(12)))


def test_a_huge_header_is_refused_unread():
    Path("a").write_bytes(struct.pack("<Q", 2**40) + b"{}")
    assert "size of the header" in refusal("a")


@pytest.mark.parametrize("target", ["../other.safetensors", "{cwd}/other.safetensors"])
def test_an_index_cannot_lead_out_of_its_folder(target):
    save(weights(), "other.safetensors")
    index = save_sharded(weights(), "save")
    index.write_text(json.dumps({"weight_map": {"fc.bias": target.format(cwd=Path.cwd())}}))
    assert "outside its folder" in refusal("save")


def test_names_from_a_file_cannot_drive_the_terminal():
    save({"\x1b[2J": weights(), "model": weights()}, "a.pt")
    assert "\x1b" not in refusal("a.pt", key="nope")
