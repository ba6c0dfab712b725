"""Real runs, read by a real TensorBoard on loopback."""

import json
import re
import subprocess
import sys
import time
from contextlib import contextmanager
from urllib.request import ProxyHandler, build_opener

import pytest
import torch
from torch import nn
from torch.utils.tensorboard import SummaryWriter

from ckpt_callbacks import ParamUpdateWarning, compare
from ckpt_callbacks._outputs.tensorboard import TensorBoardSink
from ckpt_callbacks.torch import ParamUpdateMonitor

# The second name starts with the first, has a parenthesis, and is not a valid regex.
CATEGORIES = {"attn": "attn", "attn (c++": "mlp", "embedding": "embed"}
HEIGHTS = "areas => areas.map(area => area.getBBox().height)"


@contextmanager
def tensorboard(logdir, load_fast="auto", log=None):
    options = ["--logdir", logdir, "--host", "127.0.0.1", "--port", "0", "--load_fast", load_fast]
    command = [sys.executable, "-m", "tensorboard.main", *options, "--reload_interval", "1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            urls = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            yield next(filter(None, urls))[0]
        finally:
            server.terminate()
            if log is not None:
                log += server.stderr


def wait_for(url, is_loaded):
    for _ in range(300):
        with build_opener(ProxyHandler({})).open(url) as response:
            data = json.load(response)
        if is_loaded(data):
            return data
        time.sleep(0.1)
    pytest.fail(f"{url} still gives {data}")


def wait_for_all(locator, count):
    locator.nth(count - 1).wait_for(state="attached")
    assert locator.count() == count
    return locator.all()


def train(log_dir, cut_off_at=None):
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"embed": nn.Embedding(8, 8), "attn": nn.Linear(8, 8), "mlp": nn.Linear(8, 8)}
    )
    model.embed.requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    options = {"every_n_steps": 10, "categories": CATEGORIES, "fail_on": "never"}
    with ParamUpdateMonitor(model, optimizer, log_dir=log_dir, **options) as monitor:
        for step in range(80):
            tokens = torch.randint(8, (16,))
            mixed = model.attn(model.embed(tokens))
            mixed = mixed.detach() if cut_off_at and step >= cut_off_at else mixed
            nn.functional.cross_entropy(model.mlp(mixed), tokens).backward()
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()


@pytest.mark.parametrize("load_fast", ["auto", "false"])
def test_layouts_of_the_user_survive_and_ours_appears_once(load_fast):
    report = compare({"attn.weight": torch.zeros(2)}, {"attn.weight": torch.ones(2)})
    for when in ("before", "after"):
        with SummaryWriter(f"runs/{when}") as writer:
            theirs = {f"written {when}": {"loss": ["Multiline", ["loss"]]}}
            if when == "before":
                writer.add_custom_scalars(theirs)
            TensorBoardSink(lambda: writer).write_check(report, 1)
            if when == "after":
                writer.add_custom_scalars(theirs)
    with tensorboard("runs", load_fast) as url:
        wait_for(f"{url}/data/runs", lambda runs: len(runs) == 4)
        layout = wait_for(
            f"{url}/data/plugin/custom_scalars/layout",
            lambda layout: len(layout.get("category", [])) >= 5,
        )
    assert {section["title"]: len(section["chart"]) for section in layout["category"]} == {
        "written before": 1,
        "written after": 1,
        "Share of tensors changed. Shaded: did not change": 1,
        "Change relative to the weights (relative_update)": 2,
        "Largest change (max_delta)": 2,
    }


def test_only_the_broken_category_of_the_broken_run_is_shaded(browser):
    train("runs/healthy")
    with pytest.warns(ParamUpdateWarning, match="no-gradient"):
        train("runs/broken", cut_off_at=20)

    with tensorboard("runs") as url, browser.new_context() as context:
        wait_for(
            f"{url}/data/plugin/scalars/tags",
            lambda runs: sum("target_rate/attn" in tags for tags in runs.values()) == 2,
        )
        wait_for(f"{url}/data/plugin/custom_scalars/layout", bool)
        page = context.new_page()
        page.set_viewport_size({"width": 1500, "height": 1000})
        errors = []
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(f"{url}/#custom_scalars")
        shaded_runs = {}
        cards = wait_for_all(page.locator("tf-custom-scalar-margin-chart-card"), 9)
        for card in cards[:3]:
            areas = card.locator("path.area[d]")
            wait_for_all(areas, 2)
            title = card.locator(".heading-label.name").inner_text()
            shaded_runs[title] = sum(height > 1 for height in areas.evaluate_all(HEIGHTS))
        assert shaded_runs == {"attn": 1, "attn (c++": 0, "embedding (frozen)": 0}
        # At the default smoothing, the stop is drawn where it happened: at 0 from step 30 on.
        stopped = next(
            c for c in cards[3:] if c.locator(".heading-label.name").inner_text() == "attn"
        )
        lines = wait_for_all(stopped.locator(".line-plot path.line[d]"), 4)
        tails = [
            {p.split(",")[1] for p in line.get_attribute("d").split("L")[2:]} for line in lines
        ]
        assert sorted(map(len, tails)) == [1, 1, 6, 6]
        assert not errors

        page.get_by_role("tab", name="text").click()
        wait_for_all(page.locator("tf-text-loader h3", has_text="no-gradient"), 2)
