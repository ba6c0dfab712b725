"""Which record a resumed run carries on."""

from contextlib import suppress

from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import RECORD_PREFIX, paths
from ckpt_callbacks._record.reader import Record
from ckpt_callbacks._record.storage import FILE_NAME, Attempt


def earlier_record(folder: str, bookmark: str | None, attempt: Attempt) -> Record | None:
    """The one that the checkpoint names, if it names one."""
    if bookmark is None:
        return _only_match(folder, attempt)
    *_, name, file = ["", *paths.segments(bookmark)]
    if not (name.startswith(RECORD_PREFIX) and (match := FILE_NAME.fullmatch(file))):
        return None
    places = [paths.join(folder, name)]  # in case the logs have been moved
    # A checkpoint may come from anyone, and must not choose a server for us to call.
    ours, theirs = paths.server_of(folder), paths.server_of(bookmark)
    if theirs in ("", paths.without_password(ours)):
        places.insert(0, paths.parent(bookmark).replace(theirs, theirs and ours, 1))
    for place in places:
        with suppress(CheckpointError):
            return Record(place, int(match[1]))
    return None


def _only_match(folder: str, attempt: Attempt) -> Record | None:
    """A log folder may be shared. To take over another run's record is worse than to start anew."""
    matches = []
    for entry in paths.listing(paths.absolute(folder)).values():
        with suppress(CheckpointError):
            if entry.is_folder and entry.name.startswith(RECORD_PREFIX):
                record = Record(entry.path)
                if (latest := record.latest) and latest.model == attempt.model:
                    last = max((f.header.step or 0 for f, _ in record.frames()), default=0)
                    interval = latest.options.get("every_n_steps", 1)
                    matches += [record] if attempt.first_step < last + interval else []
    return matches[0] if len(matches) == 1 else None
