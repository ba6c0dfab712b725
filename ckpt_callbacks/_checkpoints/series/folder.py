"""The checkpoints of a run: all that are there, or each as it arrives."""

from __future__ import annotations

import os
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ckpt_callbacks._checkpoints import layout
from ckpt_callbacks._checkpoints.checkpoint import Checkpoint, open_checkpoint
from ckpt_callbacks._checkpoints.series import completion
from ckpt_callbacks._checkpoints.series.discovery import Saved, discover, in_order
from ckpt_callbacks._checkpoints.series.duplicates import Taken, sample_of
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import DeletedError, NotWeightsError, blaming

# How long a save must stay unchanged before it is taken without a sign that it is finished,
SETTLE_SECONDS = 3.0
# reported as unreadable,
UNREADABLE_SECONDS = 10.0
# or taken although it lacks something that the save before it had.
INCOMPLETE_SECONDS = 120.0


def list_checkpoints(folder: str | os.PathLike[str]) -> list[Saved]:
    """Every checkpoint under a folder, in step order, and two of one step once.

    A damaged one is listed too, so that opening it reports the damage. TorchScript exports count
    only in a run that has nothing else.
    """
    folder = paths.as_text(folder)
    with blaming(folder):
        found = discover(folder)
    has_copies = any(saved.may_be_copy for saved in found)
    samples: dict[Saved, bytes | None] = {}
    damaged, exports = [], set()
    for saved in found:
        try:
            with _open(saved, None, allow_empty=True) as checkpoint:
                sample = sample_of(checkpoint) if has_copies else None
                samples[replace(saved, step=checkpoint.step)] = sample
                exports |= {saved.path} if checkpoint.is_export else set()
        except NotWeightsError:
            continue
        except CheckpointError:
            damaged.append(saved)
    samples = {saved: s for saved, s in samples.items() if saved.path not in exports} or samples
    taken = Taken()
    # Originals before their copies, and sound files before damaged ones.
    ranked = sorted(in_order(list(samples)), key=lambda saved: saved.may_be_copy) + damaged
    return in_order([saved for saved in ranked if taken.add(saved, samples.get(saved))])


