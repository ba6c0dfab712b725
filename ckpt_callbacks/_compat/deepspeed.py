"""Where DeepSpeed keeps a parameter's values."""

import torch
from torch import Tensor, distributed

from ckpt_callbacks._compat.torch_shards import Shard, plain_values


class _Zero(Shard):
    """DeepSpeed ZeRO 1 and 2, and its bf16 optimizer: a fragment of the fp32 master weights."""

    is_sharded = True
    reports_arrival = False
    under_engine = True

    @property
    def engine_group(self) -> int | None:
        mapping = self.tensor._hp_mapping
        return None if mapping is None else int(mapping.param_group_index)

    def values(self) -> Tensor | None:
        mapping = self.tensor._hp_mapping
        return torch.empty(0) if mapping is None else plain_values(mapping.get_hp_fragment())


class _Partition(Shard):
    """DeepSpeed ZeRO 3, for a parameter that is frozen or that its optimizer was not given."""

    is_sharded = True

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.tensor.ds_shape)

    def values(self) -> Tensor | None:
        return self._unpadded(self.tensor.ds_tensor, 0)

    def _unpadded(self, flat: Tensor, start: int) -> Tensor | None:
        size = self.tensor.ds_tensor.ds_numel
        if flat.numel() < start + size:  # swapped out to NVMe
            return None
        remaining = self.tensor.ds_numel - size * distributed.get_rank(self.tensor.ds_process_group)
        return plain_values(flat.narrow(0, start, max(0, min(size, remaining))))


class _Zero3(_Partition):
    """DeepSpeed ZeRO 3: a partition of the fp32 master weights."""

    reports_arrival = False
    under_engine = True

    def __init__(self, tensor: Tensor, sub_group: int, start: int) -> None:
        super().__init__(tensor)
        self._sub_group, self._start = sub_group, start

    @property
    def engine_group(self) -> int | None:
        return int(self.tensor._z3_optimizer.sub_group_to_group_id[self._sub_group])

    def values(self) -> Tensor | None:
        masters = self.tensor._z3_optimizer.fp32_partitioned_groups_flat
        return self._unpadded(masters[self._sub_group], self._start)


def engine_shard(tensor: Tensor) -> Shard | None:
    """None for a tensor that DeepSpeed does not manage."""
    attributes = vars(tensor)
    if "ds_tensor" in attributes:
        optimizer = attributes.get("_z3_optimizer")
        position = optimizer and optimizer.grad_position.get(optimizer.get_param_id(tensor))
        return _Zero3(tensor, *position[:2]) if position else _Partition(tensor)
    return _Zero(tensor) if "_hp_mapping" in attributes else None
