"""What a probe is, and the list of watched tensors that all probes share."""

from collections.abc import Iterable, Iterator, Mapping, Set
from typing import ClassVar, NamedTuple

from torch import Tensor

from ckpt_callbacks._core.figures import Fingerprint
from ckpt_callbacks._core.model.roles import is_running_statistic
from ckpt_callbacks._core.model.tensors import TensorInfo, expected_names, names_under
from ckpt_callbacks._core.readings import Readings
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.probes.membership import Membership, find_membership
from ckpt_callbacks._live.run import Run
from ckpt_callbacks._live.steps.gradients import GradientTrace, GradientTracer
from ckpt_callbacks._live.steps.listeners import StepListener
from ckpt_callbacks._live.steps.optimizers import TrackedOptimizer
from ckpt_callbacks._rules.evidence import LONG_PATIENCE_FACTOR, RunEvidence, Tensors


class Watchlist:
    """The tensors that a check reads: those that train, and some frozen ones."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self.tracer = GradientTracer(run.schedule, run.counter, run.traits.starts_late)
        run.counter.subscribe(self.tracer)
        self.infos: tuple[TensorInfo, ...] = ()
        self.ignored: set[str] = set()
        self.expect_frozen: set[str] = set()
        self.entries: list[TensorEntry] = []  # the next two together, in the models' order
        self.trainable: set[TensorEntry] = set()
        self.fingerprinted: set[TensorEntry] = set()
        self.membership = Membership({}, set())
        self.traces: Mapping[TensorEntry, GradientTrace] = {}
        self._expect_update: list[list[str]] = []
        self._freshly_frozen: Set[str] = set()
        self._leftovers: list[TensorEntry] = []
        self._looked_for: set[TensorEntry] = set()
        self._toggles = False  # a trainable tensor has been seen with its flag off

    def values(self) -> dict[TensorEntry, Tensor]:
        return {e: values for e in self.entries if (values := e.shard.values()) is not None}

    def held_by(self, tracked: TrackedOptimizer) -> list[TensorEntry]:
        """The trainable tensors of an optimizer, also of one that is new since the last check."""
        held, groups = set(map(id, tracked.parameters())), self.membership.groups
        return [
            entry
            for entry in self.entries
            if id(entry.shard.tensor) in held
            or (entry in groups and groups[entry].tracked is tracked)
            if entry in self.trainable
        ]

    def update(self, final: bool) -> None:
        self.traces = self.tracer.collect()
        self._run.index.refresh()
        entries, options = self._run.index.entries.values(), self._run.options
        if (infos := tuple(entry.info for entry in entries)) != self.infos:
            self.infos = infos
            self.ignored = names_under(options.ignore, infos)
            self.expect_frozen = names_under(options.expect_frozen, infos)
            self._expect_update = list(expected_names(options.expect_update, infos).values())
        with_gradient = self.tracer.outsiders_with_gradient
        self.membership = find_membership(entries, self._run.counter.optimizers, with_gradient)
        if self._find_waiting_optimizers():
            self.membership = find_membership(entries, self._run.counter.optimizers, with_gradient)
        kept, trained = [e for e in entries if e.info.name not in self.ignored], self.trainable
        self.trainable = {entry for entry in kept if self._is_trainable(entry, final)}
        self._toggles |= not all(entry.shard.tensor.requires_grad for entry in self.trainable)
        self._choose_frozen([entry for entry in kept if entry not in self.trainable], trained)
        self.entries = [e for e in kept if e in self.trainable or e in self.fingerprinted]

    def follow(self, suspects: Iterable[TensorEntry], freshly_frozen: Set[str]) -> None:
        """Until the next check, look at the suspects' gradients in every step."""
        self._freshly_frozen, membership = freshly_frozen, self.membership
        owners = {
            entry: group.tracked
            for entry, group in membership.groups.items()
            if entry not in membership.mastered or entry.shard.under_engine
        }
        self.tracer.follow(self._run.index.entries.values(), owners, [*suspects, *self._leftovers])

    def _find_waiting_optimizers(self) -> bool:
        """Before a tensor counts as left out: one that was not given may be yet to step."""
        counter, groups = self._run.counter, self.membership.groups
        fed = (
            e for e, trace in self.traces.items() if trace.steps_present or trace.backward_passes
        )
        unheld = {entry for entry in fed if entry not in groups} - self._looked_for
        self._looked_for |= unheld
        return bool(unheld and groups) and counter.adopt_holders(e.shard.tensor for e in unheld)

    def _is_trainable(self, entry: TensorEntry, final: bool) -> bool:
        if entry.info.is_buffer:
            return False
        if entry.shard.tensor.requires_grad:
            return True
        # GANs toggle the flag, so what counts is its state at the tensor's own step.
        if (trace := self.traces.get(entry)) and trace.steps_seen:
            flag_was_on = trace.steps_frozen < trace.steps_seen
            # A gradient that is left from before a freeze is neither renewed nor cleared.
            is_fresh = entry.module in self.tracer.toggled or entry.shard.gradient() is None
            return flag_was_on or (trace.steps_present > 0 and is_fresh)
        if (group := self.membership.groups.get(entry)) is None or entry not in self.trainable:
            return False
        if final and not self._toggles:  # the run's end comes without a look at the last step
            return False
        options, last_step = self._run.options, group.tracked.last_real_step
        patience = options.patience_steps
        if not last_step and options.expect_update.matches(entry.info.name):
            patience *= LONG_PATIENCE_FACTOR  # its turn may be yet to come
        return self._run.counter.real_steps - last_step < patience

    def _choose_frozen(self, frozen: list[TensorEntry], trained: Set[TensorEntry]) -> None:
        """Those that are worth a fingerprint. The others are never read."""
        held = [entry for entry in frozen if entry in self.membership.groups]
        self._leftovers = [entry for entry in held if entry.shard.gradient() is not None]
        norms = {e.module for e in frozen if e.info.beside_statistics and not e.info.is_buffer}
        norms -= {entry.module for entry in self.trainable}
        trainable = {entry.info.name for entry in self.trainable}
        copies = (names for names in self._expect_update if trainable.isdisjoint(names))
        named = self.expect_frozen.union(self._freshly_frozen, *copies)
        self.fingerprinted = {
            *self._leftovers,
            *(entry for entry in frozen if entry.info.name in named or entry in trained),
            *(e for e in frozen if e.module in norms and is_running_statistic(e.info.name)),
        }


class Occasion(NamedTuple):
    """One check, as the probes see it."""

    new_steps: int  # real steps since the previous check
    logged: bool
    between_ranks: bool
    values: Mapping[TensorEntry, Tensor]  # this rank's part of each watched tensor that can be read
    readings: Mapping[TensorEntry, Readings]  # what the earlier probes have read
    fingerprints: dict[TensorEntry, Fingerprint]  # of those values, as far as probes have taken any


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
