"""Lightning, Accelerate and the transformers Trainer on two ranks."""

import os
import pickle
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from unittest import mock

import pytest
from safetensors.numpy import load_file

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks._live.distributed import ranks
from tests import events
from tests.distributed.launch import ENVIRONMENT, LOOPBACK, TIMEOUT, quietly
from tests.distributed.training import (
    OPTIONS,
    SIDE,
    Net,
    Outcome,
    adamw,
    agreed,
    assert_figures,
    batch,
    rank,
    trainable_names,
)

NAMES = trainable_names(Net())


def _lightning(*args, **kwargs):
    from tests.distributed.lightning_runs import fit  # the ranks have Lightning loaded already

    return fit(*args, **kwargs)


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp1-blocks", "fsdp2", "tensor-parallel"])
def test_lightning_after_its_sanity_check(strategy):
    results = quietly(_lightning, strategy, fresh=True)
    outcome = agreed([outcome for outcome, _ in results])
    assert outcome.findings == []
    weights = results[0][1]
    assert_figures(outcome.report, weights[4], weights[8], [f"net.{name}" for name in NAMES])
    assert events.scalars(".")["update_rate/all"] == [(3, 1), (7, 1)]


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1", "fsdp1-blocks", "fsdp2"])
def test_lightning_raises_on_all_ranks(strategy):
    outcome = agreed([r[0] for r in quietly(_lightning, strategy, left_out="side", fresh=True)])
    assert outcome.found == [("not-in-optimizer", sorted(f"net.{name}" for name in SIDE))]
    assert outcome.raised == outcome.findings


@pytest.mark.parametrize("strategy", ["ddp", "fsdp1-blocks", "fsdp2"])
def test_nan_on_one_rank_stops_all_before_lightning_saves(strategy):
    options = {"poisoned_at": 8, "every_n_steps": 50, "patience_steps": 20}
    outcome = agreed([r[0] for r in quietly(_lightning, strategy, fresh=True, **options)])
    [kept] = Path().rglob("*.ckpt")
    assert [(finding.rule, finding.step) for finding in outcome.raised] == [("non-finite", 8)]
    assert kept.name == "epoch=0-step=4.ckpt"
    assert kept.name in outcome.raised[0].message


@pytest.mark.parametrize("manual", [False, True], ids=["automatic", "manual"])
def test_backbone_finetuning_leaves_each_rank_its_own_backbone(manual):
    options = {"every_n_steps": 50, "patience_steps": 20, "manual": manual}
    results = quietly(_lightning, "ddp", finetune=True, fresh=True, **options)
    outcome = agreed([outcome for outcome, _ in results])
    assert outcome.found == [("rank-divergence", sorted(f"net.{name}" for name in SIDE))]
    assert "BackboneFinetuning" in outcome.raised[0].fix


@pytest.mark.parametrize("strategy", ["ddp", "fsdp2"])
def test_lightning_compares_checkpoints(strategy):
    results = quietly(_lightning, strategy, source="checkpoints", fresh=True)
    (main, weights), (other, _) = results
    assert main.findings == other.findings == []
    assert_figures(main.report, weights[4], weights[8], [f"net.{name}" for name in NAMES])


