import copy
import json
import pickle
import threading
from functools import partial
from pathlib import Path

import fsspec
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn

from ckpt_callbacks import CheckpointError, compare
from ckpt_callbacks._compare import CompareOptions, compare_sources, streaming
from ckpt_callbacks._diff import fused

DTYPES = [torch.float64, torch.float32, torch.bfloat16, torch.float16, torch.int64, torch.uint8]


@pytest.fixture
def models():
    torch.manual_seed(0)
    before = nn.Sequential(nn.Linear(6, 8), nn.Linear(8, 2))
    after = copy.deepcopy(before)
    with torch.no_grad():
        after[1].weight[0, 0] += 0.5
    return before, after


def changed(report):
    return [name for name, tensor in report.tensors.items() if tensor.changed]


def prefixed(prefix, model):
    return {prefix + name: tensor for name, tensor in model.state_dict().items()}


def as_file(model, name):
    torch.save(model.state_dict(), name)
    return Path(name)


def as_url(model, name):
    url = f"memory://{Path.cwd().name}/{name}"
    with fsspec.open(url, "wb") as file:
        torch.save(model.state_dict(), file)
    return url


def as_loaded_checkpoint(model, _name):
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.state[model[0].weight]["exp_avg"] = torch.randn(8, 6)
    return {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "tags": ["a"]}


FORMS = {
    "module": lambda model, _: model,
    "wrapped": lambda model, _: nn.DataParallel(model).cpu(),
    "parameters": lambda model, _: dict(model.named_parameters()),
    "loaded": as_loaded_checkpoint,
    "file": as_file,
    "url": as_url,
}


@pytest.mark.parametrize("later", FORMS)
@pytest.mark.parametrize("earlier", FORMS)
def test_any_mix_of_sources(models, earlier, later):
    report = compare(FORMS[earlier](models[0], "a.pt"), FORMS[later](models[1], "b.pt"))
    assert (report.summary.tensors, changed(report), report.findings) == (4, ["1.weight"], [])
    assert report.summary.max_delta == pytest.approx(0.5)


@settings(max_examples=40)
@given(
    layout=st.lists(
        st.tuples(
            st.lists(st.integers(0, 12), max_size=3), *[st.sampled_from(DTYPES)] * 2, st.booleans()
        ),
        max_size=6,
    ),
    buffer_bytes=st.sampled_from([64, 192, 4096]),
    later_in_memory=st.booleans(),
)
def test_streamed_figures_equal_float64(layout, buffer_bytes, later_in_memory):
    torch.manual_seed(0)
    before, after = {"w": torch.ones(3)}, {"w": torch.zeros(3)}
    for index, (shape, old_dtype, new_dtype, is_transposed) in enumerate(layout):
        before[f"t{index}"] = (50 * torch.rand(shape)).to(old_dtype)
        later = (50 * torch.rand(shape)).to(new_dtype)
        is_transposed &= later.dim() > 1
        after[f"t{index}"] = later.mT.contiguous().mT if is_transposed else later
    save_file(before, "a.safetensors")
    torch.save(after, "b.pt")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(streaming, "_BUFFER_BYTES", buffer_bytes)
        report = compare("a.safetensors", after if later_in_memory else "b.pt")
    for name, old in before.items():
        delta, figures = (after[name].double() - old.double()).abs(), report.tensors[name]
        assert (figures.values, figures.changed) == (old.numel(), bool(delta.any()))
        if old.numel():
            assert figures.max_delta == pytest.approx(delta.max().item(), rel=1e-5)
            assert figures.mean_delta == pytest.approx(delta.mean().item(), rel=1e-5)
            assert figures.mean_abs_before == pytest.approx(old.double().mean().item(), rel=1e-5)


