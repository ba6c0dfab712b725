"""The default process group."""

from __future__ import annotations

import math
from contextlib import suppress
from typing import Any

from torch import distributed


def default_store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def group_timeout() -> float:
    """How long the run's own collectives wait for a rank, in seconds."""
    with suppress(AttributeError, IndexError, RuntimeError):  # not every backend shows it
        group: Any = distributed.group.WORLD
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return math.inf
