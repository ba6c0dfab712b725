"""What attach() finds in loops that do not mention the monitor."""

import copy
import gc
import sys
import threading
import warnings
import weakref

import lightning as L
import pytest
import torch
from accelerate import Accelerator
from torch import nn
from torch.nn.utils import prune

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning, attach
from ckpt_callbacks.torch import ParamUpdateMonitor
from tests.live.loops import loss_of, network, train
from tests.scenarios.runners import Module
from tests.scenarios.scenario import Scenario


@pytest.fixture
def attached():
    with warnings.catch_warnings():
        warnings.simplefilter("error", ParamUpdateWarning)
        monitor = attach(device_check=False)
        yield monitor
        monitor.__exit__(Exception, Exception(), None)


def verdicts(capsys):
    lines = capsys.readouterr().out.splitlines()
    return [line.partition(": ")[2] for line in lines if " learned in steps " in line]


def adam(*models):
    return torch.optim.Adam([weight for model in models for weight in model.parameters()])


def test_one_model_has_its_own_names_and_no_bit_changes():
    def fit():
        model = network()
        train(model, adam(model), None, 60)
        return [weight.tolist() for weight in model.parameters()], torch.get_rng_state().tolist()

    alone, patched = fit(), (torch.optim.Optimizer.__init__, torch.autograd._engine_run_backward)
    with attach() as monitor:
        assert fit() == alone
    assert (monitor.report.step, list(monitor.report.tensors)) == (60, list(network().state_dict()))
    assert patched == (torch.optim.Optimizer.__init__, torch.autograd._engine_run_backward)


@pytest.mark.parametrize("built_before", [False, True])
def test_a_gan_is_one_fit_with_a_step_for_each_round(built_before, capsys):
    generator, critic = nn.Linear(2, 8), network()
    optimizers = [adam(critic), adam(generator)] if built_before else []
    with attach(device_check=False) as monitor:
        optimizers = optimizers or [adam(critic), adam(generator)]
        for _ in range(30):
            for optimizer, pass_on in zip(optimizers, [torch.detach, torch.clone], strict=True):
                optimizer.zero_grad()
                critic(pass_on(generator(torch.randn(4, 2)))).square().mean().backward()
                optimizer.step()
    # One that joins late takes its first turn as a step of its own.
    steps = 31 if built_before else 30
    assert verdicts(capsys) == [f"OK: 8 of 8 trainable tensors learned in steps 0 to {steps}"]
    assert {"generator.weight", ("" if built_before else "critic.") + "0.weight"} <= set(
        monitor.report.tensors
    )


def test_a_module_that_the_optimizer_lacks_is_named_with_the_optimizers_line(attached):
    encoder, decoder = nn.Linear(8, 8), network()
    optimizer, line = torch.optim.Adam(decoder.parameters()), sys._getframe().f_lineno
    with pytest.raises(ParamUpdateError, match="step 3: not-in-optimizer") as caught:
        train(decoder, optimizer, None, 9, lambda model: loss_of(lambda x: model(encoder(x))))
    assert caught.value.findings[0].names == ["encoder.weight", "encoder.bias"]
    assert caught.value.findings[0].message.endswith(f"test_attach.py:{line}.")


def test_an_optimizer_of_the_original_is_stale_for_its_copy(attached):
    original = network()
    optimizer = adam(original)
    with pytest.raises(ParamUpdateError, match=r"(?s)stale-optimizer.*built at"):
        train(copy.deepcopy(original), optimizer, None, 9)


def test_a_finished_fit_is_judged_and_freed_before_the_next_is_built(attached, capsys):
    def fold(steps):
        model = network()
        train(model, adam(model), None, steps)
        return weakref.ref(model)

    for steps in (10, 25):
        model = fold(steps)
        gc.collect()
        assert model() is None
        assert verdicts(capsys) == [f"OK: 6 of 6 trainable tensors learned in steps 0 to {steps}"]


