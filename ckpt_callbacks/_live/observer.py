"""Turn this rank's tensors, optimizers and hooks into a sighting. No judgement happens here."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from itertools import islice

import numpy as np
import torch
from torch import Tensor

from ckpt_callbacks._compat.optimizers import compensates
from ckpt_callbacks._compat.pytorch.ddp import Replicas
from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._core.model.tensors import TensorInfo, expected_names, names_under
from ckpt_callbacks._diff.fingerprint import fingerprint
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._live.model.index import ModelIndex, TensorEntry
from ckpt_callbacks._live.model.membership import Membership, find_membership
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._live.probes.forward import ForwardHooks
from ckpt_callbacks._live.probes.reverts import RevertDetector
from ckpt_callbacks._live.probes.snapshots import Change, Snapshots
from ckpt_callbacks._live.sighting import RunSighting, Sighting, TensorSighting
from ckpt_callbacks._live.steps.counter import StepCounter
from ckpt_callbacks._live.steps.gradients import GradientTrace, GradientTracer
from ckpt_callbacks._rules.evidence import LONG_PATIENCE_FACTOR, Unread

_IGNORED, _UNWATCHED = TensorSighting(ignored=True), TensorSighting()
_NO_TRACE = GradientTrace()
# After the first steps, this many tensors are enough to show that a whole model is put back.
_SPOT_CHECKS = 8


class Observer:
    def __init__(
        self,
        framework: Framework,
        options: MonitorOptions,
        index: ModelIndex,
        counter: StepCounter,
        replicas: Replicas,
    ) -> None:
        self._framework, self._options = framework, options
        self._index, self._counter, self._replicas = index, counter, replicas
        self._snapshots = Snapshots(options.memory_budget, options.threshold)
        self._forwards = ForwardHooks(framework.models.values())
        self.gradients = GradientTracer()
        self._reverts = RevertDetector()
        counter.on_step, counter.on_gradients = self._before_step, self.gradients.at_step
        self._infos: tuple[TensorInfo, ...] = ()
        self._ignored: set[str] = set()
        self._expect_frozen: set[str] = set()
        self._expect_update: list[list[str]] = []
        self._newly_frozen: Set[str] = set()
        self._trainable: set[TensorEntry] = set()
        self._guarded_entries: set[TensorEntry] = set()
        self._leftovers: list[TensorEntry] = []
        self._toggles = False  # a trainable tensor has been seen with its flag off
        self._versions: list[int] | None = None
        self._membership = Membership({}, set())

    def observe(self, *, refresh: bool, between_ranks: bool, final: bool) -> Sighting:
        real_steps = self._counter.settle()
        traces = self.gradients.collect()
        entries = self._current_entries()
        optimizers = self._counter.optimizers
        self._membership = find_membership(
            entries, optimizers, self.gradients.outsiders_with_gradient
        )
        watched = [entry for entry in entries if entry.info.name not in self._ignored]
        trained = self._trainable
        self._trainable = {
            e for e in watched if self._is_trainable(e, traces.get(e, _NO_TRACE), final)
        }
        self._toggles |= not all(entry.shard.tensor.requires_grad for entry in self._trainable)
        guarded = self._guarded([e for e in watched if e not in self._trainable], trained)
        if self._counter.real_steps > real_steps:  # before that, weights may have been loaded
            self._snapshots.hand_over(self._guarded_entries - guarded, guarded)
        self._guarded_entries = guarded
        values = self._values()
        readings = self._snapshots.check(values, guarded, refresh)
        for entry in self._reverts.reverted(values) & readings.keys():
            readings[entry] = readings[entry]._replace(moved=False, reverted=True)
        replicated = (
            {
                e
                for k in [self._replicas.kept_equal()]
                for e in self._trainable
                if id(e.shard.tensor) in k and getattr(e.module, "max_norm", None) is None
            }
            if between_ranks
            else set()
        )

        tensors, totals = [], np.zeros((len(entries), len(Total)))
        for index, entry in enumerate(entries):
            if entry in self._trainable or entry in guarded:
                reading, trace = readings.get(entry), traces.get(entry, _NO_TRACE)
                tensors.append(self._sight(entry, reading, trace, real_steps, entry in replicated))
                if reading is not None and reading.totals is not None:
                    totals[index] = reading.totals
            else:
                tensors.append(_IGNORED if entry.info.name in self._ignored else _UNWATCHED)
        digests = self._digests(entries, values) if between_ranks else []
        run = self._sight_run(entries, traces, real_steps)
        return Sighting(self._infos, tensors, totals, run, digests)

    def follow(
        self, suspects: Set[str], unexplained: Set[str], learning: Set[str], frozen: Set[str]
    ) -> None:
        """Set the hooks for the next interval.

        ``unexplained`` suspects get a forward probe, and ``frozen`` tensors a fingerprint.
        """
        entries, self._newly_frozen = self._index.entries, frozen
        followed = [entries[name] for name in suspects if name in entries]
        owners = {
            entry: group.tracked
            for entry, group in self._membership.groups.items()
            if entry not in self._membership.mastered or entry.shard.under_engine
        }
        self.gradients.follow(entries.values(), owners, [*followed, *self._leftovers])
        probed = [entries[name].module for name in unexplained if name in entries]
        controls = [e.module for name, e in entries.items() if name in learning] if probed else []
        self._forwards.follow(probed, controls[:2] + controls[-2:])

    def note_versions(self) -> None:
        self._versions = self._index.versions()

    def retake_if_reloaded(self, certain: bool) -> None:
        """Loading a checkpoint between the monitor's start and the first step is no update."""
        if certain or self._versions != self._index.versions():
            with torch.no_grad():
                self._snapshots.clear()
                self._snapshots.check(self._values(), self._guarded_entries, refresh=False)

    def _before_step(self) -> None:
        if self.gradients.check_is_next:
            early = self._counter.real_steps < 2 * self._options.patience_steps
            most = None if early or self._reverts.found else _SPOT_CHECKS
            entries = (e for e in self._index.entries.values() if e in self._trainable)
            self._reverts.before_step(islice(entries, most))

    def _values(self) -> dict[TensorEntry, Tensor]:
        return {
            entry: tensor
            for entry in self._index.entries.values()
            if (entry in self._trainable or entry in self._guarded_entries)
            and (tensor := entry.shard.values()) is not None
        }

    def close(self) -> None:
        self._snapshots.clear()
        self.gradients.close()
        self._forwards.close()

    def _current_entries(self) -> list[TensorEntry]:
        self._index.refresh()
        entries = list(self._index.entries.values())
        if (infos := tuple(entry.info for entry in entries)) != self._infos:
            self._infos = infos
            self._ignored = names_under(self._options.ignore, infos)
            self._expect_frozen = names_under(self._options.expect_frozen, infos)
            self._expect_update = list(expected_names(self._options.expect_update, infos).values())
        return entries

    def _is_trainable(self, entry: TensorEntry, trace: GradientTrace, final: bool) -> bool:
        if entry.info.is_buffer:
            return False
        if entry.shard.tensor.requires_grad:
            return True
        # GANs toggle the flag, so what counts is its state at the tensor's own step.
        if trace.looks:
            flag_was_on = trace.frozen_looks < trace.looks
            return flag_was_on or (trace.present > 0 and entry.module in self.gradients.toggled)
        if (group := self._membership.groups.get(entry)) is None or entry not in self._trainable:
            return False
        if final and not self._toggles:  # the run's end comes without a look at the last step
            return False
        patience = self._options.patience_steps
        if not group.tracked.last_real_step and self._options.expect_update.matches(
            entry.info.name
        ):
            patience *= LONG_PATIENCE_FACTOR  # its turn may be yet to come
        return self._counter.real_steps - group.tracked.last_real_step < patience

    def _guarded(self, frozen: list[TensorEntry], trained: Set[TensorEntry]) -> set[TensorEntry]:
        """The frozen tensors that are worth a fingerprint. The others are never read."""
        held = [entry for entry in frozen if entry in self._membership.groups]
        self._leftovers = [entry for entry in held if entry.shard.gradient() is not None]
        norms = {e.module for e in frozen if e.info.beside_statistics and not e.info.is_buffer}
        norms -= {entry.module for entry in self._trainable}
        trainable = {entry.info.name for entry in self._trainable}
        copies = (names for names in self._expect_update if trainable.isdisjoint(names))
        named = self._expect_frozen.union(self._newly_frozen, *copies)
        return {
            *self._leftovers,
            *(entry for entry in frozen if entry.info.name in named or entry in trained),
            *(e for e in frozen if e.module in norms and e.info.name.endswith(("_mean", "_var"))),
        }

    def _sight(
        self,
        entry: TensorEntry,
        reading: Change | None,
        trace: GradientTrace,
        real_steps: int,
        replicated: bool,
    ) -> TensorSighting:
        group, mastered = self._membership.groups.get(entry), entry in self._membership.mastered
        looks, present, size = trace.looks, trace.present, trace.size
        hooked = trace.hooked and not self._counter.replays  # a replay fires no hook
        if (group is None or mastered) and hooked:
            # No optimizer steps this very tensor, so backward is the place to look.
            looks, present = real_steps, trace.arrivals
            size = max(size, trace.arrival_size) if trace.arrivals else 0.0
        elif group is None or mastered:
            looks = real_steps
        leftover = trace.followed and trace.frozen_looks == trace.present == trace.looks
        in_eval = trace.in_eval if trace.looks else not entry.module.training
        sighting = TensorSighting(
            trainable=entry in self._trainable,
            expect_frozen=entry.info.name in self._expect_frozen,
            guarded=entry in self._guarded_entries,
            unreadable=0 if entry in self._snapshots else entry.shard.unread or Unread.NO_MEMORY,
            new=reading is None,
            measured=reading is not None and reading.totals is not None,
            estimated=reading is not None and not reading.exact,
            moved=reading is not None and reading.moved,
            reverted=reading is not None and reading.reverted,
            followed=trace.followed,
            hooked=hooked,
            out_of_sight=entry.shard.under_engine,
            looks=looks,
            present=present,
            size=size,
            arrivals=trace.arrivals,
            arrival_size=trace.arrival_size,
            leftover_steps=trace.looks if leftover else 0,
            in_eval=in_eval,
            forward=self._forwards.seen(entry.module, in_eval),
            replicated=replicated and group is not None,
        )
        if group is None or self._counter.counts_batches:
            if entry.shard.under_engine:  # another rank has its master weights, and its group
                return sighting
            return sighting._replace(
                held=group is not None and self._counter.replays,
                rate=1,
                highest_rate=1,
                update_per_rate=math.inf,
                own_steps=real_steps,
            )
        history, tracked = group.history, group.tracked
        narrow = entry.shard.tensor.dtype.itemsize < 4
        return sighting._replace(
            held=True,
            mastered=(mastered and entry not in self._membership.offloaded)
            or (narrow and compensates(tracked.optimizer(), entry.shard.tensor)),
            line_search=tracked.line_search,
            scheduled=group.scheduled,
            rate=history.rate,
            highest_rate=history.highest,
            rate_rising=history.rising,
            warming_up=group.warming_up,
            update_per_rate=group.update_per_rate(size) if size or entry.shard.under_engine else 0,
            own_steps=history.positive_steps,
            unstepped_steps=self._counter.real_steps - tracked.last_real_step,
        )

    def _sight_run(
        self,
        entries: list[TensorEntry],
        traces: Mapping[TensorEntry, GradientTrace],
        real_steps: int,
    ) -> RunSighting:
        counter, optimizers = self._counter, self._counter.optimizers
        # Gradients that came and went without a step were not being accumulated.
        dropped = counter.stalled_batches and any(trace.arrivals for trace in traces.values())
        dropped = dropped and all(entry.shard.gradient() is None for entry in self._trainable)
        ignored = [
            e for e in entries if e.info.name in self._ignored and e.shard.tensor.requires_grad
        ]
        return RunSighting(
            real_steps=real_steps,
            skipped_steps=counter.skipped_steps,
            minus_zero_rate_steps=-counter.zero_rate_steps,
            stalled_batches=counter.stalled_batches,
            accumulates=counter.stalled_batches and self.gradients.have_grown(self._trainable),
            not_accumulating=self._framework.declares_accumulation
            or (dropped and not self._framework.hand_written),
            has_optimizer=bool(optimizers) and (counter.replays or not counter.counts_batches),
            outsiders=self._membership.outsiders + len(ignored),
            stale_outsiders=self._membership.stale_outsiders,
            unwatched_values=self._membership.unwatched_values,
            drifts_on_purpose=self._replicas.drift_on_purpose
            or any(s.averages_periodically for s in optimizers),
            out_of_memory=self._snapshots.ran_out_of_memory,
        )

    def _digests(
        self, entries: list[TensorEntry], values: Mapping[TensorEntry, Tensor]
    ) -> list[int | None]:
        whole = [
            entry
            for entry in entries
            if not entry.shard.is_sharded and entry in self._trainable and entry in values
        ]
        prints = dict(zip(whole, fingerprint([values[entry] for entry in whole]), strict=True))
        return [prints[entry].digest if entry in prints else None for entry in entries]
