"""The engine behind every adapter. Checks and collectives all happen on its one clock."""

from __future__ import annotations

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ckpt_callbacks._compat.pytorch.ddp import Replicas
from ckpt_callbacks._compat.pytorch.wrappers import wrappers_around
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.tensors import TensorInfo
from ckpt_callbacks._errors import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks._live.distributed.merge import Reducer
from ckpt_callbacks._live.distributed.ranks import RankFault, Ranks
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._live.ledger import Ledger
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._live.publisher import Publisher, Results
from ckpt_callbacks._live.saves.saves import Saves
from ckpt_callbacks._live.startup import DeviceCheck, greeting, main_device, require_matches
from ckpt_callbacks._live.state import SavedState
from ckpt_callbacks._live.steps.counter import BatchOutcome, StepCounter
from ckpt_callbacks._live.steps.hooks import is_capturing
from ckpt_callbacks._live.steps.schedule import Schedule
from ckpt_callbacks._live.weights import Verdict, WeightCheck
from ckpt_callbacks._rules.weights import NON_FINITE


class Monitor:
    """One run. Once it has ended, it keeps no model alive and still checks saves."""

    def __init__(self, framework: Framework, options: MonitorOptions, results: Results) -> None:
        self._options, self._results = options, results
        self._ranks = Ranks()
        self._publisher = Publisher(framework, options, results, is_main=self._ranks.rank == 0)
        self._schedule = Schedule(
            options.every_n_steps, options.patience_steps, framework.first_step
        )
        self._label, self._may_load_later = framework.first_step, framework.may_load_later
        wrappers = [*framework.wrappers, *framework.models.values()]
        wrappers += wrappers_around(wrappers)
        self._index, self._replicas = ModelIndex(framework.models, wrappers), Replicas(wrappers)
        self._reducer = Reducer(self._ranks)
        self.counter = StepCounter(framework, between_ranks=self._ranks.together)
        self._ledger: Ledger | None = None
        self._weights: WeightCheck | None = None
        self._saves: Saves | None = None
        self._device: DeviceCheck | None = None
        self._active, self._finished, self._is_broken = True, False, False

    def start(self, framework: Framework, state: SavedState | None = None) -> None:
        try:
            verdict = Verdict()
            with self._guarded():
                verdict = self._set_up(framework, state)
            if self._active and (self._ranks.size == 1 or self._is_shared):
                require_matches([info for info, _ in self._tensors()], self._options)
            with self._guarded():
                self._publisher.publish(verdict.findings, self._label)
        except BaseException:
            self.abort()
            raise

    def on_batch(self, batch: BatchOutcome, label: int | None = None) -> None:
        """The one call per batch. ``label`` is the step's number in the plots."""
        if not self._active or is_capturing():
            return
        schedule, saves = self._schedule, self._saves
        try:
            steps = self.counter.tick(batch)
        except Exception as error:
            self._switch_off(error)
            return
        if saves is not None and (saves.are_announced or steps):
            self.collect_saves()  # they belong to the step before this one
        due = schedule.is_due(steps, self.counter)
        if steps:
            self._label = schedule.step if label is None else label
        if self._device is not None:
            self._complete_device_check()
        if due:
            self._check(logged=schedule.is_logged, final=False)
        if steps and saves is not None and saves.is_foreseen():
            self.before_save(replaces=False, collective=True)
        if self._weights is not None:
            self._weights.observer.gradients.check_is_next = (
                schedule.step + 1 >= schedule.next_check
            )

    def before_save(self, *, replaces: bool, collective: bool) -> None:
        """Raises if the model is not finite. Once a run has ended, only to spare what the save
        ``replaces``: its user may want the broken weights to look into.
        """
        if self._saves is None or self._is_broken or not (self._active or replaces):
            return
        with self._guarded():
            findings = self._saves.inspect(collective=collective, uneven=self._replicas.uneven)
            if self._publisher.stops(findings) or not self._publisher.has_said(NON_FINITE.name):
                self._publisher.publish(findings, self._label)

    def on_save(self, path: str) -> None:
        """The current weights are being saved to ``path``. A finished run's saves count too."""
        if self._saves is not None and self._checks_saves:
            with self._guarded():
                self._saves.announce(path)

    def on_load(self, path: str) -> None:
        if self._saves is not None:
            self._saves.guard.note_resume(path)

    def collect_saves(self) -> None:
        if self._saves is not None and self._checks_saves and self._saves.has_news():
            with self._guarded():
                self._saves.collect()
                if not self._ranks.together:
                    self._act_alone(self._saves.pending(met=False))

    def check_save(self, path: str) -> None:
        if self._saves is not None:
            self._act_alone(self._saves.check_path(path))

    def state(self) -> SavedState:
        ledger = self._ledger
        has_learned = ledger is None or ledger.has_learned or ledger.resumed
        return SavedState(self._schedule.step, has_learned, list(self._results.findings))

    def restore(self, state: SavedState | None) -> None:
        """Carry on from a checkpoint. Without its state, all that is known is that it had begun."""
        state = state or SavedState(self._schedule.step, has_learned=True)
        self._schedule.restart(state.step)
        self._label = state.step
        if self._weights is not None:
            self._weights.resume(state.step, state.has_learned)
        if self._active:
            self.counter.before_first_step = self._after_loading
        self._publisher.restore(state.findings)

    def finish(self) -> None:
        """The last check of the weights, so that a short run still gets a point and a verdict."""
        if self._active and not self._finished:
            self._finished = True
            self._complete_device_check()
            self._check(logged=self._schedule.step > self._schedule.logged_step, final=True)

    def close(self) -> None:
        try:
            self.finish()
            if self._active and self._saves is not None and self._saves.are_watched:
                with self._guarded():
                    met = self._meet()
                    self._saves.collect(final=True)
                    self._publisher.publish(self._saves.pending(met), self._label)
        finally:
            self.abort()

    def abort(self) -> None:
        """Let go of everything, without waiting for any other rank."""
        self._ranks.leave()
        if not self._active:
            return
        observer = self._weights.observer if self._weights else None
        parts = self.counter, observer, self._saves, self._device, self._replicas, self._publisher
        self._active, self._weights, self._device = False, None, None
        for part in parts:
            if part is not None:
                with suppress(Exception):
                    part.close()
        self._index.release()

    @property
    def _checks_saves(self) -> bool:
        return self._active or self._finished

    @property
    def _is_shared(self) -> bool:
        """Whether the ledger lists the tensors of all ranks."""
        return self._weights is not None and bool(self._weights.infos)

    def _set_up(self, framework: Framework, state: SavedState | None) -> Verdict:
        options, index, counter = self._options, self._index, self.counter
        index.refresh()
        entries = list(index.entries.values())
        self._ranks.device = main_device(entries)
        counter.start()
        counter.before_first_step = self._after_loading
        if options.source == "memory":
            step = self._schedule.step
            self._weights = WeightCheck(framework, options, index, counter, self._replicas, step)
            self._ledger = self._weights.ledger
        if state is not None:
            self.restore(state)
        self._saves = Saves(
            framework,
            options,
            index,
            counter,
            self._ranks,
            self._publisher,
            self._learned,
            self._position,
        )
        if options.device_check:
            self._device = DeviceCheck(framework, entries)
            self._results.device_report = self._device.report
        met = self._meet()
        if met and self._device is not None:
            self._device.compare_ranks(self._ranks)
        verdict = self._judge(met, logged=False, final=False)
        self._publisher.say(
            greeting(self._tensors(), options, self._device, self._publisher.open())
        )
        return verdict

    def _tensors(self) -> list[tuple[TensorInfo, bool]]:
        """With whether each is trainable. Those of all ranks, where they have been shared."""
        if self._weights is not None and self._is_shared:
            trainable = {t.name for t in self._weights.ledger.tensors.values() if t.trainable}
            return [(info, info.name in trainable) for info in self._weights.infos]
        return [(e.info, e.shard.tensor.requires_grad) for e in self._index.entries.values()]

    def _complete_device_check(self) -> None:
        device, self._device = self._device, None
        if device is None:
            return
        with self._guarded():
            report = self._results.device_report = device.complete()
            self._publisher.device(report, self._label, device.odd_ranks)
            self._publisher.publish(report.findings, self._label, may_raise=False)

    def _check(self, *, logged: bool, final: bool) -> None:
        if not self._active:
            return
        with self._guarded():
            met = self._meet()
            verdict = self._judge(met, logged=logged, final=final)
            self._schedule.plan(verdict.steps_to_next, logged)
            findings = verdict.findings
            if self._saves is not None:
                findings = self._saves.at_check(findings, met)
            self._publisher.publish_check(verdict.report, findings, self._label, logged=logged)

    def _meet(self) -> bool:
        return self._ranks.meet(self._replicas.uneven)

    def _judge(self, met: bool, *, logged: bool, final: bool) -> Verdict:
        if self._weights is None or not (met or self._may_judge_alone()):
            self.counter.settle()
            return Verdict()
        step, reducer = self._schedule.step, self._reducer if met else None
        return self._weights.check(step, self._publisher.said, reducer, logged=logged, final=final)

    def _may_judge_alone(self) -> bool:
        # A shard or a pipeline stage proves nothing: what moved may be on another rank.
        if self._ranks.size > 1 and (self._index.is_sharded or self._reducer.ranks_differ):
            return False
        return self._replicas.are_whole or not self._ranks.together

    def _learned(self) -> list[str]:
        tensors = self._ledger.tensors.values() if self._ledger else ()
        return [tensor.name for tensor in tensors if tensor.has_learned]

    def _position(self) -> tuple[int, int]:
        return self._schedule.step, self._label

    def _after_loading(self) -> None:
        # Writes through ``.data`` leave no trace, so a loop's snapshots are always taken again.
        if self._weights is not None:
            self._weights.observer.retake_if_reloaded(certain=self._may_load_later)
        if self._saves is not None:
            self._saves.after_loading()

    def _act_alone(self, findings: list[Finding]) -> None:
        # The other ranks would wait for ever for one that raises without them.
        self._publisher.publish(findings, self._label, may_raise=self._ranks.size == 1)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        """A fault of the monitor's own must never reach the training loop."""
        try:
            with torch.inference_mode(False), torch.no_grad():
                yield
        except (ParamUpdateError, ParamUpdateWarning):
            raise
        except Exception as error:
            self._switch_off(error)

    def _switch_off(self, error: Exception) -> None:
        if self._is_broken:
            return
        self._is_broken, self._finished, fault = True, False, str(error)
        if not isinstance(error, RankFault):
            fault = f"{type(error).__name__}: {error}\n{''.join(traceback.format_exception(error))}"
        self._ranks.leave(fault)
        try:
            self._publisher.switched_off(fault.rstrip(), self._schedule.step, self._label)
        finally:
            self.abort()
