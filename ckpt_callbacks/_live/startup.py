"""The start of a run: the device check, and the few lines that say what will train."""

from __future__ import annotations

import shlex
from collections import Counter
from collections.abc import Iterable, Sequence

import torch

from ckpt_callbacks._core.categories import Categories
from ckpt_callbacks._core.device import DeviceReport
from ckpt_callbacks._core.model.tensors import TensorInfo, names_under
from ckpt_callbacks._core.text import counted, printable
from ckpt_callbacks._device.check import startup_check
from ckpt_callbacks._live.distributed.ranks import Ranks
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._live.model.index import TensorEntry
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._live.probes.forward import ForwardHooks
from ckpt_callbacks._outputs.device import device_line, odd_ranks


def main_device(entries: Iterable[TensorEntry]) -> torch.device:
    """Where most values are; an accelerator if there is one, since the rest may be offloaded."""
    values: Counter[torch.device] = Counter()
    for entry in entries:
        values[entry.shard.tensor.device] += entry.info.values
    usable = [device for device in values if device.type != "meta"]
    return max(usable, key=lambda d: (d.type != "cpu", values[d]), default=torch.device("cpu"))


class DeviceCheck:
    """Runs at start, and is completed after the first batch has shown which autocast it uses."""

    def __init__(self, framework: Framework, entries: Sequence[TensorEntry]) -> None:
        parameters = [entry for entry in entries if not entry.info.is_buffer]
        self._device = main_device(entries)
        self._dtypes = {entry.shard.tensor.dtype for entry in parameters}
        self.report = startup_check(self._device, self._dtypes, framework.autocast_dtype)
        self.odd_ranks: str | None = None
        self._forwards = ForwardHooks(framework.models.values(), self._device.type)
        if framework.autocast_dtype is None:
            self._forwards.follow(entry.module for entry in (*parameters[:2], *parameters[-2:]))

    def compare_ranks(self, ranks: Ranks) -> None:
        reports = ranks.share_json(self.report.to_dict())
        self.odd_ranks = odd_ranks([DeviceReport.from_dict(report) for report in reports])

    def complete(self) -> DeviceReport:
        if (autocast := self._forwards.autocast()) is not None:
            self.report = startup_check(self._device, self._dtypes, autocast)
        self.close()
        return self.report

    def close(self) -> None:
        self._forwards.close()


def require_matches(infos: Iterable[TensorInfo], options: MonitorOptions) -> None:
    if names := [name for info in infos for name in (info.name, *info.aliases)]:
        options.expect_update.require_matches(names)
        options.expect_frozen.require_matches(names)


def greeting(
    tensors: Sequence[tuple[TensorInfo, bool]],
    options: MonitorOptions,
    device: DeviceCheck | None,
    folder: str | None,
) -> str:
    """``tensors`` pairs each with whether it is trainable."""
    ignored = names_under(options.ignore, [info for info, _ in tensors])
    tensors = [(info, trains) for info, trains in tensors if info.name not in ignored]
    trainable = [info for info, trains in tensors if trains]
    frozen = [i for i, trains in tensors if not (trains or i.is_buffer or i.unregistered)]
    categories, steps = options.categories, counted(options.every_n_steps, "step")
    schedule = f"checks the first steps, then every {steps}"
    if options.source == "checkpoints":
        schedule = f"compares saved checkpoints at least {steps} apart"
    total = sum(info.values for info in (*trainable, *frozen))
    rows = {
        "trainable": _described(trainable, total, categories),
        "frozen": _described(frozen, total, categories),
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
    names = categories.order({categories.of(info.name, info.kind) for info in infos})
    shown = ", ".join(names[:8]) + (", ..." if len(names) > 8 else "")
    share = f" ({100 * values / total:.3g}%)" if total else ""
    return f"{counted(len(infos), 'tensor')}, {counted(values, 'value')}{share}: {shown}"
