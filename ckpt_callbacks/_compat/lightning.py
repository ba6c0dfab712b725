"""Lightning's Trainer."""

import math
from collections.abc import Callable
from typing import Any

from ckpt_callbacks._compat.instances import is_a
from ckpt_callbacks._compat.patching import SaveHooks, SaveListener


class CheckpointHooks(SaveHooks):
    """Callbacks are never told a save's path, and of a weights-only save they hear nothing."""

    methods = ("save_checkpoint",)

    def subscribe(self, listener: SaveListener, callback: object) -> None:
        self._module_id = id(self.owner.lightning_module)
        super().subscribe(listener, callback)

    def save_checkpoint(
        self, save: Callable[..., None], filepath: Any, *args: Any, **kwargs: Any
    ) -> None:
        is_same_model = self._module_id == id(self.owner.lightning_module)
        listeners = self.listeners(self.owner.callbacks if is_same_model else [])
        for listener in listeners:
            listener.before_save(filepath, collective=True)
        for listener in listeners:
            listener.announce(filepath)
        save(filepath, *args, **kwargs)
        for listener in listeners:
            listener.after_save(at_once=listener.cannot_keep(filepath))


def plotted_step(trainer: Any) -> int:
    """The number that ``self.log`` plots against. ``global_step`` counts each optimizer's steps."""
    return int(getattr(trainer.fit_loop.epoch_loop, "_batches_that_stepped", trainer.global_step))


def real_optimizers(trainer: Any) -> list[Any]:
    """Lightning stands in an optimizer with no groups when the module configures none."""
    return [optimizer for optimizer in trainer.optimizers if not is_a(optimizer, "_MockOptimizer")]


def progress(trainer: Any) -> float | None:
    shares = [trainer.global_step / trainer.max_steps] if trainer.max_steps > 0 else []
    if (trainer.max_epochs or 0) > 0 and 0 < trainer.num_training_batches < math.inf:
        batches = trainer.fit_loop.epoch_loop.batch_progress.current.ready
        epochs = trainer.current_epoch + batches / trainer.num_training_batches
        shares.append(epochs / trainer.max_epochs)
    return max(shares, default=None)
