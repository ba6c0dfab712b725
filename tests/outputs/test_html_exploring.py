"""Finding one's way on the page: picking, searching, exporting, and long histories."""

import csv
from dataclasses import replace

import pytest
import torch

from ckpt_callbacks import compare
from ckpt_callbacks._core.text import listed
from ckpt_callbacks._outputs.html.page import report_html
from tests.outputs.test_html import broken_report, history, history_html, trained, weights
from tests.outputs.test_html_browser import cell, column


def adapters(layers=14):
    """The adapters of every v_proj are still zero."""
    names = [f"layers.{i}.attn.{p}_proj.lora_B.weight" for i in range(layers) for p in "qkvo"]
    before = dict.fromkeys(names, torch.zeros(4, 2))
    return compare(before, trained(before, frozen="v_proj"))


def untrained(report):
    return [name for name in report.tensors if "v_proj" in name]


def test_a_heading_lists_one_projection_across_layers_and_a_search_starts_afresh(show):
    page = show(report_html(report := adapters()))
    page.select_option("#columns", "part")
    page.locator("#heatmap").get_by_role("button", name="attn.v_proj.lora_B").first.click()
    assert column(page) == untrained(report)
    page.fill("#search", "q_proj")
    assert len(column(page)) == 14
    assert page.is_hidden("#picked")


def test_all_that_is_listed_can_be_copied_and_downloaded(show):
    report = adapters(30)
    report.tensors['=SUM(1),"x"'] = report.tensors["layers.0.attn.q_proj.lora_B.weight"]
    page = show(report_html(report))
    page.fill("#search", "moving")
    page.evaluate("addEventListener('paste', e => window.pasted = e.clipboardData.getData('text'))")
    page.click("#copy")
    with page.expect_download() as download:
        page.click("#download")
    page.press("#search", "Control+v")
    moved = [name for name, tensor in report.tensors.items() if tensor.changed]
    assert page.evaluate("pasted").splitlines() == moved
    rows = list(csv.DictReader(download.value.path().read_text().splitlines()))
    assert [row["name"] for row in rows] == [*moved[:-1], f"'{moved[-1]}"]
    expected = [report.tensors[name].max_delta for name in moved]
    assert [float(row["max_delta"]) for row in rows] == pytest.approx(expected, rel=1e-4)


def test_a_search_for_zero_or_for_a_findings_own_names_finds_those(show):
    page = show(report_html(report := adapters()))
    page.fill("#search", "zero")
    assert column(page) == untrained(report)
    names = list(report.tensors)
    for chosen in (
        untrained(report),
        names[4:48:4],
        [*names[:3], names[-1]],
        names[4:8] + names[44:47],
    ):
        page.fill("#search", listed(chosen).replace("\n", " "))
        assert sorted(column(page)) == sorted(chosen)


def test_a_nan_finding_lists_its_own_tensors_and_a_later_note_has_its_step(show):
    saves = [weights()]
    for broken in ("none", "blocks.0.mlp", "blocks.0", "blocks"):
        later = trained(saves[-1], seed=len(saves))
        saves.append({n: w * torch.nan if n.startswith(broken) else w for n, w in later.items()})
    pairs = [replace(compare(*saves[i : i + 2]), step_before=i, step=i + 1) for i in range(4)]
    page = show(history_html(pairs))
    page.get_by_role("button", name="Show tensors").first.click()
    assert (column(page), page.inner_text("#step-label")) == (["blocks.0.mlp.up.weight"], "step 2")
    assert "At step 3: NaN was already there" in page.inner_text("#verdict")


@pytest.mark.parametrize("layers", [4, 3000], ids=["all-figures", "states-only"])
def test_every_cell_of_a_long_history_opens_its_own_step(show, layers):
    one = history(1)[0].tensors["blocks.0.mlp.up.weight"]
    moving = {f"blocks.{i % 2}.fc{i}.weight": one for i in range(layers)}
    still = {"blocks.1.fc1.weight": replace(one, changed=False)}
    base = replace(history(1)[0], findings=[])
    page = show(
        history_html(
            [
                replace(
                    base,
                    tensors=moving | (still if step % 7 == 0 else {}),
                    step_before=step - 1,
                    step=step,
                )
                for step in range(1, 151)
            ]
        )
    )
    seen = page.locator("#timeline .cell").evaluate_all(
        """cells => cells.map(cell => {
            cell.click();
            const first = document.querySelector("#tensors tbody td:nth-child(2)").textContent;
            return [cell.ariaLabel, document.querySelector("#step-label").textContent, first];
        })"""
    )
    assert len(seen) == 120
    assert all(f" · {step}: " in label for label, step, _ in seen)
    assert [state for label, _, state in seen if "1 frozen" in label] == ["frozen"] * 21


def test_a_part_that_never_moved_marks_its_layer(show):
    saves = [weights()]
    for seed in (1, 2):
        saves.append(trained(saves[-1], frozen="blocks.2.attn.k", seed=seed))
    page = show(history_html([compare(*saves[:2]), compare(*saves[1:])]))
    marked = page.locator("#timeline .cell:has(.never)")
    assert [node.get_attribute("aria-label") for node in marked.all()] == [
        f"blocks.2 · #{number} after: 2 moving, 1 never moved" for number in (1, 2)
    ]
    assert marked.first.locator(".never").is_visible()
    page.get_by_role("button", name="List them").click()
    assert column(page) == ["blocks.2.attn.k.weight"]


def test_a_narrow_map_keeps_its_counts(show):
    before = weights() | {f"{kind}.weight": torch.ones(4) for kind in ("embed", "norm", "head")}
    report = compare(before, trained(before, frozen="blocks.0.attn.k"))
    page = show(report_html(report), viewport={"width": 320, "height": 700})
    assert "compact" in page.get_attribute("#heatmap .maps", "class")
    count = cell(page, "blocks.0 · attention").locator("b")
    assert (count.inner_text(), count.evaluate("n => getComputedStyle(n).fontSize")) == (
        "1/2",
        "10px",
    )
    assert page.locator("#heatmap .maps").evaluate("node => node.scrollWidth <= node.clientWidth")


def test_the_keyboard_keeps_its_focus_on_the_last_page_and_stays_clear_of_the_slider(show):
    page = show(
        history_html([broken_report(), adapters(20)]), viewport={"width": 320, "height": 500}
    )
    for _ in range(3):
        page.press("#next", "Enter")
    assert page.inner_text("#shown") == "51\N{EN DASH}80 of 80"
    assert page.evaluate("document.activeElement.id") == "next"
    gap = (
        "document.activeElement.getBoundingClientRect().top - picker.getBoundingClientRect().bottom"
    )
    for _ in range(60):
        page.keyboard.press("Shift+Tab")
        if page.evaluate("document.activeElement.id") == "step":
            return
        assert page.evaluate(gap) >= -1
    pytest.fail("the slider was never reached")
