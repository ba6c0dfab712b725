"""The default process group, and what DistributedDataParallel keeps equal on every rank."""

import math
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from torch import distributed, nn
from torch.nn.parallel import DistributedDataParallel


def default_store() -> Any:
    return distributed.distributed_c10d._get_default_store()


def group_timeout() -> float:
    """How long the run's own collectives wait for a rank, in seconds."""
    with suppress(AttributeError, IndexError, RuntimeError):  # not every backend shows it
        group: Any = distributed.group.WORLD
        return float(group._get_backend(group._device_types[0]).options._timeout.total_seconds())
    return math.inf


class Replicas:
    """The DDP wrappers among some models."""

    def __init__(self, models: Iterable[nn.Module]) -> None:
        modules = {module for model in models for module in model.modules()}
        self._wrappers: list[Any] = [m for m in modules if isinstance(m, DistributedDataParallel)]
        # Beyond a smaller group, the same name may stand for another tensor.
        self._across_all_ranks = [
            wrapper
            for wrapper in self._wrappers
            if wrapper.process_group.size() == distributed.get_world_size()
        ]

    @property
    def are_whole(self) -> bool:
        """Whether every rank is known to hold the whole model."""
        return bool(self._across_all_ranks)

    @property
    def uneven(self) -> bool:
        """Under ``Join`` a rank that has run out of batches never comes to a check."""
        return any(wrapper._join_config.enable for wrapper in self._wrappers)

    @property
    def drift_on_purpose(self) -> bool:
        return self.uneven or any(map(_steps_locally, self._wrappers))

    def kept_equal(self) -> set[int]:
        """The ids of the parameters that every rank should hold the same."""
        return {
            id(parameter)
            for wrapper in self._across_all_ranks
            for name, parameter in wrapper.module.named_parameters()
            if name not in wrapper.parameters_to_ignore
        }


def _steps_locally(wrapper: Any) -> bool:
    """Local SGD: the last step was taken without averaging the gradients."""
    if any("localSGD" in repr(hook) for hook, _ in wrapper._comm_hooks):
        return True
    if not wrapper.require_backward_grad_sync:  # still inside no_sync()
        return True
    # The last forward pass ran under no_sync(). Lightning's manual optimization leaves the same
    # trace, and then averages by itself.
    return not wrapper.require_forward_param_sync and not hasattr(wrapper.module, "manual_backward")
