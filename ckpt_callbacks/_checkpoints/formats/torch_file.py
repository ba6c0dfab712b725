"""What ``torch.save`` writes: a pickle whose tensors point into storages kept beside it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.dtypes import DTYPES
from ckpt_callbacks._checkpoints.formats.archive import Archive
from ckpt_callbacks._checkpoints.pickled import Global, mapping
from ckpt_callbacks._checkpoints.ranges import Bytes, Window
from ckpt_callbacks._checkpoints.tensors import (
    WORK_PER_TENSOR,
    SignedView,
    StridedTensor,
    Unreadable,
    whole_numbers,
)
from ckpt_callbacks._checkpoints.unpickle import Unpickler
from ckpt_callbacks._files.faults import FormatError

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

_QUANTIZED_ITEMSIZES = {"QInt32Storage": 4}
_UNREADABLE = {
    "_rebuild_qtensor": "quantized with torch.ao",
    "_rebuild_sparse_tensor": "sparse",
    "_rebuild_nested_tensor": "nested",
    "_rebuild_meta_tensor_no_storage": "on the meta device, so no values were saved",
    "_rebuild_device_tensor_from_numpy": "saved from an XLA device",
    "_rebuild_wrapper_subclass": "a tensor subclass such as DTensor; save plain, full tensors",
    "ShardedTensor": "one rank's part of a ShardedTensor; save a full state dict",
}
WRAPPERS = (
    "_rebuild_parameter",
    "_rebuild_parameter_with_state",
    "_rebuild_device_tensor_from_cpu_tensor",
)


def root_of(archive: Archive) -> str | None:
    """The folder in which torch put everything, or None in any other zip."""
    pickles = [name for name in archive if name == "data.pkl" or name.endswith("/data.pkl")]
    return min(pickles, key=len).removesuffix("data.pkl") if pickles else None


def read_record(archive: Archive, root: str, record: str = "data") -> Any:
    """A pickle in a zip, whose storages are in the folder of the same name."""
    if (order := archive.get(f"{root}byteorder")) and order.read(0, min(order.size, 3)) == b"big":
        raise FormatError("the file was saved on a big-endian machine, which is not supported")

    def stored(key: str, size: int) -> Bytes:
        member = archive.get(f"{root}{record}/{key}")
        if member is None or member.size < size:
            raise FormatError(f"the file is damaged: storage {key!r} is missing or too short")
        return member

    return _TorchUnpickler(archive[f"{root}{record}.pkl"], stored).load()


def read_legacy(file: Bytes) -> Any:
    """The format before torch 1.6: five pickles, then each storage after its length."""
    unpickler = _TorchUnpickler(file, None)
    _magic, _version, _system, content, keys = (unpickler.load() for _ in range(5))
    if len(keys) != len(unpickler.storages) or {*map(_key, keys)} != unpickler.storages.keys():
        raise FormatError("the file is damaged: its list of storages is wrong")
    position = unpickler.position
    for key in keys:
        storage = unpickler.storages[key]
        storage.place(Window(file, position + 8, storage.size))
        position += 8 + storage.size
    return content


def as_shape(size: Any) -> tuple[int, ...]:
    """A pickled ``torch.Size``, tuple or list."""
    return whole_numbers(size if isinstance(size, tuple | list) else size.arguments[0])


class _Storage(Bytes):
    """The pickle gives its size; in a legacy file, where it lies is known only afterwards."""

    def __init__(self, file: Bytes, size: int) -> None:
        self.path, self.size, self.budget = file.path, size, file.budget

    def place(self, source: Bytes) -> None:
        self._source, self.cheap_gap = source, source.cheap_gap

    def read_into(self, offset: int, target: memoryview) -> None:
        self._source.read_into(offset, target)

    def require(self, offset: int, count: int) -> None:
        if offset + count > self.size:
            raise FormatError("the file is damaged: a tensor is larger than its storage")


@dataclass(frozen=True)
class _TypedStorage:
    key: str
    source: Bytes
    dtype: torch.dtype | None


class _TorchUnpickler(Unpickler):
    def __init__(self, source: Bytes, find: Callable[[str, int], Bytes] | None) -> None:
        super().__init__(source)
        self._find = find
        self._starts: set[int] = set()
        self.storages: dict[str, _Storage] = {}

    def persistent(self, identity: Any) -> Any:
        if identity[0] == "module":  # A legacy file keeps the source code of each module class.
            return identity[1]
        _, kind, key, _device, count, *view = identity
        dtype = DTYPES.get(kind.name)
        itemsize = dtype.itemsize if dtype else _QUANTIZED_ITEMSIZES.get(kind.name, 1)
        size = whole_numbers([count])[0] * itemsize
        if _key(key) not in self.storages:
            self.storages[key] = _Storage(self._source, size)
            if self._find:
                self.storages[key].place(self._find(key, size))
        source: Bytes = self.storages[key]
        if view and view[0]:  # Before torch 0.4 a storage could be a part of another.
            offset, count = whole_numbers(view[0][1:])
            source = Window(source, offset * itemsize, count * itemsize)
        return _TypedStorage(key, source, dtype)

    def call(self, maker: Any, arguments: Any) -> Any:
        if not isinstance(maker, Global) or maker.module.partition(".")[0] != "torch":
            return super().call(maker, arguments)
        if maker.name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return self._counted_tensor(arguments, arguments[0].dtype, arguments[6:7])
        if maker.name == "_rebuild_tensor_v3":
            return self._counted_tensor(arguments, DTYPES.get(arguments[6].name), arguments[7:8])
        if maker.name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            self.budget.spend(4)
            return self.call(arguments[0], arguments[2])
        if maker.name in WRAPPERS or (maker.name == "Parameter" and arguments):  # Before torch 1.0
            return arguments[0]
        if maker.name in _UNREADABLE:
            if maker.name == "_rebuild_qtensor":
                self._count(arguments[0].key, 0)
            return Unreadable(_UNREADABLE[maker.name])
        return super().call(maker, arguments)

    def _counted_tensor(self, arguments: Any, dtype: torch.dtype | None, extra: Any) -> Any:
        tensor = _tensor(arguments, dtype, extra)
        has_values = isinstance(tensor, StridedTensor) and tensor.numel > 0
        self._count(arguments[0].key, arguments[1] if has_values else 0)
        self.budget.spend(WORK_PER_TENSOR + 3 * len(arguments[2]))
        return tensor

    def _count(self, storage: str, offset: int) -> None:
        """A tensor that starts where another does is a second name, and earns no budget."""
        if (start := hash((storage, offset))) not in self._starts:
            self._starts.add(start)
            self.budget.add_tensors(1)
            limits.check("the number of tensors", len(self._starts), limits.MAX_TENSORS)


def _tensor(arguments: Any, dtype: torch.dtype | None, extra: Any) -> StridedTensor | Unreadable:
    if dtype is None:
        return Unreadable("its dtype is not supported")
    storage, offset, shape, strides = arguments[:4]
    offset = whole_numbers([offset])[0] * dtype.itemsize
    if not (flags := mapping(extra[0]) if extra else None):
        return StridedTensor(storage.source, offset, shape, dtype, strides)
    view = SignedView(storage.source, offset, shape, dtype, strides)
    view.conjugate = dtype.is_complex and bool(flags.get("conj"))
    view.negate = dtype.is_signed and dtype.itemsize > 1 and bool(flags.get("neg"))
    return view


def _key(key: Any) -> str:
    if not isinstance(key, str):
        raise FormatError("the file is damaged: a storage has no name")
    return key
