"""What a file may declare. Each limit is far above real use, and docs/formats.md lists them."""

from ckpt_callbacks._files.faults import FormatError

# A safetensors header, a JSON file, a zip's directory, or all the names in a pickle.
MAX_HEADER_BYTES = 100_000_000
MAX_TENSORS = 1_000_000
MAX_NESTING = 200
MAX_ITEMS = 10_000_000  # In all lists, dicts and objects, where what they share counts each time.
MAX_DIMENSIONS = 32
MAX_TENSOR_VALUES = 2**40

# Views and compression let a small file declare endless work. Deflate itself stops near 1,032.
MAX_EXPANSION = 1_100
EXPANSION_ALLOWANCE_BYTES = 2**30

# A tensor takes about 30 operations. Distributed metadata grows with the number of ranks too.
MAX_PICKLE_OPERATIONS = 10_000_000
MAX_DISTRIBUTED_PICKLE_OPERATIONS = 100_000_000
MAX_PICKLE_STACK = 1_000_000

MAX_FOLDER_DEPTH = 5


def over(what: str, limit: int) -> FormatError:
    return FormatError(f"{what} is over the limit of {limit:,}; the file is probably damaged")


def check(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise over(what, limit)
