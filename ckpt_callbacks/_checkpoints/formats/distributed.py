"""``torch.distributed.checkpoint``: a pickled index of the chunks in the ranks' files."""

import math
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.dtypes import DTYPES
from ckpt_callbacks._checkpoints.files import OpenFiles
from ckpt_callbacks._checkpoints.formats.chunks import Chunk, ChunkedTensor
from ckpt_callbacks._checkpoints.formats.detect import read_file
from ckpt_callbacks._checkpoints.formats.shards import open_listed
from ckpt_callbacks._checkpoints.formats.torch_file import as_shape
from ckpt_callbacks._checkpoints.pickled import Instance, attributes, mapping
from ckpt_callbacks._checkpoints.ranges import Bytes, Window
from ckpt_callbacks._checkpoints.steps import STEP_KEYS
from ckpt_callbacks._checkpoints.tensors import Shape, StoredTensor, Unreadable, whole_numbers
from ckpt_callbacks._checkpoints.unpickle import Unpickler
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files import paths
from ckpt_callbacks._files.faults import FormatError, blaming, fault

METADATA = ".metadata"
_RANK_FILE = re.compile(r"__(?P<rank>\d{1,9})(\.metadata|_\d+\.distcp)")
# The objects that stand for something stored, of which a chunk has up to three.
_RECORDS = ("TensorStorageMetadata", "ChunkStorageMetadata", "_StorageInfo")
_LEAST_RECORD_BYTES = 32
_WORK_PER_CHUNK = 30


def is_metadata(name: str) -> bool:
    return name == METADATA or (name.endswith(METADATA) and bool(_RANK_FILE.fullmatch(name)))


def read_distributed(path: str, files: OpenFiles) -> dict[Any, Any]:
    """What was saved, nested as it was, given the path of any of its files."""
    folder, entries = paths.parent(path), {}
    with suppress(CheckpointError, OSError):  # Not every server lists its folders.
        entries = paths.listing(folder)
    save = _Save(files, sum(e.size for name, e in entries.items() if not is_metadata(name)))
    is_whole = METADATA in entries or paths.segments(path)[-1] == METADATA
    for name in [METADATA] if is_whole else _rank_indexes(folder, list(entries)):
        with blaming(index := paths.join(folder, name)):
            save.add(index)
    with blaming(index):
        return save.content(folder)


def _rank_indexes(folder: str, names: list[str]) -> Iterator[str]:
    """Under ``use_collectives=False``, each rank writes an index of its own."""
    ranks = [int(match["rank"]) for match in map(_RANK_FILE.fullmatch, names) if match]
    present = set(filter(is_metadata, names))
    for rank in range(max(ranks, default=0) + 1):
        if (name := f"__{rank}{METADATA}") not in present:
            cause = "is missing: the checkpoint is incomplete or still being written"
            raise fault(folder, f"{name if present else METADATA} {cause}")
        yield name


