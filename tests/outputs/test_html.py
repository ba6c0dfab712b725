"""What the HTML report says, checked without a browser."""

import json
import re
from dataclasses import replace
from html.parser import HTMLParser

import numpy as np
import pytest
import torch

from ckpt_callbacks import compare
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._outputs.html.page import notebook_html, report_html, run_page
from ckpt_callbacks._outputs.html.summary import title as page_title
from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.states import TensorState, judge_tensors

MARKUP = "</script></template><!--<img src=x onerror=\"document.title='ran'\">{{7*7}}&amp;"


def history_html(reports, skipped=()):
    return run_page(History.of(reports, skipped)).html


def tensor_states(report):
    return [(state, reason) for state, reason, _ in judge_tensors(report)]


def weights(layers=4):
    generator = torch.Generator().manual_seed(0)
    return {
        f"blocks.{layer}.{part}.weight": torch.randn(8, 8, generator=generator)
        for layer in range(layers)
        for part in ("attn.q", "attn.k", "mlp.up")
    }


def trained(before, frozen="no such name", seed=1):
    generator = torch.Generator().manual_seed(seed)
    return {
        name: w if frozen in name else w + 0.01 * torch.randn(w.shape, generator=generator)
        for name, w in before.items()
    }


def broken_report():
    before = weights()
    after = trained(before, frozen="blocks.1.")
    after["blocks.0.attn.k.weight"] = before["blocks.0.attn.k.weight"]
    after["blocks.2.mlp.up.weight"] = before["blocks.2.mlp.up.weight"] * 0.99
    after["blocks.3.attn.q.weight"][0, :3] = torch.nan
    return compare(before, after)


def history(count=6, stops_at=3):
    """From comparison ``stops_at`` on, block 1 stands still."""
    reports, before = [], weights()
    for index in range(count):
        after = trained(before, "blocks.1." if index >= stops_at else "none", seed=index + 1)
        report = compare(before, after, expect_update="blocks.1")
        reports.append(replace(report, step_before=100 * index, step=100 * index + 100))
        before = after
    return reports


def marked_up_report():
    before = {f"{MARKUP}.0.weight": torch.ones(4), "__proto__": torch.ones(2)}
    after = {name: w * 2 for name, w in before.items()} | {f"new{MARKUP}": torch.ones(1)}
    report = compare(before, after, categories={MARKUP: "weight"})
    finding = Finding(MARKUP, "error", list(before), 1, f"{MARKUP}\n  {MARKUP}", MARKUP)
    return replace(
        report,
        before=MARKUP,
        after=MARKUP,
        notes=[MARKUP],
        findings=[finding],
        components={MARKUP: False},
    )


class Parsed(HTMLParser):
    def __init__(self, page):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(page)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


def embedded(page, name):
    return json.loads(re.search(f'id="{name}">(.*?)</script>', page)[1])


W = torch.linspace(-1, 2, 64, dtype=torch.float64)
NOISE = torch.cos(torch.arange(64.0) * 7).double()
ONES = torch.ones(64)


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        (W, W + 1e-3 * NOISE, (TensorState.MOVING, "")),
        (W, W, (TensorState.FROZEN, "")),
        (W, W + 1e-8 * NOISE, (TensorState.IDLE, "barely moving")),
        (W, W * 0.99, (TensorState.IDLE, "decay only")),
        (W, W * 1.01, (TensorState.MOVING, "")),
        (ONES, ONES - 1e-3, (TensorState.MOVING, "")),  # Adam's first step on a fresh norm
        (W * 0, W * 0, (TensorState.FROZEN, "all zero")),
        (W, W * 0, (TensorState.FLAGGED, "now all zero")),
        (W * 0, W, (TensorState.MOVING, "from zero")),
        (W, W / 0, (TensorState.NON_FINITE, "64 NaN or Inf, 0 before")),
        (W / 0, W / 0, (TensorState.NON_FINITE, "64 NaN or Inf, 64 before")),
        (W / 0, W, (TensorState.MOVING, "64 NaN or Inf before")),
        (W, W[:32], (TensorState.FLAGGED, "shape was 64")),
    ],
)
def test_states_come_from_the_figures_even_with_the_rules_off(before, after, expected):
    report = replace(compare({"a.weight": before}, {"a.weight": after}), findings=[])
    assert tensor_states(report) == [expected]


def test_a_finding_marks_a_tensor_by_what_its_rule_means():
    before = {"a.weight": W, "b.weight": W, "c.weight": W}
    after = {name: w + 1e-3 * NOISE for name, w in before.items()}
    after["b.weight"] = after["b.weight"].float()
    report = compare(before, after, expect_frozen="a")
    assert {finding.rule for finding in report.findings} == {"expected-frozen", "dtype-changed"}
    report.findings.append(Finding("zero-gradient", "warning", ["c.weight"], 20, "", ""))
    assert tensor_states(report) == [
        (TensorState.FLAGGED, "expected-frozen"),
        (TensorState.MOVING, ""),
        (TensorState.IDLE, "zero-gradient"),
    ]


@pytest.mark.parametrize(
    ("after", "off", "level", "title"),
    [
        (W + 1e-3 * NOISE, None, "ok", "The weights are updating"),
        (W, None, "error", "1 error: nothing-updated"),
        (W, "nothing-updated", "info", "No tensor changed"),
        (W * 0.99, None, "warning", "1 warning: decay-only"),
        (W * 0.99, "decay-only", "info", "No findings, but no tensor is clearly moving"),
        (W / 0, "non-finite", "info", "No findings, but NaN or Inf in 1 tensor"),
    ],
)
def test_only_a_healthy_run_gets_a_healthy_verdict(after, off, level, title):
    report = compare({"a.weight": W}, {"a.weight": after}, severity={off: "off"} if off else None)
    found = page_title(History.of([report]))
    assert (found.level, found.text) == (level, title)


