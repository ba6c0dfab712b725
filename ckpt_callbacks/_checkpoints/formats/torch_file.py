"""What ``torch.save`` writes: a pickle whose tensors point into storages kept beside it."""

import io
from dataclasses import dataclass
from typing import Any

import torch

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.dtypes import DTYPES
from ckpt_callbacks._checkpoints.files import Bytes, Window
from ckpt_callbacks._checkpoints.formats.archive import zip_members
from ckpt_callbacks._checkpoints.tensors import SignedView, StridedTensor, Unreadable, whole_numbers
from ckpt_callbacks._checkpoints.unpickle import Global, Instance, Unpickler, mapping
from ckpt_callbacks._files.faults import FormatError, NotWeightsError, fault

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


def read_zip(file: Bytes) -> Any:
    members = zip_members(file)
    pickles = [name for name in members if name.rpartition("/")[2] == "data.pkl"]
    if not pickles:
        raise fault(file.path, "a zip file, but not one that torch.save wrote", NotWeightsError)
    root = min(pickles, key=len).removesuffix("data.pkl")
    if f"{root}constants.pkl" in members:
        cause = "a TorchScript archive, not a checkpoint; save the module's state_dict() instead"
        raise fault(file.path, cause, NotWeightsError)
    if (order := members.get(f"{root}byteorder")) and order.read(0, min(order.size, 3)) == b"big":
        raise FormatError("the file was saved on a big-endian machine, which is not supported")
    unpickler = _TorchUnpickler(members[f"{root}data.pkl"].stream(), file)
    content = unpickler.load()
    for key, storage in unpickler.storages.items():
        member = members.get(f"{root}data/{key}")
        if member is None or member.size < storage.size:
            raise FormatError(f"the file is damaged: storage {key!r} is missing or too short")
        storage.place(member)
    return content


def read_legacy(file: Bytes) -> Any:
    """The format before torch 1.6: five pickles, then each storage after its length."""
    stream = file.stream()
    unpickler = _TorchUnpickler(stream, file)
    _magic, _version, _system, content, keys = (unpickler.load() for _ in range(5))
    if len(keys) != len(unpickler.storages) or {*map(_key, keys)} != unpickler.storages.keys():
        raise FormatError("the file is damaged: its list of storages is wrong")
    position = stream.tell()
    for key in keys:
        storage = unpickler.storages[key]
        storage.place(Window(file, position + 8, storage.size))
        position += 8 + storage.size
    return content


def as_shape(size: Any) -> tuple[int, ...]:
    """A pickled ``torch.Size``, tuple or list."""
    return whole_numbers(size if isinstance(size, tuple | list) else size.arguments[0])


class _Storage(Bytes):
    """The pickle gives its size; where it lies is known only afterwards."""

    def __init__(self, path: str, size: int) -> None:
        self.path, self.size = path, size

    def place(self, source: Bytes) -> None:
        self._source, self.cheap_gap = source, source.cheap_gap

    def read_into(self, offset: int, target: memoryview) -> None:
        self._source.read_into(offset, target)

    def require(self, offset: int, count: int) -> None:
        if offset + count > self.size:
            raise FormatError("the file is damaged: a tensor is larger than its storage")


@dataclass(frozen=True)
class _TypedStorage:
    source: Bytes
    dtype: torch.dtype | None


class _TorchUnpickler(Unpickler):
    def __init__(self, stream: io.BufferedReader, file: Bytes) -> None:
        super().__init__(stream)
        self._path, self._tensors = file.path, 0
        self.storages: dict[str, _Storage] = {}

    def persistent(self, identity: Any) -> Any:
        if identity[0] == "module":  # A legacy file keeps the source code of each module class.
            return identity[1]
        _, kind, key, _device, count, *view = identity
        dtype = DTYPES.get(kind.name)
        itemsize = dtype.itemsize if dtype else _QUANTIZED_ITEMSIZES.get(kind.name, 1)
        size = whole_numbers([count])[0] * itemsize
        source: Bytes = self.storages.setdefault(_key(key), _Storage(self._path, size))
        if view and view[0]:  # Before torch 0.4 a storage could be a part of another.
            offset, count = whole_numbers(view[0][1:])
            source = Window(source, offset * itemsize, count * itemsize)
        return _TypedStorage(source, dtype)

    def call(self, maker: Any, arguments: Any) -> Any:
        if not isinstance(maker, Global) or maker.module.partition(".")[0] != "torch":
            return Instance(maker, arguments)
        self._tensors += maker.name.startswith("_rebuild_tensor")
        limits.check("the number of tensors", self._tensors, limits.MAX_TENSORS)
        if maker.name in ("_rebuild_tensor", "_rebuild_tensor_v2"):
            return _tensor(arguments, arguments[0].dtype, arguments[6:7])
        if maker.name == "_rebuild_tensor_v3":
            return _tensor(arguments, DTYPES.get(arguments[6].name), arguments[7:8])
        if maker.name in ("_rebuild_from_type", "_rebuild_from_type_v2"):
            return self.call(arguments[0], arguments[2])
        if maker.name in WRAPPERS:
            return arguments[0]
        if maker.name in _UNREADABLE:
            return Unreadable(_UNREADABLE[maker.name])
        return Instance(maker, arguments)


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