def train_with_transformers(unfreeze=False, deepspeed=None, poisoned_at=None):
    from transformers import Trainer, TrainerCallback, TrainingArguments

    from ckpt_callbacks.transformers import ParamUpdateMonitor

    class Model(Net):
        def forward(self, tokens):
            return {"loss": super().forward(tokens.flatten())}

    class Unfreeze(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            model.requires_grad_(True)
            if (trainer.state.global_step, rank()) == (poisoned_at, 1):
                model.side.bias.data[0] = float("nan")

    model, monitor = Model(), ParamUpdateMonitor(**OPTIONS)
    model.side.requires_grad_(not unfreeze)
    trainer = Trainer(
        model,
        TrainingArguments(
            "out",
            use_cpu=not deepspeed,
            deepspeed=deepspeed,
            ddp_backend="gloo",
            max_steps=8,
            max_grad_norm=0,  # clipping would spread a divergence to every tensor
            save_steps=4,
            per_device_train_batch_size=1,
            gradient_accumulation_steps=2,
            disable_tqdm=True,
        ),
        train_dataset=[{"tokens": batch(step, 0)} for step in range(32)],
        optimizers=(adamw(model.parameters()), None),
        callbacks=[monitor, Unfreeze()],
    )
    try:
        # With DeepSpeed on CPUs every rank takes itself for the first, and they race to save.
        with mock.patch.object(TrainingArguments, "should_save", rank() == 0):
            trainer.train()
    except ParamUpdateError as error:
        return Outcome.of(monitor, error)
    return Outcome.of(monitor)


def test_the_transformers_trainer():
    outcome = agreed(quietly(train_with_transformers, fresh=True))
    assert outcome.findings == []
    saved = [load_file(f"out/checkpoint-{step}/model.safetensors") for step in (4, 8)]
    assert_figures(outcome.report, *saved, NAMES)


def test_nan_on_one_rank_stops_all_before_the_trainer_saves():
    outcome = agreed(quietly(train_with_transformers, poisoned_at=8, fresh=True))
    assert outcome.found == [("non-finite", ["side.bias"])]
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-4"]


def _accelerate_saving(savers, nan_at=None, nan_on=(0, 1), steps=8, roll_back=False):
    """At every other step, each of ``savers`` in turn saves on the ranks that it lists."""
    from accelerate import Accelerator

    from ckpt_callbacks.accelerate import ParamUpdateMonitor

    accelerator, net = Accelerator(cpu=True), Net()
    model, optimizer = accelerator.prepare(net, adamw(net.parameters()))
    monitor = ParamUpdateMonitor(accelerator, model, optimizer, device_check=False)

    def train(first, nan_at):
        for step in range(first, steps + 1):
            accelerator.backward(model(batch(step)))
            optimizer.step()
            optimizer.zero_grad()
            if step == nan_at and rank() in nan_on:
                net.side.bias.data[0] = float("nan")
            monitor.step()
            for saving_ranks in savers if step % 2 == 0 else ():
                if rank() in saving_ranks:
                    accelerator.save_state(f"saves/{step}")

    # A rank that waited for one that does not save would run into the test's deadline.
    with mock.patch.multiple(ranks, PATIENCE_SECONDS=999, SHORT_PATIENCE_SECONDS=1), monitor:
        with suppress(ParamUpdateError):
            train(1, nan_at)
        net.side.bias.data[0] = 0
        if roll_back:
            accelerator.load_state("saves/4")
            train(5, None)
        found = [(finding.rule, finding.step) for finding in monitor.findings]
        monitor._abort()
    return found


@pytest.mark.parametrize("savers", [[[0]], [[1]], [[0], [0, 1]]], ids=str)
def test_a_save_on_some_ranks_holds_nobody_up(savers):
    assert quietly(_accelerate_saving, savers, fresh=True) == [[], []]


@pytest.mark.parametrize(
    ("savers", "nan_at", "nan_on", "stopped"),
    [([[0, 1]], 2, [1], 2), ([[0]], 8, [0, 1], 2), ([[0]], 2, [0, 1], 1)],
    ids=["all-save", "main-saves-as-before", "main-saves-for-the-first-time"],
)
def test_accelerate_raises_before_it_saves(savers, nan_at, nan_on, stopped):
    found = quietly(_accelerate_saving, savers, nan_at, nan_on, steps=nan_at, fresh=True)
    assert found == [[("non-finite", nan_at)]] * stopped + [[]] * (2 - stopped)
    assert not Path(f"saves/{nan_at}").exists()


def test_after_a_rollback_the_same_step_can_be_saved():
    found = quietly(_accelerate_saving, [[0, 1]], nan_at=6, roll_back=True, fresh=True)
    assert (found, Path("saves/6").exists()) == ([[("non-finite", 6)]] * 2, True)


def test_divergence_under_the_trainers_hidden_wrapper():
    outcome = agreed(quietly(train_with_transformers, unfreeze=True, fresh=True))
    assert outcome.found == [("rank-divergence", sorted(SIDE))]


def test_accelerates_own_launcher():
    with socket.create_server((LOOPBACK, 0)) as probe:
        port = probe.getsockname()[1]
    # --multi_gpu is how Accelerate starts several processes; the script itself stays on the CPU.
    command = (
        "-m accelerate.commands.launch --multi_gpu --num_processes 2 "
        f"--main_process_ip {LOOPBACK} --main_process_port {port} "
        "-m tests.distributed.accelerate_script"
    )
    done = subprocess.run(
        [sys.executable, *command.split()],
        env=os.environ | ENVIRONMENT,
        capture_output=True,
        text=True,
        timeout=TIMEOUT,
    )
    assert done.returncode == 0, done.stderr
    assert "ParamUpdateWarning" not in done.stderr
    by_rank = [pickle.loads(Path(f"rank-{rank}.pickle").read_bytes()) for rank in (0, 1)]
    healthy, bypassed = agreed(by_rank)
    assert healthy.findings == []
    saved = [load_file(f"saves/step-{step}/model.safetensors") for step in (4, 8)]
    assert_figures(healthy.report, *saved, NAMES)
    assert [finding.rule for finding in bypassed.raised] == ["rank-divergence"]


def _spawn():
    from tests.distributed.lightning_runs import fit_by_spawning

    return fit_by_spawning()


def test_lightnings_ddp_spawn():
    (exception,) = quietly(_spawn, ranks=1, fresh=True)
    assert "ParamUpdateError: step 8: non-finite" in exception
    assert [Path(f"raised-{rank}").read_text() for rank in (0, 1)] == ["non-finite"] * 2
    assert events.scalars(".")["update_rate/all"] == [(3, 1), (7, 1)]
