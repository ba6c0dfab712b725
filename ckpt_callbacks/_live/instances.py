"""Find objects that the monitor was not given and that nothing at hand refers to."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel


def live_instances(*classes: type) -> list[Any]:
    """Those of subclasses too. It walks the whole heap, so call it once per run."""
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)
    # Every instance refers to its class. gc.get_objects() would also take hold of tuples that
    # other threads are still building, which breaks them.
    return [item for item in gc.get_referrers(*family) if issubclass(type(item), classes)]


def wrappers_around(models: Iterable[nn.Module]) -> list[nn.Module]:
    """A model does not know its DDP or FSDP wrapper, and frameworks often hand out the bare one."""
    if not (distributed.is_available() and distributed.is_initialized()):
        return []
    modules = {module for model in models for module in model.modules()}
    if any(isinstance(module, DistributedDataParallel) for module in modules):
        return []
    fsdp = sys.modules.get("torch.distributed.fsdp")
    found = live_instances(
        DistributedDataParallel, *[fsdp.FullyShardedDataParallel] if fsdp else []
    )
    return [
        wrapper
        for wrapper in found
        if {"reducer", "_handle"} & vars(wrapper).keys()  # it was built to the end
        and wrapper not in modules
        and not modules.isdisjoint(wrapper.children())
    ]
