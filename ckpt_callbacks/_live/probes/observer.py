"""Run every probe on this rank."""

from collections import defaultdict
from typing import Any

from ckpt_callbacks._core.readings import Observation, Readings
from ckpt_callbacks._live.probes.flags import FlagProbe
from ckpt_callbacks._live.probes.forward import ForwardProbe
from ckpt_callbacks._live.probes.gradients import GradientProbe
from ckpt_callbacks._live.probes.inside.parts import PartProbe
from ckpt_callbacks._live.probes.inside.rows import RowProbe
from ckpt_callbacks._live.probes.movement import MovementProbe
from ckpt_callbacks._live.probes.onset import OnsetProbe
from ckpt_callbacks._live.probes.optimizer.clearing import ClearingProbe
from ckpt_callbacks._live.probes.optimizer.groups import GroupProbe
from ckpt_callbacks._live.probes.optimizer.holding import OptimizerProbe
from ckpt_callbacks._live.probes.optimizer.restarts import RestartProbe
from ckpt_callbacks._live.probes.optimizer.sizes import StepSizeProbe
from ckpt_callbacks._live.probes.optimizer.turns import TurnProbe
from ckpt_callbacks._live.probes.origin import OriginProbe
from ckpt_callbacks._live.probes.probe import Occasion, Probe, Watchlist
from ckpt_callbacks._live.probes.reach import ReachProbe
from ckpt_callbacks._live.probes.replicas import ReplicaProbe
from ckpt_callbacks._live.probes.steps import StepProbe
from ckpt_callbacks._live.probes.structure.builds import BuildProbe
from ckpt_callbacks._live.probes.structure.copies import CopyProbe
from ckpt_callbacks._live.probes.structure.loading import LoadingProbe
from ckpt_callbacks._live.probes.structure.modes import ModeProbe
from ckpt_callbacks._live.probes.structure.ties import TieProbe
from ckpt_callbacks._live.probes.tripwires import NanProbe, UnfreezeProbe
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._rules.evidence import RunEvidence, names_of
from ckpt_callbacks._rules.live.freezing import freshly_frozen

# In the order in which they read. A probe may use the readings of those before it.
PROBES: list[type[Probe]] = [
    FlagProbe,
    MovementProbe,
    GradientProbe,
    OptimizerProbe,
    ForwardProbe,
    ReachProbe,
    TurnProbe,
    OriginProbe,
    ReplicaProbe,
    StepProbe,
    *(NanProbe, UnfreezeProbe, OnsetProbe),
    *(PartProbe, RowProbe),
    *(StepSizeProbe, GroupProbe, RestartProbe, ClearingProbe),
    *(LoadingProbe, TieProbe, CopyProbe, ModeProbe, BuildProbe),
]


class Observer:
    """The run's probes, and the tensors that they watch."""

    def __init__(self, run: Run) -> None:
        self._run, self._watched = run, Watchlist(run)
        self._probes = [probe(run, self._watched) for probe in PROBES]
        for probe in self._probes:
            run.counter.subscribe(probe)
            run.at_end(probe.close)
        run.at_end(self._watched.tracer.close)

    def observe(self, *, logged: bool, final: bool, between_ranks: bool) -> Observation:
        new_steps = self._run.counter.settle()
        self._watched.update(final)
        found: dict[Any, Readings] = defaultdict(Readings)
        occasion = Occasion(new_steps, logged, between_ranks, self._watched.values(), found, {})
        for probe in self._probes:
            for entry, reading in probe.read(occasion):
                found[entry][type(reading)] = reading
        tensors = [found[entry] for entry in self._run.index.entries.values()]
        return Observation(self._watched.infos, tensors, found[None])

    def follow(self, evidence: RunEvidence) -> None:
        """Set the hooks for the steps until the next check."""
        engine = self._run.engine
        suspects, frozen = engine.suspects(evidence), freshly_frozen(evidence, engine.reported)
        self._watched.follow(self._run.index.find(names_of(suspects)), frozen)
        for probe in self._probes:
            probe.follow(evidence, suspects)