def test_the_verdict_and_the_fix_come_first_and_nothing_is_linked():
    report = broken_report()
    page = report_html(report)
    body = page[page.index("<body>") :]
    order = ["1 error: non-finite", report.findings[0].fix[:30], 'id="heatmap"', 'id="tensors"']
    places = [body.index(text) for text in order]
    assert places == sorted(places)
    assert "://" not in page


def test_the_page_holds_the_reports_figures():
    report = broken_report()
    page = report_html(report)
    assert embedded(page, "run")["names"] == list(report.tensors)
    for key, column in embedded(page, "comparison-0")["figures"].items():
        expected = np.array([tensor[key] for tensor in report.tensors.values()], dtype=float)
        np.testing.assert_allclose(np.array(column, dtype=float), expected, rtol=1e-4)


def test_a_repeated_finding_is_shown_once_with_its_steps():
    text = Parsed(history_html(history())).text
    assert text.count("Nothing under 'blocks.1' learned") == 1
    assert "from step 400 to step 600, in 3 of 6 comparisons" in text


def test_a_history_says_when_tensors_stopped_even_without_a_finding():
    reports = [replace(report, findings=[]) for report in history()]
    sentence = "3 tensors stopped learning, by step 300."
    assert sentence in Parsed(history_html(reports)).text
    for steady in (reports[:3], reports[3:]):
        assert "stopped learning" not in Parsed(history_html(steady)).text


def test_two_findings_of_one_rule_both_appear():
    findings = [Finding("no-gradient", "warning", [], 5, f"cause {c}", "fix") for c in "AB"]
    text = Parsed(report_html(replace(broken_report(), findings=findings))).text
    assert "cause A" in text
    assert "cause B" in text


def test_a_long_history_keeps_its_one_bad_comparison():
    healthy, broken = history(1)[0], broken_report()
    page = history_html([replace(broken if i == 701 else healthy, step=i) for i in range(1000)])
    data = embedded(page, "run")
    assert len(data["detailed"]) == 250
    assert {0, 701, 999} <= set(data["detailed"])
    assert len(data["history"]["curves"][0]["max_delta"]) == 1000
    cells = [cell for period in data["history"]["periods"] for cell in period["cells"]]
    assert len(cells) == 60 * 4
    assert [cell["at"] for cell in cells if cell["counts"][TensorState.NON_FINITE]] == [701]


def test_a_frozen_base_does_not_hide_when_its_adapter_stops():
    first = {"h.0.base.weight": W, "h.0.lora_A.weight": W, "h.1.base.weight": W}
    second = first | {"h.0.lora_A.weight": W + NOISE}
    page = history_html([compare(first, second), compare(second, second)])
    periods = embedded(page, "run")["history"]["periods"]
    frozen = [
        [cell["counts"][TensorState.FROZEN] for cell in period["cells"]] for period in periods
    ]
    assert frozen == [[0, 1], [1, 1]]


@pytest.mark.parametrize(
    ("steps", "axis"),
    [([0, 5, 50], [0, 5, 50]), ([None] * 3, None), ([1, None, 3], None), ([1, 3, 3], None)],
)
def test_steps_are_an_axis_only_when_all_are_known_and_rise(steps, axis):
    report = history(1)[0]
    page = history_html([replace(report, step=step) for step in steps])
    assert embedded(page, "run")["history"]["steps"] == axis


def test_skipped_checkpoints_are_named():
    page = history_html(history(1), skipped=["step-2.pt is truncated"])
    assert "Skipped: step-2.pt is truncated" in Parsed(page).text


def test_an_empty_history_says_so():
    assert "No weights have been compared" in Parsed(history_html([])).text


@pytest.mark.parametrize("render", [report_html, notebook_html])
def test_names_that_cannot_be_printed_are_escaped(render):
    name = "a\x00\x1b\u202e\udc80.weight"
    report = replace(compare({name: W}, {name: W / 0}, categories="modules"), after=name)
    page = render(report)
    page.encode("utf-8")
    assert r"a\x00\x1b\u202e\udc80" in page
    assert not set(page) & set("\x00\x1b\u202e")


def test_the_notebook_fragment_is_static_and_keeps_names_as_text():
    parsed = Parsed(notebook_html(marked_up_report()))
    assert not parsed.tags & {"html", "body", "style", "script", "link", "img"}
    assert "table" in parsed.tags
    assert f"Fix: {MARKUP}" in parsed.text


def test_the_notebook_fragment_marks_estimates():
    report = broken_report()
    estimated = replace(report, summary=replace(report.summary, exact=False))
    assert "≈" not in notebook_html(report)
    assert "≈" in notebook_html(estimated)


def test_of_many_layers_the_odd_one_is_drawn_and_all_can_be_chosen():
    before = weights(32)
    after = trained(before)
    after |= {name: 2 * w for name, w in after.items() if name.startswith("blocks.20.")}
    page = history_html([compare(before, after, categories="layers")])
    curves = {c["name"]: c["drawn"] for c in embedded(page, "run")["history"]["curves"]}
    assert (len(curves), sum(curves.values()), curves["blocks.20"]) == (33, 13, True)
