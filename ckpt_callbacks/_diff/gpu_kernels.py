"""The Triton kernels. They read raw bits at raw addresses, and only ``gpu`` may call them.

Each launch covers many tensors of one dtype. A row of ``table`` describes one: the program at which
its share ends, the program that would take its first segment, its size, and two more columns.
``BITS`` is the integer type of the values' width. With ``ALIGNED``, every address and size is a
multiple of 16 bytes, which lets a thread load that much at once.
"""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-calls, allow-untyped-decorators

import triton
import triton.language as tl


@triton.jit
def _locate(table, rows):
    """This program's row of the table, and the number of its segment in that tensor."""
    program = tl.program_id(0)
    low, high = program * 0, rows - 1
    while low < high:
        middle = (low + high) // 2
        is_later = tl.load(table + 5 * middle) <= program
        low, high = tl.where(is_later, middle + 1, low), tl.where(is_later, high, middle)
    return low, program - tl.load(table + 5 * low + 1)


@triton.jit
def _pointer(column, first, BITS: tl.constexpr, ALIGNED: tl.constexpr):
    pointer = tl.load(column).to(tl.pointer_type(BITS))
    if ALIGNED:
        pointer = tl.multiple_of(pointer, 16)
    return pointer + first


@triton.jit
def _length(row, first, SEGMENT: tl.constexpr, BITS: tl.constexpr, ALIGNED: tl.constexpr):
    length = tl.minimum(tl.load(row + 2) - first, SEGMENT).to(tl.int32)
    if ALIGNED:
        length = tl.multiple_of(length, 128 // BITS.primitive_bitwidth)
    return length


@triton.jit
def _widened(bits, IS_FLOAT16: tl.constexpr):
    if IS_FLOAT16:
        value = bits.to(tl.float16, bitcast=True).to(tl.float32)
    else:
        shift: tl.constexpr = 32 - bits.dtype.primitive_bitwidth
        value = (bits.to(tl.int32) << shift).to(tl.float32, bitcast=True)
    return value


@triton.jit
def _magnitude(values):
    """Magnitudes order like their bits, with NaN on top. A maximum of floats would drop it."""
    return values.to(tl.int32, bitcast=True) & 0x7FFFFFFF


@triton.jit
def _largest(values):
    return tl.minimum(tl.max(_magnitude(values)), 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit(do_not_specialize=["rows", "limit"])
def totals(
    table,
    rows,
    out,
    limit,
    LEAST: tl.constexpr,
    MOST: tl.constexpr,
    REFRESH: tl.constexpr,
    IS_FLOAT16: tl.constexpr,
    BITS: tl.constexpr,
    ALIGNED: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """A row of ``out`` for each segment: the ``KERNEL_COLUMNS``, padded to 16.

    The table's last columns are the two addresses, and ``limit`` is the threshold's bits. Only a
    safe segment may be refreshed, so with ``REFRESH`` a segment is one block, still in registers.
    """
    index, segment = _locate(table, rows)
    row, first = table + 5 * index, segment * SEGMENT
    before, after = _pointer(row + 3, first, BITS, ALIGNED), _pointer(row + 4, first, BITS, ALIGNED)
    length = _length(row, first, SEGMENT, BITS, ALIGNED)
    column, total = tl.arange(0, 16), tl.zeros([16], tl.float32)
    for start in range(0, SEGMENT, BLOCK):
        if start < length:
            at = start + tl.arange(0, BLOCK)
            new_bits = tl.load(after + at, at < length, 0)
            old = _widened(tl.load(before + at, at < length, 0), IS_FLOAT16)
            new = _widened(new_bits, IS_FLOAT16)
            delta = new - old
            distance = _magnitude(delta)
            ties = tl.where(limit > 0, tl.sum((distance == limit).to(tl.float32)), 0.0)
            found = tl.where(column == 0, tl.sum(tl.abs(old)), 0.0)
            found = tl.where(column == 1, tl.sum(tl.abs(new)), found)
            found = tl.where(column == 2, tl.sum(tl.abs(delta)), found)
            found = tl.where(column == 3, tl.sum(delta * delta), found)
            found = tl.where(column == 4, tl.sum(old * old), found)
            found = tl.where(column == 5, tl.sum(delta * old), found)
            found = tl.where(column == 6, tl.sum((distance > 0).to(tl.float32)), found)
            found = tl.where(column == 7, tl.sum((distance > limit).to(tl.float32)), found)
            found = tl.where(column == 8, ties, found)
            found = tl.where(column == 9, _largest(delta), found)
            found = tl.where(column == 10, _largest(old), found)
            found = tl.where(column == 11, _largest(new), found)
            total = tl.where(column < 9, total + found, tl.maximum(total, found))
            if REFRESH:
                is_tame = (column < 9) | (found == 0) | ((found >= LEAST) & (found <= MOST))
                if (tl.min(is_tame.to(tl.int32)) > 0) & (ties == 0):
                    tl.store(before + at, new_bits, at < length)
    tl.store(out + 16 * tl.program_id(0).to(tl.int64) + column, total)


@triton.jit
def _mixed(value, SHIFT: tl.constexpr):
    """With a logical shift, as on an unsigned number."""
    return value ^ ((value >> SHIFT) & ((1 << (64 - SHIFT)) - 1))


@triton.jit(do_not_specialize=["rows"])
def keyed_sums(
    table,
    rows,
    out,
    keys,
    INFINITY: tl.constexpr,
    BITS: tl.constexpr,
    ALIGNED: tl.constexpr,
    SEGMENT: tl.constexpr,
    BLOCK: tl.constexpr,
):
    """Add each segment's scrambled sum and non-finite count to its tensor's row of ``out``.

    Sums of integers come out the same in any order. The table's fourth column is the address.
    """
    WIDTH: tl.constexpr = BITS.primitive_bitwidth
    WORDS: tl.constexpr = BLOCK * WIDTH // 32
    index, segment = _locate(table, rows)
    row, first = table + 5 * index, segment * SEGMENT
    values = _pointer(row + 3, first, BITS, ALIGNED)
    length = _length(row, first, SEGMENT, BITS, ALIGNED)
    sums, nonfinite = tl.zeros([WORDS], tl.int64), tl.zeros([BLOCK], tl.int32)
    for block in range(SEGMENT // BLOCK):
        at = block * BLOCK + tl.arange(0, BLOCK)
        if block * BLOCK < length:
            words = tl.load(values + at, at < length, 0).to(tl.int32)
            magnitude = words & ((1 << (WIDTH - 1)) - 1)
            nonfinite += (magnitude >= INFINITY).to(tl.int32)
            words = tl.where(magnitude > INFINITY, INFINITY + 1, tl.where(magnitude == 0, 0, words))
            if WIDTH == 16:
                low, high = tl.split(tl.reshape(words, [WORDS, 2]))
                paired = (high << 16) | (low & 0xFFFF)
            else:
                paired = words
            own_keys = tl.load(keys + block * WORDS + tl.arange(0, WORDS))
            sums += paired.to(tl.int64) * own_keys.to(tl.int64)
    # The constants of ``fingerprint``, as signed numbers.
    total = tl.sum(sums) + (first + 1) * -0x61C8864680B583EB
    total = _mixed(total, 30) * -0x40A7B892E31B1A47
    total = _mixed(total, 27) * -0x6B2FB644ECCEEE15
    tl.atomic_add(out + 2 * index, _mixed(total, 31), sem="relaxed")
    tl.atomic_add(out + 2 * index + 1, tl.sum(nonfinite).to(tl.int64), sem="relaxed")


@triton.jit(do_not_specialize=["rows"])
def samples(table, rows, out, BITS: tl.constexpr, BLOCK: tl.constexpr):
    """Each program fills a block of ``out``. The last columns are the address and the stride."""
    index, segment = _locate(table, rows)
    row, at = table + 5 * index, tl.arange(0, BLOCK)
    places = (segment * BLOCK + at) * tl.load(row + 4) % tl.load(row + 2)
    values = tl.load(_pointer(row + 3, 0, BITS, False) + places)
    tl.store(out + tl.program_id(0).to(tl.int64) * BLOCK + at, values)
