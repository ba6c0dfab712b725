import pickle
import re

import pytest
from torch import nn

from ckpt_callbacks._compat.torch_modules import locate
from ckpt_callbacks._core.categories import Categories
from ckpt_callbacks._core.model.kinds import kind_of, kinds_of

# For each architecture, parts of names and the kind of every tensor whose name holds that part.
EXPECTED = {
    "llama": {"gate_proj": "mlp", "o_proj": "attention", "layernorm": "norm", "lm_head": "head"},
    "mixtral": {"experts": "moe", ".gate.": "moe", "q_proj": "attention"},
    "gpt2": {"attn.c_proj": "attention", "mlp.c_proj": "mlp", "ln_": "norm", "wpe": "embedding"},
    "bert": {
        "LayerNorm": "norm",
        "attention.output.dense": "attention",
        "0.output.dense": "mlp",
        "intermediate": "mlp",
        "pooler": "head",
        "word_embeddings": "embedding",
    },
    "t5": {"Attention.": "attention", "DenseReluDense": "mlp", "shared": "embedding"},
    "vit": {"embeddings": "embedding", "classifier": "head", "layernorm": "norm"},
    "whisper": {"attn_layer_norm": "norm", "fc1": "mlp", "conv1": "conv", "proj_out": "head"},
    "resnet": {"convolution": "conv", "normalization": "norm", "classifier": "head"},
    "unet": {".ff.": "mlp", "to_out": "attention", "norm": "norm", "conv_shortcut": "conv"},
    "dit": {"attn1": "attention", ".ff.": "mlp", "embedder": "embedding", "proj_out": "head"},
    "lora": {"_A.": "lora_a", "_B.": "lora_b", "q_proj.base_layer": "attention"},
    "dora": {"_B.": "lora_b", "gate_proj.lora_magnitude_vector": "mlp"},
    "prompt": {"prompt_encoder": "embedding"},
    "sequential": {"0.": "conv", "1.": "norm", "2.": "linear", "3.": "norm"},
    "transformer": {"attn": "attention", "linear": "mlp", "norm": "norm"},
    "lstm": {"_l0": "linear"},
}


@pytest.mark.parametrize("architecture", EXPECTED)
def test_real_architectures(architecture):
    from tests.core.architectures import BUILDERS  # slow to import, so not while collecting

    model = BUILDERS[architecture]()
    shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
    owners = {name: locate(model, name)[1] for name in shapes}
    kinds = kinds_of(shapes)
    assert kinds == kinds_of(shapes, owners)
    assert kinds == {name: kind_of(name, owner) for name, owner in owners.items()}
    assert "other" not in kinds.values()
    for part, kind in EXPECTED[architecture].items():
        assert {kinds[name] for name in kinds if part in name} == {kind}, part


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("layers.0.self_attn.q_norm.weight", "norm"),
        ("layers.0.attention_norm.weight", "norm"),
        ("layers.0.block_sparse_moe.experts.3.w1.weight", "moe"),
        ("layers.0.mlp.shared_expert.gate_proj.weight", "moe"),
        ("layers.0.attn.router.weight", "moe"),
        ("action_expert.layers.0.self_attn.q_proj.weight", "attention"),
        ("layers.0.experts.1.up_proj.lora_B.weight", "lora_b"),
        ("lora_unet_down_blocks_0_attn1_to_q.lora_up.weight", "lora_b"),
        ("attn1.to_q.lora.down.weight", "lora_a"),
        ("layers.0.attention.wo.weight", "attention"),
        ("layers.0.feed_forward.w1.weight", "mlp"),
        ("output.weight", "head"),
        ("embed_out.weight", "head"),
        ("layer1.0.bn2.bias", "norm"),
        ("fc1.weight", "linear"),
        ("blocks.0.gate", "other"),
        ("diffusion.offset", "other"),
        ("normal_map.scale", "other"),
        ("flora_bias", "other"),
    ],
)
def test_kind_by_name(name, kind):
    assert kind_of(name) == kind


def test_name_comes_before_type_except_for_norms():
    assert kind_of("table.weight", nn.Embedding(2, 2)) == "embedding"
    assert kind_of("proj.weight", nn.Conv2d(1, 1, 1)) == "conv"
    assert kind_of("attn.0.weight", nn.Linear(2, 2)) == "attention"
    assert kind_of("attn.1.weight", nn.GroupNorm(1, 2)) == "norm"
    assert kind_of("act.weight", nn.PReLU()) == "other"


def test_a_gate_is_a_router_only_beside_experts():
    gate = "layers.0.mlp.gate.weight"
    assert kinds_of({gate: (2, 2), "layers.0.mlp.up.weight": (2, 2)})[gate] == "mlp"
    assert kinds_of({gate: (2, 2), "layers.0.mlp.experts.0.up.weight": (2, 2)})[gate] == "moe"


def test_framepack_preset_goes_by_substring_and_first_match():
    preset = Categories("framepack")
    expected = {
        "blocks.0.attn.processor.weight": "moe",
        "blocks.0.mlp.gate_proj.weight": "moe",
        "blocks.0.attn.Cam_Encoder.weight": "camera",
        "clean_x_embedder.proj_2x.weight": "framepack",
        "blocks.0.self_attn.q.weight": "attention",
        "head.weight": "other",
    }
    assert {name: preset.of(name, "linear") for name in expected} == expected
    assert preset.critical == ("moe", "cam_encoder", "projector", "clean_x_embedder")
    assert Categories(None).critical == ()


def test_modules_preset():
    names = ["scale", "encoder.0.weight", "all.weight", "decoder.weight"]
    preset = Categories("modules")
    found = [preset.of(name, "linear") for name in names]
    assert preset.order(found * 2) == ["encoder", "all_", "decoder", "other"]


def test_own_categories_keep_their_order_through_pickling():
    spec = {"first": "layers.0", "unused": "nothing", "attn": ["*attn", re.compile("qkv")]}
    categories = pickle.loads(pickle.dumps(Categories(spec)))
    names = ["head.weight", "layers.1.qkv.bias", "layers.0.self_attn.bias", "layers.1.attn.bias"]
    found = [categories.of(name, "linear") for name in names]
    assert found == ["other", "attn", "first", "attn"]
    assert categories.order(found) == ["first", "attn", "other"]


@pytest.mark.parametrize(
    ("spec", "error", "text"),
    [
        ("framepak", ValueError, "framepack"),
        (["attn"], TypeError, "mapping"),
        ({"all": "*"}, ValueError, "whole model"),
        ({"": "x"}, ValueError, "empty name"),
        ({1: "x"}, TypeError, "text"),
        ({"a": []}, ValueError, "no patterns"),
        ({"a": 3}, TypeError, r"categories\['a'\]"),
    ],
)
def test_bad_categories(spec, error, text):
    with pytest.raises(error, match=text):
        Categories(spec)
