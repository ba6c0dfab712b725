"""hf:// addresses, through the real client and a small Hub on loopback."""

import json
import os
import random
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import torch
from fsspec.config import conf
from huggingface_hub import HfFileSystem

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._cli import console
from ckpt_callbacks._files import read_ahead
from tests.checkpoints.helpers import SAVERS, assert_same, load, refusal, save, values, weights

ROUTE = re.compile(
    r"/(?:api/models/)?(?P<name>org(?:/[^/?]+)?)"  # An older client tries the owner alone too.
    r"(?:/(?P<verb>revision|tree|resolve)/(?P<revision>[^/?]+)/?(?P<inside>[^?]*))?"
)


class Hub(BaseHTTPRequestHandler):
    """Serves the folders org/NAME/REVISION of the working directory."""

    def do_GET(self):
        route = ROUTE.match(self.path.replace("%2F", "/"))
        root = Path(route["name"], route["revision"] or "main")
        path = root / (route["inside"] or "")
        self.server.asked.append(self.path)
        if route["name"] == "org" or not root.parent.exists():
            self.answer(401, b"", {"X-Error-Code": "RepoNotFound"})
        elif not root.exists():
            self.answer(404, b"", {"X-Error-Code": "RevisionNotFound"})
        elif route["verb"] == "tree":
            self.answer(200, json.dumps([entry(each, root) for each in path.iterdir()]).encode())
        elif route["verb"] != "resolve":
            self.answer(200, json.dumps({"id": route["name"]}).encode())
        elif "gated" in route["name"]:
            self.answer(401, b"", {"X-Error-Code": "GatedRepo"})
        else:
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            self.server.sent.append(last + 1 - first)
            with path.open("rb") as file:
                file.seek(first)
                self.answer(206, file.read(last + 1 - first))

    def answer(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


def entry(path, root):
    kind, name = "file" if path.is_file() else "directory", path.relative_to(root).as_posix()
    return {"type": kind, "path": name, "size": path.stat().st_size, "oid": "0"}


@pytest.fixture
def hub(monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.asked, server.sent = [], []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setitem(conf, "hf", {"endpoint": endpoint, "token": False})
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield server
        server.shutdown()
    HfFileSystem.clear_instance_cache()


@pytest.mark.parametrize("name", ["model.safetensors", "pytorch_model.bin"])
def test_copies_for_other_runtimes_cost_no_request_and_no_note(hub, name):
    others = "pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot spiece.model LICENSE"
    others += " 64-fp16.tflite onnx/model.onnx openvino/openvino_model.bin coreml/a/weight.bin"
    for other in [*others.split(), "training_args.bin", "code.zip"]:
        save({"other": torch.ones(1)}, f"org/bert/main/{other}")
    save(weights(), f"org/bert/main/{name}")
    with open_checkpoint("hf://org/bert") as checkpoint:
        assert_same(values(checkpoint), weights())
        assert checkpoint.notes == []
    assert len(hub.sent) == 1
    assert len(hub.asked) <= 8


def test_revisions_and_refusals(hub):
    for repository in ("bert/main", "bert/v2", "gated/main"):
        save(weights(float("v2" in repository)), f"org/{repository}/model.safetensors")
    assert_same(load("hf://org/bert@v2"), weights(1.0))
    assert_same(load("hf://org/bert@v2/model.safetensors"), weights(1.0))
    assert "no such branch, tag or commit" in refusal("hf://org/bert@v3")
    assert "no such repository. If it is private" in refusal("hf://org/absent")
    assert "gated: accept its terms" in refusal("hf://org/gated")


@pytest.mark.parametrize(
    ("path", "advice"),
    [
        ("org/bert-1.5b", "write hf://org/bert-1.5b"),
        ("org/bert@v2", "write hf://org/bert@v2"),
        ("https://huggingface.co/org/bert?library=x", "write hf://org/bert"),
        ("huggingface.co/org/bert/tree/main", "write hf://org/bert"),
        ("https://hf.co/org/bert/blob/v2/a/b.bin", "write hf://org/bert@v2/a/b.bin"),
        ("hf://gpt2", "hf://openai-community/gpt2"),
        ("org/model.pt", "no such file or directory"),
        ("run/checkpoint-5", "no such file or directory"),
    ],
)
def test_other_spellings_get_the_right_one(hub, path, advice):
    Path("run").mkdir()
    assert refusal(path).endswith(advice)
    assert hub.asked == []


@pytest.mark.parametrize("kind", ["safetensors", "zip", "legacy"])
def test_each_byte_is_fetched_once_in_any_order(hub, kind, monkeypatch):
    monkeypatch.setattr(read_ahead, "BLOCK_BYTES", 2**17)
    monkeypatch.setattr(read_ahead, "_HELD_BYTES", 2**21)
    rng = random.Random(0)
    state = {f"l{i}.weight": torch.randn(rng.choice([10, 5_000, 70_000])) for i in range(50)}
    (file := Path("org/bert/main/pytorch_model.bin")).parent.mkdir(parents=True)
    SAVERS[kind](state, file)
    with open_checkpoint("hf://org/bert") as checkpoint, ThreadPoolExecutor(3) as pool:

        def is_right(name):
            return torch.equal(checkpoint.tensors[name].read(0, len(state[name])), state[name])

        assert all(pool.map(is_right, rng.sample(list(state), len(state))))
    assert sum(hub.sent) < 1.05 * file.stat().st_size


def test_the_bar_shows_while_checkpoints_are_opened(monkeypatch):
    screen, terminal = pytest.importorskip("pty").openpty()
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(console, "_QUIET_SECONDS", 0)
    with os.fdopen(terminal, "w", encoding="utf-8") as stderr, os.fdopen(screen, "rb", 0) as shown:
        monkeypatch.setattr(sys, "stderr", stderr)
        with console.ProgressBar("Comparing"):
            output = b""
            while b"Opening" not in output:
                output += shown.read(4096)
