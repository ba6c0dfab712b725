"""``ParamUpdateMonitor`` for the Hugging Face ``Trainer``."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

from ckpt_callbacks._errors import missing_extra

try:
    from transformers import TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    raise missing_extra("transformers") from None

from ckpt_callbacks._live.adapter import AUTOCAST_DTYPES, Adapter
from ckpt_callbacks._live.clock import Batch
from ckpt_callbacks._live.host import Host, listed_optimizers
from ckpt_callbacks._live.shards import is_a

__all__ = ["ParamUpdateMonitor"]


class ParamUpdateMonitor(Adapter, TrainerCallback):
    """Logs which parameters learn, and raises when some are frozen by mistake.

    Example::

        trainer = Trainer(model=model, args=args, callbacks=[ParamUpdateMonitor()])
    """

    def on_init_end(self, *args: Any, **kwargs: Any) -> None:
        pass

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        model, integrations = kwargs["model"], _integrations()
        boards = (getattr(integration, "tb_writer", None) for integration in integrations)
        writer = next((board for board in boards if board is not None), None)

        def log_scalars(scalars: dict[str, float], step: int) -> None:
            # TensorBoard's on_log would put "train/" in front of every tag.
            for tag, value in scalars.items() if writer else ():
                writer.add_scalar(tag, value, step)
            for integration in integrations:
                if not is_a(integration, "TensorBoardCallback"):
                    integration.on_log(args, state, control, model=model, logs=dict(scalars))

        precision = "bf16" if args.bf16 else "fp16" if args.fp16 else ""
        host = Host(
            models={"": model},
            optimizers=listed_optimizers(kwargs["optimizer"]),
            log_scalars=log_scalars,
            writer=writer,
            output_dir=str(args.output_dir),
            announces_saves=True,
            first_step=state.global_step,
            progress=lambda: state.global_step / state.max_steps if state.max_steps > 0 else None,
            autocast_dtype=AUTOCAST_DTYPES.get(precision),
            data_parallel=args.parallel_mode.name == "DISTRIBUTED"
            and not (args.fsdp or args.deepspeed),
        )
        self._start(host)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor is not None:
            batch = Batch.STEPPED_OR_SKIPPED if args.fp16 else Batch.STEPPED
            self._monitor.on_batch(batch, state.global_step)

    def on_save(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._monitor is not None:
            self._monitor.on_save(str(Path(args.output_dir, f"checkpoint-{state.global_step}")))
            self._monitor.collect_saves()

    def on_epoch_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # By on_train_end, load_best_model_at_end has replaced the weights.
        if self._monitor is not None and control.should_training_stop:
            self._monitor.finish()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor is not None:
            monitor.close()


def _integrations() -> list[Any]:
    """The callbacks behind ``report_to``. Events carry no trainer, so ask their sender."""
    frame = inspect.currentframe()
    while frame is not None:
        if is_a(handler := frame.f_locals.get("self"), "CallbackHandler"):
            return [
                callback
                for callback in handler.callbacks  # type: ignore[union-attr]
                if any(".integrations." in cls.__module__ for cls in type(callback).__mro__)
            ]
        frame = frame.f_back
    return []
