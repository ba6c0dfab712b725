"""Whether optimizers go on stepping a model that has been left in eval mode."""

import weakref
from dataclasses import dataclass

from torch import nn

from ckpt_callbacks._core.signals import ModeReading
from ckpt_callbacks._live.probes.probe import Found, Occasion, Probe, Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer


@dataclass
class _Mode:
    witnesses: list[nn.Module]  # of its first and last weight matrix
    eval_steps: int = 0
    longest: int = 0  # since the previous check
    has_trained: bool = False


class ModeProbe(Probe):
    """BatchNorm alone is put in eval mode on purpose, so plain layers stand for the model."""

    tensor_readings = (ModeReading,)

    def __init__(self, run: Run, watched: Watchlist) -> None:
        super().__init__(run, watched)
        self._modes = weakref.WeakKeyDictionary[TrackedOptimizer, _Mode]()

    def at_gradients(self, tracked: TrackedOptimizer) -> None:
        if (mode := self._modes.get(tracked)) is None:
            layers = [e.module for e in self.watched.held_by(tracked) if len(e.info.shape) > 1]
            mode = self._modes[tracked] = _Mode(layers[:1] + layers[-1:])
        if not mode.witnesses or mode.witnesses[0].training or mode.witnesses[1].training:
            mode.eval_steps, mode.has_trained = 0, True
        else:
            mode.eval_steps += 1
            mode.longest = max(mode.longest, mode.eval_steps)

    def read(self, occasion: Occasion) -> Found:
        for tracked, mode in self._modes.items():
            if mode.longest:
                entries = self.watched.held_by(tracked)
                norms = [entry for entry in entries if entry.info.beside_statistics]
                affected = entries if self._has_dropout() else norms
                reading, mode.longest = ModeReading(mode.longest, mode.has_trained), 0
                yield from ((entry, reading) for entry in affected)

    def close(self) -> None:
        self._modes.clear()

    def _has_dropout(self) -> bool:
        return any(
            (key == "p" and "Dropout" in type(module).__name__) or "drop" in key
            for module in self.run.index.modules()
            for key, value in vars(module).items()
            if isinstance(value, float) and value > 0
        )
