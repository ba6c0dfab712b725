"""Changes that training does not make, each beside a healthy run that looks like it."""

import json

import pytest
import torch
from torch import nn
from typer.testing import CliRunner

from ckpt_callbacks import compare
from ckpt_callbacks._cli import app
from tests.compare.helpers import finding, found, saved, snapshot, tiny, tuned


def mlp(width=32):
    layers = [nn.Linear(width, width) for _ in range(4)]
    return nn.Sequential(*(each for layer in layers for each in (layer, nn.Tanh())))


def train(model, steps, shape=(32, 32), **options):
    before = snapshot(model)
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], **options)
    for _ in range(steps):
        inputs = torch.randn(shape)
        optimizer.zero_grad()
        outputs = model(inputs)
        (outputs - inputs.flatten(1)[:, : outputs.shape[1]].sin()).square().mean().backward()
        optimizer.step()
    return before, snapshot(model)


@pytest.mark.parametrize("scale", [0.1, 1, 3])
@pytest.mark.parametrize("steps", [0, 20])
def test_a_layer_that_was_drawn_afresh(scale, steps):
    model = mlp()
    base = train(model, 30, lr=1e-2)[1]
    nn.init.normal_(model[2].weight, std=scale * float(base["2.weight"].std()))
    report = compare(base, train(model, steps, lr=1e-4)[1])
    assert [(f.rule, f.severity, f.names) for f in report.findings] == [
        ("reinitialised", "warning", ["2.weight"])
    ]


@pytest.mark.parametrize(("lr", "decay"), [(1e-3, 0.0), (1e-2, 0.01), (1e-2, 0.3)])
@pytest.mark.parametrize("start", [1.0, 1e-3])
def test_training_from_scratch_is_quiet_though_a_layer_starts_near_zero(lr, decay, start):
    model = mlp()
    model[6].weight.data *= start
    assert found(*train(model, 200, lr=lr, weight_decay=decay)) == []


@pytest.mark.parametrize(("step", "level"), [(0, "info"), (500, "warning")])
def test_a_model_that_was_never_loaded(step, level):
    before = {"model": mlp().state_dict(), "step": step}
    assert found(before, {"model": mlp().state_dict(), "step": 900}) == [("reinitialised", level)]


@pytest.mark.parametrize(
    ("task", "head", "level"),
    [
        ("ForCausalLM", "lm_head.weight", "warning"),
        ("ForSequenceClassification", "score.weight", "info"),
    ],
)
def test_a_fresh_head_is_a_note_unless_it_is_the_vocabulary(task, head, level):
    before = tiny("Llama", task, num_labels=8).state_dict()
    after = tuned(before) | {head: 0.02 * torch.randn_like(before[head])}
    assert found(before, after) == [("reinitialised", level)]


def test_norms_that_were_skipped_on_loading():
    fresh = tiny("Bert", "Model").state_dict()
    before = tuned(fresh, 0.1)
    norms = {name: tensor for name, tensor in fresh.items() if "LayerNorm" in name}
    assert set(finding(compare(before, tuned(before | norms)), "reinitialised").names) == set(norms)
    assert found(tuned(fresh), tuned(fresh)) == []


@pytest.mark.parametrize(("lr", "expected"), [(3.0, [("blown-up", "warning")]), (3e-2, [])])
def test_a_run_that_blew_up(lr, expected):
    assert found(*train(mlp(), 20, lr=lr, weight_decay=0)) == expected


@pytest.mark.parametrize(("tails", "is_reported"), [(3, True), (1, False)])
@pytest.mark.parametrize(("layers", "factor"), [(4, 6), (1, 20)])
def test_trained_weights_may_grow_less_than_a_random_start(tails, is_reported, layers, factor):
    before = {f"{i}.weight": 0.02 * torch.randn(32, 32) ** tails for i in range(4)}
    after = tuned(before) | {n: factor * before[n] for n in list(before)[:layers]}
    assert found(before, after) == [("blown-up", "warning")] * is_reported


def test_a_wiped_matrix_and_a_norm_that_blew_up():
    before = mlp().state_dict() | {"norm.weight": torch.ones(32)}
    after = tuned(before) | {"2.weight": torch.zeros(32, 32), "norm.weight": torch.full((32,), 1e3)}
    names = {f.rule: f.names for f in compare(before, after).findings}
    assert names == {"reinitialised": ["2.weight"], "blown-up": ["norm.weight"]}