def test_the_last_check_knows_the_optimizer_that_has_just_been_freed(attached):
    model = network()
    train(model, adam(model), None, 25)
    assert attached.report.step == 25
    assert all(state.in_optimizer for state in attached.report.parameters.values())


def test_a_second_fit_is_judged_while_the_first_optimizer_lives(attached):
    first, second = network(), network()
    train(first, optimizer := adam(first), None, 30)
    with pytest.raises(ParamUpdateError, match="not-in-optimizer"):
        train(second, adam(second[0]), None, 30)
    assert optimizer.state


def test_an_optimizer_for_each_epoch_is_one_fit(attached, capsys):
    model = network()
    for _ in range(5):
        optimizer = adam(model)
        train(model, optimizer, None, 8)
    with pytest.warns(ParamUpdateWarning, match="optimizer state 4 times in 40 steps"):
        attached.close()
    assert [line.endswith("in steps 0 to 40") for line in verdicts(capsys)] == [True]


def test_tensors_in_no_module_are_watched(attached):
    model, scale = network(), torch.ones(2, requires_grad=True)
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.01)
    train(model, optimizer, None, 5, lambda model: loss_of(lambda x: scale * model(x)))
    attached.close()
    assert list(attached.report.tensors)[-2:] == ["3.bias", "tensors.scale"]


@pytest.mark.parametrize("how", ["closure", "grad", "in backward"])
def test_steps_are_counted_however_gradients_are_made(attached, how):
    model = network().eval()
    weights, optimizer = list(model.parameters()), torch.optim.SGD(model.parameters(), 0.01)
    if how == "in backward":
        optimizer = {weight: torch.optim.SGD([weight], 0.01) for weight in weights}
        for weight in weights:
            weight.register_post_accumulate_grad_hook(lambda each: optimizer[each].step())
    for _ in range(25):
        model.zero_grad()
        if how == "closure":
            optimizer.step(lambda: loss_of(model).backward())
        elif how == "grad":
            for weight, gradient in zip(
                weights, torch.autograd.grad(loss_of(model), weights), strict=True
            ):
                weight.grad = gradient
            optimizer.step()
        else:
            loss_of(model).backward()
    attached.close()
    assert attached.report.step == pytest.approx(25, abs=1)
    assert [(f.rule, f.severity) for f in attached.findings] == [("eval-mode", "info")]


def test_a_script_that_only_wants_gradients_is_left_alone(attached):
    model = network()
    for _ in range(150):
        model(torch.randn(4, 8, requires_grad=True)).sum().backward()
    with pytest.warns(ParamUpdateWarning, match="found no training"):
        attached.close()


def test_an_inner_loop_does_not_start_monitors_without_end(capsys):
    model = network()
    with attach(device_check=False):
        for _ in range(40):
            clone = copy.deepcopy(model)
            train(clone, adam(clone), None, 3)
    output = capsys.readouterr().out
    assert output.count("OK: ") == 5
    assert "only fits of over 3 steps are watched" in output


def test_a_loop_that_has_its_own_monitor_keeps_it(attached, capsys):
    model = network()
    with ParamUpdateMonitor(model, optimizer := adam(model), device_check=False) as own:
        train(model, optimizer, own, 10)
    assert (len(verdicts(capsys)), attached.report) == (1, None)


def test_accelerates_saves_are_checked(attached):
    accelerator, model = Accelerator(cpu=True), network()
    model, optimizer = accelerator.prepare(model, adam(model))
    train(model, optimizer, None, 5)
    with pytest.warns(ParamUpdateWarning, match="checkpoint-incomplete"):  # noqa: PT031
        accelerator.save_model(nn.Sequential(model[0]), "saved")
        attached.close()


def test_a_wrong_option_or_pattern_is_refused():
    with pytest.raises(TypeError, match="Did you mean every_n_steps"):
        attach(every_n_step=3)
    model = network()
    with pytest.raises(ValueError, match="matches no tensor"), attach(expect_update="lora_*"):
        train(model, adam(model), None, 1)


