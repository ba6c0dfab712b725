"""``ParamUpdateMonitor`` for Hugging Face Accelerate."""

from __future__ import annotations

import json
import weakref
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from torch import nn

from ckpt_callbacks._errors import missing_extra

try:
    from accelerate import Accelerator
except ModuleNotFoundError as error:
    if error.name != "accelerate":
        raise
    raise missing_extra("accelerate") from None

from ckpt_callbacks._live.adapter import AUTOCAST_DTYPES, LoopAdapter
from ckpt_callbacks._live.framework import (
    Framework,
    Models,
    Optimizers,
    listed_optimizers,
    named_models,
)
from ckpt_callbacks._live.options import Folder, OptionArguments
from ckpt_callbacks._live.state import read_state, warn_unreadable
from ckpt_callbacks._live.steps.counter import BatchOutcome
from ckpt_callbacks._live.steps.hooks import uncompiled
from ckpt_callbacks._outputs.sinks import Log, Sink
from ckpt_callbacks._outputs.wandb import WandbRows

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ParamUpdateMonitor"]

# A file of its own: register_for_checkpointing() would make load_state() fail for a checkpoint
# saved without the monitor, and for one loaded without it.
_STATE_FILE = "param_update_monitor.json"


class ParamUpdateMonitor(LoopAdapter):
    """Logs which parameters learn, and raises when some are frozen by mistake.

    Create it on every process, after ``prepare()`` and before ``load_state()``.

    Args:
        accelerator: The run's ``Accelerator``.
        model: What ``prepare()`` returned: a module, or a list or dict of them.
        optimizer: An optimizer, or a list or dict of them.
        **options: See docs/options.md.

    Example::

        with ParamUpdateMonitor(accelerator, model, optimizer) as monitor:
            for batch in loader:
                accelerator.backward(model(batch))
                optimizer.step()
                optimizer.zero_grad()
                monitor.step()
    """

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        model: Models | None = None,
        optimizer: Optimizers = None,
        **options: Unpack[OptionArguments],
    ) -> None:
        super().__init__(**options)
        if accelerator is not None and not isinstance(accelerator, Accelerator):
            raise TypeError(
                f"The first argument must be the Accelerator, not {type(accelerator).__name__}. "
                "Without Accelerate, use: from ckpt_callbacks.torch import ParamUpdateMonitor"
            )
        models = named_models(model)
        if accelerator is None:
            raise TypeError("ParamUpdateMonitor needs the Accelerator as its first argument")
        self._gradient_state = accelerator.gradient_state  # the Accelerator holds the models
        self._has_own_steps = False
        wants_board = "tensorboard" in map(str, accelerator.log_with)
        framework = Framework(
            models=models,
            optimizers=listed_optimizers(optimizer),
            loggers=partial(self._loggers, accelerator),
            writer=partial(_tensorboard_writer, accelerator),
            promised_log_dir=str(accelerator.logging_dir) if wants_board else None,
            output_dir=str(accelerator.project_dir or "."),
            project_dir=accelerator.project_dir and str(accelerator.project_dir),
            announces_saves=True,
            autocast_dtype=AUTOCAST_DTYPES.get(accelerator.mixed_precision),
            may_load_later=True,
            may_skip_unseen=accelerator.scaler is not None or accelerator.mixed_precision == "fp16",
            declares_accumulation=accelerator.gradient_accumulation_steps > 1,
        )
        self._start_loop(framework)
        _SaveHooks.of(accelerator).add(self)

    @uncompiled
    def step(self, step: int | None = None) -> None:
        """Call once per batch, after the optimizer. ``step`` is your own number for the plots."""
        self._has_own_steps = step is not None
        super().step(step)

    def _batch(self) -> BatchOutcome:
        return (
            BatchOutcome.UNKNOWN
            if self._gradient_state.sync_gradients
            else BatchOutcome.ACCUMULATED
        )

    def _loggers(self, accelerator: Accelerator) -> list[tuple[str, Log]]:
        return [(tracker.name, partial(self._log, tracker)) for tracker in accelerator.trackers]

    def _log(self, tracker: Any, scalars: dict[str, float], step: int) -> None:
        if tracker.name != "wandb":
            tracker.log(scalars, step=step)
        elif self._has_own_steps:
            WandbRows.of(tracker).log_at(scalars, step)
        else:
            WandbRows.of(tracker).log(scalars, step)

    def _write_state(self, folder: Folder) -> None:
        with Sink(_STATE_FILE).writing():
            Path(folder, _STATE_FILE).write_text(json.dumps(self.state_dict()), encoding="utf-8")

    def _read_state(self, folder: Folder) -> None:
        state = None
        try:
            state = read_state(json.loads(Path(folder, _STATE_FILE).read_bytes()))
        except FileNotFoundError:
            pass  # saved without the monitor
        except (OSError, ValueError) as error:
            warn_unreadable(error)
        if self._monitor is not None and self._is_running:
            self._monitor.restore(state)
            self._monitor.on_load(str(folder))


