"""Which tensors DistributedDataParallel should keep equal on every rank."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel

from ckpt_callbacks._live.inventory import Entry


class Replicas:
    def __init__(self, models: Iterable[nn.Module], data_parallel: bool) -> None:
        """``data_parallel`` says that a framework keeps the DDP wrapper out of sight."""
        self._models = list(models)
        self._data_parallel = data_parallel
        self._wrappers: list[Any] = [
            module
            for model in self._models
            for module in model.modules()
            if isinstance(module, DistributedDataParallel)
        ]

    @property
    def uneven(self) -> bool:
        """Under ``Join`` a rank that has run out of batches never comes to a check."""
        return any(wrapper._join_config.enable for wrapper in self._wrappers)

    @property
    def drift_on_purpose(self) -> bool:
        """Local SGD: a step has just been taken without averaging the gradients."""
        return self.uneven or any(
            not wrapper.require_backward_grad_sync
            or any("localSGD" in repr(hook) for hook, _ in getattr(wrapper, "_comm_hooks", ()))
            for wrapper in self._wrappers
        )

    def among(self, entries: Iterable[Entry]) -> set[Entry]:
        whole_world = [
            wrapper.module
            for wrapper in self._wrappers
            if wrapper.process_group.size() == distributed.get_world_size()
        ]
        kept_equal: set[int] = set()
        for model in self._models if self._data_parallel else whole_world:
            ignored = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
            kept_equal.update(id(p) for name, p in model.named_parameters() if name not in ignored)
        return {
            entry
            for entry in entries
            if id(entry.shard.tensor) in kept_equal
            # max_norm rescales the rows that this rank's batch looked up.
            and getattr(entry.module, "max_norm", None) is None
        }
