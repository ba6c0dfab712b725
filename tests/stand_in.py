"""A stand-in for a CUDA device: CPU tensors that say they are on it, and a count of what they cost.

As a real one does, it refuses to mix devices and to hand its memory to NumPy. It knows nothing of
streams or of time.
"""

import math
import weakref
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

CUDA = torch.device("cuda", 0)
_META = {"device": torch.device("meta")}
_HOLLOW_VALUES = 1 << 20
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_COPIES = ("copy_", "_foreach_copy_")
_PICKS = ("index", "index_select")  # they read only what they return
# What one CUDA launch takes: of a foreach operation, and of cat.
_FOREACH_VALUES, _FOREACH_TENSORS, _CAT_TENSORS = 320 * 65536, 110, 64


@dataclass
class Costs:
    launches: int = 0
    traffic: int = 0  # bytes read and written on the device
    waits: int = 0
    to_device: int = 0  # bytes, as are the rest
    to_host: int = 0
    pinned: int = 0
    peak: int = 0  # allocated beyond what was there when counting began


class StandIn(ExitStack):
    """When ``hollow``, large tensors hold no values and what is computed from them is random.

    That lets a model of any size be counted. Allocations past ``capacity`` bytes fail.
    """

    def __init__(self, hollow=False):
        super().__init__()
        self.hollow, self.capacity = hollow, math.inf
        self.costs, self.allocated, self._baseline = Costs(), 0, 0
        self.placing = False  # whether what is being made belongs on the device
        self.random = torch.Generator().manual_seed(0)

    def __enter__(self):
        self.enter_context(_Kernels(self))
        self.enter_context(_Placement(self))
        return self

    def count(self, call):
        self.costs, self._baseline = Costs(), self.allocated
        call()
        costs, self.costs = self.costs, Costs()
        return costs

    def waits(self, call):
        return self.count(call).waits

    @contextmanager
    def with_only(self, free):
        self.capacity = self.allocated + free
        try:
            yield
        finally:
            self.capacity = math.inf

    def place(self, tensor):
        if not _is_placed(tensor) and (storage := _storage(tensor)) is not None:
            if self.allocated + storage.nbytes() > self.capacity:
                raise torch.OutOfMemoryError("the stand-in device is full")
            storage.is_placed = True
            self._add(storage.nbytes())
            weakref.finalize(storage, self._add, -storage.nbytes())

    def _add(self, size):
        self.allocated += size
        self.costs.peak = max(self.costs.peak, self.allocated - self._baseline)


def _storage(tensor):
    with torch._C.DisableTorchFunction():
        if tensor.layout == torch.strided and not torch.nn.parameter.is_lazy(tensor):
            return tensor.untyped_storage()
    return None


def _is_placed(tensor):
    return hasattr(_storage(tensor), "is_placed")


def _tensors(*trees):
    return [leaf for leaf in tree_leaves(trees) if isinstance(leaf, Tensor)]


