"""Where FSDP keeps the parameters that a model no longer shows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ckpt_callbacks._compat.pytorch.shards import Shard, plain_values


class _Flat(Shard):
    """One original parameter's slice of an FSDP1 flat parameter."""

    __slots__ = ("_flat", "_index")
    is_sharded = True
    reports_arrival = False

    def __init__(self, flat: Any, index: int) -> None:
        super().__init__(flat if flat._params is None else flat._params[index])
        self._flat, self._index = flat, index

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._flat._shapes[self._index])

    def values(self) -> Tensor | None:
        # The parameter itself may be gathered. Before the first forward pass it is the only copy.
        shard = plain_values(getattr(self._flat, "_local_shard", self._flat))
        return None if shard is None else self._slice(shard)

    def gradient(self) -> Tensor | None:
        gradient = super().gradient()
        if gradient is None or self.tensor is not self._flat:
            return gradient
        return self._slice(gradient)

    def _slice(self, flat: Tensor) -> Tensor:
        part = self._flat._shard_param_infos[self._index]
        if not part.in_shard:
            return flat[:0]
        return flat.narrow(0, part.offset_in_shard, part.numel_in_shard)


def flat_shards(models: Iterable[nn.Module]) -> Iterator[tuple[nn.Module, str, Shard]]:
    """The (module, attribute, shard) of each parameter that FSDP1 has flattened.

    A tied parameter comes once for each place where it is used, with the same shard.
    """
    for wrapper in {module for model in models for module in model.modules()}:
        if (flat := getattr(vars(wrapper).get("_handle"), "flat_param", None)) is None:
            continue
        shards = {}
        for index, origin in enumerate(flat._param_infos):
            shard = shards[id(origin.module), origin.param_name] = _Flat(flat, index)
            yield origin.module, origin.param_name, shard
        for tie in flat._shared_param_infos:
            yield tie.module, tie.param_name, shards[id(tie.prim_module), tie.prim_param_name]


def resharded(module: nn.Module) -> dict[int, Tensor]:
    """After an evaluation pass FSDP2 exposes gathered stand-ins. Map their ids to the shards."""
    if not hasattr(type(module), "_get_fsdp_state"):
        return {}
    state = module._get_fsdp_state()  # type: ignore[operator]
    groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
    return {
        id(stand_in): parameter.sharded_param
        for group in groups
        for parameter in (group.fsdp_params if group else ())
        for name in ("_unsharded_param", "_sharded_post_forward_param")
        if (stand_in := getattr(parameter, name, None)) is not None
    }
