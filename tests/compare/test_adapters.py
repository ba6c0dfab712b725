"""An adapter against its base gives the figures of peft's own merge, or is refused by name."""

import copy
import json
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from ckpt_callbacks import CheckpointError, compare
from ckpt_callbacks._compare import streaming
from tests.compare.helpers import assert_figures, finding, found, saved, snapshot, tiny

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
needs_a_true_merge = pytest.mark.skipif(
    peft.__version__.startswith("0.15."),
    reason="this peft's merge leaves lora_bias unscaled, and adds out_proj's change twice",
)


def convnet():
    return nn.Sequential(nn.Conv2d(3, 8, 3), nn.Conv2d(8, 6, 1), nn.Conv1d(6, 4, 5))


MODELS = {
    "llama": lambda: tiny("Llama"),
    "gpt2": lambda: tiny("GPT2", "LMHeadModel"),
    "bert": lambda: tiny("Bert", "ForSequenceClassification"),
    "convnet": convnet,
    "attention": lambda: nn.ModuleDict({"attn": nn.MultiheadAttention(8, 2)}),
}


def adapted(model, config=None, size=0.05, **options):
    """Saves a trained adapter as ``adapter``."""
    config = config or peft.LoraConfig(**{"r": 4, "lora_alpha": 12} | options)
    model = peft.get_peft_model(copy.deepcopy(model), config)
    for parameter in model.parameters():
        if parameter.requires_grad:
            parameter.data += size * torch.randn_like(parameter)
    model.save_pretrained("adapter")
    return model


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", {"target_modules": "all-linear"}),
        ("llama", {"use_rslora": True, "init_lora_weights": "gaussian"}),
        (
            "llama",
            {"rank_pattern": {"v_proj": 2}, "alpha_pattern": {r"1\..*q_proj": 3, "v_proj": 9}},
        ),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama", {"modules_to_save": ["lm_head", "norm"]}),
        ("gpt2", {"target_modules": ["c_attn", "c_proj"]}),
        ("gpt2", {"target_modules": ["attn.c_proj"]}),
        ("bert", {"task_type": "SEQ_CLS", "bias": "all"}),
        pytest.param("bert", {"lora_bias": True}, marks=needs_a_true_merge),
        ("convnet", {"target_modules": ["0", "1", "2"]}),
        pytest.param("attention", {"target_modules": ["attn"]}, marks=needs_a_true_merge),
    ],
    ids=str,
)
def test_the_figures_are_those_of_pefts_merge(family, options, monkeypatch):
    monkeypatch.setattr(streaming, "_BUFFER_BYTES", 1984)  # which cuts rows in two
    base = MODELS[family]()
    before = snapshot(base)
    merged = adapted(base, **options).double().merge_and_unload().state_dict()
    report = compare(saved(before, "base.safetensors"), "adapter")
    assert (sorted(report.tensors), report.findings) == (sorted(merged), [])
    assert report.summary.changed > 0
    for name, figures in report.tensors.items():
        assert_figures(figures, before[name], merged[name])
    assert compare("adapter", base).summary.max_delta == pytest.approx(report.summary.max_delta)


def test_a_change_too_small_for_the_bases_dtype_is_still_measured():
    base = tiny("Llama").bfloat16()
    merged = adapted(base, size=1e-5).double().merge_and_unload().state_dict()
    report, name = compare(base, "adapter"), "model.layers.0.self_attn.q_proj.weight"
    assert (report.findings, report.tensors[name].dtype) == ([], "bfloat16")
    assert_figures(report.tensors[name], base.state_dict()[name], merged[name], rel=1e-3)


def test_a_base_without_the_prefix_and_without_its_tied_head():
    model = tiny("GPT2", "LMHeadModel")
    model.transformer.save_pretrained("base")
    trained = adapted(model, target_modules=["c_attn", "attn.c_proj", "lm_head"])
    report, layers = compare("base", "adapter"), trained.base_model.model
    for name, layer in {
        "h.1.attn.c_proj": layers.transformer.h[1].attn.c_proj,
        "lm_head": layers.lm_head,
    }.items():
        weight = layer.base_layer.weight
        assert_figures(
            report.tensors[f"{name}.weight"], weight, weight + layer.get_delta_weight("default")
        )


def test_an_adapter_with_a_new_head_and_new_tokens():
    model = tiny("Bert", "ForSequenceClassification")
    model.bert.save_pretrained("base")
    model.resize_token_embeddings(68)
    adapted(model, task_type="SEQ_CLS").save_pretrained("adapter", save_embedding_layers=True)
    report = compare("base", "adapter")
    assert sorted(report.only_after) == ["classifier.bias", "classifier.weight"]
    assert [f.rule for f in report.findings if f.severity != "info"] == ["untrained-rows"]


