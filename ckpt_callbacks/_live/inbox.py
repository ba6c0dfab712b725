"""The checkpoints that the run saves, as they appear."""

from __future__ import annotations

import os
from collections.abc import Sequence

from ckpt_callbacks._checkpoints import Checkpoint, open_checkpoint
from ckpt_callbacks._checkpoints.folder import Arrivals
from ckpt_callbacks._errors import CheckpointError


class Inbox:
    def __init__(self, folders: Sequence[str], *, allow_empty: bool) -> None:
        self._allow_empty = allow_empty
        self._folders = list(dict.fromkeys(folders))
        self._arrivals = [
            Arrivals(folder, skip_existing=True, allow_empty=allow_empty)
            for folder in self._folders
        ]
        self._paths: list[str] = []
        self._stamps = self._folder_stamps()

    def expect(self, path: str) -> None:
        """A save to this path has been announced. It is read at the next ``collect``."""
        self._paths.append(path)

    def has_news(self) -> bool:
        """Whether a folder has gained or lost an entry. Cheap enough for every step."""
        return self._folder_stamps() != self._stamps

    def collect(self, *, final: bool) -> list[Checkpoint | CheckpointError]:
        """The caller closes the checkpoints."""
        self._stamps = self._folder_stamps()
        found = [item for arrivals in self._arrivals for item in arrivals.poll(final=final)]
        paths, self._paths = self._paths, []
        for path in dict.fromkeys(paths):
            try:
                found.append(open_checkpoint(path, allow_empty=self._allow_empty))
            except CheckpointError as error:
                found.append(error)
        return found

    def close(self) -> None:
        for arrivals in self._arrivals:
            arrivals.close()

    def _folder_stamps(self) -> list[int]:
        stamps = []
        for folder in self._folders:
            try:
                stamps.append(os.stat(folder).st_mtime_ns)  # noqa: PTH116  # Path() costs more
            except OSError:  # not there yet, or a URL
                stamps.append(0)
        return stamps
