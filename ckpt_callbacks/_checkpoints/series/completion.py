"""Signs that a trainer has finished writing a checkpoint folder.

A file shows by itself whether it is whole. A folder with one whole model in it may still be
waiting for a second.
"""

import re
from contextlib import suppress

from ckpt_callbacks._checkpoints import layout
from ckpt_callbacks._checkpoints.checkpoint import Checkpoint
from ckpt_callbacks._checkpoints.formats import deepspeed
from ckpt_callbacks._checkpoints.formats.distributed import METADATA
from ckpt_callbacks._checkpoints.series.discovery import Saved
from ckpt_callbacks._checkpoints.trainer_state import TRAINER_STATE
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths

# What the Trainer, Accelerate, torch.distributed.checkpoint and DeepSpeed write last.
_WRITTEN_LAST = re.compile(rf"{TRAINER_STATE}|random_states_\d+\.pkl|{METADATA}|{deepspeed.LATEST}")
_MARK = "<finished>"


def contents(saved: Saved, checkpoint: Checkpoint) -> frozenset[str | None]:
    """The folder's models and its final mark, to hold against the previous save's."""
    marks = [_MARK] if _is_marked(saved) else []
    return frozenset([checkpoint.key, *checkpoint.other_keys, *marks])


def is_finished(found: frozenset[str | None], previous: frozenset[str | None] | None) -> bool:
    return _MARK in found if previous is None else found >= previous


def is_busy(saved: Saved) -> bool:
    return any(layout.is_temporary(entry.name) for entry in saved.files)


def _is_marked(saved: Saved) -> bool:
    weights = [entry.modified for entry in saved.files if layout.is_weights_name(entry.name)]
    for entry in saved.files:
        is_mark = _WRITTEN_LAST.fullmatch(entry.name) and entry.path == paths.join(
            saved.path, entry.name
        )
        # A folder that is being overwritten still holds the mark of the save before.
        if is_mark and entry.modified >= max(weights, default=0.0):
            return True
    if saved.name and any(entry.name.endswith("model_states.pt") for entry in saved.files):
        with suppress(CheckpointError):
            latest = paths.join(paths.parent(saved.path), deepspeed.LATEST)
            return deepspeed.latest_tag(latest) == paths.segments(saved.path)[-1]
    return False
