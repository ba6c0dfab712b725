"""Inputs that must be refused."""

from __future__ import annotations

from collections.abc import Callable

import torch
from safetensors.torch import save_file
from torch import nn

from tests.checkpoints.cases.catalog import Catalog, Saver, pair
from tests.checkpoints.cases.models import adam, llama, mlp, snapshot, train


def bad_inputs(catalog: Catalog) -> None:
    from peft import LoraConfig, get_peft_model

    model = mlp()
    optimizer = adam(model)
    train(model, optimizer)
    good = snapshot(model)
    pointer = f"version https://git-lfs.github.com/spec/v1\noid sha256:{'0' * 64}\nsize 4096\n"
    damage: dict[str, tuple[Callable[[bytes], bytes], str]] = {
        "truncated": (lambda data: data[: len(data) // 2], "truncated or still being written"),
        "zero_bytes": (lambda _: b"", "empty (0 bytes)"),
        "lfs_pointer": (lambda _: pointer.encode(), "git lfs pull"),
    }
    savers: dict[str, Saver] = {"pt": torch.save, "safetensors": save_file}
    for name, (spoil, cause) in damage.items():
        for extension, save in savers.items():
            a, b = pair(f"bad_{name}_{extension}", f".{extension}")
            save(good, a)
            b.write_bytes(spoil(a.read_bytes()))
            catalog.refuse((a, b), b, cause)

    a, b = pair("bad_missing_shard")
    for path in (a, b):
        llama().save_pretrained(path, max_shard_size="6KB")
    shard = sorted(b.glob("*.safetensors"))[1]
    shard.unlink()
    catalog.refuse((a, b), shard, "shard is missing")

    a, b = pair("bad_empty_adapter")
    adapter = get_peft_model(llama(), LoraConfig(r=2, target_modules=["q_proj"]))
    for path in (a, b):
        adapter.save_pretrained(path, state_dict={})
    catalog.refuse((a, b), a, "holds no tensors")

    a, b = pair("bad_zero_size_adapter")  # What an ungathered ZeRO-3 save looks like.
    for path in (a, b):
        adapter.save_pretrained(path, state_dict={k: torch.empty(0) for k in snapshot(adapter)})
    catalog.refuse((a, b), a, "every tensor has zero elements")

    a, b = (side / "optimizer.pt" for side in pair("bad_optimizer_file"))
    for path in (a, b):
        path.parent.mkdir()
        train(model, optimizer)
        torch.save(optimizer.state_dict(), path)
    catalog.refuse((a, b), a, "optimizer state, not model weights")

    a, b = pair("bad_no_common_keys", ".pt")
    torch.save(good, a)
    torch.save(nn.GRU(3, 5).state_dict(), b)
    catalog.refuse((a, b), None, "no tensor names in common")

    a, b = pair("bad_no_checkpoint_in_dir", ".pt", "")
    torch.save(good, a)
    b.mkdir()
    (b / "config.json").write_text("{}\n")
    catalog.refuse((a, b), b, "the directory holds no checkpoint")

    a, b = pair("bad_missing_path", ".pt")
    torch.save(good, a)
    catalog.refuse((a, b), b, "no such file or directory")
