"""This rank's part of a parameter, under DTensor and FSDP. Nothing here communicates."""

import math
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, distributed, nn

from ckpt_callbacks._compat.instances import is_a
from ckpt_callbacks._compat.torch_tensors import local_part
from ckpt_callbacks._core.readings import Unread

# A matrix of some of a tensor's values, and the row and column at which it begins. A tensor of more
# dimensions counts as flattened after its first.
Block = tuple[tuple[int, int], Tensor]


class Shard:
    """An ordinary tensor, whole on this rank. Subclasses hold only a part."""

    __slots__ = ("tensor",)

    # Whether a sharding scheme decides which of its values each rank holds.
    is_sharded = False
    # Whether backward hooks on the tensor say something about this tensor alone.
    reports_arrival = True
    # Whether it is a slice of one of FSDP1's flat parameters.
    is_flat = False
    # Whether an engine keeps master weights and gradients out of the optimizer's sight.
    under_engine = False

    def __init__(self, tensor: Tensor) -> None:
        self.tensor: Any = tensor  # the object that optimizers hold

    @property
    def shape(self) -> tuple[int, ...]:
        return () if nn.parameter.is_lazy(self.tensor) else tuple(self.tensor.shape)

    @property
    def compute_device(self) -> torch.device:
        """Where it is used. FSDP may keep it on the CPU in between."""
        device: torch.device = self.tensor.device
        return device

    @property
    def engine_group(self) -> int | None:
        """The parameter group in which an engine updates this rank's part."""
        return None

    @property
    def unread(self) -> Unread:
        if self.values() is not None:
            return Unread.NOT
        if nn.parameter.is_lazy(self.tensor):
            return Unread.ELSEWHERE
        return _obstacle(local_part(self.tensor)) or Unread.ELSEWHERE

    def values(self) -> Tensor | None:
        """None when they cannot be read: lazy, meta, offloaded, quantised or sparse."""
        return None if nn.parameter.is_lazy(self.tensor) else plain_values(self.tensor)

    def gradient(self) -> Tensor | None:
        gradient: Tensor | None = None if self.under_engine else self.tensor.grad
        return gradient

    @property
    def replica(self) -> tuple[int, int]:
        """This rank's number among those that a sharding gives the same part, and their count."""
        return 0, 1

    def part_of(self, like: Tensor) -> Tensor | None:
        """This rank's values of a tensor that is laid out as this one is, such as Adam's state."""
        is_alike = not self.under_engine and like.shape == self.tensor.shape
        return plain_values(local_part(like)) if is_alike else None

    def blocks(self, local: Tensor) -> list[Block]:
        """Where this rank's values, or its gradient, lie in the whole. Empty if that is unknown."""
        return [] if self.is_sharded else [((0, 0), local.flatten(1))]


