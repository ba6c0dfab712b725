"""Any tensor as runs of plain values, so that scratch memory does not grow with its size."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from itertools import chain
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

_Key = TypeVar("_Key")

_MOST_DENSIFIED = 1 << 28
# These pack several values in a byte, or have no arithmetic, so their bits are compared.
_OPAQUE = {
    getattr(torch, name): torch.int16 if name == "bits16" else torch.uint8
    for name in (
        *("float4_e2m1fn_x2", "bits1x8", "bits2x4", "bits4x2", "bits8", "bits16"),
        *(f"{sign}int{width}" for sign in ("", "u") for width in range(1, 8)),
    )
    if hasattr(torch, name)
}


class Piece(NamedTuple):
    """Values ``start`` to ``stop``, in row-major order, of the tensor at position ``owner``."""

    owner: int
    start: int
    stop: int


def why_unreadable(tensor: Tensor) -> str | None:
    """Why a tensor's values cannot be read, or ``None`` when they can."""
    if type(tensor) is not Tensor and torch.nn.parameter.is_lazy(tensor):
        return "it belongs to a lazy module that has not run yet"
    if tensor.is_meta:
        return "it is on the meta device and holds no values"
    if tensor.is_nested:
        return "it is a nested tensor"
    if tensor.layout != torch.strided:
        too_large = tensor.numel() > _MOST_DENSIFIED
        return f"it is sparse, with over {_MOST_DENSIFIED:,} values" if too_large else None
    if _wraps_tensors(tensor):
        if hasattr(tensor, "to_local"):
            return why_unreadable(tensor.to_local())
        if type(tensor).dequantize is Tensor.dequantize:
            return f"it is a {type(tensor).__name__}, which has no plain values"
    elif tensor.is_cpu or tensor.is_cuda:
        storage = tensor.untyped_storage()
        # Sharding and offloading free the storage under a live tensor; reading it would crash.
        if tensor.numel() and not storage.nbytes():
            return "its storage has been freed"
    return None


def _wraps_tensors(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def readable(tensor: Tensor) -> Tensor:
    """A plain strided tensor with these values; for a DTensor, this rank's shard."""
    if reason := why_unreadable(tensor):
        raise ValueError(f"cannot read a tensor: {reason}")
    if type(tensor) is not Tensor and type(tensor) is not torch.nn.Parameter:
        if _wraps_tensors(tensor):
            return readable(getattr(tensor, "to_local", tensor.dequantize)())
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout != torch.strided:
        return tensor.to_dense()
    return tensor.view(_OPAQUE[tensor.dtype]) if tensor.dtype in _OPAQUE else tensor


@contextmanager
def undisturbed() -> Iterator[None]:
    """Keep the caller's autograd and autocast out of the arithmetic."""
    with ExitStack() as stack:
        # Unlike no_grad, this may also write to tensors that were made in inference mode.
        stack.enter_context(torch.inference_mode())
        for device_type in ("cpu", "cuda", "mps", "xpu"):
            if torch.is_autocast_enabled(device_type):
                stack.enter_context(torch.autocast(device_type, enabled=False))
        yield


def whole_pieces(tensors: Sequence[Tensor]) -> list[Piece]:
    """A piece for each tensor that has values."""
    sizes = map(Tensor.numel, tensors)
    return [Piece(owner, 0, size) for owner, size in enumerate(sizes) if size]


def grouped(pieces: Sequence[Piece], key: Callable[[int], _Key]) -> dict[_Key, list[Piece]]:
    """The pieces, grouped by a function of their owner."""
    groups: dict[_Key, list[Piece]] = {}
    for piece in pieces:
        groups.setdefault(key(piece.owner), []).append(piece)
    return groups


def segments_of(pieces: Sequence[Piece], size: int) -> NDArray[np.int64]:
    """The pieces cut into runs of at most ``size`` values, as rows of owner, start and stop."""
    table = np.fromiter(chain.from_iterable(pieces), np.int64).reshape(-1, 3)
    counts = -((table[:, 1] - table[:, 2]) // size)
    table = table.repeat(counts, axis=0)
    table[:, 1] += size * (np.arange(len(table)) - (counts.cumsum() - counts).repeat(counts))
    table[:, 2] = np.minimum(table[:, 2], table[:, 1] + size)
    return table


def batches(
    pieces: Sequence[Piece], size: int, likeness: Callable[[int], Hashable]
) -> list[list[Piece]]:
    """Batches of at most ``size`` values, each of equally long pieces whose owners are alike."""
    groups: dict[tuple[int, Hashable], list[Piece]] = {}
    for piece in map(Piece._make, segments_of(pieces, size).tolist()):
        groups.setdefault((piece.stop - piece.start, likeness(piece.owner)), []).append(piece)
    return [
        group[first : first + size // length]
        for (length, _), group in groups.items()
        for first in range(0, len(group), size // length)
    ]


def flat_range(tensor: Tensor, start: int, stop: int) -> Tensor:
    """A 1-D view of these values where the strides allow one, else a copy of them alone."""
    if stop - start == tensor.numel():
        return tensor if tensor.dim() == 1 else tensor.reshape(-1)
    if tensor.dim() == 1:
        return tensor[start:stop]
    if tensor.is_contiguous():
        return tensor.view(-1)[start:stop]
    inner = tensor.numel() // len(tensor)
    parts = []
    while start < stop:
        row, offset = divmod(start, inner)
        if offset or stop - start < inner:
            parts.append(flat_range(tensor[row], offset, min(inner, offset + stop - start)))
        else:
            parts.append(tensor[row : stop // inner].reshape(-1))
        start += parts[-1].numel()
    return torch.cat(parts) if len(parts) > 1 else parts[0]


def gather(tensors: Sequence[Tensor], batch: list[Piece], device: torch.device) -> Tensor:
    """A batch's values on ``device``, a row for each piece. The result may alias its source."""
    rows = [flat_range(tensors[owner], start, stop) for owner, start, stop in batch]
    if rows[0].is_cpu and device.type != "cpu":
        # Row by row: stacking on the host first would lose the pinned memory.
        rows = [row.to(device, non_blocking=True) for row in rows]
    stacked = torch.stack(rows) if len(rows) > 1 else rows[0].unsqueeze(0)
    return stacked.to(device).resolve_conj().resolve_neg()
