"""``ParamUpdateMonitor`` for Hugging Face Accelerate."""

from __future__ import annotations

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ckpt_callbacks._errors import missing_extra

try:
    from accelerate import Accelerator
except ModuleNotFoundError as error:
    if error.name != "accelerate":
        raise
    raise missing_extra("accelerate") from None

from ckpt_callbacks._live.adapter import AUTOCAST_DTYPES, LoopAdapter
from ckpt_callbacks._live.clock import Batch
from ckpt_callbacks._live.host import Host, Models, Optimizers, listed_optimizers, named_models
from ckpt_callbacks._live.options import OptionArguments
from ckpt_callbacks._live.state import read_state, warn_unreadable

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ParamUpdateMonitor"]

# A file of its own: register_for_checkpointing() would make load_state() fail for a checkpoint
# saved without the monitor, and for one loaded without it.
_STATE_FILE = "param_update_monitor.json"


class ParamUpdateMonitor(LoopAdapter):
    """Logs which parameters learn, and raises when some are frozen by mistake.

    Create it on every process, after ``prepare()`` and ``init_trackers()`` and before
    ``load_state()``.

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
        self._accelerator = accelerator
        self._has_own_steps = False
        boards = (t.tracker for t in accelerator.trackers if t.name == "tensorboard")
        host = Host(
            models=models,
            optimizers=listed_optimizers(optimizer),
            log_scalars=self._log,
            writer=next(boards, None) if accelerator.is_main_process else None,
            output_dir=str(accelerator.project_dir or "."),
            announces_saves=True,
            autocast_dtype=AUTOCAST_DTYPES.get(accelerator.mixed_precision),
            may_skip_unseen=accelerator.scaler is not None,
            declares_accumulation=accelerator.gradient_accumulation_steps > 1,
        )
        self._start_loop(host)
        # These stay after close(), so that a final save_state() still records the step count.
        accelerator.register_save_state_pre_hook(self._before_save)
        accelerator.register_load_state_pre_hook(self._before_load)

    def step(self, step: int | None = None) -> None:
        """Call once per batch, after the optimizer. ``step`` is your own number for the plots."""
        self._has_own_steps = step is not None
        super().step(step)

    def _batch(self) -> Batch:
        return Batch.UNKNOWN if self._accelerator.sync_gradients else Batch.ACCUMULATED

    def _log(self, scalars: dict[str, float], step: int) -> None:
        for tracker in self._accelerator.trackers:
            if tracker.name == "wandb":
                # W&B drops whatever the user logs at a step that has been committed or passed.
                tracker.log(scalars, step=step if self._has_own_steps else None, commit=False)
            else:
                tracker.log(scalars, step=step)

    def _before_save(self, models: Any, weights: Any, folder: str) -> None:
        if self._accelerator.is_main_process:
            Path(folder, _STATE_FILE).write_text(json.dumps(self.state_dict()), encoding="utf-8")
        if self._monitor is not None:
            self._monitor.on_save(str(folder))

    def _before_load(self, models: Any, folder: str) -> None:
        state = None
        try:
            state = read_state(json.loads(Path(folder, _STATE_FILE).read_bytes()))
        except FileNotFoundError:
            pass  # saved without the monitor
        except (OSError, ValueError) as error:
            warn_unreadable(error)
        if self._monitor is not None:
            self._monitor.restore(state)
