"""The same weights under other names are compared, and other weights are not."""

import pytest
import torch
from torch import nn

from ckpt_callbacks import compare
from tests.compare.helpers import assert_figures, finding, found, saved, snapshot, tiny, tuned


def with_old_norms(weights):
    spellings = {"LayerNorm.weight": "LayerNorm.gamma", "LayerNorm.bias": "LayerNorm.beta"}
    for new, old in spellings.items():
        weights = {name.replace(new, old): tensor for name, tensor in weights.items()}
    return weights


@pytest.mark.parametrize("prefix", ["", "bert."])
def test_gamma_and_beta(prefix):
    before = tuned(tiny("Bert", "Model").state_dict(), 0.1)
    after = tuned(before)
    old = {prefix + name: tensor for name, tensor in with_old_norms(before).items()}
    report = compare(saved(old, "base.safetensors"), after)
    assert (sorted(report.tensors), report.findings) == (sorted(after), [])
    for name, figures in report.tensors.items():
        assert_figures(figures, before[name], after[name])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("norm", ["weight_norm", "spectral_norm"])
def test_normalised_weights_in_either_spelling(norm):
    old = nn.Sequential(getattr(nn.utils, norm)(nn.Conv1d(4, 6, 3)))
    new = nn.Sequential(getattr(nn.utils.parametrizations, norm)(nn.Conv1d(4, 6, 3)))
    report = compare(old, new)
    assert (len(report.tensors), report.findings) == (len(new.state_dict()), [])


def test_a_direction_is_not_taken_for_the_weight_that_it_was_folded_into():
    before = {f"{i}.weight_v": torch.randn(16, 16) for i in range(2)} | {"bias": torch.ones(4)}
    after = {name.removesuffix("_v"): 2 * tensor for name, tensor in before.items()}
    assert list(compare(before, after).tensors) == ["bias"]


def test_a_real_gamma_beside_a_weight_keeps_its_own_partner():
    before = {"block.gamma": torch.randn(8), "block.weight": torch.randn(8)}
    report = compare(before, {"block.weight": before["block.weight"] + 1})
    assert (report.only_before, report.summary.max_delta) == (["block.gamma"], pytest.approx(1))


def vision_names(layers, q, k, norm):
    shapes = {f"{q}.weight": (32, 32), f"{q}.bias": (32,), f"{k}.weight": (32, 32), norm: (32,)}
    return {f"{layers}.{i}.{name}": shape for i in range(2) for name, shape in shapes.items()}


@pytest.mark.parametrize("is_redrawn", [False, True])
def test_layers_that_a_library_renamed_are_known_by_their_values(is_redrawn):
    old = vision_names("encoder.layer", "attention.query", "attention.key", "norm.weight")
    new = vision_names("layers", "q_proj", "k_proj", "norm.weight")
    before = {name: torch.randn(s) if len(s) > 1 else torch.ones(s) for name, s in old.items()}
    after = dict(zip(new, tuned(before).values(), strict=True))
    if is_redrawn:
        after["layers.1.k_proj.weight"] = torch.randn(32, 32)
    report = compare(before, dict(reversed(after.items())))
    for earlier, later in zip(old, new, strict=True):
        assert_figures(report.tensors[later], before[earlier], after[later], rel=1e-3)
    assert "8 renamed tensors" in report.notes[0]
    assert [f.names for f in report.findings] == [["layers.1.k_proj.weight"]] * is_redrawn


def test_unrelated_layers_of_one_shape_are_not_paired():
    shared = {"stem.weight": torch.randn(8, 8)}
    before, after = (
        tuned(shared) | {f"{stem}{i}.weight": torch.randn(16, 16) for i in range(20)}
        for stem in "ab"
    )
    assert list(compare(before, after).tensors) == ["stem.weight"]


@pytest.mark.parametrize(
    ("family", "task"), [("ViT", "Model"), ("Mixtral", "ForCausalLM"), ("GPTNeoX", "ForCausalLM")]
)
def test_a_model_against_its_own_save(family, task):
    model = tiny(family, task, image_size=16, patch_size=8)
    model.save_pretrained("base")
    before, after = snapshot(model), tuned(model.state_dict())
    report = compare("base", after)
    assert (sorted(report.tensors), report.findings) == (sorted(after), [])
    for name, figures in report.tensors.items():
        assert_figures(figures, before[name], after[name], rel=1e-3)


def test_a_swapped_head_is_a_note_and_a_lost_one_a_warning():
    base = tiny("Bert", "ForPreTraining")
    model = tiny("Bert", "ForTokenClassification")
    model.load_state_dict(base.state_dict(), strict=False)
    after = tuned(model.state_dict())
    report = compare(base, after)
    assert str(report).startswith("OK")
    assert "classifier.weight" in finding(report, "keys-differ").names
    body = {name: t for name, t in after.items() if "classifier" not in name}
    assert found(model, body) == [("keys-differ", "warning")]
    del after["bert.encoder.layer.1.output.dense.weight"]
    assert found(base, after) == [("keys-differ", "warning"), ("keys-differ", "info")]


def test_a_head_that_is_no_longer_tied_is_a_warning():
    before = {"embed.weight": torch.randn(32, 8)}
    after = tuned(before) | {"lm_head.weight": torch.randn(32, 8)}
    assert found(before, after) == [("keys-differ", "warning")]


def test_a_new_head_on_a_frozen_body_is_no_error():
    body = {"body.weight": torch.randn(8, 8)}
    assert found(body, body | {"head.weight": torch.randn(2, 8)}) == [
        ("nothing-updated", "warning"),
        ("keys-differ", "info"),
    ]


@pytest.mark.parametrize(("widths", "level"), [((8, 16, 3), "info"), ((8, 20, 10), "warning")])
def test_other_outputs_are_a_note_and_another_width_a_warning(widths, level):
    def build(inputs, hidden, outputs):
        return nn.Sequential(
            nn.Linear(4, inputs), nn.Linear(inputs, hidden), nn.Linear(hidden, outputs)
        )

    before = build(8, 16, 10).state_dict()
    after = build(*widths).state_dict()
    after |= {n: t for n, t in tuned(before).items() if t.shape == after[n].shape}
    assert found(before, after) == [("shape-changed", level)]


def test_buffers_that_only_old_versions_save_are_a_note():
    before = nn.Linear(8, 8).state_dict()
    old = before | {"embeddings.position_ids": torch.arange(8)[None]}
    assert found(old, tuned(before)) == [("keys-differ", "info")]
