import pickle
import re

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper

from ckpt_callbacks import compare
from ckpt_callbacks._compat.torch_modules import locate, named_modules
from ckpt_callbacks._core.model.names import strip_wrappers
from ckpt_callbacks._core.model.patterns import Patterns


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("transformer_blocks.0", "dit.transformer_blocks.0.attn.weight", True),
        ("transformer_blocks.0", "single_transformer_blocks.0.weight", False),
        ("transformer_blocks.0", "transformer_blocks.01.weight", False),
        ("LORA_b", "q.lora_B.default.weight", True),
        ("lora", "q.lora_B.weight", False),
        ("lora_*", "q.lora_B.weight", True),
        ("*_proj", "q_proj.weight", True),
        ("*_proj", "q_projection.weight", False),
        ("encoder.*.bias", "encoder.layers.0.fc.bias", True),
        ("encoder.", "encoder.weight", True),
        ("_orig_mod.encoder", "encoder.weight", True),
        ("a.b", "a_b", False),
        ("w[0]", "w[0].bias", True),
        (re.compile(r"s\.[0-3]\."), "layers.2.weight", True),
        (re.compile("LAYERS"), "layers.2.weight", False),
        (["head", re.compile("bias$")], "fc.bias", True),
        (None, "weight", False),
    ],
)
def test_patterns(pattern, name, matches):
    patterns = Patterns(pattern)
    assert patterns.matches(name) == matches
    assert pickle.loads(pickle.dumps(patterns)).matches(name) == matches


def test_patterns_iterate_as_written():
    patterns = Patterns(item for item in ["Lora_*", re.compile("x$")])
    assert [str(pattern) for pattern in patterns] == ["Lora_*", "x$"]
    assert patterns
    assert not Patterns([])


@pytest.mark.parametrize("value", [3, b"x", [None], [["x"]], {"a": "b"}, re.compile(b"x"), "", "."])
def test_bad_patterns_name_the_option(value):
    with pytest.raises(ValueError if isinstance(value, str) else TypeError, match="ignore"):
        Patterns(value, "ignore")


@pytest.mark.parametrize("typo", ["cam_encodr", "cam", "blocks.0.camencoder"])
def test_unmatched_pattern_gives_the_nearest_names(typo):
    names = ["a.weight", "b.weight", "c.weight", "head.bias", "blocks.0.cam_encoder.weight"]
    Patterns(["head", "cam_*"], "expect_update").require_matches(iter(names))
    with pytest.raises(ValueError, match=rf"expect_update pattern '{typo}'.*: blocks\.0\.cam_enc"):
        Patterns(["head", typo], "expect_update").require_matches(names)


def test_strip_wrappers():
    name = "_orig_mod.module.0._fsdp_wrapped_module._checkpoint_wrapped_module.my_orig_mod"
    assert strip_wrappers(name) == "module.0.my_orig_mod"


def compiled(module):
    return torch.compile(module, backend="eager")


def in_fabric(module):
    from lightning.fabric import Fabric

    return Fabric(accelerator="cpu", devices=1).setup(module)


@pytest.mark.parametrize("wrap", [nn.DataParallel, compiled, checkpoint_wrapper, in_fabric])
def test_wrappers_leave_names_alone(wrap):
    inner = nn.Linear(1, 1)
    model = nn.ModuleDict({"module": nn.Sequential(nn.Linear(1, 1), inner)})
    modules, keys = list(model.named_modules()), list(model.state_dict())
    model["module"][1] = wrap(inner)
    wrapped = nn.DataParallel(wrap(model))
    assert list(named_modules(wrapped)) == modules
    located = dict(locate(wrapped, key) for key in wrapped.state_dict())
    assert list(located) == keys
    assert located["module.1.bias"] is inner


def test_a_shared_module_is_named_once_as_torch_names_it():
    shared = nn.Linear(1, 1)
    model = nn.Sequential(nn.Sequential(shared), shared)
    assert list(named_modules(model)) == list(model.named_modules())


def numbered(keys):
    return {key: torch.tensor(float(number)) for number, key in enumerate(keys)}


@pytest.mark.parametrize(
    ("before", "after", "common"),
    [
        (["module.a.w", "module.b"], ["a.w", "b"], ["a.w", "b"]),
        (["module.a.w"], ["_orig_mod.module.a.w"], ["a.w"]),
        (["net.w", "b"], ["net.module.w", "b"], ["net.w", "b"]),
        (["module.w", "w"], ["module.w", "w"], ["module.w", "w"]),
        (["module.module.w", "module.w"], ["module.w", "w"], ["module.w", "w"]),
        (["w", "_orig_mod.w"], ["w", "_orig_mod.w"], ["w", "_orig_mod.w"]),
    ],
)
def test_wrapped_keys_are_matched_up(before, after, common):
    report = compare(numbered(before), numbered(after))
    assert (list(report.tensors), report.summary.changed) == (common, 0)
    assert (report.only_before, report.only_after) == ([], [])


def test_keys_on_one_side_only():
    report = compare(numbered(["module.w", "module.old"]), numbered(["w", "new"]))
    assert (list(report.tensors), report.only_before, report.only_after) == (
        ["w"],
        ["old"],
        ["new"],
    )
    assert compare(numbered(["w", "module.w"]), numbered(["w"])).only_before == ["module.w"]


def test_a_regex_can_be_written_as_text():
    patterns = Patterns([r"re:^0\.", "head"])
    assert list(filter(patterns.matches, ["0.w", "10.w", "a.0.w", "head.w"])) == ["0.w", "head.w"]
    with pytest.raises(ValueError, match=r"ignore: 're:\(' is not a valid regular expression"):
        Patterns("re:(", "ignore")
