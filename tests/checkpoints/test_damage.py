"""Truncated, changing, vanishing and mutated files give a CheckpointError, or the right values."""

import os
import random
import shutil
import zipfile
from pathlib import Path

import pytest
import torch

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints import open_checkpoint
from tests.checkpoints.helpers import (
    SAVERS,
    assert_same,
    refusal,
    repack,
    save,
    save_sharded,
    values,
    weights,
)
from tests.fuzz import targets
from tests.fuzz.mutations import mutated

every_format = pytest.mark.parametrize("saver", SAVERS.values(), ids=SAVERS)


@every_format
def test_every_truncation_is_called_one(saver):
    saver(weights(), "a")
    for size in range(Path("a").stat().st_size - 1, 0, -3):
        os.truncate("a", size)
        assert "truncated or still being written" in refusal("a"), size


@every_format
def test_truncation_after_opening(saver):
    saver(weights(), "a")
    with open_checkpoint("a") as checkpoint:
        os.truncate("a", 10)
        with pytest.raises(CheckpointError, match=r"^a: .*truncated"):
            values(checkpoint)


@every_format
def test_rewriting_in_place_is_noticed(saver):
    saver(weights(), "a")
    os.utime("a", (1, 1))
    with open_checkpoint("a") as checkpoint:
        checkpoint.verify_unchanged()
        Path("a").write_bytes(Path("a").read_bytes()[::-1])
        for action in (checkpoint.verify_unchanged, lambda: values(checkpoint)):
            with pytest.raises(CheckpointError, match=r"^a: the file changed"):
                action()


@every_format
@pytest.mark.parametrize("replace", [True, False])
def test_an_open_file_outlives_its_name(saver, replace):
    saver(weights(1.0), "a")
    saver(weights(2.0), "b")
    with open_checkpoint("a") as checkpoint:
        Path("b").replace("a") if replace else Path("a").unlink()
        assert_same(values(checkpoint), weights(1.0))
        checkpoint.verify_unchanged()
    with pytest.raises(CheckpointError, match="closed"):
        values(checkpoint)


def test_more_shards_than_file_descriptors():
    resource = pytest.importorskip("resource")
    state = {f"layer.{i}": torch.tensor([i]) for i in range(400)}
    save_sharded(state, "save")
    before = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, before[1]))
    try:
        with open_checkpoint("save") as first, open_checkpoint("save") as second:
            assert_same(values(first), state)
            assert_same(values(second), state)
            shutil.rmtree("save")
            assert first.tensors["layer.0"].read(0, 1) == 0
            assert second.tensors["layer.399"].read(0, 1) == 399
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\n<!DOCTYPE html><html>", "web page"),
        (b"GGUF\x03\x00\x00\x00\x00\x00", "GGUF"),
        (b'{"architectures": ["Llama"]}', "not a checkpoint"),
        (bytes(100), "still being written"),
    ],
)
def test_other_files_are_told_apart(data, cause):
    Path("a.bin").write_bytes(data)
    assert cause in refusal("a.bin")


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_refused_without_waiting():
    os.mkfifo("a.pt")
    assert "not a regular file" in refusal("a.pt")


def test_zip_files_that_cannot_be_read():
    repack(save(weights(), "a.pt"), {"byteorder": b"big"})
    assert "big-endian" in refusal("a.pt")
    repack(save(weights(), "a.pt"), {"0": b"short"})
    assert "too short" in refusal("a.pt")
    repack(save(weights(), "a.pt"), compression=zipfile.ZIP_BZIP2)
    assert "other than deflate" in refusal("a.pt")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_an_index_and_a_trainer_state_in_any_unicode_encoding(encoding):
    index = save_sharded(weights(), "save")
    index.write_text(index.read_text(), encoding=encoding, newline="\r\n")
    Path("save/trainer_state.json").write_text('{"global_step": 60}', encoding=encoding)
    with open_checkpoint("save") as checkpoint:
        assert_same(values(checkpoint), weights())
        assert checkpoint.step == 60


def test_an_index_must_match_its_shards():
    index = save_sharded(weights(), "save")
    index.write_text(index.read_text().replace("fc.bias", "fc.other"))
    assert "the index lists 'fc.other' here, but it is missing" in refusal("save")
    index.write_text(index.read_text()[:-9])
    assert "index.json: the shard index is not valid JSON" in refusal("save")


def test_only_checkpoint_errors_escape_from_mutated_files():
    """A taste of `make fuzz`."""
    for name, target in targets.build(".").items():
        assert target.read(target.original) == (name != "script constants"), name
        rng = random.Random(name)
        for _ in range(80):
            target.read(mutated(target.original, rng))
