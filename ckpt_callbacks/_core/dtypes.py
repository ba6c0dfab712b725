"""What a dtype can hold, by its name."""

from functools import cache

HALF_PRECISION = ("bfloat16", "float16")
_EPSILON = {
    "bfloat16": 2.0**-7,
    "float16": 2.0**-10,
    **dict.fromkeys(("float32", "complex64"), 2.0**-23),
    **dict.fromkeys(("float64", "complex128"), 2.0**-52),
}


@cache
def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def rounding_step(dtype: str) -> float:
    """The gap between neighbouring values, relative to their size, at its widest."""
    return 2.0**-2 if dtype.startswith("float8") else _EPSILON.get(dtype, 0.0)
