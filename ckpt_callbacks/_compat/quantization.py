"""The true size of a quantised weight that packs several values into each element."""

import math

from torch import Tensor, nn

# As bitsandbytes, GPTQ and AWQ, compressed-tensors and HQQ call it.
_WEIGHTS = ("weight", "qweight", "weight_packed", "W_q")
_DIMENSIONS = (("in_features", "out_features"), ("infeatures", "outfeatures"))


def unpacked_size(module: nn.Module, attribute: str, tensor: Tensor, stored: int) -> int | None:
    """None for a tensor that is not packed. ``stored`` counts its elements."""
    if attribute not in _WEIGHTS:
        return None
    # bitsandbytes may pack into a float dtype, so that FSDP can shard it.
    state = getattr(tensor, "quant_state", None) or getattr(module, "quant_state", None)
    if (shape := getattr(state, "shape", None)) is not None:
        return int(math.prod(shape))
    if tensor.dtype.is_complex or (tensor.dtype.is_floating_point and tensor.dtype.itemsize > 1):
        return None
    for names in _DIMENSIONS:
        rows, columns = (getattr(module, name, None) for name in names)
        if isinstance(rows, int) and isinstance(columns, int) and rows * columns > stored > 0:
            return rows * columns
    return None
