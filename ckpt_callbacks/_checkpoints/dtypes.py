"""The dtypes that can be compared, under each name that a format gives them."""

import torch

# torch's name, safetensors' name, and the class of a typed storage.
_NAMES = (
    ("float64", "F64", "DoubleStorage"),
    ("float32", "F32", "FloatStorage"),
    ("float16", "F16", "HalfStorage"),
    ("bfloat16", "BF16", "BFloat16Storage"),
    ("float8_e4m3fn", "F8_E4M3", None),
    ("float8_e4m3fnuz", "F8_E4M3FNUZ", None),
    ("float8_e5m2", "F8_E5M2", None),
    ("float8_e5m2fnuz", "F8_E5M2FNUZ", None),
    ("float8_e8m0fnu", "F8_E8M0", None),
    ("complex128", "C128", "ComplexDoubleStorage"),
    ("complex64", "C64", "ComplexFloatStorage"),
    ("complex32", None, None),
    ("int64", "I64", "LongStorage"),
    ("int32", "I32", "IntStorage"),
    ("int16", "I16", "ShortStorage"),
    ("int8", "I8", "CharStorage"),
    ("uint64", "U64", None),
    ("uint32", "U32", None),
    ("uint16", "U16", None),
    ("uint8", "U8", "ByteStorage"),
    ("bool", "BOOL", "BoolStorage"),
)

DTYPES: dict[str, torch.dtype] = {
    name: getattr(torch, names[0])
    for names in _NAMES
    if hasattr(torch, names[0])  # Older versions of torch lack some.
    for name in names
    if name
}