class _Distributed(Shard):
    """FSDP2 and tensor parallelism."""

    is_sharded = True

    @property
    def compute_device(self) -> torch.device:
        stored, mesh = super().compute_device, self.tensor.device_mesh
        return torch.device(mesh.device_type) if stored.type == "cpu" else stored

    def values(self) -> Tensor | None:
        return plain_values(local_part(self.tensor))

    def gradient(self) -> Tensor | None:
        gradient = super().gradient()
        return None if gradient is None else local_part(gradient)

    @property
    def replica(self) -> tuple[int, int]:
        mesh, number, count = self.tensor.device_mesh, 0, 1
        for dim, place in enumerate(mesh.get_coordinate() or ()):
            if self.tensor.placements[dim].is_replicate():
                number, count = number * mesh.size(dim) + place, count * mesh.size(dim)
        return number, count

    def blocks(self, local: Tensor) -> list[Block]:
        mesh, shape = self.tensor.device_mesh, list(self.tensor.shape)
        offsets = [0] * len(shape)
        cuts = [
            (placement, mesh.size(dim), place)
            for dim, place in enumerate(mesh.get_coordinate() or ())
            if hasattr(placement := self.tensor.placements[dim], "dim")
        ]
        # FSDP over tensor parallelism cuts second, although it comes first in the mesh.
        for placement, size, place in sorted(cuts, key=lambda cut: hasattr(cut[0], "split_factor")):
            chunk = -(-shape[placement.dim] // size)
            offsets[placement.dim] += chunk * place
            shape[placement.dim] = max(0, min(chunk, shape[placement.dim] - chunk * place))
        is_known = local.numel() and list(local.shape) == shape
        return [((offsets[0], offsets[1]), local.flatten(1))] if is_known else []


class Released(Shard):
    """What is left of a shard once the monitor has let go of the model."""

    _NO_VALUES = torch.empty(0, device="meta")

    def __init__(self, shard: Shard) -> None:
        super().__init__(self._NO_VALUES)
        self.is_sharded, self.under_engine = shard.is_sharded, shard.under_engine


def shard_of(tensor: Tensor) -> Shard:
    return _Distributed(tensor) if is_a(tensor, "DTensor") else Shard(tensor)


def plain_values(tensor: Tensor) -> Tensor | None:
    if (obstacle := _obstacle(tensor)) is Unread.SUBCLASS:
        return None if (inner := _wrapped(tensor)) is None else plain_values(inner)
    if obstacle:
        return None
    plain = tensor.detach()
    return plain if type(plain) is Tensor else plain.as_subclass(Tensor)


def _obstacle(tensor: Tensor) -> Unread:
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return Unread.SUBCLASS
    if tensor.is_quantized or tensor.is_nested or tensor.layout != torch.strided:
        return Unread.LAYOUT
    # An offloading hook frees the storage and leaves the shape.
    if tensor.is_meta or (tensor.numel() and not tensor.untyped_storage().nbytes()):
        return Unread.ELSEWHERE
    return Unread.NOT


def _wrapped(tensor: Any) -> Tensor | None:
    """The real weight inside a subclass that only changes how it is used, as float8 training's."""
    names = tensor.__tensor_flatten__()[0] if hasattr(tensor, "__tensor_flatten__") else ()
    inner = (value for name in names if isinstance(value := getattr(tensor, name), Tensor))
    alike = [each for each in inner if (each.shape, each.dtype) == (tensor.shape, tensor.dtype)]
    return alike[0] if len(alike) == 1 else None


class _Flat(Shard):
    """One original parameter's slice of an FSDP1 flat parameter."""

    is_sharded = is_flat = True
    reports_arrival = False

    def __init__(self, flat: Any, index: int, wrapper: Any) -> None:
        super().__init__(flat if flat._params is None else flat._params[index])
        self._flat, self._index, self._replica = flat, index, _replica_under(wrapper)
        self._compute_device: torch.device = wrapper.compute_device

    @property
    def compute_device(self) -> torch.device:
        return self._compute_device

    @property
    def replica(self) -> tuple[int, int]:
        return self._replica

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

    def part_of(self, like: Tensor) -> Tensor | None:
        if (values := plain_values(like)) is None or self.tensor is not self._flat:
            return values
        return self._slice(values) if values.shape == self._flat._sharded_size else None

    def blocks(self, local: Tensor) -> list[Block]:
        part, width = self._flat._shard_param_infos[self._index], math.prod(self.shape[1:])
        if not part.in_shard or local.numel() != part.numel_in_shard:
            return []
        start, found = part.intra_param_start_idx, []
        head = min(-start % width, local.numel())
        whole = (local.numel() - head) // width * width
        for piece in local.reshape(-1).split([head, whole, local.numel() - head - whole]):
            if piece.numel():
                found.append((divmod(start, width), piece.view(-1, min(width, piece.numel()))))
            start += piece.numel()
        return found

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
            shard = shards[id(origin.module), origin.param_name] = _Flat(flat, index, wrapper)
            yield origin.module, origin.param_name, shard
        for tie in flat._shared_param_infos:
            yield tie.module, tie.param_name, shards[id(tie.prim_module), tie.prim_param_name]


def _replica_under(wrapper: Any) -> tuple[int, int]:
    group = vars(wrapper).get("_inter_node_pg")
    if wrapper.sharding_strategy.name == "NO_SHARD":
        group = group or wrapper.process_group
    return (0, 1) if group is None else (distributed.get_rank(group), group.size())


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