def test_progress_rises_to_the_end_and_no_thread_outlives_a_failure(models, monkeypatch):
    monkeypatch.setattr(streaming, "_BUFFER_BYTES", 64)
    paths = as_file(models[0], "a.pt"), as_file(models[1], "b.pt")
    shares, threads = [], threading.active_count()
    compare_sources(*paths, CompareOptions(), shares.append)
    assert (len(shares) > 3, shares, shares[-1]) == (True, sorted(set(shares)), 1)
    with pytest.raises(CheckpointError, match=r"b\.pt"):
        compare_sources(*paths, CompareOptions(), lambda _: paths[1].write_bytes(b"rewritten"))
    assert threading.active_count() == threads


@pytest.mark.parametrize("fast", [True, False])
def test_many_workers_give_the_figures_of_one(fast, monkeypatch, request):
    monkeypatch.setattr(streaming, "_BUFFER_BYTES", 4096)
    monkeypatch.setattr(fused, "_values_seen", 2**40 if fast else 0)
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    torch.manual_seed(0)
    before = {f"t{i}": (50 * torch.rand(997 * i + 1)).to(DTYPES[i % 6]) for i in range(30)}
    after = {name: (50 * torch.rand(old.shape)).to(old.dtype) for name, old in before.items()}
    save_file(before, "a.safetensors")
    save_file(after, "b.safetensors")
    reports = []
    for threads in (1, 8):
        torch.set_num_threads(threads)
        reports.append(compare("a.safetensors", "b.safetensors"))
    assert reports[0].to_dict() == reports[1].to_dict()
    for name, old in before.items():
        delta = (after[name].double() - old.double()).abs().mean().item()
        assert reports[1].tensors[name].mean_delta == pytest.approx(delta, rel=1e-5)


def test_files_can_be_compared_in_inference_mode(models):
    with torch.inference_mode():
        assert changed(compare(as_file(models[0], "a.pt"), models[1])) == ["1.weight"]


@pytest.mark.parametrize(
    ("earlier", "later"),
    [
        ("", "module."),
        ("_orig_mod.module.", ""),
        ("module.", "module."),
        ("", "model."),
        ("model.diffusion_model.", ""),
        ("", "base_model.model."),
    ],
)
def test_prefixes_are_matched(models, earlier, later):
    report = compare(prefixed(earlier, models[0]), prefixed(later, models[1]))
    assert (changed(report), report.only_before, report.only_after) == (["1.weight"], [], [])


def test_a_real_submodule_called_module_keeps_its_name(models):
    assert changed(compare(*(nn.ModuleDict({"module": m}) for m in models))) == ["module.1.weight"]


def test_a_live_peft_model_matches_its_saved_adapter(models):
    from peft import LoraConfig, get_peft_model

    config = LoraConfig(r=2, target_modules=["0"], modules_to_save=["1"])
    model = get_peft_model(models[0], config)
    model.save_pretrained("adapter")
    nn.init.ones_(model.base_model.model[0].lora_B["default"].weight)
    report = compare("adapter", model)
    assert (report.summary.tensors, report.only_before) == (4, [])
    assert changed(report) == ["base_model.model.0.lora_B.weight"]


@pytest.mark.parametrize(
    "other",
    [
        lambda model: nn.GRU(3, 5),
        lambda model: prefixed("student.", model) | prefixed("teacher.", model),
        lambda model: model[0],
    ],
)
def test_no_names_in_common_shows_a_few_from_each(models, other):
    with pytest.raises(CheckpointError, match="no tensor names in common") as caught:
        compare(as_file(models[0], "a.pt"), other(models[1]))
    assert "a.pt: 0.weight, 0.bias, 1.weight and 1 more" in str(caught.value)
    assert "\n  after: " in str(caught.value)


def test_a_tied_weight_that_one_saver_drops_is_no_warning():
    model = nn.Sequential(nn.Linear(8, 8, bias=False), nn.Linear(8, 8, bias=False))
    model[1].weight = model[0].weight
    save_model(model, "a.safetensors")
    nn.init.normal_(model[0].weight)
    report = compare("a.safetensors", model)
    assert (report.only_after, report.findings) == (["1.weight"], [])
    assert "tied copy of 0.weight" in report.notes[0]

    untied = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    untied["1.weight"][0, 0] += 1
    untied["1.weight"][-1, -1] += 1
    assert [f.rule for f in compare("a.safetensors", untied).findings] == ["keys-differ"]


