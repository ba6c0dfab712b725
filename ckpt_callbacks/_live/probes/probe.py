"""What a probe is."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import ClassVar, NamedTuple

from torch import Tensor

from ckpt_callbacks._core.readings import Readings
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.watchlist import Watchlist
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.counter import StepListener
from ckpt_callbacks._rules.evidence import RunEvidence, Tensors


class Occasion(NamedTuple):
    """One check, as the probes see it."""

    new_steps: int  # real steps since the previous check
    logged: bool
    between_ranks: bool
    values: Mapping[TensorEntry, Tensor]  # this rank's part of each watched tensor that can be read
    readings: Mapping[TensorEntry, Readings]  # what the earlier probes have read


# Readings, each with its tensor's entry. None stands for the run as a whole.
Found = Iterator[tuple[TensorEntry | None, object]]


class Probe(StepListener):
    """Gathers one kind of evidence on this rank. For evidence from each step, it listens."""

    # The classes of its readings, on tensors and on the run. Their columns are merged over ranks.
    tensor_readings: ClassVar[tuple[type, ...]] = ()
    run_readings: ClassVar[tuple[type, ...]] = ()

    def __init__(self, run: Run, watched: Watchlist) -> None:
        self.run, self.watched = run, watched

    def read(self, occasion: Occasion) -> Found:
        raise NotImplementedError

    def follow(self, evidence: RunEvidence, suspects: Tensors) -> None:
        """After a check that is not the last: prepare for the steps until the next."""

    def close(self) -> None:
        pass
