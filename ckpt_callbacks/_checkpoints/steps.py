"""Which training step a checkpoint belongs to, from its name or its content."""

import os
import re
from typing import Any

from ckpt_callbacks._checkpoints.pickled import attributes, mapping
from ckpt_callbacks._checkpoints.tensors import StoredTensor
from ckpt_callbacks._files import paths

# A label starts a word, or a capital does: `timestep50` has no step, `globalStep50` has.
_START = r"(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_NUMBER = r"(?P<number>\d{1,15})(?P<thousands>k(?![a-z]))?(?!\d)"
_STEP_LABEL = r"(?:(?:global)?steps?|iters?|iterations?)"
_STEP_PATTERNS = (
    re.compile(rf"{_START}(?i:{_STEP_LABEL}[-_= ]?{_NUMBER})(?!\.\d)"),
    re.compile(rf"(?<![\d.])(?i:{_NUMBER}[-_]?{_STEP_LABEL})(?![A-Za-z])"),
    # With an underscore it is Accelerate's count of saves, and with more numbers a date.
    re.compile(rf"{_START}(?i:(?:checkpoint|ckpt)-{_NUMBER})(?![-.]\d)"),
)
_EPOCH = re.compile(rf"{_START}(?i:(?:epoch|ep)[-_= ]?{_NUMBER})")
_COUNTER = re.compile(r"(?:(?:checkpoint|ckpt|chkpt|save|snapshot)_?)?\d+", re.IGNORECASE)
# A folder above counts only when it starts with a label: `llama_10k_steps` names a whole run.
_SAVE_FOLDER = re.compile(rf"(checkpoint|ckpt|epoch|global_|{_STEP_LABEL}[-_=]?\d)", re.IGNORECASE)
_FOLDERS_THAT_COUNT = 2  # As in checkpoint-60/unet/adapter_model.safetensors.

STEP_KEYS = (
    *("global_step", "global_steps", "step", "steps", "iteration", "iter", "iter_num"),
    *("num_updates", "ss_steps"),
)
_STEP_HOLDERS = ("__metadata__", "meta", "trainer_state", "train_state")


def step_from_name(path: str | os.PathLike[str]) -> int | None:
    """A number labelled as a step in the name, else in the name of a folder just above."""
    *folders, last = paths.segments(paths.as_text(path))[-1 - _FOLDERS_THAT_COUNT :]
    names = [*filter(_SAVE_FOLDER.match, folders), last]
    return next((step for name in reversed(names) if (step := own_step(name)) is not None), None)


def own_step(name: str) -> int | None:
    return next((_number(match) for each in _STEP_PATTERNS if (match := each.search(name))), None)


def own_epoch(name: str) -> int | None:
    return _number(match) if (match := _EPOCH.search(name)) else None


def is_numbered(name: str) -> bool:
    """Whether the name marks one save of a run."""
    return own_step(name) is not None or bool(_EPOCH.search(name) or _COUNTER.fullmatch(name))


def step_from_content(content: Any) -> int | None:
    top = mapping(content) or attributes(content)
    for holder in (top, *(mapping(top.get(name)) for name in _STEP_HOLDERS)):
        for key in STEP_KEYS:
            if (step := _as_step(holder.get(key))) is not None:
                return step
    return None


def _as_step(value: Any) -> int | None:
    if isinstance(value, StoredTensor) and value.numel == 1:
        value = value.read(0, 1).item()
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,15}", value.strip()):
        value = int(value)
    if type(value) in (int, float) and 0 <= value < 2**63 and value == int(value):
        return int(value)
    return None


def _number(match: re.Match[str]) -> int:
    return int(match["number"]) * (1000 if match["thousands"] else 1)