@pytest.mark.parametrize("on_disk", [False, True])
def test_key_chooses_among_several_models(models, on_disk):
    old, new = (model.state_dict() for model in models)
    sides = [{"model": old, "ema": old, "step": 1}, {"model": new, "ema": old, "step": 2}]
    if on_disk:
        for index, content in enumerate(sides):
            sides[index] = f"{index}.pt"
            torch.save(content, sides[index])
    report = compare(*sides)
    assert (changed(report), report.step_before, report.step) == (["1.weight"], 1, 2)
    assert "chose 'model'" in report.notes[0]
    assert changed(compare(*sides, key="ema")) == []
    assert changed(compare(sides[1], models[1], key="ema")) == ["1.weight"]
    for later in (sides[1], models[1]):
        with pytest.raises(CheckpointError, match=r"'emma'.*'model', 'ema'"):
            compare(sides[0], later, key="emma")
    with pytest.raises(CheckpointError, match="'ema'"):
        compare(*models, key="ema")


def test_reverse_step_order_is_noted(models):
    paths = as_file(models[0], "step9.pt"), as_file(models[1], "step10.pt")
    assert compare(*paths).notes == []
    assert "reverse step order" in compare(*reversed(paths)).notes[0]


def test_tensors_without_values_are_noted_and_the_rest_is_compared(models):
    models[1][0].to("meta")
    report = compare(*models)
    assert (list(report.tensors), report.findings) == (["1.weight", "1.bias"], [])
    assert "meta device" in report.notes[0]
    with pytest.raises(CheckpointError, match="meta device"):
        compare(models[0], models[1].to("meta"))


def test_a_state_dict_that_was_not_copied_is_pointed_out(models):
    assert "deepcopy" in compare(models[0].state_dict(), models[0]).notes[0]
    assert compare(copy.deepcopy(models[0].state_dict()), models[0]).notes == []


def test_a_checkpoint_that_holds_itself(models):
    content = {"model": models[0], "step": torch.tensor(7)}
    content["again"] = content
    report = compare(content, models[1])
    assert (changed(report), report.step_before) == (["1.weight"], 7)


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"threshold": -1}, ValueError, "at least 0"),
        ({"threshold": float("nan")}, ValueError, "finite"),
        ({"threshold": "1"}, TypeError, "number"),
        ({"categories": "kinds"}, ValueError, "no preset"),
        ({"severity": {"few-update": "off"}}, ValueError, "few-updated"),
        ({"expect_update": "wieght"}, ValueError, r"0\.weight"),
        ({"expect_frozen": "head"}, ValueError, "expect_frozen"),
        ({"ignore": "*"}, ValueError, "leaves no tensors"),
        ({"key": 1}, TypeError, "key"),
    ],
)
def test_bad_options(models, options, error, words):
    with pytest.raises(error, match=words):
        compare(*models, **options)


@pytest.mark.parametrize(
    ("source", "error", "words"),
    [
        (torch.ones(2), TypeError, "after takes a path, a state dict or a module, not Tensor"),
        ({"lr": 0.1}, CheckpointError, "after: it holds no tensors"),
        ("absent.pt", CheckpointError, "absent.pt: no such file"),
    ],
)
def test_bad_sources(models, source, error, words):
    with pytest.raises(error, match=words):
        compare(models[0], source)


def test_the_report_prints_serialises_and_writes_a_page(models):
    report = compare(*models, ignore="bias", categories={"last": "1"})
    content = json.loads(json.dumps(report.to_dict(), allow_nan=False))
    assert (content["schema"], list(content["categories"])) == (1, ["last", "other"])
    assert pickle.loads(pickle.dumps(report)).to_dict() == content
    assert str(report).startswith("OK: 1 of 2 tensors changed (50.0%)")
    assert report.to_html("pages/report.html") == Path("pages/report.html").read_text("utf-8")
    assert "last" in report._repr_html_()
