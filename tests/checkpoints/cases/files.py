"""Single files from torch.save and safetensors."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import safetensors
import torch
from packaging.version import Version
from safetensors.torch import save_file, save_model
from torch import Tensor, nn

from tests.checkpoints.cases.catalog import Catalog, State, pair
from tests.checkpoints.cases.models import adam, before_and_after, cast, mlp, snapshot, train

SAFETENSORS_WRITES_COMPLEX = Version(safetensors.__version__) >= Version("0.7")


def plain_files(catalog: Catalog) -> None:
    a, b = before_and_after(mlp())
    for suffix in (".pt", ".pth", ".bin", ".ckpt", ".pth.tar"):
        catalog.write("bare" + suffix.replace(".", "_"), suffix, a, b, "bare state_dict")
    catalog.write("no_extension", "", a, b, "torch.save to a name with no extension")
    catalog.write("identical", ".pt", a, a, "nothing changed")
    catalog.write("upper_case_pt", ".PT", a, b, "upper-case extension")
    catalog.write("upper_case_safetensors", ".SAFETENSORS", a, b, "upper-case extension", save_file)
    catalog.write("safetensors_single", ".safetensors", a, b, "one file", save_file)
    catalog.write("safetensors_named_bin", ".bin", a, b, "the extension misleads", save_file)
    catalog.write_both("路径 with spaces", a, b, "spaces and Chinese characters in the path")

    def legacy(state: State, path: Path) -> None:
        torch.save(state, path, _use_new_zipfile_serialization=False)

    def protocol_4(state: State, path: Path) -> None:
        torch.save(state, path, pickle_protocol=4)

    catalog.write("legacy_non_zip", ".pt", a, b, "the format before torch 1.6", legacy)
    catalog.write("pickle_protocol_4", ".pt", a, b, "not the default protocol 2", protocol_4)

    paths = pair("safetensors_vs_pt", ".safetensors", ".pt")
    save_file(a, paths[0])
    torch.save(b, paths[1])
    catalog.add(paths, a, b, "a different format on each side")

    prefixes = {"module": "module.", "orig_mod": "_orig_mod.", "both": "_orig_mod.module."}
    for name, prefix in prefixes.items():
        paths = pair(f"prefix_{name}", ".pt")
        torch.save(a, paths[0])
        torch.save({prefix + key: value for key, value in b.items()}, paths[1])
        catalog.add(paths, a, b, f"every key of b starts with {prefix}")

    paths = pair("prefix_inner", ".pt")
    torch.save(a, paths[0])
    torch.save({key.replace(".", "._orig_mod."): value for key, value in b.items()}, paths[1])
    catalog.add(paths, a, b, "b was compiled layer by layer: _orig_mod. is inside each key")

    renamed = {key.replace("3.", "head."): value for key, value in b.items()}
    catalog.write_both("partial_overlap", a, renamed, "the last layer was renamed")


def nested_files(catalog: Catalog) -> None:
    layouts: dict[str, tuple[str, str, dict[str, Any]]] = {
        "nested_model": ("model", "optimizer", {"epoch": 3}),
        "nested_model_state_dict": ("model_state_dict", "optimizer_state_dict", {"loss": 0.5}),
        "deepspeed_style": ("module", "optimizer", {"buffer_names": [], "global_steps": 100}),
    }
    for name, (model_key, optimizer_key, extras) in layouts.items():
        model, paths, states = mlp(), pair(name, ".pt"), []
        optimizer = adam(model)
        for path in paths:
            train(model, optimizer)
            content = {model_key: model.state_dict(), optimizer_key: optimizer.state_dict()}
            torch.save({**content, **extras, "rng": torch.get_rng_state()}, path)
            states.append(snapshot(model))
        catalog.add(paths, states[0], states[1], f"weights under {model_key!r}; hand-built dict")


def dtypes_and_shapes(catalog: Catalog) -> None:
    a, b = before_and_after(mlp())
    narrow = {"bf16": torch.bfloat16, "fp16": torch.float16, "float8": torch.float8_e4m3fn}
    for name, dtype in narrow.items():
        catalog.write_both(name, cast(a, dtype), cast(b, dtype), f"all tensors are {dtype}")
    catalog.write_both("fp32_vs_bf16", a, cast(a, torch.bfloat16), "no training, only rounding")

    model = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    catalog.write_both("batchnorm_int64", *before_and_after(model), "num_batches_tracked rises")

    def one(name: str, before: Tensor, after: Tensor, note: str) -> None:
        catalog.write_both(name, {**a, "extra": before}, {**a, "extra": after}, note)

    def values(dtype: torch.dtype, *items: complex) -> Tensor:
        return torch.tensor(items, dtype=dtype)

    f16, bf16, f32, c64 = torch.float16, torch.bfloat16, torch.float32, torch.complex64
    nan, inf, mask = float("nan"), float("inf"), torch.ones(4, 4, dtype=torch.bool)
    one("bool_mask", mask, mask.tril(), "bool has no subtraction")
    one("uint8", values(torch.uint8, 5, 9), values(torch.uint8, 4, 10), "subtraction wraps round")
    if SAFETENSORS_WRITES_COMPLEX:
        one("complex", values(c64, 1 + 1j), values(c64, 1 + 3j), "only the imaginary part moves")
    one("zero_dim", torch.tensor(1.0), torch.tensor(1.5), "a 0-d tensor")
    one("bf16_rounding", values(bf16, 0.0019), values(bf16, 1.0), "bf16 cannot hold the delta")
    one("fp16_overflow", values(f16, -4e4), values(f16, 4e4), "fp16 cannot hold the delta")
    one("tiny_delta", values(f32, 0.0), values(f32, 1e-9), "a change below 1e-8")
    one("nan_appears", values(f32, 1, 2), values(f32, nan, 2.5), "b has diverged")
    one("inf_unchanged", values(f32, -inf, 0), values(f32, -inf, 0), "a constant additive mask")
    one("shape_grew", torch.ones(4, 2), torch.ones(6, 2), "a resized embedding")
    one("shape_broadcasts", torch.ones(1, 4), torch.ones(3, 4), "subtraction would broadcast")
    empty = {"empty": torch.empty(0, 4)}
    catalog.write_both("empty_tensor", {**a, **empty}, {**b, **empty}, "a tensor with no elements")

    def views(base: Tensor) -> State:
        return {"transposed": base.T, "strided": base[::2, ::2], "offset": base[3, 1:]}

    base = torch.randn(4, 6)
    edited = base.clone()
    edited[0, 2] += 0.25
    catalog.write("non_contiguous", ".pt", views(base), views(edited), "views of one storage")

    tied = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False), nn.Linear(8, 2))
    tied[1].weight = tied[0].weight
    pt, st, states = pair("tied_pt", ".pt"), pair("tied_safetensors", ".safetensors"), []
    for pt_path, st_path in zip(pt, st, strict=True):
        train(tied, adam(tied))
        torch.save(tied.state_dict(), pt_path)
        save_model(tied, str(st_path))
        states.append(snapshot(tied))
    catalog.add(pt, states[0], states[1], "two names share a storage; both are counted")
    for state in states:
        del state["1.weight"]
    catalog.add(st, states[0], states[1], "save_model drops the second name, 1.weight")
