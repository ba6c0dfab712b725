"""Small remote reads share a request with their neighbours, yet hardly a byte is fetched twice.

Tensors are read in any order, by several threads. So a block ends where an earlier request began,
and when memory is full of blocks still to be read, reads go without one.
"""

import threading
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

BLOCK_BYTES = 2**21
_HELD_BYTES = 2**25
_HELD_BLOCKS = 256
_WASTE = 0.01  # Bytes that may be dropped unread, for each byte that was read.
# The padding after a tensor, and a short gap between reads in order, are taken to be unwanted.
_PADDING_BYTES, _SHORT_GAP_BYTES = 128, 2**14
_SMALLEST_BLOCK_BYTES = 2**10


@dataclass(eq=False)
class _Block:
    owner: "Ranges"
    start: int
    stop: int
    unread: int
    position: int = 0  # where the last read ended
    data: bytes | None = None
    lock: threading.Lock = field(default_factory=threading.Lock)

    def mark_read(self, offset: int, count: int) -> None:
        gap = offset - self.position
        self.unread -= count + (gap if 0 <= gap <= _SHORT_GAP_BYTES else _PADDING_BYTES)
        self.position = offset + count


class Blocks:
    """The memory that the files of one checkpoint share."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.held: list[_Block] = []
        self.may_waste = 0.0

    def make_room(self, size: int) -> bool:
        while len(self.held) >= _HELD_BLOCKS or self._held_bytes() + size > _HELD_BYTES:
            spent = min(self.held, key=lambda block: max(block.unread, 0))
            if spent.unread > self.may_waste:
                return False
            self.may_waste -= max(spent.unread, 0)
            self.held.remove(spent)
        return True

    def _held_bytes(self) -> int:
        return sum(block.stop - block.start for block in self.held)


class Ranges:
    """Reads one file through ``fetch(start, stop)``. Thread-safe."""

    def __init__(self, fetch: Callable[[int, int], bytes], size: int, blocks: Blocks) -> None:
        self._fetch, self._size, self._blocks = fetch, size, blocks
        self._starts, self._stops = [size], [0]  # of the requests so far, each list sorted
        self._returns = Counter[int]()

    def read_into(self, offset: int, target: memoryview) -> None:
        is_small = len(target) < BLOCK_BYTES
        while target:
            with self._blocks.lock:
                block = self._block_at(offset, offset + len(target), is_small)
                count = min(len(target), block.stop - offset)
                block.mark_read(offset, count)
                self._blocks.may_waste += count * _WASTE
            with block.lock:
                if block.data is None:
                    block.data = self._fetch(block.start, block.stop)
            skip = offset - block.start
            target[:count] = memoryview(block.data)[skip : skip + count]
            offset, target = offset + count, target[count:]

    def release(self) -> None:
        with self._blocks.lock:
            self._blocks.held = [block for block in self._blocks.held if block.owner is not self]

    def _block_at(self, start: int, stop: int, is_small: bool) -> _Block:
        for block in self._blocks.held:
            if block.owner is self:
                if block.start <= start < block.stop:
                    return block
                if start < block.start < stop:
                    stop = block.start
        low, high = self._widened(start, stop)
        if is_small and self._blocks.make_room(high - low):
            block = _Block(self, low, high, high - low)
            self._blocks.held.append(block)
        else:
            block = _Block(self, start, stop, stop - start)
        insort(self._starts, block.start)
        insort(self._stops, block.stop)
        return block

    def _widened(self, start: int, stop: int) -> tuple[int, int]:
        size, ended = BLOCK_BYTES, bisect_right(self._stops, start) - 1
        if bisect_right(self._starts, start) > ended:
            # Fetched before: either one small tensor was left there, or a second pass has begun.
            self._returns[place := start // BLOCK_BYTES] += 1
            size = min(size, _SMALLEST_BLOCK_BYTES << self._returns[place])
            return start, min(max(stop, start + size), self._size)
        following = self._starts[bisect_left(self._starts, stop)]
        return max(start - start % size, self._stops[ended]), min(stop + -stop % size, following)
