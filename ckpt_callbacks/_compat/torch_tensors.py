"""Tensors, and the settings of their arithmetic."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, TypeGuard

import torch
from torch import Tensor, nn

_PRECISION_SETTINGS = (  # each inherits from those before it
    ("generic", "all"),
    ("cuda", "all"),
    ("mkldnn", "all"),
    ("cuda", "matmul"),
    ("mkldnn", "matmul"),
)


def version(tensor: Tensor) -> int:
    """Rises when the tensor is written to in place, except through ``.data``."""
    return 0 if tensor.is_inference() else tensor._version


def is_plain(value: object) -> TypeGuard[Tensor]:
    """An ordinary dense tensor, outside vmap and the like."""
    if not isinstance(value, Tensor) or type(value) not in (Tensor, nn.Parameter):
        return False
    is_dense = value.layout == torch.strided and not (value.is_nested or value.is_meta)
    return is_dense and not torch._C._functorch.is_functorch_wrapped_tensor(value)


def is_transforming() -> bool:
    """Inside ``torch.jit.trace``, ``torch.func.grad``, ``vmap`` and the like."""
    return torch._C._is_tracing() or torch._C._functorch.peek_interpreter_stack() is not None


def is_constant(value: object) -> bool:
    """A plain float tensor that no gradient flows through."""
    return is_plain(value) and value.is_floating_point() and not value.requires_grad


def local_part(tensor: Tensor) -> Tensor:
    """A DTensor's shard, without the autograd node that ``to_local()`` would add."""
    return getattr(tensor, "_local_tensor", tensor)


def stored_values(sparse: Tensor) -> Tensor:
    """``values()`` refuses a COO tensor that has not been coalesced."""
    return sparse._values() if sparse.is_sparse else sparse.values()


def infinity_norms(tensors: list[Tensor]) -> list[Tensor]:
    return list(torch._foreach_norm(tensors, math.inf))


def two_norms(tensors: list[Tensor]) -> list[Tensor]:
    """In float32 at least. An accelerator takes all of one dtype in a few kernels."""
    places: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        places.setdefault((tensor.device, tensor.dtype), []).append(index)
    found: dict[int, Tensor] = {}
    for (_, dtype), own in places.items():
        wide = torch.promote_types(dtype, torch.float32)
        norms = torch._foreach_norm([tensors[index] for index in own], 2, dtype=wide)
        found.update(zip(own, norms, strict=True))
    return [found[index] for index in range(len(tensors))]


def is_out_of_memory(error: RuntimeError) -> bool:
    """On an accelerator. MPS has no exception class for it."""
    return isinstance(error, torch.OutOfMemoryError) or "out of memory" in str(error)


def copy_all(targets: list[Tensor], sources: list[Tensor]) -> None:
    torch._foreach_copy_(targets, sources)


def flattened(tensors: list[Tensor]) -> Tensor:
    """All their values in one row, without a Python call for each."""
    values: Tensor = torch._utils._flatten_dense_tensors(tensors)
    return values


def parameter_behind(value: Tensor) -> Tensor | None:
    """The value if it is a parameter, or the parameter that ``.to()`` turned into it."""
    if isinstance(value, nn.Parameter):
        return None if is_flattened(value) else value
    node: Any = value.grad_fn if not value._is_view() else None
    source = None
    while node is not None and node.name().startswith("ToCopy"):
        node = node.next_functions[0][0]
        source = getattr(node, "variable", None)
    return source if isinstance(source, nn.Parameter) else None


def is_flattened(parameter: Tensor) -> bool:
    """Whether it is FSDP's flat parameter, or a view of one."""
    return hasattr(parameter, "_fsdp_flattened")


@contextmanager
def full_fp32_precision() -> Iterator[None]:
    """Switch TF32 off, then put back what was set through either of torch's two interfaces."""
    with ExitStack() as restore:
        if hasattr(torch.backends, "fp32_precision"):
            # Clearing parents first uncovers each setting's own value, and makes the older getter
            # safe to call. The public attributes cannot do it: mkldnn's sets the generic value.
            for setting in _PRECISION_SETTINGS:
                own_value = torch._C._get_fp32_precision_getter(*setting)
                restore.callback(torch._C._set_fp32_precision_setter, *setting, own_value)
                torch._C._set_fp32_precision_setter(*setting, "none")
        restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("highest")
        yield
