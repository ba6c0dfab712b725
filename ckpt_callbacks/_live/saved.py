"""React to the run's saves: verify them, or with ``source="checkpoints"`` diff them."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import replace

from ckpt_callbacks._checkpoints import Checkpoint, open_checkpoint
from ckpt_callbacks._live.clock import Clock
from ckpt_callbacks._live.files import FileCheck
from ckpt_callbacks._live.host import Host
from ckpt_callbacks._live.inbox import Inbox
from ckpt_callbacks._live.inventory import Inventory
from ckpt_callbacks._live.options import Options
from ckpt_callbacks._live.publisher import Publisher
from ckpt_callbacks._live.saves import SaveCheck
from ckpt_callbacks._rules.finding import Finding


def watches_saves(host: Host, options: Options) -> bool:
    return bool(options.checkpoint_dir or host.checkpoint_dirs or host.announces_saves)


class SavedWatch:
    """Lives on the main rank only. Its findings wait in ``pending`` until all ranks can act."""

    def __init__(
        self,
        host: Host,
        options: Options,
        inventory: Inventory,
        clock: Clock,
        publisher: Publisher,
        learned: Callable[[], Collection[str]],
    ) -> None:
        self._options, self._publisher, self._learned = options, publisher, learned
        self._label_of = host.label_of_saved_step
        self._files = FileCheck(options, clock) if options.source == "checkpoints" else None
        folders = [options.checkpoint_dir] if options.checkpoint_dir else host.checkpoint_dirs
        self._inbox = Inbox(folders, allow_empty=self._files is None)
        self._saves = SaveCheck(inventory)
        # A folder that the user named fills without any announcement.
        self.polls = options.checkpoint_dir is not None
        self.announced = self._awaited = False
        self.pending: list[Finding] = []

    def restart(self) -> None:
        if self._files is None:
            self._saves.restart()

    def announce(self, path: str | None) -> None:
        """A save is being made of the weights as they are now."""
        self.announced = self._awaited = True
        if path is not None and not (self._files and self.polls):
            self._inbox.expect(path)
        if self._files is None:
            self._saves.mark(self._learned())

    def has_news(self) -> bool:
        return self.announced or (self.polls and self._inbox.has_news())

    def at_check(self, step: int) -> None:
        if self.polls or self._awaited:
            self.collect(step)
        if self.polls and self._files is None:
            self._saves.mark(self._learned())

    def collect(self, step: int, *, final: bool = False) -> None:
        arrivals = self._inbox.collect(final=final)
        self.announced, self._awaited = False, self._awaited and not arrivals
        if self._files is None:
            # A format that cannot be read says nothing about the save.
            readable = [arrival for arrival in arrivals if isinstance(arrival, Checkpoint)]
            self._queue(self._saves.check(readable, step))
            return
        for result in self._files.check(arrivals, step):
            if isinstance(result, str):
                self._publisher.warn(result)
                continue
            saved_step = step if result.step is None else result.step
            self._publisher.keep(result)
            self._publisher.log(result, self._label_of(saved_step))
            self._queue([replace(finding, step=saved_step) for finding in result.findings])
        if final and not self._files.reports:
            self._publisher.warn(
                'ParamUpdateMonitor(source="checkpoints") compared nothing: it needs two '
                f"checkpoints at least every_n_steps={self._options.every_n_steps} steps apart."
            )

    def check_path(self, path: str, step: int) -> list[Finding]:
        self._saves.mark(self._learned())
        return self._saves.check([open_checkpoint(path, allow_empty=True)], step)

    def close(self) -> None:
        self._inbox.close()
        if self._files is not None:
            self._files.close()

    def _queue(self, findings: list[Finding]) -> None:
        self.pending += [finding for finding in findings if self._publisher.is_new(finding)]
        self._publisher.remember(findings)
