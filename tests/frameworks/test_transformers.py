import pytest
import torch
import transformers
from transformers import EarlyStoppingCallback, Trainer, TrainerCallback
from transformers.integrations import AzureMLCallback, TensorBoardCallback

from ckpt_callbacks import ParamUpdateError
from ckpt_callbacks.transformers import ParamUpdateMonitor
from tests.events import scalars, texts
from tests.frameworks.runs import Net, hf_trainer, rules, samples, steps_of


def monitored(**options):
    return ParamUpdateMonitor(**{"device_check": False} | options)


def test_the_trainers_own_optimizer_and_schedule(event_folders):
    monitor = monitored(every_n_steps=10)

    hf_trainer(Net(), monitor, max_steps=30, warmup_steps=8, report_to="tensorboard").train()

    [folder] = event_folders()
    assert scalars(folder)["learning_fraction/all"] == [(10, 1), (20, 1), (30, 1)]
    during, closing = texts(folder)["findings"]
    assert during == "No findings so far."
    assert "OK: 6 of 6 trainable tensors learned in steps 0 to 30" in closing
    assert monitor.findings == []


def test_a_tensorboard_callback_later_in_the_list_is_used(event_folders):
    hf_trainer(Net(), monitored(), TensorBoardCallback()).train()

    [folder] = event_folders()
    assert {"train/loss", "update_rate/all"} <= scalars(folder).keys()


def test_other_integrations_get_the_scalars_and_the_history_does_not():
    class Integration(AzureMLCallback):
        def __init__(self):
            self.steps = []

        def on_init_end(self, *args, **kwargs):
            pass

        def on_log(self, args, state, control, logs=None, **kwargs):
            self.steps += [state.global_step] * ("update_rate/all" in logs)

    integration = Integration()
    trainer = hf_trainer(Net(), integration, monitored(every_n_steps=4))

    trainer.train()

    assert integration.steps == steps_of(scalars("out/runs")["update_rate/all"]) == [4, 6]
    assert not any("update_rate/all" in row for row in trainer.state.log_history)


@pytest.mark.parametrize("saved_with", [True, False], ids=["saved-with", "saved-without"])
@pytest.mark.parametrize("resumed_with", [True, False], ids=["resumed-with", "resumed-without"])
def test_resuming(saved_with, resumed_with):
    settings = {"save_strategy": "steps", "save_steps": 5, "lr_scheduler_type": "constant"}
    hf_trainer(Net(), *[monitored()] * saved_with, max_steps=5, **settings).train()
    monitor = monitored(every_n_steps=4, log_dir="resumed")
    trainer = hf_trainer(
        Net(seed=1),
        *[monitor] * resumed_with,
        max_steps=12,
        restore_callback_states_from_checkpoint=True,
        **settings,
    )

    trainer.train(resume_from_checkpoint=True)

    assert trainer.state.global_step == 12
    if resumed_with:
        curve = scalars("resumed")["max_delta/all"]
        assert steps_of(curve) == [8, 12]
        assert curve[0][1] < 0.05  # loading the weights was no update
        assert (monitor.report.step, rules(monitor)) == (12, [])


@pytest.mark.parametrize("strategy", ["steps", "epoch", "best"])
@pytest.mark.parametrize("monitor_first", [True, False])
def test_the_last_check_comes_before_the_best_model_is_loaded(strategy, monitor_first):
    if strategy == "best" and transformers.__version__.startswith("4."):
        pytest.skip("no event comes between the last evaluation and the load")

    class Weights(TrainerCallback):
        def on_step_end(self, args, state, control, model, **kwargs):
            self.last = model.head.weight.detach().clone()

    model, monitor, weights = Net(), monitored(every_n_steps=1000), Weights()
    start = model.head.weight.detach().clone()
    both = [monitor, EarlyStoppingCallback(1)]
    trainer = hf_trainer(
        model,
        weights,
        *both if monitor_first else both[::-1],
        max_steps=100,
        per_device_train_batch_size=16,
        eval_strategy="steps" if strategy == "steps" else "epoch",
        save_strategy=strategy,
        eval_steps=4,
        save_steps=4,
        save_total_limit=1,
        load_best_model_at_end=True,
        metric_for_best_model="loss",
        greater_is_better=True,  # so that the first evaluation stays the best
    )

    trainer.train()

    assert not torch.equal(model.head.weight, weights.last)
    moved = (weights.last - start).abs().max().item()
    assert monitor.report.tensors["head.weight"].max_delta == pytest.approx(moved)
    assert (monitor.report.step, rules(monitor)) == (8, [])


def test_model_init_and_a_second_train():
    models = []

    def model_init():
        models.append(Net())
        models[-1].head.requires_grad_(len(models) < 3)
        return models[-1]

    monitor, args = monitored(expect_update="head"), hf_trainer(Net()).args
    trainer = Trainer(
        model_init=model_init, args=args, train_dataset=samples(), callbacks=[monitor]
    )

    trainer.train()
    assert (monitor.report.step, rules(monitor)) == (6, [])
    with pytest.raises(ParamUpdateError, match="expected-update"):
        trainer.train()


def test_what_a_later_callback_does_as_training_begins_is_no_update():
    class Prepare(TrainerCallback):
        def on_train_begin(self, args, state, control, model, **kwargs):
            model.load_state_dict(Net(seed=1).state_dict())
            model.body.requires_grad_(False)

    monitor = monitored(expect_frozen="body")

    hf_trainer(Net(), monitor, Prepare()).train()

    assert (monitor.report.summary.tensors, rules(monitor)) == (4, [])


def test_evaluation_alone_starts_no_monitor():
    monitor = monitored()

    assert "eval_loss" in hf_trainer(Net(), monitor).evaluate()
    assert monitor.report is None