def test_a_queue_of_features_is_meant_to_be_overwritten():
    before = mlp().state_dict() | {"queue": torch.randn(32, 64)}
    assert found(before, tuned(before) | {"queue": torch.randn(32, 64)}) == []


def test_one_layer_that_blew_up():
    before = mlp().state_dict()
    after = tuned(before) | {"4.weight": 10 * torch.randn(32, 32)}
    assert [(f.rule, f.names) for f in compare(before, after).findings] == [
        ("blown-up", ["4.weight"])
    ]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("factor", [0.9, 0.5, 0.1, 0.02])
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1, 0.3), (1, 0.1)])
def test_only_a_shrink_that_keeps_the_values_is_decay(dtype, factor, mean, spread):
    ours, theirs = (mean + spread * torch.randn(2, 512)).to(dtype)
    assert found({"w": ours}, {"w": factor * ours}) == [("decay-only", "warning")]
    assert found({"w": ours}, {"w": factor * theirs}) == []


def convnet(affine=True):
    backbone = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8, affine=affine), nn.Flatten())
    return nn.Sequential(backbone, nn.Linear(32, 4))


@pytest.mark.parametrize("affine", [True, False])
@pytest.mark.parametrize("in_train_mode", [True, False])
def test_statistics_that_moved_in_a_frozen_backbone(affine, in_train_mode):
    model = convnet(affine)
    model[0].requires_grad_(False).train(in_train_mode)
    report = compare(*train(model, 3, (8, 3, 4, 4)))
    assert [(f.rule, f.severity, f.names) for f in report.findings] == [
        ("frozen-stats-drift", "warning", ["0.1.running_mean", "0.1.running_var"])
    ] * in_train_mode


@pytest.mark.parametrize("affine", [True, False])
def test_statistics_may_follow_a_layer_that_learns(affine):
    model = convnet(affine)
    model[0][1].requires_grad_(False)
    assert found(*train(model, 3, (8, 3, 4, 4))) == []


def test_a_bias_that_batch_norm_cancels_may_decay():
    before = convnet().state_dict()
    after = tuned(before) | {"0.0.bias": 0.9 * before["0.0.bias"]}
    assert found(before, after) == []
    assert found(before, after | {"0.0.weight": 0.9 * before["0.0.weight"]}) == [
        ("decay-only", "warning")
    ]


def test_statistics_that_moved_under_a_new_head():
    model = convnet()
    model[0].requires_grad_(False)
    before, after = train(model, 3, (8, 3, 4, 4))
    del before["1.weight"], before["1.bias"]
    after["head.weight"], after["head.bias"] = after.pop("1.weight"), after.pop("1.bias")
    assert ("frozen-stats-drift", "warning") in found(before, after)


def test_counters_and_statistics_are_not_among_the_weights_sizes():
    before, after = train(convnet(), 3, (8, 3, 4, 4))
    after["0.1.num_batches_tracked"] += 375_000
    after["0.1.running_var"] += 5000
    weights = [name for name in after if name.endswith(("weight", "bias"))]
    old, new = (
        torch.cat([side[n].flatten() for n in weights]).double() for side in (before, after)
    )

    report = compare(before, after)
    assert report.summary.relative_update == pytest.approx(float((new - old).norm() / old.norm()))
    assert report.summary.max_abs_after == report.categories["norm"].max_abs_after < 1.1
    assert report.categories["norm"].max_delta < 0.01
    assert (report.summary.changed, report.summary.max_delta) == (len(after), 375_003)
    assert "e+0" not in str(report).replace("e+00", "")

    command = ["inspect", saved(after, "a.safetensors")]
    contents = json.loads(CliRunner().invoke(app, [*command, "--json"]).stdout)
    assert contents["summary"]["max_abs"] == pytest.approx(float(new.abs().max()))
    assert contents["summary"]["mean_abs"] == pytest.approx(float(new.abs().mean()))
    assert "e+0" not in CliRunner().invoke(app, command).stdout.partition("Categories")[2].replace(
        "e+00", ""
    )
