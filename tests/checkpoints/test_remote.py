"""fsspec URLs, against a real S3 server on loopback."""

from pathlib import Path

import fsspec
import pytest
import torch
from fsspec.registry import known_implementations

from ckpt_callbacks import CheckpointError, compare
from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.series.folder import Arrivals, list_checkpoints
from tests.checkpoints.helpers import (
    SAVERS,
    assert_same,
    load,
    refusal,
    save,
    save_distributed,
    save_sharded,
    values,
    weights,
)


def upload(s3, path, name):
    for file in [Path(path)] if Path(path).is_file() else Path(path).rglob("*"):
        if file.is_file():
            s3.pipe(Path("bucket", name, file.relative_to(path)).as_posix(), file.read_bytes())
    return f"s3://bucket/{name}"


@pytest.mark.parametrize("kind", [*SAVERS, "sharded", "distributed"])
def test_every_format(s3, kind):
    state = {**weights(), "large": torch.arange(700_000.0)}
    {**SAVERS, "sharded": save_sharded, "distributed": save_distributed}[kind](state, "a")
    assert_same(load(upload(s3, "a", kind)), state)


def test_a_remote_file_against_a_local_one(s3):
    url = upload(s3, save(weights(0.5), "b.pt"), "with space/b.pt")
    report = compare(save(weights(), "a.safetensors"), url)
    assert (report.summary.changed, report.summary.max_delta) == (2, 0.5)


def test_missing_truncated_and_replaced_objects(s3):
    assert "no such file" in refusal("s3://bucket/absent.pt")
    s3.pipe("bucket/cut.pt", save(weights(), "a.pt").read_bytes()[:200])
    assert "truncated" in refusal("s3://bucket/cut.pt")
    with open_checkpoint(upload(s3, "a.pt", "live.pt")) as checkpoint:
        checkpoint.verify_unchanged()
        upload(s3, save(weights(1.0), "a.pt"), "live.pt")
        with pytest.raises(CheckpointError, match=r"live\.pt: the file changed"):
            checkpoint.verify_unchanged()
        s3.rm("bucket/live.pt")
        with pytest.raises(CheckpointError, match=r"live\.pt: no such file"):
            checkpoint.verify_unchanged()


def test_a_remote_run(s3):
    arrivals = Arrivals("s3://bucket/run")
    assert arrivals.poll() == []
    for step in (2, 10):
        save(weights(float(step)), "save/model.safetensors")
        Path("save/trainer_state.json").write_text("{}")
        for name in ("model.safetensors", "trainer_state.json"):
            upload(s3, f"save/{name}", f"run/checkpoint-{step}/{name}")
        [checkpoint] = arrivals.poll()
        with checkpoint:
            assert_same(values(checkpoint), weights(float(step)))
        assert arrivals.poll() == []
    assert [saved.step for saved in list_checkpoints("s3://bucket/run/")] == [2, 10]


def test_file_urls_and_the_memory_filesystem():
    path = save(weights(), "with space.pt").absolute()
    assert_same(load(path.as_uri()), weights())
    fsspec.filesystem("memory").pipe("/ckpt-callbacks/model.pt", path.read_bytes())
    assert_same(load("memory://ckpt-callbacks"), weights())


def test_a_missing_backend_is_named(monkeypatch):
    backend = {"class": "absent_backend.FileSystem", "err": "Install absent-backend to use it"}
    monkeypatch.setitem(known_implementations, "absent", backend)
    assert "absent:// is missing. Install absent-backend" in refusal("absent://bucket/a.pt")
    assert "Protocol not known" in refusal("unheard://bucket/a.pt")
