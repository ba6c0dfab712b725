"""The monitor's one way in to everything that concerns saves, during the run and after it."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._live.distributed.ranks import Ranks
from ckpt_callbacks._live.framework import Framework
from ckpt_callbacks._live.model.index import ModelIndex
from ckpt_callbacks._live.options import MonitorOptions
from ckpt_callbacks._live.publisher import Publisher
from ckpt_callbacks._live.saves.guard import NanGuard
from ckpt_callbacks._live.saves.interval import SaveInterval
from ckpt_callbacks._live.saves.reader import SaveReader
from ckpt_callbacks._live.steps.counter import StepCounter


def watches_saves(framework: Framework, options: MonitorOptions) -> bool:
    return bool(options.checkpoint_dir or framework.checkpoint_dirs or framework.announces_saves)


class Saves:
    """Every rank guards a save. Only the main one reads it afterwards."""

    def __init__(
        self,
        framework: Framework,
        options: MonitorOptions,
        index: ModelIndex,
        counter: StepCounter,
        ranks: Ranks,
        publisher: Publisher,
        learned: Callable[[], Collection[str]],
        position: Callable[[], tuple[int, int]],  # the step, and its number in the plots
    ) -> None:
        self._index, self._ranks, self._publisher = index, ranks, publisher
        self._learned, self._position = learned, position
        self.are_watched, self._may_load_later = (
            watches_saves(framework, options),
            framework.may_load_later,
        )
        self.guard = NanGuard(index, options, ranks)
        self._counter, self._every_n_steps = counter, options.every_n_steps
        self._interval = SaveInterval(position()[0])
        self._reader: SaveReader | None = None
        if ranks.rank == 0:
            self._reader = SaveReader(
                framework, options, index, counter, publisher, learned, position
            )
        if self.are_watched:
            self.guard.note_start()
        if framework.resumed_from is not None:
            self.guard.note_resume(framework.resumed_from)

    @property
    def are_announced(self) -> bool:
        return self._reader is not None and self._reader.announced

    def has_news(self) -> bool:
        return self._reader is not None and self._reader.has_news()

    def after_loading(self) -> None:
        if self.are_watched and self._may_load_later:
            self.guard.note_start()
        if self._reader is not None:
            self._reader.after_loading()

    def is_foreseen(self) -> bool:
        """Whether a save is due at this step. Ranks that are together all give the same answer."""
        if not self.are_watched:
            return False
        step, ranks = self._position()[0], self._ranks
        if ranks.size == 1:
            self._interval.agree(self._interval.seen, step - 1)
        return (ranks.size == 1 or ranks.together) and self._interval.is_due(step)

    def inspect(self, *, collective: bool, uneven: bool) -> list[Finding]:
        """What speaks against saving the weights as they are now."""
        step, batch = self._position()[0], self._counter.batches
        if not collective:
            self._interval.note(step)
        with self._index.current():
            findings = self.guard.inspect(
                step, batch, self._learned(), collective=collective, uneven=uneven
            )
        return self.guard.naming_the_good_save(findings)

    def announce(self, path: str) -> None:
        self.guard.note_save(path, self._position()[0])
        if self._reader is not None:
            with self._index.current():
                self._reader.announce(path)

    def collect(self, *, final: bool = False) -> None:
        if self._reader is not None:
            self._review(self._reader, self._reader.collect(final=final))

    def at_check(self, findings: list[Finding], met: bool) -> list[Finding]:
        """A check's findings on the live weights, with those on saves."""
        if self._reader is not None:
            self._review(self._reader, self._reader.at_check())
        rules = {finding.rule for finding in findings}
        on_saves = [finding for finding in self.pending(met) if finding.rule not in rules]
        return [*self.guard.naming_the_good_save(findings), *on_saves]

    def check_path(self, path: str) -> list[Finding]:
        with self._index.current():
            return [] if self._reader is None else self._reader.check_path(path)

    def pending(self, met: bool) -> list[Finding]:
        """The main rank's findings on what it has read. Ranks that have ``met`` all get them."""
        findings: list[Finding] = []
        if self._reader is not None:
            findings, self._reader.pending = self._reader.pending, []
            findings = self.guard.naming_the_good_save(findings)
        if met and self.are_watched:
            own = [finding.to_dict() for finding in findings]
            shared, seen = self._ranks.hear_main([own, self._interval.seen])
            self._interval.agree(seen, self._position()[0] + self._every_n_steps)
            return [Finding(**finding) for finding in shared]
        return findings

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()

    def _review(self, watch: SaveReader, unannounced: dict[str, int]) -> None:
        if unannounced:
            self._interval.note(self._position()[0])
        findings = self.guard.review(self._position()[0], self._learned(), unannounced)
        watch.queue([finding for finding in findings if not self._publisher.has_said(finding.rule)])
