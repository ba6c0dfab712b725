from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugin_util import markdown_to_safe_html
from tensorboard.plugins.custom_scalar.layout_pb2 import Layout
from torch.utils.tensorboard import SummaryWriter

from ckpt_callbacks import Finding, check_device, compare
from ckpt_callbacks._core.figures import GroupFigures, Total
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._outputs.markdown import code, code_block, table
from ckpt_callbacks._outputs.tensorboard import TensorBoardSink, report_scalars

NO_TENSORS = GroupFigures.of(np.zeros((0, len(Total))), [])


def moved(steps):
    """A report on tensors of four ones, each moved by its own step."""
    before = {name: torch.ones(4) for name in steps}
    return compare(before, {name: before[name] + step for name, step in steps.items()})


def as_live(report, frozen=()):
    def live(group):
        return replace(group, trainable_fraction=1.0, learning_fraction=group.update_rate)

    categories = {name: live(group) for name, group in report.categories.items()}
    categories |= dict.fromkeys(frozen, replace(NO_TENSORS, trainable_fraction=0.0))
    return replace(report, summary=live(report.summary), categories=categories)


def written(folder, tag):
    events = EventAccumulator(folder, size_guidance={"tensors": 0}).Reload().Tensors(tag)
    return [event.tensor_proto.string_val[0] for event in events]


def rendered(markdown):
    return ElementTree.fromstring(f"<div>{markdown_to_safe_html(markdown)}</div>")


def texts(page, tag):
    return ["".join(element.itertext()) for element in page.iter(tag)]


def shown(report):
    with SummaryWriter("run") as writer:
        TensorBoardSink(lambda: writer).write_check(report, 1)
    return rendered(written("run", "tensors/text_summary")[-1])


def test_scalars_of_files():
    scalars = report_scalars(moved({"attn.weight": 0.5, "attn.bias": 0, "mlp.weight": 0}))
    assert {tag: value for tag, value in scalars.items() if tag.endswith("/attention")} == {
        "update_rate/attention": 0.5,
        "value_update_rate/attention": 0.5,
        "relative_update/attention": pytest.approx(1 / 8**0.5),
        "max_delta/attention": 0.5,
        "mean_delta/attention": 0.25,
        "target_rate/attention": 1,
    }
    assert scalars["update_rate/mlp"] == 0
    assert scalars["update_rate/all"] == pytest.approx(1 / 3)


def test_a_frozen_category_logs_zero_for_every_figure():
    scalars = report_scalars(as_live(moved({"attn.weight": 1}), frozen=["mlp"]))
    trained = [tag for tag in scalars if tag.endswith("/attention")]
    assert "learning_fraction/attention" in trained
    assert [scalars[tag.replace("attention", "mlp")] for tag in trained] == [0] * 8


def test_a_category_with_parentheses_keeps_its_tag_beside_a_twin_for_the_charts():
    report = compare({"a": torch.ones(1)}, {"a": torch.zeros(1)}, categories={"a (new)": "a"})
    scalars = report_scalars(report)
    assert scalars["max_delta/a (new)"] == scalars["max_delta/a [new]"] == 1


def test_undefined_figures_are_left_out():
    scalars = report_scalars(moved({"attn.weight": float("nan")}))
    assert scalars["update_rate/all"] == 1
    assert "max_delta/all" not in scalars


def test_text_ranks_the_tensors_and_lists_the_idle_and_the_broken():
    steps = {f"mlp.{index}.weight": index + 1 for index in range(30)}
    page = shown(moved(steps | {"attn.0.bias": 0, "attn.1.bias": 0, "head.bias": float("inf")}))
    assert texts(page, "h3") == ["31 of 33 tensors changed"]
    assert [text.strip() for text in texts(page, "pre")] == ["head.bias", "attn.{0-1}.bias"]
    most, least = ([texts(row, "td") for row in body] for body in page.iter("tbody"))
    assert [row[0] for row in most[:2]] == ["head.bias", "mlp.29.weight"]
    assert [row[0] for row in least] == list(steps)[:10]
    assert least[1][1:] == ["mlp", "2.00e+00", "2.00e+00", "2.00e+00", "100%"]


def test_estimates_are_marked():
    report = moved({"big": 2, "small": 1})
    report.tensors["big"] = replace(report.tensors["big"], exact=False)
    page = shown(report)
    assert [texts(row, "td")[3] for row in page.find(".//tbody")] == ["~2.00e+00", "1.00e+00"]
    assert "estimate" in texts(page, "p")[0]


@settings(max_examples=200)
@given(st.text("`|\\_*<>&#[]()!\n \x1ba", min_size=1, max_size=12))
@example("__init__.<b>x</b> ![a](b) &amp; | ```")
def test_names_stay_text(name):
    page = rendered(table(["A", "B"], [[code(name), code(name)]]))
    assert texts(page, "td") == [printable(name).strip()] * 2
    block = rendered(code_block(f"{name}\nend"))
    assert [element.tag for element in block.iter()] == ["div", "pre", "code"]
    assert texts(block, "code")[0].split() == [*printable(name.replace("\n", " ")).split(), "end"]


def test_findings_are_cumulative_gravest_first_flushed_and_written_on_change():
    first = Finding("no-gradient", "warning", ["a"], 20, "No gradient:\n  <b>_a_</b>", "Attach it.")
    second = Finding("non-finite", "error", ["b"], 70, "NaN.", "Lower the rate.")
    with SummaryWriter("run", flush_secs=3600) as writer:
        dashboard = TensorBoardSink(lambda: writer)
        for step, so_far in enumerate([[], [first], [first], [first, second]]):
            dashboard.write_findings(so_far, step)
        versions = written("run", "findings/text_summary")
    assert len(versions) == 3
    page = rendered(versions[-1])
    assert texts(page, "h3") == ["Error: step 70: non-finite", "Warning: step 20: no-gradient"]
    assert "<b>_a_</b>\n  Fix: Attach it." in texts(page, "pre")[1]


def test_device_text():
    report = check_device("cpu", size=64, iterations=1)
    with SummaryWriter("run") as writer:
        TensorBoardSink(lambda: writer).write_device(report, 0, note="Rank 1 is slow.")
    found = texts(rendered(written("run", "device/text_summary")[0]), "code")
    assert {"Rank 1 is slow.\n", f"{report.name} (cpu)", "64 x 64"} <= set(found)


def test_layout_follows_unfreezing_and_has_one_unsmoothed_line_in_each_chart():
    frozen = as_live(moved({"attn.weight": 1}), frozen=["mlp"])
    thawed = as_live(moved({"attn.weight": 1, "mlp.weight": 1}))
    with SummaryWriter("run") as writer:
        dashboard = TensorBoardSink(lambda: writer)
        for step, report in enumerate([frozen, frozen, thawed, frozen, thawed]):
            dashboard.write_check(report, step)
    layouts = map(Layout.FromString, written("run/dashboard", "custom_scalars__config__"))
    later, earlier = sorted((layout.category for layout in layouts), key=len)
    assert [[chart.title for chart in section.chart] for section in earlier] == [
        ["attention"],
        ["mlp (frozen)"],
        ["all", "attention"],
        ["all", "attention"],
    ]
    lines = [chart.margin.series for section in later for chart in section.chart]
    assert [len(series) for series in lines] == [1] * 8
    assert {tag for (s,) in lines for tag in (s.value, s.lower, s.upper)} <= set(
        report_scalars(thawed)
    )
