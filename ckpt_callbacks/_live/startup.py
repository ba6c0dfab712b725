"""The start of a run: the device check, and the few lines that say what will train."""

import shlex
import zlib
from collections.abc import Sequence

import torch

from ckpt_callbacks._core.categories import Categories
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.model.tensors import TensorInfo, names_under
from ckpt_callbacks._core.text import collapse, counted, printable
from ckpt_callbacks._device.check import startup_check
from ckpt_callbacks._live.probes.forward import ForwardHooks
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._outputs.device import device_line, odd_ranks
from ckpt_callbacks._rules.evidence import names_of


class DeviceCheck:
    """Runs at start, and is completed after the first batch has shown which autocast it uses."""

    def __init__(self, run: Run, autocast: torch.dtype | None) -> None:
        parameters = [entry for entry in run.index.entries.values() if not entry.info.is_buffer]
        self._run, self._device = run, run.index.main_device()
        self._dtypes = {entry.shard.tensor.dtype for entry in parameters}
        self.report = startup_check(self._device, self._dtypes, autocast)
        self.odd_ranks: str | None = None
        run.publisher.keep_device(self.report)
        self._hooks = ForwardHooks(run.index, self._device.type)
        run.at_end(self._hooks.close)
        if autocast is None:
            self._hooks.follow(entry.module for entry in (*parameters[:2], *parameters[-2:]))

    def compare_ranks(self) -> None:
        reports = self._run.ranks.share_json(self.report.to_dict())
        self.odd_ranks = odd_ranks([DeviceReport.from_dict(report) for report in reports])

    def complete(self) -> None:
        if (autocast := self._hooks.autocast()) is not None:
            self.report = startup_check(self._device, self._dtypes, autocast)
        self._hooks.close()
        self._run.publisher.publish_device(self.report, self.odd_ranks)


def require_matches(run: Run) -> None:
    if names := [name for info, _ in _tensors(run) for name in (info.name, *info.aliases)]:
        run.options.expect_update.require_matches(names)
        run.options.expect_frozen.require_matches(names)


def _tensors(run: Run) -> list[tuple[TensorInfo, bool]]:
    """With whether each is trainable. Those of all ranks, where they have been shared."""
    trainable = set(names_of(run.learning.evidence.trainable))
    shared = [(info, info.name in trainable) for info in run.learning.infos]
    return shared or [(e.info, e.shard.tensor.requires_grad) for e in run.index.entries.values()]


def model_digest(run: Run) -> str:
    shapes = sorted((info.name, info.shape) for info, _ in _tensors(run) if not info.unregistered)
    return f"{zlib.crc32(ascii(shapes).encode()):08x}"


def watched(run: Run) -> dict[str, str]:
    """What is trainable and what is frozen, in a line each."""
    tensors, categories = _tensors(run), run.options.categories
    ignored = names_under(run.options.ignore, [info for info, _ in tensors])
    tensors = [
        (i, trains) for i, trains in tensors if i.name not in ignored and i.is_weight(trains)
    ]
    categories.assign({info.name: info.kind for info, _ in tensors})
    total = sum(info.values for info, _ in tensors)
    return {
        "trainable": _described([info for info, trains in tensors if trains], total, categories),
        "frozen": _described([info for info, trains in tensors if not trains], total, categories),
    }


def greeting(run: Run, device: DeviceCheck | None, folder: str | None) -> str:
    steps = counted(run.options.every_n_steps, "step")
    schedule = f"checks the first steps, then every {steps}"
    if run.options.source == "checkpoints":
        schedule = f"compares saved checkpoints at least {steps} apart"
    rows = {
        **run.publisher.record.attempt.watched,
        "device": device_line(device.report) if device else None,
        "ranks": device.odd_ranks if device else None,
        "curves": folder and f"tensorboard --logdir {shlex.quote(folder)}",
    }
    lines = [f"  {label:<10} {printable(text)}" for label, text in rows.items() if text]
    return "\n".join([f"ParamUpdateMonitor: {schedule}", *lines])


def _described(infos: Sequence[TensorInfo], total: int, categories: Categories) -> str:
    if not infos:
        return "nothing"
    values = sum(info.values for info in infos)
    found = dict.fromkeys(categories.of(info.name, info.kind) for info in infos)
    names = collapse(categories.order(found), words=False)
    shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    share = f" ({100 * values / total:.3g}%)" if total else ""
    return f"{counted(len(infos), 'tensor')}, {counted(values, 'value')}{share}: {shown}"
