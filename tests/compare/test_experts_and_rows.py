"""Inside a tensor, files show what a live run does."""

import pytest
import torch
from torch import nn

from ckpt_callbacks import compare
from ckpt_callbacks._compare import tensors
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.compare.helpers import assert_figures, finding, found, saved, snapshot, tiny, tuned

EXPERTS = "model.layers.0.mlp.experts"


def fused(experts=8):
    return {
        "model.layers.0.mlp.gate.weight": torch.randn(experts, 16),
        f"{EXPERTS}.gate_up_proj": torch.randn(experts, 24, 16),
        f"{EXPERTS}.down_proj": torch.randn(experts, 16, 12),
    }


def separate(weights, block="mlp", parts=("gate_proj", "up_proj", "down_proj")):
    stacks = *weights[f"{EXPERTS}.gate_up_proj"].chunk(2, 1), weights[f"{EXPERTS}.down_proj"]
    split = {"model.layers.0.mlp.gate.weight": weights["model.layers.0.mlp.gate.weight"]}
    for part, stack in zip(parts, stacks, strict=True):
        split |= {f"{EXPERTS}.{i}.{part}.weight": matrix for i, matrix in enumerate(stack)}
    return {name.replace("mlp", block): tensor for name, tensor in split.items()}


LAYOUTS = {
    "fused": dict,
    "separate": separate,
    "mixtral": lambda weights: separate(weights, "block_sparse_moe", ("w1", "w3", "w2")),
    "inputs first": lambda weights: {n: t.mT if t.dim() == 3 else t for n, t in weights.items()},
}


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_each_layout_gives_the_figures_of_the_fused_tensors(layout):
    before = fused(12)  # so that 10 and 11 sort before 2
    after = tuned(before, 0.01)
    report = compare(saved(layout(before), "a.safetensors"), after)
    assert (sorted(report.tensors), report.findings) == (sorted(after), [])
    for name in after:
        assert_figures(report.tensors[name], before[name], after[name])
    assert compare(after, "a.safetensors").summary.max_delta == report.summary.max_delta


def test_a_missing_expert_is_not_papered_over():
    before = fused()
    partial = separate(tuned(before))
    del partial[f"{EXPERTS}.3.up_proj.weight"]
    assert f"{EXPERTS}.gate_up_proj" in finding(compare(before, partial), "keys-differ").names


@pytest.mark.parametrize("decay", [1.0, 0.99])
@pytest.mark.parametrize(
    ("earlier", "later"), [(dict, dict), (separate, separate), (separate, dict)]
)
def test_idle_experts(earlier, later, decay):
    def report(idle, **steps):
        before = fused()
        after = tuned(before, 0.01)
        for name in list(before)[1:]:
            after[name][idle] = decay * before[name][idle]
        sides = {"model": earlier(before), "step": 0}, {"model": later(after), **steps}
        return compare(*sides)

    (starved,) = report([2, 3, 4]).findings
    assert (starved.rule, starved.severity) == ("idle-experts", "warning")
    assert f"{EXPERTS}: experts 2-4 of 8" in starved.message
    assert str(report([2])).startswith("OK")
    assert str(report([2, 3, 4], step=2)).startswith("OK")


@pytest.mark.parametrize("layout", [dict, separate])
def test_one_expert_that_was_drawn_afresh(layout):
    before = fused()
    after = tuned(before)
    after[f"{EXPERTS}.down_proj"][5].normal_()
    assert found(layout(before), layout(after)) == [("reinitialised", "warning")]


@pytest.mark.parametrize("steps", [30, 400])
@pytest.mark.parametrize("layout", [dict, separate])
def test_experts_that_an_l2_term_pulls_to_zero(layout, steps):
    before = {name: 0.02 * tensor for name, tensor in fused().items()}
    after = {name: tensor.clone().requires_grad_() for name, tensor in before.items()}
    optimizer = torch.optim.Adam(after.values(), lr=3e-4, weight_decay=1e-4)
    for _ in range(steps):
        for tensor in after.values():
            tensor.grad = torch.randn_like(tensor)
            if tensor.dim() == 3:
                tensor.grad[4:] = 0
        optimizer.step()
    assert found(layout(before), layout(after)) == [("idle-experts", "warning")]


def run(model, tokens):
    """The rules that warned in a live run, and the report on the saves before and after it."""
    optimizer = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-3)
    with ParamUpdateMonitor(model, optimizer, patience_steps=5, device_check=False) as monitor:
        for _ in range(25):
            ids = torch.randint(tokens, (8, 16))
            optimizer.zero_grad()
            model(ids, labels=ids).loss.backward()
            optimizer.step()
            monitor.step()
    model.save_pretrained("after")
    reports = monitor, compare("before", "after")
    return [[f.rule for f in each.findings if f.severity != "info"] for each in reports]


