"""Modules as they are inside DDP, FSDP, ``torch.compile`` and other wrappers."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Iterator

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ckpt_callbacks._compat.instances import live_instances
from ckpt_callbacks._core.model.names import WRAPPED_ATTRIBUTES


def _wrapped_attribute(cls: type) -> str | None:
    return next(
        (WRAPPED_ATTRIBUTES[b.__name__] for b in cls.__mro__ if b.__name__ in WRAPPED_ATTRIBUTES),
        None,
    )


def _unwrap(module: nn.Module) -> tuple[nn.Module, list[str]]:
    """The module inside any wrappers, and the segments that they add."""
    segments = []
    while (attribute := _wrapped_attribute(type(module))) and hasattr(module, attribute):
        module = getattr(module, attribute)
        segments.append(attribute)
    return module, segments


def unwrapped(module: nn.Module) -> nn.Module:
    return _unwrap(module)[0]


def named_modules(model: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Each module once, named as it would be without DDP, ``torch.compile`` and the like."""
    seen: set[int] = set()
    pending = [("", model)]
    while pending:
        name, module = pending.pop()
        module, _ = _unwrap(module)
        if id(module) in seen:
            continue
        seen.add(id(module))
        yield name, module
        prefix = f"{name}." if name else ""
        pending += [(prefix + key, child) for key, child in module.named_children()][::-1]


def locate(model: nn.Module, key: str) -> tuple[str, nn.Module]:
    """A state dict key's name without wrappers, and the module that owns its tensor."""
    rest = key.split(".")
    kept: list[str] = []
    while True:
        model, added = _unwrap(model)
        for segment in added:
            # Some wrappers leave their segment out of the state dict.
            if len(rest) > 1 and rest[0] == segment:
                del rest[0]
        child = model._modules.get(rest[0]) if len(rest) > 1 else None
        if child is None:
            return ".".join(kept + rest), model
        kept.append(rest.pop(0))
        model = child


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
