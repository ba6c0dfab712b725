"""Find records, and read one back: the attempts that led to the latest, and their checks."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import FormatError, blaming, fault
from ckpt_callbacks._record import storage
from ckpt_callbacks._record.frames import Frame, TensorTable
from ckpt_callbacks._record.storage import FILE_NAME, Attempt, VersionError

MOST_DEPTH = 8
MOST_FILE_BYTES = 256 << 20
_MOST_LISTED = 10


class Record:
    """A record as it was when it was opened. ``damage`` grows as faults are met."""

    def __init__(self, path: str, attempt: int | None = None) -> None:
        self.path, self.damage = path, list[str]()
        self._last_step = math.inf
        self.numbers = sorted({int(match[1]) for match in self._list()})
        if not self.numbers or attempt not in (None, *self.numbers):
            raise fault(path, "it holds no record of this run")
        self.last_number = attempt or self.numbers[-1]
        self._table = cache(self._read_table)
        self.attempts = self._lineage()
        self._blocks: dict[int, list[int]] = defaultdict(list)
        for match in self._list():  # again: the attempts may count a file written meanwhile
            self._blocks[int(match[1])] += [int(match[2])] if match[2] else []

    @property
    def latest(self) -> Attempt | None:
        return next(filter(None, reversed(self.attempts.values())), None)

    def take_back_to(self, step: int) -> None:
        """Read it as a resume from this step will leave it."""
        self._last_step = step

    def lineage_files(self) -> list[str]:
        """Attempts come last, so that a copy which is cut short shows as damage."""
        matches = filter(None, map(FILE_NAME.fullmatch, self._entries))
        return [match[0] for match in matches if int(match[1]) in self.attempts]

    def frames(self) -> Iterator[tuple[Frame, Callable[[], Frame]]]:
        """Each check that stands, and a way to have it again without holding it meanwhile."""
        for number, attempt in self.attempts.items():
            blocks, until = sorted(self._blocks[number]), self._superseded_after(number)
            expected = max([attempt.blocks if attempt else 0, *blocks])
            if missing := expected - len(blocks):
                self._note(
                    f"attempt {number} lacks {missing:,} of its {expected:,} files of checks."
                )
            if attempt and attempt.has_lost_checks:
                self._note(f"attempt {number} could not write some of its checks.")
            for block in blocks:
                frames: list[Frame] = []
                with self._surviving():
                    frames = self._read_block(number, block)
                # The newest block may be replaced at any moment, so it is kept.
                is_kept = (number, block) == (self.last_number, blocks[-1])
                again = frames.copy if is_kept else partial(self._read_block, number, block)
                for index, frame in enumerate(frames):
                    if (frame.header.step or 0) <= until:
                        yield frame, partial(_item, again, index)

    def findings(self) -> list[list[Finding]]:
        """By attempt, without those from steps that a resume has taken back."""
        return [
            [f for f in attempt.findings if (f.step or 0) <= self._superseded_after(number)]
            for number, attempt in self.attempts.items()
            if attempt is not None
        ]

    def taken_back(self) -> Iterator[str]:
        """A note for each attempt whose findings no longer count, so that none just vanishes."""
        standing = {finding.rule for attempt in self.findings() for finding in attempt}
        for name in (storage.attempt_name(n) for n in self.numbers if n < self.last_number):
            with suppress(CheckpointError), self._reading(name) as content:
                findings = storage.from_json(content, Attempt).findings
                if gone := {f.rule for f in findings if f.reaches("warning")} - standing:
                    rules = ", ".join(sorted(gone))
                    yield f"A resume took back steps with {rules}. Report on {name} for them."

    def _list(self) -> list[re.Match[str]]:
        with blaming(self.path):
            self._entries = paths.listing(self.path)
        return list(filter(None, map(FILE_NAME.fullmatch, self._entries)))

    def _lineage(self) -> dict[int, Attempt | None]:
        """Oldest first. An attempt that cannot be read is taken to follow the one before."""
        lineage: dict[int, Attempt | None] = {}
        number: int | None = self.last_number
        while number is not None:
            lineage[number] = attempt = None
            with self._surviving(), self._reading(storage.attempt_name(number)) as content:
                lineage[number] = attempt = storage.from_json(content, Attempt)
            before = max((each for each in self.numbers if each < number), default=None)
            follows = attempt.follows if attempt else before
            number = follows if follows is not None and follows < number else None
        return dict(reversed(lineage.items()))

    def _superseded_after(self, number: int) -> float:
        later = (a.first_step for n, a in self.attempts.items() if n > number and a is not None)
        return min([self._last_step, *later])

    def _read_block(self, number: int, block: int) -> list[Frame]:
        with self._reading(storage.block_name(number, block)) as content:
            return storage.frames_of(content, partial(self._table, number))

    def _read_table(self, number: int, index: int) -> TensorTable:
        with self._reading(storage.table_name(number, index)) as content:
            table = storage.from_json(content, TensorTable)
            if {len(column) for _, column in table.items()} != {len(set(table.name))}:
                raise FormatError("the file is damaged (its lists differ in length)")
            return table

    @contextmanager
    def _reading(self, name: str) -> Iterator[bytes]:
        path = paths.join(self.path, name)
        with blaming(path):
            if name in self._entries and self._entries[name].size > MOST_FILE_BYTES:
                raise FormatError(f"it is over the limit of {MOST_FILE_BYTES:,} bytes")
            try:
                yield paths.read_bytes(path)
            except VersionError as error:
                raise fault(path, str(error), _UnreadableError) from None

    @contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except _UnreadableError:
            raise
        except CheckpointError as error:
            self._note(f"{str(error).removeprefix(printable(self.path)).lstrip('/')}.")

    def _note(self, damage: str) -> None:
        if damage not in self.damage:
            self.damage.append(damage)


class _UnreadableError(CheckpointError):
    """Nothing of the record may be shown."""


def _item(frames: Callable[[], list[Frame]], index: int) -> Frame:
    return frames()[index]


def find_records(folder: str, within: str | None = None, depth: int = 0) -> Iterator[str]:
    """The records at or below a folder. With ``within``, none that links lead out of it to."""
    entries = paths.listing(folder)
    inside = [e for e in entries.values() if within is None or _is_inside(e.path, within)]
    if any(map(FILE_NAME.fullmatch, entries)):
        if len(inside) == len(entries):
            yield folder
        return
    for entry in inside if depth < MOST_DEPTH else ():
        if entry.is_folder and not entry.name.startswith(".") and not _loops(entry.path):
            with suppress(OSError):
                yield from find_records(entry.path, within, depth + 1)


def open_record(given: str) -> tuple[Record, list[str]]:
    """The record that a path means, and a note if that took a choice."""
    given = paths.as_text(given)
    with blaming(given):
        entry = paths.look_up(given)
        is_own_file = FILE_NAME.fullmatch(entry.name) or "tfevents" in entry.name
        if not (entry.is_folder or is_own_file):
            raise FormatError("it is no record or log folder. For checkpoints, use `compare`")
        found = list(find_records(given if entry.is_folder else paths.parent(given)))
        if named := FILE_NAME.fullmatch(entry.name):
            return Record(paths.parent(given), int(named[1])), []
    if not found:
        raise fault(
            given,
            "it holds no record. Give the folder that the monitor printed, or the --log-dir of "
            "`history` or `watch`. For a folder of checkpoints, use `history`",
        )
    if len(found) == 1:
        return Record(found[0]), []
    # One run leaves a copy in each folder that it is resumed in, and one folder may be used again.
    names, folders = ({each(path) for path in found} for each in (_name, paths.parent))
    if len(names) > 1 and len(folders) > 1:
        listed = [f"  {printable(path)}" for path in found[-_MOST_LISTED:]]
        listed += ["  ..."] * (len(found) > _MOST_LISTED)
        raise CheckpointError(
            "\n".join([f"{printable(given)} holds {len(found):,} records. Choose one:", *listed])
        )
    return _newest(found), [f"This is the newest of the {len(found):,} records in {given}."]


def _newest(found: list[str]) -> Record:
    def started(record: Record) -> float:
        """One that cannot be read may be the newest, and must not be passed over."""
        if record.latest is not None:
            return record.latest.started
        return max(entry.modified for entry in paths.listing(record.path).values())

    return max(map(Record, found), key=started)


def _name(path: str) -> str:
    return paths.segments(path)[-1]


def _is_inside(path: str, folder: str) -> bool:
    if paths.is_remote(path):
        return True
    root = os.path.realpath(folder)
    return os.path.commonpath([os.path.realpath(path), root]) == root


def _loops(path: str) -> bool:
    return not paths.is_remote(path) and _is_inside(paths.parent(path), path)