@pytest.mark.filterwarnings(r"ignore:step \d+")
@pytest.mark.parametrize("is_starved", [True, False])
def test_starved_experts_live_and_in_files(is_starved):
    model = tiny("Mixtral", num_hidden_layers=1, num_local_experts=8)
    if is_starved:  # The same input feature for all tokens, which the router holds against 4 to 7.
        model.model.embed_tokens.weight.data[:, 0] = 1
        (router,) = (p for name, p in model.named_parameters() if name.endswith(".gate.weight"))
        router.data[4:, 0] = -10
    model.save_pretrained("before")
    assert run(model, 64) == [["idle-experts"] * is_starved] * 2


@pytest.mark.filterwarnings(r"ignore:step \d+")
@pytest.mark.parametrize("is_frozen", [True, False])
def test_added_tokens_live_and_in_files(is_frozen):
    model = tiny("Llama", num_hidden_layers=1)
    model.save_pretrained("before")
    model.resize_token_embeddings(68)
    for table in (model.model.embed_tokens, model.lm_head):
        table.requires_grad_(not is_frozen)
    assert run(model, 68) == [["untrained-rows"] * is_frozen] * 2
    told = finding(compare("before", "after"), "shape-changed")
    assert (told.severity, "were not trained" in told.message) == ("info", is_frozen)


def grown(rows, table="embed.weight", learns=True, dtype=torch.float32):
    """A pair of models whose table gains ``rows(table)``."""
    before = {table: torch.randn(40, 16) + 0.3, "body.weight": torch.randn(16, 16)}
    after = tuned(before, 0.05)
    after[table] = torch.cat([(after if learns else before)[table], rows(before[table])])
    return [{name: t.to(dtype) for name, t in side.items()} for side in (before, after)]


def at_mean(count, noise=0.0):
    return lambda table: table.mean(0) + noise * torch.randn(count, 16)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("block", [32, 4096])
@pytest.mark.parametrize(
    ("rows", "learns", "words", "warns"),
    [
        (at_mean(5, 3e-5), True, "were not trained", True),
        (at_mean(1), False, "were not trained", True),
        (at_mean(1), True, "were not trained", False),  # as a padding token is
        (lambda table: torch.zeros(5, 16), False, "were not trained", True),
        (lambda table: table[:1].expand(5, 16), False, "were not trained", True),
        (at_mean(5, 0.05), True, "the new ones trained, unless", False),
        (at_mean(5, 0.05), False, "trained alone or are a random start", False),
        (lambda t: torch.cat([at_mean(2, 0.05)(t), at_mean(3)(t)]), True, "except 42-44", False),
    ],
)
def test_whether_added_rows_trained(rows, learns, words, warns, block, dtype, monkeypatch):
    monkeypatch.setattr(tensors, "_BLOCK_VALUES", block)
    report = compare(*grown(rows, learns=learns, dtype=dtype))
    assert words in finding(report, "shape-changed").message
    assert [f.rule for f in report.findings if f.severity != "info"] == ["untrained-rows"] * warns


@pytest.mark.parametrize("table", ["embed.weight", "0.weight"])
def test_a_resized_table_is_compared_in_its_shared_rows(table):
    before, after = grown(at_mean(5, 0.05), table)
    figures = compare(saved(before, "a.safetensors"), saved(after, "b.safetensors")).tensors[table]
    assert_figures(figures, before[table], after[table][:40])
    assert (figures.shape_before, figures.shape) == ((40, 16), (45, 16))
    assert figures.mean_abs_after == pytest.approx(float(after[table].abs().mean()))
    assert_figures(compare(after, before).tensors[table], after[table][:40], before[table])
    after[table][-1, 0] = float("nan")
    assert found(before, after)[0] == ("non-finite", "error")


def test_gaining_untrained_rows_is_no_learning():
    assert ("expected-update", "error") in found(
        *grown(at_mean(5), learns=False), expect_update="embed"
    )
    unsure = grown(at_mean(5, 0.05), learns=False)
    assert found(*unsure, expect_update="embed")[0] == ("expected-update", "warning")
    assert found(*unsure, ignore="body")[0] == ("nothing-updated", "warning")
    assert found(*grown(at_mean(5), learns=False), expect_frozen="embed") == [
        ("shape-changed", "info")
    ]


@pytest.mark.parametrize("has_added_rows", [True, False])
def test_untrained_rows_at_the_end_of_a_frozen_table(has_added_rows):
    model = nn.ModuleDict({"embed": nn.Embedding(40, 16), "body": nn.Linear(16, 16)})
    if has_added_rows:
        model["embed"].weight.data[36:] = model["embed"].weight.data.mean(0)
    before = snapshot(model)
    after = tuned(before) | {"embed.weight": before["embed.weight"].clone()}
    assert found(before, after) == [("untrained-rows", "info")] * has_added_rows
