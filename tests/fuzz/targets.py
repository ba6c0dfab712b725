"""Real checkpoints, in each of which one file or zip member can be replaced by any bytes."""

import io
import struct
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from fnmatch import fnmatch
from pathlib import Path

import torch
from torch import nn

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._checkpoints.formats.detect import has_known_format
from tests.checkpoints import helpers
from tests.checkpoints.helpers import AsPython2, save, weights
from tests.checkpoints.test_deepspeed_folders import save_stage_3
from tests.fuzz import libraries

_MOST_VALUES = 2**20


@dataclass
class Target:
    checkpoint: Path
    file: Path
    original: bytes
    wrap: Callable[[bytes], bytes] = bytes

    def read(self, data):
        """Returns whether it could be read. Raises unless it was read or properly refused."""
        self.file.write_bytes(self.wrap(data))
        if self.file.suffix == ".zip":
            has_known_format(str(self.file))
        if self.file.name in ("safetensors", "header"):
            libraries.agree_on_safetensors(self.file)
        if self.file.name in ("zip", "deflated", "agent.zip"):
            libraries.agree_on_zip(self.file)
        try:
            with open_checkpoint(self.checkpoint) as checkpoint:
                for tensor in list(checkpoint.tensors.values())[:50]:
                    tensor.read(0, min(tensor.numel, _MOST_VALUES))
                    tensor.read(max(0, tensor.numel - 3), tensor.numel)
                messages, is_read = checkpoint.notes, True
                assert all(type(name) is str for name in checkpoint.tensors)
                assert checkpoint.step is None or 0 <= checkpoint.step < 2**63
        except CheckpointError as error:
            if isinstance(error.__cause__, MemoryError | AssertionError):
                raise
            messages, is_read = [str(error)], False
        for message in messages:
            assert message.startswith(str(self.checkpoint)), message
            assert message.isprintable(), ascii(message)
            assert len(message) < 10_000, len(message)
        return is_read


def build(folder):
    """The targets by name. Each has a folder to itself."""
    nested = {"model": {**weights(), "view": torch.ones(3, 4).T}, "step": 3, "tags": {"a", 1.5}}
    module = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2))
    odd = {
        "conj": torch.ones(2, dtype=torch.complex64).conj(),
        "u16": torch.ones(2, dtype=torch.uint16),
        "sparse": torch.eye(2).to_sparse(),
        "param": nn.Parameter(torch.ones(1).expand(2, 2)),
    }
    python_2 = {"model": AsPython2(weights(), _metadata={}), "step": torch.tensor(3)}
    deflated = zipfile.ZIP_DEFLATED

    def trainer(path):
        save(weights(), path / "model.safetensors")
        (path / "trainer_state.json").write_text('{"global_step": 6, "log_history": [{"step": 1}]}')

    def latest(path):
        save(weights(), path / "step1/model.safetensors")
        (path / "latest").write_text("step1")

    def distributed(layout):
        return lambda path: helpers.save_distributed(nested | {"model": weights()}, path, layout)

    def stage_3(path):
        save_stage_3(weights(), {"frozen": torch.ones(3)}, path, 2, "")

    def scripted(path):
        helpers.save_scripted(module, path)

    def frozen(path):
        helpers.save_scripted(module.eval(), path, lambda m: torch.jit.freeze(torch.jit.script(m)))

    # A saver, the file in its folder if it writes a folder, and the member if that is a zip.
    recipes = {
        "zip": (lambda path: save(nested, path), None, None),
        "deflated": (lambda path: helpers.save_deflated(nested, path), None, None),
        "legacy": (lambda path: helpers.save_legacy(python_2, path), None, None),
        "safetensors": (lambda path: helpers.save_file(weights(), path, {"step": "1"}), None, None),
        "header": (lambda path: helpers.save_file(weights(), path, {"step": "1"}), None, None),
        "pickle": (lambda path: save(nested, path), None, "data.pkl"),
        "odd tensors": (lambda path: torch.save(odd, path, pickle_protocol=5), None, "data.pkl"),
        "module": (lambda path: save(module, path), None, "data.pkl"),
        "agent.zip": (lambda path: helpers.save_agent(weights(), path, 3, deflated), None, None),
        "policy.zip": (lambda path: helpers.save_agent(weights(), path, 3), None, "policy.pth"),
        "settings.zip": (lambda path: helpers.save_agent(weights(), path, 3), None, "data"),
        "script": (scripted, None, "data.pkl"),
        "script code": (scripted, None, "code/*/batchnorm*.py"),
        "script constants": (frozen, None, "constants.pkl"),
        "index": (lambda path: helpers.save_sharded(weights(), path), "*.json", None),
        "trainer": (trainer, "*.json", None),
        "latest": (latest, "latest", None),
        "metadata": (distributed("plain"), ".metadata", None),
        "chunks": (distributed("plain"), "*.distcp", None),
        "rank metadata": (distributed("no collectives"), "__0.metadata", None),
        "packed metadata": (distributed("safetensors"), ".metadata", None),
        "packed chunks": (distributed("safetensors"), "*.distcp", None),
        "rank header": (lambda p: helpers.save_distributed(weights(), p, "hub shards"), "*", None),
        "zero model": (stage_3, "*rank_0_mp*model_states.pt", "data.pkl"),
        "zero optimizer": (stage_3, "*rank_0_mp*optim_states.pt", "data.pkl"),
    }
    if len(helpers.distributed_layouts()) == 1:  # an older torch
        recipes = {n: r for n, r in recipes.items() if not n.startswith(("rank", "packed"))}
    return {name: _target(Path(folder, name), *recipe) for name, recipe in recipes.items()}


def _target(path, saver, pattern, member):
    saver(path)
    file = next(path.glob(pattern)) if pattern else path
    data = file.read_bytes()
    if path.name.endswith("header"):
        end = 8 + int.from_bytes(data[:8], "little")
        return Target(path, file, data[8:end], lambda t: struct.pack("<Q", len(t)) + t + data[end:])
    if member is None:
        return Target(path, file, data)
    with zipfile.ZipFile(file) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    chosen = next(name for name in members if fnmatch(f"/{name}", f"*/{member}"))

    def wrap(replacement):
        with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
            for name, content in (members | {chosen: replacement}).items():
                archive.writestr(name, content)
        return buffer.getvalue()

    return Target(path, file, members[chosen], wrap)