def _tensorboard_writer(accelerator: Accelerator) -> Any:
    boards = (tracker for tracker in accelerator.trackers if tracker.name == "tensorboard")
    return next((board.tracker for board in boards), None)


def _may_be_weights(saved: object) -> bool:
    """A module, a state dict, or a dict that holds one. Predictions are saved this way too."""
    parts = [saved, *saved.values()] if isinstance(saved, Mapping) else [saved]
    keys = (key for part in parts if isinstance(part, Mapping) for key in part)
    return any(isinstance(part, nn.Module) for part in parts) or any(
        "weight" in str(key) for key in keys
    )


class _SaveHooks:
    """Outlasts ``close()``, since the last save usually follows it, but keeps no model alive."""

    def __init__(self, accelerator: Accelerator) -> None:
        self._monitors: list[weakref.ref[ParamUpdateMonitor]] = []
        self._is_main = accelerator.is_main_process
        accelerator.register_save_state_pre_hook(self._before_save_state)
        accelerator.register_load_state_pre_hook(self._before_load_state)
        # There is no hook for save() or save_model(), and none that runs after a save.
        accelerator.save_model = partial(self._save_model, accelerator.save_model)
        accelerator.save_state = partial(self._save_state, accelerator, accelerator.save_state)
        accelerator.save = partial(self._save, accelerator.save)
        accelerator._param_update_hooks = self
        self._is_saving_model = False

    @classmethod
    def of(cls, accelerator: Accelerator) -> _SaveHooks:
        return vars(accelerator).get("_param_update_hooks") or cls(accelerator)

    def add(self, monitor: ParamUpdateMonitor) -> None:
        """The saves of a new run are no business of a finished one."""
        running = [other for other in self._alive() if other._is_running]
        self._monitors = [weakref.ref(each) for each in (*running, monitor)]

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_monitors": []}

    def _alive(self) -> list[ParamUpdateMonitor]:
        return [monitor for ref in self._monitors if (monitor := ref()) is not None]

    def _before_save_state(self, models: Any, weights: Any, folder: Folder) -> None:
        for monitor in self._alive():
            if self._is_main:
                monitor._write_state(folder)
            monitor._announce_save(folder)

    def _before_load_state(self, models: Any, folder: Folder) -> None:
        for monitor in self._alive():
            monitor._read_state(folder)

    def _save_state(
        self, accelerator: Accelerator, save: Callable[..., Any], *args: Any, **kwargs: Any
    ) -> Any:
        # The hook before the save comes too late: by then the older saves have been deleted.
        project = accelerator.project_configuration
        numbered = project.automatic_checkpoint_naming  # then it waits for every process
        rotates = numbered and project.total_limit is not None
        folder = args[0] if args else kwargs.get("output_dir")
        for monitor in self._alive():
            monitor._before_save(folder, collective=numbered, rotates=rotates)
        location = save(*args, **kwargs)
        for monitor in self._alive():
            monitor._after_save()
        return location

    def _save(self, save: Callable[..., Any], obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
        if not self._is_saving_model and _may_be_weights(obj):
            for monitor in self._alive():
                monitor._before_save(f, collective=False)
        save(obj, f, *args, **kwargs)

    def _save_model(
        self,
        save: Callable[..., Any],
        model: Any,
        save_directory: Folder,
        *args: Any,
        **kwargs: Any,
    ) -> None:
        for monitor in self._alive():
            monitor._before_save(save_directory, collective=False)
        self._is_saving_model = True  # it calls save() for each shard
        try:
            save(model, save_directory, *args, **kwargs)
        finally:
            self._is_saving_model = False
        for monitor in self._alive():
            monitor._announce_save(save_directory)
            monitor._after_save()
