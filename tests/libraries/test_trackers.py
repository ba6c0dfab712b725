"""Real W&B, offline, and real MLflow."""

import json
import os
from pathlib import Path

import pytest
from accelerate import Accelerator
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from torch import nn

from ckpt_callbacks import lightning as for_lightning
from ckpt_callbacks import transformers as for_transformers
from ckpt_callbacks.accelerate import ParamUpdateMonitor
from tests.frameworks.runs import Lit, Net, adamw, hf_trainer, lightning_trainer, loader

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("error:ParamUpdateMonitor")]

STEPS = list(range(5, 51, 5))


def train(tracker, log, model=None, **options):
    """Calls ``log(accelerator, step)`` after each of 50 steps."""
    accelerator, model = Accelerator(cpu=True, log_with=tracker), model or Net()
    accelerator.init_trackers("run")
    model, optimizer = accelerator.prepare(model, adamw(model))
    with ParamUpdateMonitor(accelerator, model, optimizer, every_n_steps=5, **options) as monitor:
        for step, batch in enumerate(loader(50), 1):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            optimizer.zero_grad()
            monitor.step()
            log(accelerator, step)
    return accelerator


def wandb_records():
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = Path("wandb").glob("offline-*/*.wandb")
    data, at, payload = path.read_bytes(), 7, b""
    # A LevelDB log: after a 7-byte header, fragments of records in blocks of 32 KiB.
    while at < len(data):
        at += room if (room := -at % 32768) < 7 else 0
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last fragment
            yield Record.FromString(payload)
            payload = b""


def wandb_rows():
    rows = (record.history.item for record in wandb_records())
    return [
        {i.key or i.nested_key[0]: json.loads(i.value_json) for i in row} for row in rows if row
    ]


@pytest.mark.parametrize("every", [1, 25], ids=["each-step", "each-epoch"])
@pytest.mark.parametrize("direct", [False, True], ids=["accelerator.log", "wandb.log"])
@pytest.mark.parametrize(
    "number",
    [lambda step: None, lambda step: step, lambda step: step - 1, lambda step: 32 * step, "epoch"],
    ids=["none", "step", "from-0", "samples", "epoch"],
)
def test_wandb_keeps_every_point_of_ours_and_of_the_users(monkeypatch, every, direct, number):
    import wandb

    def log(accelerator, step):
        if step % every == 0:
            row = step // every - 1 if number == "epoch" else number(step)
            (wandb if direct else accelerator).log({"loss": step}, step=row)

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DIR", str(Path.cwd()))
    accelerator = train("wandb", log)
    [tracker] = accelerator.trackers
    wandb.finish() if direct else accelerator.end_training()
    assert "log" not in vars(tracker)
    wandb.teardown()
    rows = wandb_rows()
    assert [row["monitor_step"] for row in rows if "update_rate/all" in row] == STEPS
    assert [row["loss"] for row in rows if "loss" in row] == list(range(every, 51, every))


def test_mlflow_gets_a_category_whose_name_it_rejects(monkeypatch):
    import mlflow

    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    accelerator = train("mlflow", lambda *_: None, categories={"Attention (Q,K,V)": "body"})
    run = mlflow.active_run().info.run_id
    accelerator.end_training()
    for name in ("all", "Attention_Q_K_V"):
        points = mlflow.MlflowClient().get_metric_history(run, f"update_rate/{name}")
        assert sorted({point.step for point in points}) == STEPS


def with_a_spare_layer(framework, tracker):
    """A run with one warning."""
    model, options = Net(), {"every_n_steps": 4, "patience_steps": 3, "device_check": False}
    model.spare = nn.Linear(2, 2)
    if framework == "lightning":
        logger = {"wandb": WandbLogger, "mlflow": MLFlowLogger}[tracker]
        uri = {"tracking_uri": os.environ["MLFLOW_TRACKING_URI"]} if tracker == "mlflow" else {}
        monitor = for_lightning.ParamUpdateMonitor(**options)
        lightning_trainer(monitor, logger=logger(**uri), max_steps=8).fit(Lit(model), loader())
    elif framework == "transformers":
        monitor = for_transformers.ParamUpdateMonitor(**options)
        hf_trainer(model, monitor, report_to=tracker, max_steps=8).train()
    else:
        train(tracker, lambda *_: None, model=model, patience_steps=3).end_training()


@pytest.mark.filterwarnings(r"ignore:step \d+")
@pytest.mark.parametrize("framework", ["lightning", "accelerate", "transformers"])
@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_trackers_get_the_counts_and_the_findings_as_text(monkeypatch, framework, tracker):
    import mlflow
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_DIR", str(Path.cwd()))
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    mlflow.set_tracking_uri(None)  # Lightning's logger sets it for the whole process
    monkeypatch.setenv("MLFLOW_TRACKING_URI", Path("mlruns").absolute().as_uri())
    with_a_spare_layer(framework, tracker)
    mlflow.end_run()
    wandb.finish()
    wandb.teardown()
    if tracker == "wandb":
        updates = (item for record in wandb_records() for item in record.summary.update)
        text = [
            json.loads(i.value_json) for i in updates if "param_updates" in (i.key, *i.nested_key)
        ][-1]
        count = [
            v for row in wandb_rows() for tag, v in row.items() if tag.endswith("Verdict/warnings")
        ][-1]
    else:
        [text] = [path.read_text() for path in Path("mlruns").rglob("param_updates.txt")]
        [points] = Path("mlruns").rglob("Verdict/warnings")
        count = float(points.read_text().splitlines()[-1].split()[1])
    assert count == 1
    assert text.startswith("ParamUpdateMonitor: WARNING (no-gradient): 6 of 8 trainable")
    assert "spare.{weight,bias}\n" in text.partition("warning: step 3: no-gradient")[2]
