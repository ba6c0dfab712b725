"""One model split over several files, as ``save_pretrained`` and Accelerate write it."""

import re
from collections.abc import Iterable
from contextlib import closing
from typing import Any

from ckpt_callbacks._checkpoints.files import File, OpenFiles, open_file, read_whole
from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._checkpoints.json_text import parse_json
from ckpt_callbacks._checkpoints.pickled import mapping
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import FormatError, blaming, fault, some

INDEX = re.compile(r"(?P<stem>.+?)\.(safetensors|bin|pt)\.index(?P<variant>\.\w+)?\.json", re.I)
SHARD = re.compile(r"(?P<stem>.+)-(?P<number>\d{5})-of-(?P<total>\d{5,6})(?P<suffix>\..+)")
_LARGE_INDEX_BYTES = 2**23


def read_indexed(index: str, files: OpenFiles) -> dict[str, Any]:
    with closing(open_file(index)) as file, blaming(index):
        files.budget.add_file(index, file.size)
        if file.size > _LARGE_INDEX_BYTES:  # It comes before the shards that would pay for it.
            for name, entry in paths.listing(paths.parent(index)).items():
                if SHARD.fullmatch(name):
                    files.budget.add_file(entry.path, entry.size)
        places = parse_json(read_whole(file), "the shard index", files.budget).get("weight_map")
        if not isinstance(places, dict) or not all(isinstance(p, str) for p in places.values()):
            raise FormatError('not a shard index: it needs a "weight_map" of names to files')
    shards = {name: open_listed(index, name, files) for name in dict.fromkeys(places.values())}
    contents = {name: mapping(read_file(shard)) for name, shard in shards.items()}
    for name, shard in places.items():
        if name not in contents[shard]:
            raise fault(shards[shard].path, f"the index lists {name!r} here, but it is missing")
    # Loaders take every tensor of a listed shard, whether or not the index names it.
    listed = {name: contents[shard][name] for name, shard in places.items()}
    return _united(contents.values()) | listed


def read_unindexed(any_shard: str, files: OpenFiles) -> dict[str, Any]:
    """Shards whose names say how many there are."""
    match = SHARD.fullmatch(paths.segments(any_shard)[-1])
    assert match is not None
    contents = []
    for number in range(1, int(match["total"]) + 1):
        name = f"{match['stem']}-{number:05}-of-{match['total']}{match['suffix']}"
        contents.append(mapping(read_file(open_listed(any_shard, name, files))))
    return _united(contents)


def open_listed(lister: str, name: str, files: OpenFiles) -> File:
    """Open a file that another one names. It may not lead out of their folder."""
    if re.match(r"[/\\]|\w+:", name) or ".." in re.split(r"[/\\]", name) or "::" in name:
        raise fault(lister, f"it points outside its folder, to {some([name])}")
    path = paths.join(paths.parent(lister), name)
    try:
        return files.open(path)
    except CheckpointError as error:
        if not isinstance(error.__cause__, FileNotFoundError):
            raise
        cause = f"this shard is missing; {paths.segments(lister)[-1]} needs it"
        raise fault(path, cause) from None


def _united(contents: Iterable[dict[str, Any]]) -> dict[str, Any]:
    return {name: value for content in contents for name, value in content.items()}
