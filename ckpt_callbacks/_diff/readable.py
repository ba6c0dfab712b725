"""Any tensor as plain values, or the reason why it has none."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor

_PLAIN = (Tensor, torch.nn.Parameter)
_USUAL = (torch.float32, torch.bfloat16, torch.float16)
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


def is_plain(tensor: Tensor) -> bool:
    """The usual case, which is quick to tell: the tensor can be read as it is."""
    return (
        type(tensor) in _PLAIN
        and tensor.dtype in _USUAL
        and tensor.layout is torch.strided
        and not tensor.is_nested
        and (tensor.is_cpu or tensor.is_cuda)
        and tensor.untyped_storage().nbytes() > 0
    )


def why_unreadable(tensor: Tensor) -> str | None:
    """Why a tensor's values cannot be read, or ``None`` when they can."""
    is_subclass = type(tensor) not in _PLAIN
    if is_subclass and torch.nn.parameter.is_lazy(tensor):
        return "it belongs to a lazy module that has not run yet"
    if tensor.is_meta:
        return "it is on the meta device and holds no values"
    if tensor.is_nested:
        return "it is a nested tensor"
    if tensor.layout is not torch.strided:
        too_large = tensor.numel() > _MOST_DENSIFIED
        return f"it is sparse, with over {_MOST_DENSIFIED:,} values" if too_large else None
    if is_subclass and _wraps_tensors(tensor):
        if hasattr(tensor, "to_local"):
            return why_unreadable(tensor.to_local())
        if type(tensor).dequantize is Tensor.dequantize:
            return f"it is a {type(tensor).__name__}, which has no plain values"
    # Sharding and offloading free the storage under a live tensor; reading it would crash.
    elif (tensor.is_cpu or tensor.is_cuda) and not tensor.untyped_storage().nbytes():
        return "its storage has been freed" if tensor.numel() else None
    return None


def _wraps_tensors(tensor: Tensor) -> bool:
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__


def readable(tensor: Tensor) -> Tensor:
    """A plain strided tensor with these values; for a DTensor, this rank's shard."""
    if is_plain(tensor):
        return tensor
    if reason := why_unreadable(tensor):
        raise ValueError(f"cannot read a tensor: {reason}")
    if type(tensor) not in _PLAIN:
        if _wraps_tensors(tensor):
            return readable(getattr(tensor, "to_local", tensor.dequantize)())
        tensor = tensor.as_subclass(Tensor)
    if tensor.is_quantized:
        return tensor.dequantize()
    if tensor.layout is not torch.strided:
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
