"""Notice saves: those that a framework announces, and those that turn up in a folder."""

import os
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from ckpt_callbacks._checkpoints import Checkpoint, open_checkpoint
from ckpt_callbacks._checkpoints.series.folder import Arrivals
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import concerns

# A custom writer may never put anything at the announced path.
_MOST_AWAITED = 4


@dataclass(frozen=True)
class SavePoint:
    """What the run held when a save was made: its step, and a few values of each tensor."""

    step: int
    plotted_step: int
    learned: Collection[str] = ()
    samples: Mapping[str, Tensor] = field(default_factory=dict)
    sampled_step: int = 0  # earlier than ``step`` for a save that nobody announced


class Arrival(NamedTuple):
    checkpoint: Checkpoint  # open; whoever collects it closes it
    point: SavePoint
    announced: bool


class _Awaited(NamedTuple):
    point: SavePoint
    replaces: paths.Entry | None  # the file that was there: an asynchronous save leaves it a while


class SaveFinder:
    """Awaits the paths that were announced, and polls folders for the rest."""

    def __init__(
        self, folders: Sequence[str], *, polls: bool, key: str | None, keep_repeats: bool
    ) -> None:
        self._key = key
        self._folders = [
            Arrivals(
                folder, key=key, skip_existing=True, allow_empty=True, keep_repeats=keep_repeats
            )
            for folder in dict.fromkeys(folders)
        ]
        self._polled = list(folders) if polls else []
        self._awaited: dict[str, _Awaited] = {}
        self._latest: list[str] = []  # overwriting it does not show in its folder's stamp
        self._stamps = self._current_stamps()
        self.failures: list[CheckpointError] = []  # of the saves that have not been read since

    @property
    def is_waiting(self) -> bool:
        return bool(self._awaited)

    def expect(self, path: str, point: SavePoint) -> None:
        path = paths.as_text(path)
        self._awaited.pop(path, None)
        self._awaited[path] = _Awaited(point, _file_at(path))
        if len(self._awaited) > _MOST_AWAITED:
            del self._awaited[next(iter(self._awaited))]

    def has_news(self) -> bool:
        """Whether a polled folder or an awaited path has changed. Cheap enough for every step."""
        return self._current_stamps() != self._stamps

    def collect(self, unannounced: SavePoint) -> list[Arrival]:
        """Everything that can be read now. What cannot is tried again when it changes."""
        stamps = self._current_stamps()
        arrivals = self._announced()
        known = {os.path.realpath(arrival.checkpoint.path) for arrival in arrivals}
        # Nothing is left to settle: between two steps, the loop's own saves have all returned.
        for found in (item for folder in self._folders for item in folder.poll(final=True)):
            if isinstance(found, CheckpointError):
                self._fail(found)
            elif os.path.realpath(found.path) in known:
                found.close()
            else:
                arrivals.append(Arrival(found, unannounced, announced=False))
        read = [arrival.checkpoint.path for arrival in arrivals]
        self.failures = [e for e in self.failures if not any(concerns(e, path) for path in read)]
        found_by_polling = [a.checkpoint.path for a in arrivals if not a.announced]
        if self._polled and found_by_polling:
            self._latest = found_by_polling[-1:]
        self._stamps = {p: stamps.get(p, now) for p, now in self._current_stamps().items()}
        return arrivals

    def close(self) -> None:
        while self._folders:
            self._folders.pop().close()

    def _announced(self) -> list[Arrival]:
        arrivals = []
        for path, (point, replaces) in list(self._awaited.items()):
            if replaces is not None and _file_at(path) == replaces:
                continue
            try:
                checkpoint = open_checkpoint(path, key=self._key, allow_empty=True)
            except CheckpointError as error:
                if os.path.exists(path):  # noqa: PTH110
                    self._fail(error)
                continue
            del self._awaited[path]
            arrivals.append(Arrival(checkpoint, point, announced=True))
        return arrivals

    def _fail(self, error: CheckpointError) -> None:
        self.failures = [*self.failures[-_MOST_AWAITED:], error.with_traceback(None)]

    def _current_stamps(self) -> dict[str, int]:
        stamps = {}
        for path in (*self._polled, *self._awaited, *self._latest):
            try:
                stamps[path] = os.stat(path).st_mtime_ns  # noqa: PTH116  # Path() costs more
            except OSError:  # not there yet, or a URL
                stamps[path] = 0
        return stamps


def _file_at(path: str) -> paths.Entry | None:
    try:
        entry = paths.look_up(path)
    except (OSError, CheckpointError):
        return None
    return None if entry.is_folder else entry
