"""What a checkpoint may declare, and what parsing it may cost. docs/formats.md lists the limits."""

from ckpt_callbacks._files.faults import FormatError

MAX_HEADER_BYTES = 100_000_000  # A safetensors header or a JSON file.
MAX_TENSORS = 1_000_000
MAX_NESTING = 200
MAX_DIMENSIONS = 32
MAX_TENSOR_VALUES = 2**40
MAX_FOLDER_DEPTH = 5

# Views and compression let a small file declare endless work. Deflate itself stops near 1,032.
MAX_EXPANSION = 1_100
EXPANSION_ALLOWANCE_BYTES = 2**27

# Parsing is counted in units. One stands for 32 bytes of memory or a third of a microsecond.
MAX_WORK = 5_000_000
MAX_WORK_PER_TENSOR = 256
MAX_WORK_FOR_SIZE = 24_000_000
_STORED_BYTES_PER_UNIT, _INFLATED_BYTES_PER_UNIT = 256, 128
_WORK_IN_A_TINY_FILE, _WORK_PER_BYTE = 1_000_000, 16
_LEAST_TENSOR_BYTES = 8  # Even deflate leaves this much of a tensor's name and position.

# Tied weights have several names, and every name is measured and reported.
MAX_NAMES = 30_000
MAX_NAMES_PER_TENSOR = 4
MAX_MEAN_NAME_BYTES = 256


class Budget:
    """The work that parsing one checkpoint may take, shared by all its files and their parts.

    No fixed limit can both admit a million tensors and stop a bomb in seconds. So the budget
    starts small, and grows with each tensor that proves to have stored values of its own.
    """

    def __init__(self) -> None:
        self._paths: set[str] = set()
        self._bytes = self._tensors = self._spent = self._limit = 0

    def add_file(self, path: str, size: int) -> None:
        if path not in self._paths:
            self._paths.add(path)
            self._bytes += size

    def add_tensors(self, count: int) -> None:
        self._tensors += count

    def spend(self, units: int) -> None:
        self._spent += units
        if self._spent > self._limit:
            self._limit = self._allowed_work()
            check(
                "the work of parsing it, for the tensors that it stores,", self._spent, self._limit
            )

    def spend_on_inflating(self, size: int) -> None:
        self.spend(size // _INFLATED_BYTES_PER_UNIT)

    def could_spend(self, units: int, more_tensors: int) -> bool:
        return self._spent + units <= self._allowed_work() + more_tensors * MAX_WORK_PER_TENSOR

    @property
    def allowed_names(self) -> int:
        return min(MAX_TENSORS, MAX_NAMES + MAX_NAMES_PER_TENSOR * self._stored_tensors)

    @property
    def _stored_tensors(self) -> int:
        return min(self._tensors, self._bytes // _LEAST_TENSOR_BYTES)

    def _allowed_work(self) -> int:
        for_size = min(
            _WORK_IN_A_TINY_FILE + _WORK_PER_BYTE * self._bytes,
            MAX_WORK + self._bytes // _STORED_BYTES_PER_UNIT,
            MAX_WORK_FOR_SIZE,
        )
        return for_size + MAX_WORK_PER_TENSOR * self._stored_tensors


def over(what: str, limit: int) -> FormatError:
    return FormatError(f"{what} is over the limit of {limit:,}; the file is probably damaged")


def check(what: str, value: int, limit: int) -> None:
    if value > limit:
        raise over(what, limit)
