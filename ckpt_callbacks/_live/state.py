"""What a monitor keeps in a checkpoint: primitives only, which weights-only loading accepts."""

import json
import warnings
from collections import OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, get_args

from ckpt_callbacks._core.dictlike import DictLike
from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._errors import Failsafe, ParamUpdateWarning

VERSION = 1
# For Accelerate and the Trainer, whose own ways to store state fail or complain for a checkpoint
# saved without the monitor, and for one loaded without it.
_FILE = "param_update_monitor.json"


@dataclass(frozen=True)
class SavedState(DictLike):
    step: int = 0
    has_learned: bool = False
    findings: list[Finding] = field(default_factory=list)
    version: int = VERSION
    record: str | None = None  # the file of this attempt in the run's record

    def with_fixed_keys(self) -> dict[str, Any]:
        """torch.distributed.checkpoint refuses to load a key that a checkpoint lacks.

        So the record is an attribute, as a module's metadata is. torch.save keeps it.
        """
        state = OrderedDict(self.to_dict())
        vars(state)["record"] = state.pop("record")
        return state


def read_state(stored: Mapping[str, Any]) -> SavedState | None:
    """None, with a warning, for state that cannot be read: that is no reason to stop a resume."""
    try:
        if (version := stored["version"]) != VERSION:
            raise ValueError(f"it has version {version!r}, and this release reads {VERSION}")
        findings = [Finding(**finding) for finding in stored["findings"]]
        if unknown := [f.severity for f in findings if f.severity not in get_args(Severity)]:
            raise ValueError(f"it has a finding of the level {unknown[0]!r}")
        record = stored.get("record", getattr(stored, "record", None))
        record = record if isinstance(record, str) else None
        return SavedState(int(stored["step"]), bool(stored["has_learned"]), findings, record=record)
    except (KeyError, TypeError, ValueError) as error:
        _warn_unreadable(error)
        return None


def read_state_file(folder: str) -> SavedState | None:
    try:
        return read_state(json.loads(Path(folder, _FILE).read_bytes()))
    except (OSError, ValueError) as error:
        if not isinstance(error, FileNotFoundError):  # saved without the monitor
            _warn_unreadable(error)
        return None


def write_state_file(folder: str, state: SavedState) -> None:
    with Failsafe(_FILE).writing():
        Path(folder, _FILE).write_text(json.dumps(state.to_dict()), encoding="utf-8")


def _warn_unreadable(error: Exception) -> None:
    message = f"ParamUpdateMonitor starts afresh, since its saved state cannot be read: {error!r}"
    warnings.warn(message, ParamUpdateWarning, stacklevel=3)
