"""What the monitor puts on a framework's objects, it takes off again."""

import gc
import pickle
from pathlib import Path
from unittest import mock

import pytest
import torch
from accelerate import Accelerator
from safetensors.torch import load_file

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks import accelerate as for_accelerate
from ckpt_callbacks import lightning as for_lightning
from ckpt_callbacks import transformers as for_transformers
from ckpt_callbacks._compat.patching import Patch
from ckpt_callbacks._live.learning import LearningTracker
from tests.frameworks.runs import Lit, Net, adamw, hf_trainer, lightning_trainer, loader


def patched(owner):
    return sorted(name for name, value in vars(owner).items() if isinstance(value, Patch))


def lightning_run():
    trainer = lightning_trainer(for_lightning.ParamUpdateMonitor(device_check=False))
    trainer.fit(Lit(), loader())
    return trainer, trainer.callbacks


def transformers_run():
    trainer = hf_trainer(Net(), for_transformers.ParamUpdateMonitor(device_check=False))
    trainer.train()
    return trainer, trainer.callback_handler.callbacks


def accelerate_run(accelerator=None):
    accelerator, model = accelerator or Accelerator(cpu=True), Net()
    model, optimizer = accelerator.prepare(model, adamw(model))
    arguments = accelerator, model, optimizer
    with for_accelerate.ParamUpdateMonitor(*arguments, device_check=False) as monitor:
        for batch in loader(2):
            accelerator.backward(model(**batch)["loss"])
            optimizer.step()
            monitor.step()
    return accelerator, [monitor]


each_run = pytest.mark.parametrize(
    ("run", "methods"),
    [
        (lightning_run, ["save_checkpoint"]),
        (transformers_run, ["save_model"]),
        (accelerate_run, ["save", "save_model", "save_state"]),
    ],
)


@each_run
def test_patches_last_as_long_as_the_monitor(run, methods):
    owner, monitors = run()
    assert patched(owner) == methods  # the last save usually follows the run

    gc.disable()  # ranks must agree, so this cannot wait for a collection
    try:
        monitors.clear()
        left = [name for name in methods if name in vars(owner)]
    finally:
        gc.enable()

    assert left == []


@each_run
def test_a_monitor_that_switches_off_leaves_none(run, methods):
    fault = mock.patch.object(LearningTracker, "begin_window", side_effect=OSError("planted"))
    with fault, pytest.warns(ParamUpdateWarning, match="switched itself off"):
        owner, _monitors = run()

    assert [name for name in methods if name in vars(owner)] == []


def poison(model):
    with torch.no_grad():
        model.head.weight.fill_(torch.nan)


def test_a_callback_that_is_taken_out_of_lightning_stops_no_save():
    trainer, callbacks = lightning_run()
    trainer.save_checkpoint("last.ckpt")
    poison(trainer.lightning_module.net)
    with pytest.raises(ParamUpdateError):
        trainer.save_checkpoint("last.ckpt")

    _kept = callbacks.pop(0)
    trainer.save_checkpoint("last.ckpt")

    assert torch.load("last.ckpt")["state_dict"]["net.head.weight"].isnan().all()


def test_nor_one_that_is_taken_out_of_the_trainer():
    trainer, _ = transformers_run()
    trainer.save_model("final")
    poison(trainer.model)
    with pytest.raises(ParamUpdateError):
        trainer.save_model("final")

    _kept = trainer.pop_callback(for_transformers.ParamUpdateMonitor)
    trainer.save_model("final")

    assert load_file("final/model.safetensors")["head.weight"].isnan().all()


def test_a_monitor_that_has_switched_off_still_stores_its_state():
    fault = mock.patch.object(LearningTracker, "begin_window", side_effect=OSError("planted"))
    with fault, pytest.warns(ParamUpdateWarning, match="switched itself off"):
        accelerator, _monitors = accelerate_run()

    accelerator.save_state("state")

    assert "not-watched" in Path("state/param_update_monitor.json").read_text()


def test_a_sweep_on_one_accelerator_does_not_pile_them_up():
    accelerator = Accelerator(cpu=True)
    kept = [accelerate_run(accelerator) for _ in range(3)]

    assert accelerator.save_state.__wrapped__.__func__ is Accelerator.save_state
    assert len(accelerator._save_model_state_pre_hook) == 1
    del kept
    gc.collect()
    assert patched(accelerator) == []


class Saver:
    def save(self, path):
        return path


def shouting(save, path):
    return save(path).upper()


def test_a_later_patch_of_somebody_elses_survives():
    saver = Saver()
    patch = Patch(saver, "save", shouting)
    saver.save = lambda path, inner=saver.save: inner(path) + "!"
    assert saver.save("a") == "A!"

    patch.undo()

    assert saver.save("a") == "a!"


def test_an_earlier_patch_of_somebody_elses_comes_back():
    saver = Saver()
    saver.save = theirs = lambda path: path + "!"

    Patch(saver, "save", shouting).undo()

    assert saver.save is theirs


def test_a_copy_of_the_owner_is_not_patched():
    saver = Saver()
    Patch(saver, "save", shouting)

    assert (saver.save("a"), pickle.loads(pickle.dumps(saver)).save("a")) == ("A", "a")
