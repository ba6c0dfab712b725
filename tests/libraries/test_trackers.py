"""Real W&B, offline, and real MLflow, under Accelerate."""

import json
from pathlib import Path

import pytest
from accelerate import Accelerator

from ckpt_callbacks.accelerate import ParamUpdateMonitor
from tests.frameworks.runs import Net, adamw, loader

pytestmark = [pytest.mark.libraries, pytest.mark.filterwarnings("error:ParamUpdateMonitor")]

STEPS = list(range(5, 51, 5))


def train(tracker, log, **options):
    """Calls ``log(accelerator, step)`` after each of 50 steps."""
    accelerator, model = Accelerator(cpu=True, log_with=tracker), Net()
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


def wandb_rows():
    from wandb.proto.wandb_internal_pb2 import Record

    [path] = Path("wandb").glob("offline-*/*.wandb")
    data, at, payload, rows = path.read_bytes(), 7, b"", []
    # A LevelDB log: after a 7-byte header, fragments of records in blocks of 32 KiB.
    while at < len(data):
        at += room if (room := -at % 32768) < 7 else 0
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):  # whole, or the last fragment
            items, payload = Record.FromString(payload).history.item, b""
            rows.append({i.key or i.nested_key[0]: json.loads(i.value_json) for i in items})
    return list(filter(None, rows))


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
