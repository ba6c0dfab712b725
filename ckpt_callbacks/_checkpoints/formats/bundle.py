"""A zip of state dicts, each a file of its own, as Stable-Baselines3 saves."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.files import read_whole
from ckpt_callbacks._checkpoints.formats.archive import Archive, first_name
from ckpt_callbacks._checkpoints.formats.torch_file import root_of
from ckpt_callbacks._checkpoints.json_text import parse_json
from ckpt_callbacks._checkpoints.ranges import Bytes
from ckpt_callbacks._checkpoints.steps import is_numbered
from ckpt_callbacks._files.faults import FormatError, NotWeightsError, fault

# At the top, or in the one folder that unpacking and packing again puts around them.
_WEIGHTS = re.compile(
    r"(?P<folder>[^/]+/)?(?P<stem>[^./][^/]*)\.(pth?|ckpt|bin|safetensors)", re.IGNORECASE
)
_SETTINGS = "data"
_WORK_PER_MEMBER = 2_000


def read_bundle(archive: Archive, read: Callable[[Bytes], Any]) -> dict[str, Any]:
    """Each file's content under its name, and the step."""
    content: dict[str, Any] = {}
    folder = ""
    for match in _weights_in(archive):
        member, folder = archive[match[0]], match["folder"] or ""
        member.budget.spend(_WORK_PER_MEMBER)
        if member.is_deflated:  # The way to its own directory leads through all of it.
            member.budget.spend_on_inflating(max(0, member.size - member.stored_size))
        if (found := read(member)) is not None:
            content[match["stem"].replace(".", "_")] = found  # A dot would make it a layer.
    if not content:
        cause = "a zip file, but not one that torch.save wrote, and it holds no state dicts"
        raise fault(archive.file.path, cause, NotWeightsError)
    if folder + _SETTINGS in archive:
        budget = limits.Budget()  # Its own, since the weights are good without it.
        budget.add_file(archive.file.path, archive.file.size)
        with suppress(FormatError):
            settings = parse_json(read_whole(archive[folder + _SETTINGS]), _SETTINGS, budget)
            content.setdefault("step", settings.get("num_timesteps"))
    return content


def is_a_save(file: Bytes) -> bool:
    """Whether a zip in a folder is one checkpoint, and not code, data or a whole run's backup."""
    try:
        archive = Archive(file)
    except FormatError:  # One that is cut short must be reported, not passed over.
        return (name := first_name(file)) == _SETTINGS or name.endswith(".pth")
    if (root := root_of(archive)) is not None:
        return f"{root}version" in archive or f"{root}.data/version" in archive
    found = _weights_in(archive)
    has_state_dict = any(not match[0].lower().endswith(".bin") for match in found)
    return has_state_dict and not any(is_numbered(match["stem"]) for match in found)


def _weights_in(archive: Archive) -> list[re.Match[str]]:
    found = [match for match in map(_WEIGHTS.fullmatch, archive) if match]
    folders = {match["folder"] for match in found}
    return found if len(folders) == 1 else [match for match in found if not match["folder"]]
