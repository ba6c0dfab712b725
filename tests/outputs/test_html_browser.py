"""The HTML report as a reader meets it: a file opened in a browser that is offline."""

import io
from dataclasses import replace

import pytest
import torch
from PIL import Image

from ckpt_callbacks import compare
from ckpt_callbacks._outputs.html.page import notebook_html, report_html
from ckpt_callbacks._outputs.terminal.layout import number, percent
from tests.outputs.test_html import (
    MARKUP,
    broken_report,
    history,
    history_html,
    marked_up_report,
    trained,
    weights,
)


def column(page, place=1):
    return page.locator(f"#tensors tbody td:nth-child({place})").all_text_contents()


def cell(page, label):
    return page.locator(f'.cell[aria-label^="{label}:"]')


def sort_by(page, title):
    page.locator("#tensors thead").get_by_role("button", name=title).click()


def test_the_heat_map_names_what_is_wrong_and_leads_to_the_tensors(show):
    report = broken_report()
    page = show(report_html(report))
    assert page.inner_text("h1") == "1 error: non-finite"
    assert page.locator("#heatmap .cell:has([data-state])").all_inner_texts() == [
        "1/2 frozen",
        "frozen",
        "frozen",
        "idle",
        "1/2 non-finite",
    ]
    pair = [report.tensors[f"blocks.2.attn.{part}.weight"] for part in "qk"]
    healthy = cell(page, "blocks.2 · attention")
    assert healthy.inner_text() == number(sum(t.relative_update for t in pair) / 2)
    page.select_option("#figure", "value_update_rate")
    assert healthy.inner_text() == "100%"

    healthy.hover()
    assert "blocks.2.attn.k.weight" in page.inner_text("#tip")
    healthy.click()
    assert sorted(column(page)) == ["blocks.2.attn.k.weight", "blocks.2.attn.q.weight"]
    page.get_by_role("button", name="Show tensors").click()
    assert column(page) == ["blocks.3.attn.q.weight"]
    page.click("#picked")
    assert len(column(page)) == 12


def test_a_healthy_model_has_no_marks_and_can_be_split_by_category(show):
    before = weights()
    page = show(report_html(compare(before, trained(before), categories={"keys": "k"})))
    assert page.inner_text("h1") == "The weights are updating"
    assert page.locator("#heatmap .cell").count() == 8
    assert page.locator("#heatmap .maps [data-state]").count() == 0
    page.select_option("#columns", "category")
    assert sorted(page.locator("#heatmap thead th + th").all_inner_texts()) == ["keys", "other"]


def test_the_table_sorts_searches_and_filters(show):
    report = broken_report()
    page = show(report_html(report))
    assert column(page)[:2] == ["blocks.3.attn.q.weight", "blocks.2.mlp.up.weight"]
    sort_by(page, "Max delta")
    tensors = [report.tensors[name] for name in column(page)]
    assert [t.max_delta for t in tensors] == sorted((t.max_delta for t in tensors), reverse=True)
    assert column(page, 6) == [number(t.max_delta) for t in tensors]
    assert column(page, 8) == [percent(t.value_update_rate) for t in tensors]
    for _ in ("ascending", "descending"):
        sort_by(page, "Cosine")
        assert column(page, 9)[-4:] == ["-"] * 4

    page.fill("#search", "ATTN blocks.*.k")
    assert sorted(column(page)) == [f"blocks.{layer}.attn.k.weight" for layer in range(4)]
    page.locator("#tensors .legend").get_by_role("button", name="frozen").click()
    assert column(page) == ["blocks.0.attn.k.weight", "blocks.1.attn.k.weight"]
    page.fill("#search", "([")
    assert page.inner_text("#shown") == "No tensor matches."


def test_the_keyboard_reaches_a_cell_and_its_tensors(show):
    page = show(report_html(broken_report()))
    page.focus("#figure")
    for key in ("Tab", "Tab", "ArrowDown", "ArrowDown", "ArrowRight"):
        page.keyboard.press(key)
    assert page.inner_text("#tip strong") == "blocks.2 · mlp"
    page.keyboard.press("Enter")
    assert column(page) == ["blocks.2.mlp.up.weight"]
    page.keyboard.press("Enter")
    assert len(column(page)) == 12


def test_a_history_shows_when_a_layer_stopped(show):
    page = show(history_html(history()))
    stopped = page.locator('#timeline .cell[data-state="frozen"]')
    assert [node.get_attribute("aria-label") for node in stopped.all()] == [
        f"blocks.1 · step {step}: 3 frozen" for step in (400, 500, 600)
    ]
    assert column(page, 3)[:4] == ["step 300"] * 3 + ["step 600"]

    chart = page.locator("#curves figure", has_text="Tensors changed").locator("svg")
    points = chart.locator(".total").get_attribute("d")[1:].split("L")
    heights = [float(point.split(",")[1]) for point in points]
    assert heights == [heights[0]] * 3 + [heights[-1]] * 3
    assert heights[-1] > heights[0]
    chart.press("ArrowLeft")
    assert page.locator("#tip tr").first.inner_text().split() == ["all", "75.0%"]
    chart.press("Home")
    chart.press("Enter")
    assert page.inner_text("#step-label") == "step 100"
    assert page.locator("#heatmap .maps [data-state]").count() == 0
    stopped.first.click()
    assert page.inner_text("#step-label") == "step 400"
    assert cell(page, "blocks.1 · mlp").inner_text() == "frozen"
    page.locator("#curves .legend").get_by_role("button", name="mlp").click()
    assert chart.locator(".curve").count() == 1


