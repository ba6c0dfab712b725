"""Which record a resumed run carries on."""

from contextlib import suppress

from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import RECORD_PREFIX, paths
from ckpt_callbacks._record.reader import Record, newest
from ckpt_callbacks._record.storage import FILE_NAME


def earlier_record(folder: str, bookmark: str | None) -> Record | None:
    """The one that the checkpoint names. If it names none, the newest in the same log folder."""
    if bookmark is None:
        entries = paths.listing(paths.absolute(folder)).values()
        found = [e.path for e in entries if e.is_folder and e.name.startswith(RECORD_PREFIX)]
        return newest(found) if found else None
    *_, name, file = ["", *paths.segments(bookmark)]
    if not (name.startswith(RECORD_PREFIX) and (match := FILE_NAME.fullmatch(file))):
        return None
    places = [paths.join(folder, name)]  # in case the logs have been moved
    # A checkpoint may come from anyone, and must not choose a server for us to call.
    if not paths.is_remote(bookmark) or paths.segments(bookmark)[:3] == paths.segments(folder)[:3]:
        places.insert(0, paths.parent(bookmark))
    for place in places:
        with suppress(CheckpointError):
            return Record(place, int(match[1]))
    return None
