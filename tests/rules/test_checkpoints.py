"""Each checkpoint rule on weights from a real bug, beside its healthy twin."""

import copy

import pytest
import torch
from torch import nn

from ckpt_callbacks import compare

NAN, INF = float("nan"), float("inf")


class Lora(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Sequential(*(nn.Linear(32, 32) for _ in range(12))).requires_grad_(False)
        self.lora_A = nn.Linear(32, 4, bias=False)
        self.lora_B = nn.Linear(4, 32, bias=False)
        nn.init.zeros_(self.lora_B.weight)

    def forward(self, x):
        return self.base(x) + self.lora_B(self.lora_A(x))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def stack(layers=3):
    return nn.Sequential(*(nn.Linear(32, 32) for _ in range(layers)))


def trained(model, *, steps=3, lr=1e-2, scale=1.0, parameters=None, optimizer=torch.optim.AdamW):
    """The state before and after training."""
    before = copy.deepcopy(model.state_dict())
    stepper = optimizer(parameters or model.parameters(), lr=lr)
    for _ in range(steps):
        stepper.zero_grad()
        inputs = torch.randn(16, 32, dtype=next(model.parameters()).dtype)
        (scale * (model(inputs) - inputs).square().mean()).backward()
        stepper.step()
    return before, copy.deepcopy(model.state_dict())


def found(before, after, **options):
    return [(f.rule, f.severity) for f in compare(before, after, **options).findings]


def only(before, after, **options):
    (finding,) = compare(before, after, **options).findings
    return finding


@pytest.mark.parametrize("steps", [1, 5])
@pytest.mark.parametrize(
    "build",
    [
        stack,
        Lora,
        lambda: nn.Sequential(Lora(), Lora()),
        lambda: nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32)),
        lambda: nn.Sequential(nn.Linear(32, 32), nn.LayerNorm(32)),
        lambda: stack().bfloat16(),
    ],
)
def test_healthy_training_is_quiet(build, steps):
    assert found(*trained(build(), steps=steps)) == []


def test_nothing_updated_is_the_only_finding_for_equal_weights():
    assert found(*trained(stack(), lr=0)) == [("nothing-updated", "error")]


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.BatchNorm1d(32),
        lambda: nn.utils.spectral_norm(nn.Linear(32, 32)),
        lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(32, 32)),
    ],
)
def test_counters_and_statistics_are_no_update(layer):
    before, after = trained(nn.Sequential(nn.Linear(32, 32), layer()), lr=0)
    finding = only(before | {"seen": torch.tensor(1)}, after | {"seen": torch.tensor(2)})
    assert finding.rule == "nothing-updated"
    assert "Only counters and running statistics moved" in finding.message


def test_nothing_updated_follows_the_threshold_and_a_declaration_of_all():
    before, after = trained(stack())
    assert "more than 0.5" in only(before, after, threshold=0.5).message
    assert found(before, before, expect_frozen="*") == []


@pytest.mark.parametrize("bug", [{"scale": 0}, {"lr": 0}])
def test_an_untrained_adapter_is_one_finding(bug):
    finding = only(*trained(Lora(), **bug))
    assert (finding.rule, finding.severity) == ("adapter-untrained", "error")
    assert finding.names == ["lora_B.weight"]


def test_some_untrained_adapters_warn():
    model = nn.Sequential(Lora(), Lora())
    finding = only(*trained(model, parameters=model[1].parameters()))
    assert (finding.rule, finding.severity) == ("adapter-untrained", "warning")
    assert finding.names == ["0.lora_B.weight"]


def test_an_adapter_of_step_0_may_be_zero():
    start, end = trained(Lora())
    assert found(end, {"model": start, "step": 0}) == []
    assert found(end, {"model": start, "step": 1}) == [("adapter-untrained", "error")]


def test_an_embedding_adapter_starts_with_its_a_at_zero():
    before = {"e.lora_embedding_A": torch.zeros(4, 9), "e.lora_embedding_B": torch.randn(8, 4)}
    assert only(before, before).names == ["e.lora_embedding_A"]
    assert found(before, before | {"e.lora_embedding_A": torch.randn(4, 9)}) == []