def test_a_history_without_steps_whose_model_grows(show):
    small, large = weights(1), weights(2)
    reports = [compare(before, trained(before)) for before in (small, large, small)]
    page = show(history_html([replace(r, after=f"run/{i}.pt") for i, r in enumerate(reports)]))
    assert len(column(page)) == 3
    page.press("#step", "ArrowLeft")
    assert page.inner_text("#step-label") == "#2 1.pt"
    assert len(column(page)) == 6


def test_a_history_of_one_comparison_without_tensors(show):
    page = show(history_html([replace(history(1)[0], tensors={}, categories={})]))
    assert page.inner_text("#shown") == "No tensor matches."
    assert page.locator("#curves figure svg").count() == 4


def test_estimates_are_marked(show):
    report = broken_report()
    name = "blocks.0.mlp.up.weight"
    report.tensors[name] = replace(report.tensors[name], exact=False)
    page = show(report_html(replace(report, summary=replace(report.summary, exact=False))))
    assert "estimated from a sample" in page.inner_text("#verdict")
    assert page.locator("#tensors tr:has-text('≈') td:first-child").all_inner_texts() == [name]
    assert page.locator("#heatmap .cell:has-text('≈')").count() == 1


def test_names_paths_and_messages_stay_text(show):
    page = show(history_html([marked_up_report()] * 2))
    assert f"{MARKUP}.0.weight" in column(page)
    page.locator("#heatmap .cell").first.hover()
    for part in ("h1", "article pre", ".fix", "#heatmap", "#tip", "#curves", "#categories"):
        assert MARKUP in page.text_content(part), part
    assert page.locator("img").count() == 0
    assert page.title() != "ran"


def test_the_policy_forbids_requests_and_other_scripts(browser, tmp_path):
    Image.new("L", (1, 1)).save(tmp_path / "dot.png")
    extra = '<img src="dot.png"><script>window.ran = true</script></main>'
    path = tmp_path / "report.html"
    path.write_text(report_html(broken_report()).replace("</main>", extra), encoding="utf-8")
    with browser.new_page(offline=True) as page:
        page.goto(path.as_uri())
        assert page.evaluate("[document.images[0].naturalWidth, 'ran' in window]") == [0, False]


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_a_narrow_window_shows_the_whole_map_and_states_need_no_colour(show, scheme):
    report = replace(broken_report(), before="a" * 300)
    page = show(report_html(report), color_scheme=scheme, viewport={"width": 300, "height": 1400})
    for part in ("html", "#heatmap .maps"):
        assert page.locator(part).evaluate("node => node.scrollWidth <= node.clientWidth"), part
    grey = Image.open(io.BytesIO(page.screenshot())).convert("L")
    assert (grey.getpixel((1, 1)) > 128) == (scheme == "light")

    def contrast(label):
        box = cell(page, label).bounding_box()
        x, y = box["x"], box["y"]
        darkest, lightest = grey.crop((x + 2, y + 4, x + 9, y + 18)).getextrema()
        return lightest - darkest

    assert contrast("blocks.0 · mlp") < 5
    for patterned in ("blocks.1 · mlp", "blocks.2 · mlp", "blocks.3 · attention"):
        assert contrast(patterned) > 40, patterned


def test_the_verdict_and_categories_need_no_script(show):
    page = show(report_html(broken_report()), java_script_enabled=False)
    assert "blocks.3.attn.q.weight" in page.inner_text("#findings")
    assert "attention" in page.inner_text("main")


def test_the_notebook_fragment_leaves_its_surroundings_alone(show):
    page = show("<!doctype html><div id=cell></div><table><td id=other>text</table>")
    styles = "node => [...getComputedStyle(node)].map(key => getComputedStyle(node)[key])"
    before = page.eval_on_selector("#other", styles)
    fragment = notebook_html(broken_report())
    page.eval_on_selector("#cell", "(node, html) => node.innerHTML = html", fragment)
    assert "1 error: non-finite" in page.inner_text("#cell")
    assert page.eval_on_selector("#other", styles) == before


def test_twenty_thousand_tensors_stay_a_small_document_and_all_can_be_found(show):
    one = compare({"fc.weight": torch.ones(2)}, {"fc.weight": torch.tensor([2.0, 1.0])})
    moved = one.tensors["fc.weight"]
    tensors = {f"layers.{i}.fc.weight": moved for i in range(20_000)}
    tensors["layers.12345.fc.weight"] = replace(moved, changed=False)
    source = history_html([replace(one, tensors=tensors, step=step) for step in range(12)])
    assert len(source) < 8_000_000
    page = show(source)
    assert page.locator("*").count() < 6000
    assert "5 of 12 comparisons" in page.inner_text("#picker")
    assert cell(page, "layers.{12200-12399} · linear").inner_text() == "1/200 frozen"
    sort_by(page, "Name")
    page.click("#next")
    assert page.inner_text("#shown") == "51\N{EN DASH}100 of 20,000"
    assert column(page)[0] == "layers.50.fc.weight"
    page.fill("#search", "19999")
    assert column(page) == ["layers.19999.fc.weight"]