class Arrivals:
    """Follows a folder, which need not exist yet.

    Args:
        key: Which of several models to take from each checkpoint.
        skip_existing: Leave out what is there now, unless it is rewritten.
        allow_empty: Return a checkpoint without values, where it would be an error.
        keep_repeats: Also return a second file of one step, and a copy of an earlier save.
        rest_seconds: How long a save that looks whole must stay unchanged. It may be written
            again at once, or have been given its size before its content.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str],
        *,
        key: str | None = None,
        skip_existing: bool = False,
        allow_empty: bool = False,
        keep_repeats: bool = False,
        rest_seconds: float = 0.0,
    ) -> None:
        self._rest_seconds = rest_seconds
        self.folder = paths.as_text(folder)
        self._key, self._allow_empty, self._keep_repeats = key, allow_empty, keep_repeats
        self._done: dict[str, Saved] = {}
        self._waiting: dict[str, _Waiting] = {}
        self._taken = Taken()
        self._last_contents: frozenset[str | None] | None = None
        self._last_failure: str | None = None
        self._has_own_saves = False  # and not only exports
        if skip_existing:
            with suppress(CheckpointError):
                self._done = {saved.path: saved for saved in self._discover()}

    def poll(self, *, final: bool = False) -> list[Checkpoint | CheckpointError]:
        """Complete checkpoints that are new or rewritten, opened, in step order, one per step.

        The caller closes them. A half-written one waits for a later poll, and holds back those
        after it; one that stays unreadable is returned once, as an error. ``final`` says that
        nothing more will be written, so nothing waits.
        """
        results: list[Checkpoint | CheckpointError] = []
        try:
            self._notice(self._discover())
            self._last_failure = None
        except CheckpointError as error:
            if str(error) != self._last_failure:
                results.append(error)
            self._last_failure = str(error)
        queue = in_order([waiting.saved for waiting in self._waiting.values()])
        for saved in queue:
            waiting = self._waiting[saved.path]
            overtaken = _is_overtaken(saved, queue[-1]) or waiting.vanished
            if not (final or self._is_due(waiting, overtaken)):
                break
            del self._waiting[saved.path]
            failed = isinstance(waiting.result, CheckpointError)
            # Without its entry, a folder that failed is listed again on every poll.
            self._done[saved.path] = replace(saved, folder=None) if failed else saved
            if failed or self._take(waiting):
                results.append(waiting.result)
            else:
                waiting.close()
        return results

    def close(self) -> None:
        """Release the checkpoints that are still waiting."""
        while self._waiting:
            self._waiting.popitem()[1].close()

    def _discover(self) -> list[Saved]:
        with blaming(self.folder), suppress(FileNotFoundError):
            return discover(self.folder, self._done)
        return []

    def _notice(self, found: list[Saved]) -> None:
        """Open each save at first sight: trainers delete the old ones without delay."""
        present = {saved.path for saved in found}
        self._done = {path: saved for path, saved in self._done.items() if path in present}
        for path, waiting in list(self._waiting.items()):
            waiting.vanished, waiting.seen_again = path not in present, True
            if waiting.vanished and not self._is_whole(waiting):
                self._waiting.pop(path).close()
        for saved in found:
            earlier = self._waiting.get(saved.path)
            if earlier is None:
                if saved.path not in self._done or _is_rewritten(saved, self._done[saved.path]):
                    self._try(saved)
            elif not saved.files <= earlier.saved.files:  # Fewer files: it is being deleted.
                self._try(saved)
                earlier.close()
            elif isinstance(earlier.result, CheckpointError):
                self._try(saved, same=earlier)
            else:
                earlier.review(saved)

    def _try(self, saved: Saved, same: _Waiting | None = None) -> None:
        try:
            checkpoint = _open(saved, self._key, self._allow_empty)
        except CheckpointError as error:
            if isinstance(error, NotWeightsError):
                self._waiting.pop(saved.path, None)
                self._done[saved.path] = replace(saved, folder=None)
            else:
                self._waiting[saved.path] = same or _Waiting(saved, error)
            return
        self._has_own_saves |= not checkpoint.is_export
        self._waiting[saved.path] = _Waiting(replace(saved, step=checkpoint.step), checkpoint)
        self._waiting[saved.path].review(saved)

    def _is_whole(self, waiting: _Waiting) -> bool:
        if isinstance(waiting.result, CheckpointError) or waiting.busy:
            return False
        return waiting.contents is None or waiting.contents >= (self._last_contents or frozenset())

    def _is_due(self, waiting: _Waiting, overtaken: bool) -> bool:
        quiet = waiting.quiet_seconds()
        if isinstance(waiting.result, CheckpointError):
            enough = SETTLE_SECONDS if overtaken else UNREADABLE_SECONDS
            return waiting.seen_again and quiet >= enough
        if not self._is_whole(waiting):
            return quiet >= (SETTLE_SECONDS if overtaken else INCOMPLETE_SECONDS)
        if self._rest_seconds and quiet < self._rest_needed(waiting.result):
            return False
        if waiting.contents is None or overtaken or quiet >= SETTLE_SECONDS:
            return True
        return completion.is_finished(waiting.contents, self._last_contents)

    def _rest_needed(self, checkpoint: Checkpoint) -> float:
        with suppress(CheckpointError):
            if checkpoint.ends_in_zeros():  # Perhaps its writer has yet to get there.
                return UNREADABLE_SECONDS
        return self._rest_seconds

    def _take(self, waiting: _Waiting) -> bool:
        assert isinstance(waiting.result, Checkpoint)
        if waiting.result.is_export and self._has_own_saves:
            return False
        try:
            sample = sample_of(waiting.result)
        except DeletedError:
            return True  # Whoever compares it says that it is lost.
        except CheckpointError:
            return False  # Rewritten while it waited. The next poll finds the new version.
        if not (self._keep_repeats or self._taken.add(waiting.saved, sample)):
            return False
        if waiting.saved.name:
            self._last_contents = waiting.contents
        return True


@dataclass
class _Waiting:
    saved: Saved
    result: Checkpoint | CheckpointError
    contents: frozenset[str | None] | None = None  # Only a folder has them.
    busy: bool = False
    seen_again: bool = False
    vanished: bool = False
    since: float = field(default_factory=lambda: time.monotonic())

    def review(self, now: Saved) -> None:
        if now.folder and isinstance(self.result, Checkpoint):
            self.contents = completion.contents(now, self.result).union(self.contents or ())
            self.busy = completion.is_busy(now)

    def quiet_seconds(self) -> float:
        # Only a great age counts, since a file server's clock may differ from ours.
        age = time.time() - self.saved.modified
        is_old = self.saved.modified and age > INCOMPLETE_SECONDS
        return age if is_old else time.monotonic() - self.since

    def close(self) -> None:
        if isinstance(self.result, Checkpoint):
            self.result.close()


def _is_rewritten(now: Saved, before: Saved) -> bool:
    """A folder that has been taken may gain logs and results, and is still the same save."""
    new = now.files - before.files
    return any(layout.is_weights_name(entry.name) for entry in new) if before.folder else bool(new)


def _is_overtaken(saved: Saved, newest: Saved) -> bool:
    return newest is not saved and (saved.step is None or newest.step != saved.step)


def _open(saved: Saved, key: str | None, allow_empty: bool) -> Checkpoint:
    checkpoint = open_checkpoint(saved.path, key=key, allow_empty=allow_empty)
    if checkpoint.stored_step is None:
        checkpoint.renumber(saved.step)  # A number in the run folder's own name is no step.
    return checkpoint