def test_an_adapter_is_judged_against_its_bare_base():
    start, end = trained(Lora())
    base = {name: tensor for name, tensor in start.items() if "lora" not in name}
    assert found(base, end) == [("keys-differ", "warning")]
    assert found(base, start) == [("adapter-untrained", "error"), ("keys-differ", "warning")]


@pytest.mark.parametrize(("layers", "expected"), [(10, []), (11, [("few-updated", "warning")])])
def test_few_updated_starts_under_a_tenth(layers, expected):
    model = stack(layers)
    pair = trained(model, parameters=model[-1].parameters())
    assert found(*pair) == expected
    assert found(*pair, expect_frozen=[str(index) for index in range(layers - 1)]) == []


@pytest.mark.parametrize("name", ["prompt_encoder.default.embedding.weight", "0.ia3_l.default"])
def test_other_kinds_of_adapter_beside_their_base_are_quiet(name):
    base = stack(12).state_dict()
    assert found(base | {name: torch.randn(4, 8)}, base | {name: torch.randn(4, 8)}) == []


def test_few_updated_judges_the_adapters_when_only_their_base_moves():
    model = Lora()
    trained(model)
    finding = only(*trained(model, parameters=model.base.requires_grad_().parameters()))
    assert (finding.rule, finding.names) == ("few-updated", ["lora_A.weight", "lora_B.weight"])


@pytest.mark.parametrize(("lr", "expected"), [(1e-7, [("tiny-updates", "warning")]), (1e-6, [])])
def test_tiny_updates(lr, expected):
    assert found(*trained(stack(), lr=lr)) == expected


@pytest.mark.parametrize("lr", [1e-5, 3e-5, 1e-3, 1e-1])
def test_decay_only_is_the_only_finding_for_a_zero_gradient(lr):
    before, after = trained(stack(), scale=0, lr=lr, steps=5)
    finding = only(before, after)
    assert (finding.rule, finding.names) == ("decay-only", list(before))


def test_decay_only_names_just_the_idle_layer_even_in_rounded_saves():
    model = stack()
    for parameter in model[0].parameters():
        parameter.register_hook(torch.zeros_like)
    pair = trained(model, lr=0.05, steps=60)
    for dtype in (torch.float32, torch.bfloat16):
        finding = only(*({name: t.to(dtype) for name, t in state.items()} for state in pair))
        assert (finding.rule, finding.names) == ("decay-only", ["0.weight", "0.bias"])


def test_what_resembles_decay_is_not_reported():
    table = torch.randn(5000, 8)
    one_row_learned = table * 0.9
    one_row_learned[0, 0] += 1
    assert found({"weight": table}, {"weight": one_row_learned}) == []
    assert found({"weight": torch.ones(32)}, {"weight": torch.full((32,), 0.99)}) == []
    assert found({"scale": torch.tensor(2.0)}, {"scale": torch.tensor(1.9)}) == []


def test_an_unrouted_expert_is_only_information():
    before = {f"experts.{index}.weight": torch.randn(8, 8) for index in range(2)}
    after = {"experts.0.weight": before["experts.0.weight"] * 0.99}
    assert found(before, after | {"experts.1.weight": torch.randn(8, 8)}) == [
        ("decay-only", "info")
    ]


@pytest.mark.parametrize("threshold", [0, 1e-5])
def test_precision_loss_in_bfloat16_but_not_in_float32(threshold):
    assert found(*trained(stack(), lr=1e-5), threshold=threshold) == []
    pair = trained(stack().bfloat16(), lr=1e-5)
    assert found(*pair, threshold=threshold) == [("precision-loss", "warning")]


def test_sparse_but_large_updates_are_no_precision_loss():
    before = torch.randn(100, 16).bfloat16()
    after = before.clone()
    after[:3] += 0.5
    assert found({"embed.weight": before}, {"embed.weight": after}) == []