def test_a_base_whose_layers_are_renamed_on_loading():
    model = tiny("ViT", "Model", image_size=16, patch_size=8)
    model.save_pretrained("base")
    merged = adapted(model, target_modules="all-linear").merge_and_unload()
    merged.save_pretrained("merged")
    report, expected = compare("base", "adapter"), compare("base", "merged")
    assert report.summary.changed == expected.summary.changed == 13
    for name, figures in expected.tensors.items():
        assert report.tensors[name].max_delta == pytest.approx(figures.max_delta, rel=1e-4)


@pytest.mark.parametrize("alphas", [{"unet": 4, "text_encoder": 32}, None])
def test_each_component_of_a_diffusers_adapter_has_its_own_scale(alphas):
    spellings = {"unet": "to_q.lora", "text_encoder": "q_proj.lora_linear_layer"}
    factors = {
        f"{part}.{name}.{half}.weight": 0.1 * torch.randn(size)
        for part, name in spellings.items()
        for half, size in {"down": (2, 8), "up": (8, 2)}.items()
    }
    fields = {f"{part}.lora_alpha": alpha for part, alpha in (alphas or {}).items()}
    path = "pytorch_lora_weights.safetensors"
    save_file(factors, path, alphas and {"lora_adapter_metadata": json.dumps(fields)})
    for part, name in spellings.items():
        weight, target = torch.randn(8, 8), name.partition(".")[0] + ".weight"
        change = factors[f"{part}.{name}.up.weight"] @ factors[f"{part}.{name}.down.weight"]
        merged = weight + change * (alphas[part] / 2 if alphas else 1)
        report = compare({target: weight}, path)
        assert_figures(report.tensors[target], weight, merged)
        assert "are left out" in report.notes[1]
        assert_figures(compare({target: weight}, path, key=part).tensors[target], weight, merged)


def test_an_adapter_that_cannot_be_merged_is_said_to_be_unmerged():
    base = tiny("Llama")
    model = adapted(base, modules_to_save=["lm_head"])
    for later in (model, peft.get_peft_model_state_dict(model)):
        report = compare(base, later)
        assert "lm_head.weight" in report.tensors
        assert "is not merged into these figures" in report.notes[0]


def test_an_untrained_or_broken_adapter():
    base = tiny("Llama")
    adapted(base, size=0)
    assert found(base, "adapter") == [("adapter-untrained", "error")]
    assert ("expected-update", "error") in found(base, "adapter", expect_update="lora_B")
    adapted(base)
    assert found(base, "adapter", expect_update=["lora_B", "q_proj"], expect_frozen="mlp") == []
    factors = load_file("adapter/adapter_model.safetensors")
    next(iter(factors.values()))[0, 0] = float("nan")
    saved(factors, "adapter/adapter_model.safetensors")
    assert (
        "model.layers.0.self_attn.q_proj.weight"
        in finding(compare(base, "adapter"), "non-finite").names
    )


def refusal(base):
    with pytest.raises(CheckpointError, match=r"^adapter") as caught:
        compare(base, "adapter")
    return str(caught.value)


@pytest.mark.parametrize(
    ("config", "words"),
    [
        (lambda: peft.LoraConfig(use_dora=True), "DoRA"),
        (lambda: peft.LoraConfig(init_lora_weights="pissa"), "pissa"),
        (lambda: peft.LoraConfig(init_lora_weights="olora", modules_to_save=["norm"]), "olora"),
        (lambda: peft.AdaLoraConfig(total_step=9), "ADALORA"),
        (lambda: peft.IA3Config(), "IA3"),
        (lambda: peft.LoKrConfig(target_modules=["q_proj"]), "LOKR"),
        (
            lambda: peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2),
            "PROMPT_TUNING",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_variants_are_refused_by_name_but_compare_with_themselves(config, words):
    base = tiny("Llama")
    adapted(base, config())
    assert words in refusal(base)
    assert compare("adapter", "adapter").summary.changed == 0


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"use_next_years_idea": True}, "use_next_years_idea"),
        ({"target_parameters": ["experts.down_proj"]}, "target_parameters"),
        ({"lora_alpha": "16"}, "lora_alpha must be a number"),
        ({"lora_alpha": float("nan")}, "lora_alpha must be a number"),
        ({"alpha_pattern": {"(": 2}}, "is not valid"),
        ({"alpha_pattern": {"(.*)*x": 2}}, "repeats too much"),
        ({"alpha_pattern": ["q_proj"]}, "must map modules"),
    ],
)
def test_a_configuration_that_cannot_be_followed(fields, words):
    base, path = tiny("Llama"), Path("adapter/adapter_config.json")
    adapted(base)
    path.write_text(json.dumps(json.loads(path.read_text()) | fields), encoding="utf-16")
    assert words in refusal(base)


def test_the_wrong_base_or_no_scaling():
    base = tiny("Llama")
    adapted(base)
    assert "no weights for 'model.layers.1" in refusal(tiny("Llama", num_hidden_layers=1))
    assert "by 32x32 values, but the base's is 16x16" in refusal(tiny("Llama", hidden_size=16))
    assert "quantised" in refusal({n: t.to(torch.int8) for n, t in base.state_dict().items()})
    Path("adapter/adapter_config.json").unlink()
    assert "scaling is unknown" in refusal(base)
