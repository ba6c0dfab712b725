"""``ParamUpdateMonitor`` for Hugging Face Accelerate."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from ckpt_callbacks._compat.accelerate import AcceleratorHooks
from ckpt_callbacks._compat.wandb import WandbRows
from ckpt_callbacks._errors import missing_extra
from ckpt_callbacks._live.adapter import Optimizers, listed_optimizers
from ckpt_callbacks._live.framework import AUTOCAST_DTYPES, Framework, Logging, LoopTraits, Saving
from ckpt_callbacks._live.loop import LoopAdapter, Models, named_models
from ckpt_callbacks._live.options import OptionArguments
from ckpt_callbacks._live.steps.counter import BatchOutcome
from ckpt_callbacks._live.steps.hooks import uncompiled
from ckpt_callbacks._outputs.loggers import Log

try:
    from accelerate import Accelerator
except ModuleNotFoundError as error:
    if error.name != "accelerate":
        raise
    raise missing_extra("accelerate") from None

if TYPE_CHECKING:
    from typing_extensions import Unpack

__all__ = ["ParamUpdateMonitor"]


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
        project_dir = accelerator.project_dir and str(accelerator.project_dir)
        precision = accelerator.mixed_precision
        framework = Framework(
            models=models,
            optimizers=listed_optimizers(optimizer),
            traits=LoopTraits(
                may_load_later=True,
                may_skip_unseen=accelerator.scaler is not None or precision == "fp16",
                declares_accumulation=accelerator.gradient_accumulation_steps > 1,
            ),
            logging=Logging(
                loggers=partial(self._loggers, accelerator),
                writer=partial(_tensorboard_writer, accelerator),
                promised_dir=str(accelerator.logging_dir) if wants_board else None,
                output_dir=project_dir or ".",
            ),
            saving=Saving(AcceleratorHooks.of(accelerator), project_dir=project_dir),
            autocast_dtype=AUTOCAST_DTYPES.get(precision),
        )
        self._start_loop(framework)

    @uncompiled
    def step(self, step: int | None = None) -> None:
        """Call once per batch, after the optimizer. ``step`` is your own number for the plots."""
        self._has_own_steps = step is not None
        super().step(step)

    def _batch(self) -> BatchOutcome:
        may_step = self._gradient_state.sync_gradients
        return BatchOutcome.UNKNOWN if may_step else BatchOutcome.ACCUMULATED

    def _loggers(self, accelerator: Accelerator) -> list[tuple[object, Log]]:
        return [(tracker, partial(self._log, tracker)) for tracker in accelerator.trackers]

    def _log(self, tracker: Any, scalars: dict[str, float], step: int) -> None:
        if tracker.name != "wandb":
            tracker.log(scalars, step=step)
        elif self._has_own_steps:
            WandbRows.of(tracker).log_at(scalars, step)
        else:
            WandbRows.of(tracker).log(scalars, step)


def _tensorboard_writer(accelerator: Accelerator) -> Any:
    boards = (tracker for tracker in accelerator.trackers if tracker.name == "tensorboard")
    return next((board.tracker for board in boards), None)
