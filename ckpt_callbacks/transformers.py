"""``ParamUpdateMonitor`` for the Hugging Face ``Trainer``."""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

from ckpt_callbacks._errors import ParamUpdateError, missing_extra

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise missing_extra("transformers") from None

from ckpt_callbacks._compat.instances import is_a
from ckpt_callbacks._live.adapter import AUTOCAST_DTYPES, Adapter
from ckpt_callbacks._live.framework import Framework, listed_optimizers
from ckpt_callbacks._live.misuse import NotForLightning
from ckpt_callbacks._live.monitor import Monitor
from ckpt_callbacks._live.steps.counter import BatchOutcome

__all__ = ["ParamUpdateMonitor"]


class ParamUpdateMonitor(Adapter, NotForLightning, TrainerCallback):
    """Logs which parameters learn, and raises when some are frozen by mistake.

    Example::

        trainer = Trainer(model=model, args=args, callbacks=[ParamUpdateMonitor()])
    """

    _checkpoint: str | None = None  # the folder that the Trainer is saving to

    def on_train_begin(self, *args: Any, **kwargs: Any) -> None:
        self._abort()  # an exception in the previous run sent no event
        self._monitor = None

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # Not before: other callbacks load weights, freeze layers and start loggers as it begins.
        if self._monitor is None:
            self._require_saves(args.save_strategy != "no")
            trainer = _sender()
            if trainer and getattr(trainer.save_model, "func", None) is not _save_model:
                trainer.save_model = partial(_save_model, trainer, trainer.save_model)
            framework = _framework(
                trainer, args, state, control, kwargs["model"], kwargs["optimizer"]
            )
            run = weakref.ref(self._start(framework))
            if trainer:  # a sweep keeps the monitor of a failed trial, and drops its Trainer
                weakref.finalize(trainer, _abort, weakref.ref(self), run).atexit = False

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor is not None:
            batch = BatchOutcome.STEPPED_OR_SKIPPED if args.fp16 else BatchOutcome.STEPPED
            with _aborting([self]):
                self._monitor.on_batch(batch, state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor is None:
            return
        self._announce_save(self._checkpoint or _checkpoint_folder(args, state))
        with _aborting([self]):
            self._monitor.collect_saves()  # at once: save_total_limit may delete it before the end
            if control.should_training_stop:
                self._monitor.finish()  # before load_best_model_at_end replaces the weights

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if "train_runtime" in (
            kwargs.get("logs") or ()
        ):  # the run's summary; loggers are still open
            self._close()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._close()


def _framework(
    trainer: Any, args: Any, state: Any, control: Any, model: Any, optimizer: Any
) -> Framework:
    integrations = [  # the callbacks behind ``report_to``
        callback
        for callback in (trainer.callback_handler.callbacks if trainer else ())
        if any(".integrations." in cls.__module__ for cls in type(callback).__mro__)
    ]
    boards = (getattr(integration, "tb_writer", None) for integration in integrations)
    writer = next((board for board in boards if board is not None), None)

    def log(integration: Any, scalars: dict[str, float], step: int) -> None:
        if not is_a(integration, "TensorBoardCallback"):
            integration.on_log(args, state, control, model=model, logs=scalars)
        elif writer is not None:  # its on_log would put "train/" in front of every tag
            for tag, value in scalars.items():
                writer.add_scalar(tag, value, step)

    return Framework(
        models={"": model},
        optimizers=listed_optimizers(optimizer),
        loggers=lambda: [(type(each).__name__, partial(log, each)) for each in integrations],
        writer=lambda: writer,
        output_dir=str(args.output_dir),
        project_dir=str(args.output_dir),
        announces_saves=True,
        first_step=state.global_step,
        resumed_from=_checkpoint_folder(args, state) if state.global_step else None,
        progress=lambda: state.global_step / state.max_steps if state.max_steps > 0 else None,
        autocast_dtype=AUTOCAST_DTYPES.get("bf16" if args.bf16 else "fp16" if args.fp16 else ""),
    )


def _checkpoint_folder(args: Any, state: Any) -> str:
    return str(Path(args.output_dir, f"checkpoint-{state.global_step}"))


def _save_model(trainer: Any, save: Callable[..., None], *args: Any, **kwargs: Any) -> None:
    """Stands in for ``trainer.save_model``, which sends no event, from the run's start on."""
    folder = (args[0] if args else kwargs.get("output_dir")) or trainer.args.output_dir
    is_internal = bool(kwargs.get("_internal_call"))
    # A checkpoint begins with this call, on every rank, and ends with rotation and on_save.
    is_checkpoint = is_internal and bool(args)
    # An engine writes the weights later, beside the optimizer's state.
    is_whole = not (trainer.is_deepspeed_enabled or trainer.is_fsdp_enabled)
    monitors = [c for c in trainer.callback_handler.callbacks if isinstance(c, ParamUpdateMonitor)]
    with _aborting(monitors if is_checkpoint else []):
        for monitor in monitors:
            monitor._before_save(folder, collective=is_checkpoint)
        save(*args, **kwargs)
        for monitor in monitors:
            monitor._checkpoint = folder if is_checkpoint else None
            if not is_internal or (is_checkpoint and is_whole and monitor._cannot_keep(folder)):
                monitor._announce_save(folder)
                monitor._after_save(at_once=is_checkpoint)


@contextmanager
def _aborting(monitors: list[ParamUpdateMonitor]) -> Iterator[None]:
    """The Trainer sends no event when an exception ends its run."""
    try:
        yield
    except ParamUpdateError:
        for monitor in monitors:
            monitor._abort()
        raise


def _abort(monitor: weakref.ref[ParamUpdateMonitor], run: weakref.ref[Monitor]) -> None:
    if (alive := monitor()) is not None and alive._monitor is run():
        alive._abort()


def _sender() -> Any:
    """The Trainer whose event is being handled. Events do not carry it."""
    frame = inspect.currentframe()
    while frame is not None and not is_a(frame.f_locals.get("self"), "Trainer"):
        frame = frame.f_back
    return frame and frame.f_locals["self"]
