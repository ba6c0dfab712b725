"""Find objects that the monitor was not given and that nothing at hand refers to."""

from __future__ import annotations

import gc
from typing import Any


def live_instances(*classes: type) -> list[Any]:
    """Those of subclasses too. It walks the whole heap, so call it once per run."""
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)
    # Every instance refers to its class. gc.get_objects() would also take hold of tuples that
    # other threads are still building, which breaks them.
    return [item for item in gc.get_referrers(*family) if issubclass(type(item), classes)]