@pytest.mark.parametrize(
    ("name", "old", "new", "is_reported"),
    [
        ("fc.weight", [1, 2], [NAN, 2], True),
        ("fc.weight", [1, 2], [INF, 2], True),
        ("fc.weight", [INF, 2], [INF, INF], True),
        ("fc.weight", [NAN, NAN], [NAN, NAN], True),
        ("fc.weight", [NAN, 2], [NAN, 3], False),
        ("fc.weight", [NAN, 2], [1, 2], False),
        ("attn.mask", [-INF, 0], [-INF, 0], False),
        ("attn.mask", [-INF, 0], [-INF, -INF], False),
        ("attn.mask", [-INF, 0], [NAN, 0], True),
        ("observer.min_val", [INF, INF], [0, INF], False),
    ],
)
def test_non_finite(name, old, new, is_reported):
    before, after = trained(stack())
    before[name], after[name] = torch.tensor(old).float(), torch.tensor(new).float()
    findings = compare(before, after).findings
    assert [(f.rule, f.names) for f in findings] == [("non-finite", [name])] * is_reported


def test_non_finite_covers_new_and_reshaped_tensors():
    before, after = trained(stack())
    after |= {"new.weight": torch.tensor([INF]), "mask": torch.tensor([-INF])}
    after["0.bias"] = torch.full((3,), NAN)
    assert compare(before, after).findings[0].names == ["0.bias", "new.weight"]


def test_declarations():
    model = stack()
    pair = trained(model, parameters=model[1:].parameters())
    assert found(*pair, expect_update=["1", "2"], expect_frozen="0") == []
    report = compare(*pair, expect_update=["0", "1"], expect_frozen="2.bias")
    assert report.components == {"0": False, "1": True}
    assert [(f.rule, f.severity, f.names) for f in report.findings] == [
        ("expected-update", "error", ["0.weight", "0.bias"]),
        ("expected-frozen", "error", ["2.bias"]),
    ]
    assert found(*pair, expect_update="0", expect_frozen="2", ignore=["0", "2"]) == []


def test_decay_and_statistics_do_not_satisfy_expect_update():
    finding = only(*trained(stack(), scale=0), expect_update="*")
    assert "Only weight decay" in finding.message
    model = nn.Sequential(nn.Linear(32, 32), nn.BatchNorm1d(32))
    pair = trained(model, parameters=model[0].parameters())
    assert found(*pair, expect_update="1") == [("expected-update", "error")]
    assert "eval mode" in only(*pair, expect_frozen="1").fix


def test_expect_update_on_one_sided_tensors():
    before, after = trained(stack())
    extra, options = {"head.weight": torch.randn(2, 2)}, {"severity": {"keys-differ": "off"}}
    assert only(before | extra, after, expect_update="head", **options).severity == "error"
    assert only(before, after | extra, expect_update="head", **options).severity == "warning"


@pytest.mark.parametrize(("moving", "warns"), [("attn", True), ("cam_encoder", False)])
def test_framepack_warns_when_no_critical_component_updates(moving, warns):
    before = {f"{name}.weight": torch.randn(4, 4) for name in ("attn", "cam_encoder", "sekai_MoE")}
    after = before | {f"{moving}.weight": torch.randn(4, 4)}
    report = compare(before, after, categories="framepack")
    assert report.components == {"moe": False, "cam_encoder": not warns}
    assert [f.severity for f in report.findings] == ["warning"] * warns
    assert "projector, clean_x_embedder" in report.notes[0]


def test_layout_changes_are_reported_and_the_rest_is_compared():
    before, after = trained(stack())
    after |= {"0.bias": torch.zeros(40), "1.bias": after["1.bias"].half(), "x": after.pop("2.bias")}
    report = compare(before, after)
    assert {f.rule: f.names for f in report.findings} == {
        "keys-differ": ["2.bias", "x"],
        "shape-changed": ["0.bias"],
        "dtype-changed": ["1.bias"],
    }
    assert report.summary.changed == 5


def test_a_cast_is_told_from_training():
    before, after = trained(stack())
    for state, words in ((before, "do not show training"), (after, "include that rounding")):
        assert words in only(before, {name: t.bfloat16() for name, t in state.items()}).message


def test_severity_applies_last():
    pair = trained(stack(), lr=0)
    assert found(*pair, severity={"nothing-updated": "info"}) == [("nothing-updated", "info")]
    assert found(*pair, severity={"nothing-updated": "off"}) == []
