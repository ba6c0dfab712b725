"""The engine behind every adapter. Checks, collectives and raising all happen on its one clock."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

import torch

from ckpt_callbacks._errors import ParamUpdateError, ParamUpdateWarning
from ckpt_callbacks._live.clock import Batch, Clock
from ckpt_callbacks._live.host import Host
from ckpt_callbacks._live.inventory import Inventory
from ckpt_callbacks._live.options import Options
from ckpt_callbacks._live.publisher import Publisher, Results
from ckpt_callbacks._live.ranks import RankFault, Ranks
from ckpt_callbacks._live.reduction import Reducer
from ckpt_callbacks._live.replicas import Replicas
from ckpt_callbacks._live.saving import SaveWatch, watches_saves
from ckpt_callbacks._live.schedule import Schedule
from ckpt_callbacks._live.startup import DeviceCheck, greeting, main_device
from ckpt_callbacks._live.state import State
from ckpt_callbacks._live.weights import Verdict, WeightCheck
from ckpt_callbacks._rules.evidence import TensorInfo
from ckpt_callbacks._rules.finding import Finding


class Monitor:
    def __init__(self, host: Host, options: Options, results: Results) -> None:
        self._host, self._options, self._results = host, options, results
        if options.source == "checkpoints" and not watches_saves(host, options):
            raise ValueError(
                'source="checkpoints" needs checkpoint_dir: the folder that you save to'
            )
        self._ranks = Ranks()
        self._publisher = Publisher(host, options, results, is_main=self._ranks.rank == 0)
        self._schedule = Schedule(options.every_n_steps, options.patience_steps, host.first_step)
        self._label = host.first_step
        self._inventory = Inventory(host.models)
        self._replicas = Replicas([*host.wrappers, *host.models.values()])
        self._reducer = Reducer(self._ranks)
        self.clock = Clock(host, between_ranks=self._ranks.together)
        self._weights: WeightCheck | None = None
        self._saved: SaveWatch | None = None
        self._device: DeviceCheck | None = None
        self._active, self._finished = True, False

    def start(self, state: State | None = None) -> None:
        try:
            verdict = Verdict()
            with self._guarded():
                verdict = self._set_up(state)
            if self._active:
                self._require_matches()
            with self._guarded():
                self._conclude(verdict, logged=False)
        except BaseException:
            self.abort()
            raise

    def on_batch(self, batch: Batch, label: int | None = None) -> None:
        """The one call per batch. ``label`` is the step's number in the plots."""
        if not self._active:
            return
        clock, schedule, saved = self.clock, self._schedule, self._saved
        try:
            steps = clock.tick(batch)
        except Exception as error:
            self._switch_off(error)
            return
        if saved is not None and (saved.announced or steps):
            self.collect_saves()  # they belong to the step before this one
        due = schedule.is_due(steps, clock.stalled_batches, clock.skipped_steps)
        if steps:
            self._label = schedule.step if label is None else label
        if self._device is not None:
            self._complete_device_check()
        if due:
            self._check(logged=schedule.is_logged, final=False)
        if self._weights is not None:
            self._weights.observer.gradients.check_is_next = (
                schedule.step + 1 >= schedule.next_check
            )

    def on_save(self, path: str) -> None:
        """The current weights are being saved to ``path``. A finished run's saves count too."""
        if self._saved is not None and (self._active or self._finished):
            with self._guarded():
                self._saved.announce(path)

    def collect_saves(self) -> None:
        if self._saved is not None and (self._active or self._finished) and self._saved.has_news():
            with self._guarded():
                self._saved.collect()
                if not self._ranks.together:
                    self._act_alone(self._pending(met=False))

    def check_save(self, path: str) -> None:
        if self._saved is not None:
            self._act_alone(self._saved.check_path(path))

    def state(self) -> State:
        ledger = self._weights.ledger if self._weights else None
        has_learned = ledger is None or ledger.has_learned or ledger.resumed
        return State(self._schedule.step, has_learned, list(self._results.findings))

    def restore(self, state: State | None) -> None:
        """Carry on from a checkpoint. Without its state, all that is known is that it had begun."""
        state = state or State(self._schedule.step, has_learned=True)
        self._schedule.restart(state.step)
        self._label = state.step
        if self._weights is not None:
            self._weights.resume(state.step, state.has_learned)
            self.clock.before_first_step = self._after_loading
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
            if self._active and watches_saves(self._host, self._options):
                with self._guarded():
                    met = self._ranks.meet(self._replicas.uneven)
                    if self._saved is not None:
                        self._saved.collect(final=True)
                    self._conclude(Verdict(self._pending(met)), logged=False)
        finally:
            self.abort()

    def abort(self, fault: str | None = None) -> None:
        """Let go of everything, without waiting for any other rank."""
        self._active = False
        self._ranks.leave(fault)
        observer = self._weights.observer if self._weights else None
        for part in (self.clock, observer, self._saved, self._device, self._publisher):
            if part is not None:
                with suppress(Exception):
                    part.close()

    def _set_up(self, state: State | None) -> Verdict:
        host, options, inventory = self._host, self._options, self._inventory
        inventory.refresh()
        entries = list(inventory.entries.values())
        self._ranks.device = main_device(entries)
        self.clock.start()
        if options.source == "memory":
            step = self._schedule.step
            self._weights = WeightCheck(host, options, inventory, self.clock, self._replicas, step)
            self.clock.before_first_step = self._after_loading
        if state is not None:
            self.restore(state)
        if self._ranks.rank == 0:
            self._saved = SaveWatch(
                host, options, inventory, self.clock, self._publisher, self._learned, self._position
            )
        if options.device_check:
            self._device = DeviceCheck(host, entries)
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
        if self._weights is not None and self._weights.infos:
            return [(t.info, t.trainable) for t in self._weights.ledger.tensors.values()]
        return [(e.info, e.shard.tensor.requires_grad) for e in self._inventory.entries.values()]

    def _require_matches(self) -> None:
        infos = self._weights.infos if self._weights is not None else ()
        if not infos and self._ranks.size == 1:
            infos = tuple(entry.info for entry in self._inventory.entries.values())
        if names := [name for info in infos for name in (info.name, *info.aliases)]:
            self._options.expect_update.require_matches(names)
            self._options.expect_frozen.require_matches(names)

    def _complete_device_check(self) -> None:
        device, self._device = self._device, None
        if device is None:
            return
        with self._guarded():
            report = self._results.device_report = device.complete()
            self._publisher.device(report, self._label, device.odd_ranks)
            findings = self._publisher.record(report.findings, self._label)
            self._publisher.act(findings, may_raise=False)

    def _check(self, *, logged: bool, final: bool) -> None:
        if not self._active:
            return
        with self._guarded():
            met = self._meet()
            verdict = self._judge(met, logged=logged, final=final)
            self._schedule.plan(verdict.steps_to_next, logged)
            if self._saved is not None:
                self._saved.at_check()
            verdict.findings.extend(self._pending(met))
            self._conclude(verdict, logged=logged)

    def _meet(self) -> bool:
        was_lost = self._ranks.lost
        met = self._ranks.meet(self._replicas.uneven)
        if self._ranks.lost and not was_lost:
            self._publisher.warn(
                "ParamUpdateMonitor no longer waits for the other ranks, which do not come to its "
                "checks. Create it on every rank, and call step() on all of them."
            )
        return met

    def _judge(self, met: bool, *, logged: bool, final: bool) -> Verdict:
        if self._weights is None or not (met or self._may_judge_alone()):
            self.clock.settle()
            return Verdict()
        step, reducer = self._schedule.step, self._reducer if met else None
        return self._weights.check(step, self._publisher.said, reducer, logged=logged, final=final)

    def _may_judge_alone(self) -> bool:
        # A shard or a pipeline stage proves nothing: what moved may be on another rank.
        if self._ranks.size > 1 and (self._inventory.is_sharded or self._reducer.ranks_differ):
            return False
        return self._replicas.are_whole or not self._ranks.together

    def _learned(self) -> list[str]:
        tensors = self._weights.ledger.tensors.values() if self._weights else ()
        return [tensor.name for tensor in tensors if tensor.has_learned]

    def _position(self) -> tuple[int, int]:
        return self._schedule.step, self._label

    def _after_loading(self) -> None:
        # Writes through ``.data`` leave no trace, so a loop's snapshots are always taken again.
        if self._weights is not None:
            self._weights.observer.retake_if_reloaded(certain=self._host.may_load_later)
        if self._saved is not None:
            self._saved.after_loading()

    def _act_alone(self, findings: list[Finding]) -> None:
        # The other ranks would wait for ever for one that raises without them.
        if findings:
            recorded = self._publisher.record(findings, self._label)
            self._publisher.act(recorded, may_raise=self._ranks.size == 1)

    def _pending(self, met: bool) -> list[Finding]:
        """The findings on saves, which only the main rank reads."""
        findings: list[Finding] = []
        if self._saved is not None:
            findings, self._saved.pending = self._saved.pending, []
        if met and watches_saves(self._host, self._options):
            shared = self._ranks.share_json([finding.to_dict() for finding in findings])
            return [Finding(**finding) for finding in shared[0]]
        return findings

    def _conclude(self, verdict: Verdict, *, logged: bool) -> None:
        publisher, findings = self._publisher, verdict.findings
        if verdict.report is not None:
            publisher.keep(verdict.report)
            for note in verdict.report.notes:
                publisher.note(note)
            if logged or publisher.stops(findings):
                publisher.log(verdict.report, self._label)
        if findings or logged:
            publisher.act(publisher.record(findings, self._label))
        if publisher.fault is not None:
            raise publisher.fault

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
        if self._active:
            fault = (
                str(error) if isinstance(error, RankFault) else f"{type(error).__name__}: {error}"
            )
            self.abort(fault)
            self._publisher.warn(
                f"ParamUpdateMonitor has switched itself off; training goes on. {fault}"
            )
