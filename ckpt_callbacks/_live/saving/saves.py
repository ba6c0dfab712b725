"""The monitor's one way in to everything that concerns saves, during the run and after it."""

from __future__ import annotations

from collections.abc import Callable, Collection

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._live.clock import Clock
from ckpt_callbacks._live.host import Host
from ckpt_callbacks._live.inventory import Inventory
from ckpt_callbacks._live.options import Options
from ckpt_callbacks._live.publisher import Publisher
from ckpt_callbacks._live.ranks import Ranks
from ckpt_callbacks._live.saving.gate import SaveGate
from ckpt_callbacks._live.saving.rhythm import Rhythm
from ckpt_callbacks._live.saving.watch import SaveWatch


def watches_saves(host: Host, options: Options) -> bool:
    return bool(options.checkpoint_dir or host.checkpoint_dirs or host.announces_saves)


class Saves:
    """Every rank guards a save. Only the main one reads it afterwards."""

    def __init__(
        self,
        host: Host,
        options: Options,
        inventory: Inventory,
        clock: Clock,
        ranks: Ranks,
        publisher: Publisher,
        learned: Callable[[], Collection[str]],
        position: Callable[[], tuple[int, int]],  # the step, and its number in the plots
    ) -> None:
        self._inventory, self._ranks, self._publisher = inventory, ranks, publisher
        self._learned, self._position = learned, position
        self.are_watched, self._may_load_later = watches_saves(host, options), host.may_load_later
        self.gate = SaveGate(inventory, options, ranks)
        self._clock, self._every_n_steps = clock, options.every_n_steps
        self._rhythm = Rhythm(position()[0])
        self._watch: SaveWatch | None = None
        if ranks.rank == 0:
            self._watch = SaveWatch(host, options, inventory, clock, publisher, learned, position)
        if self.are_watched:
            self.gate.note_start()
        if host.resumed_from is not None:
            self.gate.note_resume(host.resumed_from)

    @property
    def are_announced(self) -> bool:
        return self._watch is not None and self._watch.announced

    def has_news(self) -> bool:
        return self._watch is not None and self._watch.has_news()

    def after_loading(self) -> None:
        if self.are_watched and self._may_load_later:
            self.gate.note_start()
        if self._watch is not None:
            self._watch.after_loading()

    def is_foreseen(self) -> bool:
        """Whether a save is due at this step. Ranks that are together all give the same answer."""
        if not self.are_watched:
            return False
        step, ranks = self._position()[0], self._ranks
        if ranks.size == 1:
            self._rhythm.agree(self._rhythm.seen, step - 1)
        return (ranks.size == 1 or ranks.together) and self._rhythm.is_due(step)

    def inspect(self, *, collective: bool, uneven: bool) -> list[Finding]:
        """What speaks against saving the weights as they are now."""
        step, batch = self._position()[0], self._clock.batches
        if not collective:
            self._rhythm.note(step)
        with self._inventory.current():
            findings = self.gate.inspect(
                step, batch, self._learned(), collective=collective, uneven=uneven
            )
        return self.gate.naming_the_good_save(findings)

    def announce(self, path: str) -> None:
        self.gate.note_save(path, self._position()[0])
        if self._watch is not None:
            with self._inventory.current():
                self._watch.announce(path)

    def collect(self, *, final: bool = False) -> None:
        if self._watch is not None:
            self._review(self._watch, self._watch.collect(final=final))

    def at_check(self, findings: list[Finding], met: bool) -> list[Finding]:
        """A check's findings on the live weights, with those on saves."""
        if self._watch is not None:
            self._review(self._watch, self._watch.at_check())
        rules = {finding.rule for finding in findings}
        on_saves = [finding for finding in self.pending(met) if finding.rule not in rules]
        return [*self.gate.naming_the_good_save(findings), *on_saves]

    def check_path(self, path: str) -> list[Finding]:
        with self._inventory.current():
            return [] if self._watch is None else self._watch.check_path(path)

    def pending(self, met: bool) -> list[Finding]:
        """The main rank's findings on what it has read. Ranks that have ``met`` all get them."""
        findings: list[Finding] = []
        if self._watch is not None:
            findings, self._watch.pending = self._watch.pending, []
            findings = self.gate.naming_the_good_save(findings)
        if met and self.are_watched:
            own = [finding.to_dict() for finding in findings]
            shared, seen = self._ranks.hear_main([own, self._rhythm.seen])
            self._rhythm.agree(seen, self._position()[0] + self._every_n_steps)
            return [Finding(**finding) for finding in shared]
        return findings

    def close(self) -> None:
        if self._watch is not None:
            self._watch.close()

    def _review(self, watch: SaveWatch, unannounced: dict[str, int]) -> None:
        if unannounced:
            self._rhythm.note(self._position()[0])
        findings = self.gate.review(self._position()[0], self._learned(), unannounced)
        watch.queue([finding for finding in findings if not self._publisher.has_said(finding.rule)])
