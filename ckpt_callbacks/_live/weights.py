"""``source="memory"``: one check of the live weights, from tensors to findings."""

from __future__ import annotations

from collections.abc import Set
from dataclasses import dataclass, field

from ckpt_callbacks._compat.pytorch.ddp import Replicas
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.tensors import TensorInfo
from ckpt_callbacks._live.distributed.merge import Reducer
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._live.ledger import Ledger
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.observer import Observer
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._live.reporting import Reporter
from ckpt_callbacks._live.steps.counter import StepCounter
from ckpt_callbacks._live.steps.schedule import OVERDUE_TO_JUDGE
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._rules.evidence import Forward, Gradient, RunEvidence, Said
from ckpt_callbacks._rules.live import awaits_stillness, diagnose, is_suspect, steps_to_next_verdict


@dataclass(frozen=True)
class Verdict:
    findings: list[Finding] = field(default_factory=list)
    report: Report | None = None
    steps_to_next: int | None = None


class WeightCheck:
    def __init__(
        self,
        framework: Framework,
        options: MonitorOptions,
        index: ModelIndex,
        counter: StepCounter,
        replicas: Replicas,
        step: int,
    ) -> None:
        self._framework, self._counter = framework, counter
        self.observer = Observer(framework, options, index, counter, replicas)
        self.ledger = Ledger(options, managed=framework.managed, resumed=step > 0)
        self._reporter = Reporter(options.categories)
        self.window_start = step
        self.infos: tuple[TensorInfo, ...] = ()  # of all ranks

    def resume(self, step: int, has_learned: bool) -> None:
        self.window_start, self.ledger.resumed = step, has_learned

    def check(
        self, step: int, said: Set[Said], reducer: Reducer | None, *, logged: bool, final: bool
    ) -> Verdict:
        starting = not self.infos
        sighting = self.observer.observe(
            refresh=logged, between_ranks=reducer is not None, final=final
        )
        if starting:
            self.observer.note_versions()
        if reducer is not None:
            sighting = reducer.combine(sighting, step)
        self.infos = sighting.infos
        progress = self._framework.progress()
        run = self.ledger.update(sighting, step=step, final=final, progress=progress, said=said)
        findings = diagnose(run)
        report = None
        if step > self.window_start:
            learned = self.ledger.learned_in_window
            report = self._reporter.report(sighting, run, learned, self.window_start)
        if logged:
            self.window_start = step
            self.ledger.learned_in_window.clear()
        if run.stalled_batches and not run.new_steps and _updated_unseen(run):
            # A forward pass can write to weights too, while gradients pile up for a later step.
            is_proven = (
                self._counter.overdue_batches >= OVERDUE_TO_JUDGE and not sighting.run.accumulates
            )
            if is_proven or (not run.age and run.stalled_batches >= run.patience):
                self._counter.count_batches(is_proven=is_proven)
        if not final:
            self._follow(run, probe=not starting)
        return Verdict(findings, report, steps_to_next_verdict(run))

    def _follow(self, run: RunEvidence, probe: bool) -> None:
        trainable = run.trainable
        suspects = [tensor for tensor in trainable if is_suspect(tensor, run)]
        unexplained = {
            tensor.name
            for tensor in suspects
            if probe
            and tensor.gradient in (Gradient.NONE, Gradient.UNSURE)
            and tensor.forward is not Forward.RAN
        }
        running = {tensor.name for tensor in trainable if tensor.gradient is Gradient.PRESENT}
        frozen = {t.name for t in run.tensors.values() if awaits_stillness(t, run)}
        self.observer.follow({tensor.name for tensor in suspects}, unexplained, running, frozen)


def _updated_unseen(run: RunEvidence) -> bool:
    """Weights move although no optimizer hook fires: hand-written updates, or a CUDA graph."""
    held = [tensor for tensor in run.trainable if tensor.held] or run.trainable
    return 2 * sum(tensor.moved for tensor in held) > len(held)