def test_a_smoke_test_on_a_copy_is_not_taken_for_the_fit(attached):
    model = network()
    optimizer = adam(model)
    loss_of(copy.deepcopy(model)).backward()
    train(model, optimizer, None, 110)
    assert (attached.report.step, attached.findings) == (100, [])


@pytest.mark.parametrize("trains_first", [False, True])
def test_attacks_are_no_batches_without_a_step(attached, trains_first):
    model = network()
    train(model, optimizer := adam(model), None, 30 * trains_first)
    for _ in range(1100):
        model.eval()(torch.randn(1, 8, requires_grad=True)).sum().backward()
    train(model.train(), optimizer, None, 5)
    attached.close()
    assert (attached.report.step, attached.findings) == (5 + 30 * trains_first, [])


def test_a_network_that_an_input_is_optimised_through_is_not_watched(attached):
    model, image = network(), torch.zeros(4, 8, requires_grad=True)
    train(model, torch.optim.Adam([image]), None, 30, lambda model: model(image).square().mean())
    assert (list(attached.report.tensors), attached.findings) == (["image"], [])


def test_a_head_that_comes_later_is_watched(attached):
    body, head = network(), nn.Linear(2, 2)
    train(body, first := adam(body), None, 10)
    with pytest.raises(ParamUpdateError, match=r"(?s)not-in-optimizer.*head\.\{weight,bias\}"):
        train(body, adam(body), None, 100, lambda body: loss_of(lambda x: head(body(x))))
    assert first.state


def test_models_are_named_after_attributes_and_never_share_a_name(attached):
    class Agent:
        def __init__(self):
            self.critic, self.others = nn.Linear(8, 1), [nn.Linear(8, 1) for _ in range(3)]

    agent = Agent()
    for joined in (2, 3):
        models = [agent.critic, *agent.others[:joined]]
        optimizer = adam(*models)
        for _ in range(10):
            optimizer.zero_grad()
            sum(map(loss_of, models)).backward()
            optimizer.step()
    attached.close()
    prefixes = {name.partition(".")[0] for name in attached.report.tensors}
    assert prefixes == {"critic", "Linear", "Linear_2", "Linear_3"}


def test_a_second_model_that_never_steps_is_named(attached):
    first, second = network(), nn.Linear(8, 1)
    train(first, optimizer := adam(first), None, 10)
    optimizer = adam(second)
    for _ in range(30):
        optimizer.zero_grad()
        loss_of(second).backward()
    with pytest.raises(ParamUpdateError, match="never-stepped") as caught:
        attached.close()
    assert caught.value.findings[0].names == ["weight", "bias"]


def test_a_fit_in_a_thread_does_not_hide_the_next(attached):
    first, second = network(), network()
    thread = threading.Thread(target=train, args=(first, optimizer := adam(first), None, 10))
    thread.start()
    thread.join()
    with pytest.raises(ParamUpdateError, match="not-in-optimizer"):
        train(second, adam(second[0]), None, 30)
    assert optimizer.state


def test_pruning_for_good_after_the_last_step_stops_nothing(attached, capsys):
    model = network()
    prune.l1_unstructured(model[0], "weight", 0.5)
    train(model, optimizer := adam(model), None, 90)
    prune.remove(model[0], "weight")
    attached.close()
    assert verdicts(capsys) == ["OK: 6 of 6 trainable tensors learned in steps 0 to 50"]
    assert optimizer.state


def test_a_trainer_is_left_as_it_was():
    trainer = L.Trainer(accelerator="cpu", max_epochs=1, logger=False, enable_progress_bar=False)
    callbacks = list(trainer.callbacks)
    with attach(device_check=False) as monitor:
        trainer.fit(Module(Scenario()), list(range(5)))
    assert (monitor.report.step, trainer.callbacks) == (5, callbacks)
    saved = torch.load(trainer.checkpoint_callback.best_model_path)
    assert not any("Monitor" in key for key in saved["callbacks"])
