import collections
import inspect
import io
import json
import warnings
import zipfile
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from ckpt_callbacks import CheckpointError
from ckpt_callbacks._checkpoints import open_checkpoint


def weights(fill=0.0):
    return {"fc.weight": torch.arange(12.0).reshape(3, 4) + fill, "fc.bias": torch.full((3,), fill)}


def save(content, path):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".safetensors":
        save_file(content, path)
    else:
        with path.open("wb") as file:  # Given a path, torch refuses names that start with a dot.
            torch.save(content, file)
    return path


def save_legacy(content, path, **options):
    torch.save(content, path, _use_new_zipfile_serialization=False, **options)


def save_deflated(content, path):
    torch.save(content, path)
    repack(path, compression=zipfile.ZIP_DEFLATED)


def repack(path, replacements=None, compression=zipfile.ZIP_STORED):
    """Write a zip file again, with other bytes for some members, by their last name."""
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w", compression, compresslevel=1) as archive:
        for name, data in members.items():
            archive.writestr(name, (replacements or {}).get(name.split("/")[-1], data))


def distributed_layouts():
    """The arguments of ``dcp.save`` for a path, in each layout that this torch can write."""
    import torch.distributed.checkpoint as dcp

    layouts = {"plain": lambda path: {"checkpoint_id": path}}
    if "use_collectives" in inspect.signature(dcp.save).parameters:  # the newest of them
        form = dcp.filesystem.SerializationFormat.SAFETENSORS
        layouts |= {
            "no collectives": lambda path: {"checkpoint_id": path, "use_collectives": False},
            "safetensors": lambda path: {
                "storage_writer": dcp.FileSystemWriter(path, serialization_format=form)
            },
            "hub shards": lambda path: {
                "storage_writer": dcp.HuggingFaceStorageWriter(str(path), save_distributed=True)
            },
            "hub consolidated": lambda path: {
                "storage_writer": dcp.HuggingFaceStorageWriter(
                    str(path), save_distributed=True, enable_consolidation=True
                )
            },
        }
    return layouts


def save_distributed(content, path, layout="plain"):
    import torch.distributed.checkpoint as dcp

    if layout not in distributed_layouts():
        pytest.skip("needs a newer torch")
    with pytest.warns(UserWarning, match="torch.distributed"):
        dcp.save(content, **distributed_layouts()[layout](path))


def save_agent(policy, path, step=None, compression=zipfile.ZIP_STORED):
    """The zip that Stable-Baselines3 writes."""
    optimizer = {"state": {0: {"exp_avg": torch.ones(99)}}, "param_groups": [{"params": [0]}]}
    parts = {
        "pytorch_variables": {"log_ent_coef": torch.zeros(1)},
        "policy": policy,
        "policy.optimizer": optimizer,
    }
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w", compression) as archive:
        archive.writestr("data", json.dumps({"num_timesteps": step}))
        for name, part in parts.items():
            torch.save(part, buffer := io.BytesIO())
            archive.writestr(f"{name}.pth", buffer.getvalue())
        archive.writestr("system_info.txt", "- OS: Linux")
    return path


def save_scripted(module, path, export=torch.jit.script):
    """Returns the state dict that torch reads back."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # TorchScript is deprecated.
        export(module).save(str(path))
        return torch.jit.load(path).state_dict()


class AsPython2:
    """Pickles a mapping as Python 2 did an OrderedDict: pairs, then its attributes."""

    def __init__(self, items, kind=collections.OrderedDict, **attributes):
        self.reduced = kind, ([list(pair) for pair in items.items()],), attributes or None

    def __reduce__(self):
        return self.reduced


def save_sharded(state, folder):
    """One shard for each tensor, and the index."""
    places = {n: f"model-{i:05}-of-{len(state):05}.safetensors" for i, n in enumerate(state, 1)}
    for name, shard in places.items():
        save({name: state[name]}, Path(folder, shard))
    index = Path(folder, "model.safetensors.index.json")
    index.write_text(json.dumps({"metadata": {}, "weight_map": places}, indent=2))
    return index


SAVERS = {
    "zip": torch.save,
    "deflated": save_deflated,
    "legacy": save_legacy,
    "safetensors": save_file,
}


def values(checkpoint):
    return {name: t.read(0, t.numel).reshape(t.shape) for name, t in checkpoint.tensors.items()}


def load(path, **options):
    with open_checkpoint(path, **options) as checkpoint:
        return values(checkpoint)


def assert_same(found, expected):
    torch.testing.assert_close(found, dict(expected), rtol=0, atol=0)


def refusal(path, **options):
    """The message with which a path is refused. It must name the path."""
    with pytest.raises(CheckpointError) as caught:
        load(path, **options)
    assert str(path) in str(caught.value)
    return str(caught.value)
