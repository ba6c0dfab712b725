import pickle
import threading
from pathlib import Path

import peft
import pytest
import safetensors.torch
import torch
from lightning.pytorch import callbacks
from lightning.pytorch.plugins import AsyncCheckpointIO, TorchCheckpointIO

from ckpt_callbacks import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks import lightning as for_lightning
from tests.frameworks.runs import Lit, lightning_trainer, loader
from tests.frameworks.saves import (
    INCOMPLETE,
    OPTIONS,
    STALE,
    Saves,
    Saving,
    lora,
    save_empty_adapter,
    verdicts,
)


def fit(module, *others, **settings):
    monitor = for_lightning.ParamUpdateMonitor(**OPTIONS)
    trainer = lightning_trainer(monitor, *others, **settings)
    trainer.fit(module, loader())
    return monitor, trainer


def every_two_steps(**settings):
    return callbacks.ModelCheckpoint("saves", every_n_train_steps=2, **settings)


class AdapterBeside(Lit):
    def __init__(self, save):
        super().__init__(lora())
        self.save = save

    def on_save_checkpoint(self, checkpoint):
        checkpoint["state_dict"] = {}
        self.save(self.net, f"saves/adapter-{self.global_step}")


def test_with_the_adapter_beside_an_emptied_checkpoint():
    monitor, _ = fit(AdapterBeside(peft.PeftModel.save_pretrained), every_two_steps())
    assert monitor.findings == []

    with pytest.raises(ParamUpdateError, match="step 2: checkpoint-incomplete"):
        fit(AdapterBeside(save_empty_adapter), every_two_steps())


def test_save_checkpoint_to_any_path_during_the_fit(warned):
    def save(trainer, *_):
        if trainer.global_step == 4:
            trainer.save_checkpoint(Path("any/where.bin"), weights_only=True)

    module = Lit(Saving(Saves.no_head))
    monitor, _ = fit(module, callbacks.LambdaCallback(on_train_batch_end=save))

    assert verdicts(monitor) == [INCOMPLETE]
    assert "any/where.bin" in monitor.findings[0].message


def test_save_checkpoint_after_the_fit():
    model = Saving(Saves.prefixed)
    monitor, trainer = fit(Lit(model))

    trainer.save_checkpoint("final.ckpt")
    assert monitor.findings == []
    pickle.loads(pickle.dumps(trainer.save_checkpoint))

    model.rewrite = Saves.untrained
    with pytest.warns(ParamUpdateWarning, match="checkpoint-stale"):
        trainer.save_checkpoint("final.ckpt")
    model.rewrite = Saves.nothing
    with pytest.raises(ParamUpdateError, match="checkpoint-incomplete"):
        trainer.save_checkpoint("final.ckpt")


def test_saving_weights_only():
    with pytest.raises(ParamUpdateError, match="step 2: checkpoint-incomplete"):
        fit(Lit(Saving(Saves.hollow)), every_two_steps(save_weights_only=True))


def test_saving_the_best_weights_after_the_fit_is_quiet():
    module = Lit()
    monitor, trainer = fit(module, every_two_steps(save_top_k=-1))

    module.load_state_dict(torch.load("saves/epoch=0-step=2.ckpt")["state_dict"])
    trainer.save_checkpoint("best.ckpt")

    assert monitor.findings == []


class CustomIO(TorchCheckpointIO):
    def __init__(self, write):
        self.write = write

    def save_checkpoint(self, checkpoint, path, storage_options=None):
        Path(path).parent.mkdir(exist_ok=True)
        self.write(checkpoint["state_dict"], path)


def write_beside(state, path):
    safetensors.torch.save_file(state, Path(path).with_suffix(".safetensors"))


def write_folder(state, path):
    Path(path).mkdir()
    safetensors.torch.save_file(state, Path(path, "model.safetensors"))


@pytest.mark.parametrize("write", [write_beside, write_folder])
@pytest.mark.parametrize("save", ["bf16", "untrained"])
def test_with_a_custom_checkpoint_io(write, save, warned):
    module = Lit(Saving(getattr(Saves, save)))

    monitor, _ = fit(module, every_two_steps(save_top_k=-1), plugins=[CustomIO(write)])

    assert verdicts(monitor) == [STALE] * (save == "untrained")


@pytest.mark.parametrize("content", [None, b"a format of its own"])
def test_saves_that_cannot_be_read_are_left_alone(content):
    plugin = CustomIO(lambda state, path: content and Path(path).write_bytes(content))

    assert fit(Lit(), every_two_steps(), plugins=[plugin], max_steps=14)[0].findings == []


@pytest.mark.parametrize("save", ["prefixed", "untrained"])
def test_with_saves_that_land_late(save, warned):
    allowed, written = threading.Semaphore(0), threading.Semaphore(0)

    class Slow(TorchCheckpointIO):
        def save_checkpoint(self, *args, **kwargs):
            assert allowed.acquire(timeout=30)
            super().save_checkpoint(*args, **kwargs)
            written.release()

    def save_or_let_land(trainer, *_):
        if trainer.global_step % 4 == 2:
            trainer.save_checkpoint("last.ckpt")
        elif trainer.global_step % 4 == 0:
            allowed.release()
            assert written.acquire(timeout=30)

    monitor, _ = fit(
        Lit(Saving(getattr(Saves, save))),
        callbacks.LambdaCallback(on_train_batch_end=save_or_let_land),
        plugins=[AsyncCheckpointIO(Slow())],
        max_steps=12,
    )

    assert [(f.rule, f.step) for f in monitor.findings] == [(STALE[0], 2)] * (save == "untrained")


@pytest.mark.skipif(not hasattr(callbacks, "EMAWeightAveraging"), reason="needs Lightning 2.6")
@pytest.mark.parametrize("starts_at", [None, 100], ids=["running", "not-started"])
def test_weight_averaging(starts_at):
    averaging = callbacks.EMAWeightAveraging(update_starting_at_step=starts_at)

    monitor, trainer = fit(Lit(), averaging, every_two_steps(save_last=True))
    trainer.save_checkpoint("final.ckpt")

    assert monitor.findings == []


@pytest.mark.parametrize("save", ["bf16", "untrained"])
def test_saves_to_a_url(save, warned, tmp_path):
    folder = f"memory://{tmp_path.name}"
    saver = callbacks.ModelCheckpoint(folder, every_n_train_steps=2, save_last=True)

    monitor, _ = fit(Lit(Saving(getattr(Saves, save))), saver)

    assert verdicts(monitor) == [STALE] * (save == "untrained")