class _Placement(TorchFunctionMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, name = dict(kwargs or {}), func.__name__
        placed = any(map(_is_placed, _tensors(args, kwargs)))
        if name == "__get__" and placed:
            answers = {"device": CUDA, "is_cuda": True, "is_cpu": False, "is_meta": False}
            if func.__self__ in (getattr(Tensor, key) for key in answers):
                return answers[func.__self__.__name__]
        if name == "data_ptr" and placed and args[0].is_meta:
            return 16 * id(_storage(args[0])) + args[0].storage_offset() * args[0].itemsize
        if name in ("numpy", "__array__") and placed:
            raise TypeError("can't convert a cuda:0 tensor to numpy")
        if name == "tolist" and placed:
            return self._moved(args[0], False, None, False).tolist()
        if name in ("cpu", "cuda"):
            return self._moved(args[0], name == "cuda", None, False)
        if name == "to" and not _tensors(args[1:]):
            copy = kwargs.pop("copy", False)
            target, dtype, non_blocking, _ = torch._C._nn._parse_to(*args[1:], **kwargs)
            if target is not None:
                moved = self._moved(args[0], target.type == "cuda", dtype, non_blocking)
                return moved.clone() if copy else moved
            kwargs["copy"] = copy
        if kwargs.get("device") is not None:
            placed = torch.device(kwargs["device"]).type == "cuda"
            kwargs["device"] = "cpu" if placed else kwargs["device"]
        is_pinned = kwargs.pop("pin_memory", False)
        result = self._making(placed, func, *args, **kwargs)
        if is_pinned:
            _storage(result).is_locked = True
            self.device.costs.pinned += result.nbytes
        return result

    def _making(self, placed, func, *args, **kwargs):
        outer, self.device.placing = self.device.placing, placed
        try:
            return func(*args, **kwargs)
        finally:
            self.device.placing = outer

    def _moved(self, tensor, to_device, dtype, non_blocking):
        if _is_placed(tensor) == to_device:
            return tensor.to(dtype or tensor.dtype)
        outline = self._making(False, torch.empty_strided, tensor.shape, tensor.stride(), **_META)
        layout = torch.empty_like(outline).stride()
        copy = self._making(
            to_device, torch.empty_strided, tensor.shape, layout, dtype=dtype or tensor.dtype
        )
        return copy.copy_(tensor, non_blocking=non_blocking)


class _Kernels(TorchDispatchMode):
    def __init__(self, device):
        super().__init__()
        self.device = device

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        device, kwargs, name = self.device, kwargs or {}, func.overloadpacket.__name__
        given = _tensors(args, kwargs)
        is_made = not given or name == "lift_fresh"
        if not (device.placing if is_made else any(map(_is_placed, given))):
            return func(*args, **kwargs)
        if name in _COPIES and len(set(map(_is_placed, given))) > 1:
            self._count_transfers(*args, **kwargs)
            return self._run(func, args, kwargs, given)
        on_host = [each for each in given if each.dim() and not _is_placed(each)]
        if on_host and not is_made and all(_storage(each) is not None for each in given):
            if not name.startswith("index") or any(t.is_floating_point() for t in on_host):
                raise RuntimeError(f"{name} expected all tensors to be on the same device")
            device.costs.waits += 1  # the indices are sent, and the host waits for that
        result = self._run(func, args, kwargs, given)
        made = _tensors(result)
        aliases = {id(_storage(each)) for each in given if _is_placed(each)}
        is_new = any(id(_storage(each)) not in aliases for each in made)
        for tensor in made:
            device.place(tensor)
        picks_by_number = name == "index" and all(t.dtype != torch.bool for t in given[1:])
        device.costs.waits += bool(_NEEDS_VALUES & set(func.tags)) and not picks_by_number
        if (is_new or func._schema.is_mutable) and "empty" not in name:
            read = made if name in _PICKS else _tensors(args[1:] if name in _COPIES else args)
            written = _tensors(args[0]) if func._schema.is_mutable and not made else made
            device.costs.traffic += sum(t.numel() * t.itemsize for t in (*read, *written))
            device.costs.launches += _launches(name, args)
        return result

    def _count_transfers(self, targets, sources, non_blocking=False):
        costs = self.device.costs
        for target, source in zip(_tensors(targets), _tensors(sources), strict=True):
            if _is_placed(target):
                costs.to_device += target.nbytes
                costs.waits += not non_blocking
            else:
                costs.to_host += source.nbytes
                costs.waits += not (non_blocking and hasattr(_storage(target), "is_locked"))

    def _run(self, func, args, kwargs, given):
        if not self.device.hollow or func.is_view:
            return func(*args, **kwargs)
        if not given and "device" in kwargs:
            result = func(*args, **kwargs | _META)
            return result if result.numel() >= _HOLLOW_VALUES else func(*args, **kwargs)
        if "new_empty" not in str(func) and not any(each.is_meta for each in given):
            return func(*args, **kwargs)
        if func._schema.is_mutable:
            target = kwargs.get("out", args[0])
            for tensor in _tensors(target):
                self._fill(tensor)
            return target if func._schema.returns else None
        args, kwargs = tree_map_only(Tensor, lambda each: each.to("meta"), (args, kwargs))
        return tree_map_only(Tensor, self._solid_if_small, func(*args, **kwargs))

    def _solid_if_small(self, tensor):
        is_small = tensor.numel() < _HOLLOW_VALUES
        return self._fill(torch.empty_like(tensor, device="cpu")) if is_small else tensor

    def _fill(self, tensor):
        if not tensor.is_meta:
            values = 1 + 0.01 * torch.rand(tensor.shape, generator=self.device.random)
            tensor.copy_(values if tensor.is_floating_point() else 2**30 * values)
        return tensor


def _launches(name, args):
    if name.startswith("_foreach"):
        values = sum(map(Tensor.numel, args[0]))
        passes = max(values / _FOREACH_VALUES, len(args[0]) / _FOREACH_TENSORS)
        return math.ceil(passes) + (name == "_foreach_norm")
    joins = name in ("cat", "stack", "flatten_dense_tensors")
    return math.ceil(len(args[0]) / _CAT_TENSORS) if joins else 1