class _Save:
    """The indexes, united. Of a chunk that several ranks saved, the first copy is taken."""

    def __init__(self, files: OpenFiles, stored_bytes: int) -> None:
        self._files, self._budget = files, files.budget
        self._records_left = stored_bytes // _LEAST_RECORD_BYTES
        self._entries: dict[Any, list[Mapping[str, Any]]] = {}
        self._routes: dict[Any, Any] = {}
        self._places: dict[tuple[str, Shape | None], tuple[Bytes, int, int]] = {}
        self._packs: dict[tuple[Bytes, int], dict[str, Any]] = {}

    def add(self, index: str) -> None:
        unpickler = _IndexUnpickler(self._files.open(index), self._records_left)
        metadata = attributes(unpickler.load())
        self._records_left = unpickler.records_left
        if "state_dict_metadata" not in metadata:
            raise FormatError("not the metadata of a torch.distributed.checkpoint")
        self._routes |= mapping(metadata.get("planner_data"))
        self._budget.spend(_WORK_PER_CHUNK * len(mapping(metadata["state_dict_metadata"])))
        for name, entry in mapping(metadata["state_dict_metadata"]).items():
            self._entries.setdefault(name, []).append(attributes(entry))
        opened: dict[str, Bytes] = {}
        for key, info in mapping(metadata["storage_data"]).items():
            self._budget.spend(_WORK_PER_CHUNK)
            chunk, place = attributes(key), attributes(info)
            name, file = chunk["fqn"], place["relative_path"]
            if not isinstance(name, str) or not isinstance(file, str):
                raise FormatError("the file is damaged: a chunk has no name")
            if place.get("transform_descriptors"):
                raise FormatError("the chunks are compressed or encrypted, which is not supported")
            if file not in opened:
                opened[file] = open_listed(index, file, self._files)
            corner = None if chunk.get("offset") is None else as_shape(chunk["offset"])
            offset, length = whole_numbers((place["offset"], place["length"]))
            opened[file].require(offset, length)
            self._places.setdefault((name, corner), (opened[file], offset, length))

    def content(self, folder: str) -> dict[Any, Any]:
        content: dict[Any, Any] = {}
        for name, entries in self._entries.items():
            route = self._routes.get(name, (name,))
            limits.check("the depth of nesting", len(route), limits.MAX_NESTING)
            self._budget.spend(8 * len(route))
            *parents, last = (part if isinstance(part, str) else f"{part:d}" for part in route)
            holder = content
            for parent in parents:
                holder = holder.setdefault(parent, {})
            if "chunks" in entries[0]:
                holder[last] = self._tensor(folder, name, entries)
            else:
                is_step = last in STEP_KEYS and len(parents) < 2
                holder[last] = read_file(Window(*self._places[name, None])) if is_step else None
        return content

    def _tensor(
        self, folder: str, name: str, entries: list[Mapping[str, Any]]
    ) -> StoredTensor | Unreadable:
        properties = entries[0]["properties"]
        kind = attributes(properties).get("dtype") or properties.state[0]
        if (dtype := DTYPES.get(kind.name)) is None:
            return Unreadable(f"dtype {kind.name} is not supported")
        size = as_shape(entries[0]["size"])
        chunks: dict[Shape, Chunk] = {}
        for entry in entries:
            if as_shape(entry["size"]) != size:
                return Unreadable("the ranks saved it with different shapes")
            self._budget.spend(_WORK_PER_CHUNK * (1 + len(entry["chunks"])))
            for chunk in map(attributes, entry["chunks"]):
                corner, shape = as_shape(chunk["offsets"]), as_shape(chunk["sizes"])
                if all(shape) and corner not in chunks:
                    source = self._source(name, corner, math.prod(shape) * dtype.itemsize)
                    chunks[corner] = Chunk(corner, shape, dtype, source)
        return ChunkedTensor(folder, size, dtype, list(chunks.values()))

    def _source(self, name: str, corner: Shape, value_bytes: int) -> Any:
        file, offset, length = self._places[name, corner]
        if length != value_bytes:
            return Window(file, offset, length)
        # No room for a header: all the file's chunks are in one safetensors, which starts here.
        if (file, offset) not in self._packs:
            self._packs[file, offset] = read_file(Window(file, offset, file.size - offset))
        if name not in self._packs[file, offset]:
            raise fault(file.path, f"a chunk of {name!r} is missing")
        return self._packs[file, offset].pop(name)


class _IndexUnpickler(Unpickler):
    """Its records earn budget, for as many as the files beside it have room for."""

    def __init__(self, file: Bytes, records_left: int) -> None:
        super().__init__(file)
        self.records_left = records_left
        self._last_state: Any = None

    def build(self, state: Any, target: Any) -> None:
        super().build(state, target)
        is_record = isinstance(target, Instance) and getattr(target.maker, "name", "") in _RECORDS
        if is_record and self.records_left and state is not self._last_state and mapping(state):
            self.records_left, self._last_state = self.records_left - 1, state
            self.budget.add_tensors(1)
