"""The numba loops. They read raw bits at raw addresses, and only ``fused`` may call them.

numba checks its cache against this file alone, so nothing here comes from the rest of the package.
The integer type of ``like`` names the format: int32 is float32, int16 bfloat16, uint16 float16.
"""

# mypy: allow-untyped-defs, allow-untyped-calls, allow-untyped-decorators

import numpy as np
from llvmlite import ir
from numba import carray, njit, types
from numba.extending import intrinsic

# Reassociation lets sums vectorise. The flags that assume finite values must stay off.
OPTIONS = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}
# float32 sums run over this many values before they move into float64.
_BLOCK = 4096
_WORDS = 256
_PREFETCH_BYTES = 4096
_FLOAT, _INT = ir.FloatType(), ir.IntType(32)


@intrinsic
def _pointer(_, address, like):
    pointer = types.CPointer(like.dtype)

    def generate(context, builder, signature, arguments):
        return builder.inttoptr(arguments[0], context.get_value_type(pointer))

    return pointer(types.int64, like), generate


@intrinsic
def _widen(_, bits):
    def generate(context, builder, signature, arguments):
        (value,) = arguments
        if bits == types.uint16:
            triple, _, features = context.codegen().magic_tuple()
            # Without the instruction LLVM calls a helper that is not linked in, and aborts.
            if "+f16c" in features or triple.startswith(("aarch64", "arm64")):
                return builder.fpext(builder.bitcast(value, ir.HalfType()), _FLOAT)
            return _widen_half_by_bits(builder, value)
        if bits == types.int16:
            value = builder.shl(builder.zext(value, _INT), _INT(16))
        return builder.bitcast(value, _FLOAT)

    return types.float32(bits), generate


def _widen_half_by_bits(builder, half):
    bits = builder.zext(half, _INT)
    sign = builder.shl(builder.and_(bits, _INT(0x8000)), _INT(16))
    magnitude = builder.and_(bits, _INT(0x7FFF))
    subnormal = builder.fmul(builder.sitofp(magnitude, _FLOAT), _FLOAT(2.0**-24))
    nonfinite = builder.icmp_signed(">=", magnitude, _INT(0x7C00))
    bias = builder.select(nonfinite, _INT((255 - 31) << 23), _INT((127 - 15) << 23))
    normal = builder.add(builder.shl(magnitude, _INT(13)), bias)
    is_subnormal = builder.icmp_signed("<", magnitude, _INT(0x0400))
    wide = builder.select(is_subnormal, builder.bitcast(subnormal, _INT), normal)
    return builder.bitcast(builder.or_(wide, sign), _FLOAT)


@intrinsic
def _bits(_, value):
    def generate(context, builder, signature, arguments):
        return builder.bitcast(arguments[0], _INT)

    return types.int32(types.float32), generate


@intrinsic
def _prefetch(_, address):
    """Ask for a cache line ahead of time. An address outside the tensor is ignored."""

    def generate(context, builder, signature, arguments):
        pointer = ir.IntType(8).as_pointer()
        kind = ir.FunctionType(ir.VoidType(), [pointer, _INT, _INT, _INT])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer], kind)
        read, keep_close, data = _INT(0), _INT(3), _INT(1)
        builder.call(function, [builder.inttoptr(arguments[0], pointer), read, keep_close, data])

    return types.void(types.int64), generate


@njit(**OPTIONS)
def _add_block(before, after, threshold, row):
    abs_before = abs_after = abs_delta = np.float32(0)
    squared_delta = squared_before = dot = np.float32(0)
    # Magnitudes order like their bits, where a maximum vectorises and NaN comes out on top.
    max_delta = max_before = max_after = np.int32(0)
    different = changed = reached = np.int32(0)
    limit = _bits(threshold)
    for index in range(len(before)):
        old, new = _widen(before[index]), _widen(after[index])
        delta = new - old
        distance = _bits(abs(delta))
        abs_before += abs(old)
        abs_after += abs(new)
        abs_delta += abs(delta)
        squared_delta += delta * delta
        squared_before += old * old
        dot += delta * old
        max_delta = max(max_delta, distance)
        max_before = max(max_before, _bits(abs(old)))
        max_after = max(max_after, _bits(abs(new)))
        different = np.int32(different + (distance > 0))
        if limit:
            changed = np.int32(changed + (distance > limit))
            reached = np.int32(reached + (distance >= limit))
    for column, total in enumerate(
        (abs_before, abs_after, abs_delta, squared_delta, squared_before, dot)
    ):
        row[column] += total
    row[6] += different
    row[7] += changed
    row[8] += reached - changed
    return max_delta, max_before, max_after


def totals(work, out, like, threshold, tame_least, tame_most, refresh):
    """For each row of ``work`` (two addresses and a length), fill a row of ``out``.

    The columns are the ``KERNEL_COLUMNS``. Only safe segments are refreshed: the others still
    have to be measured in float64.
    """
    for segment in range(len(work)):
        length, row = work[segment, 2], out[segment]
        before = carray(_pointer(work[segment, 0], like), length)
        after = carray(_pointer(work[segment, 1], like), length)
        max_delta = max_before = max_after = np.int32(0)
        for start in range(0, length, _BLOCK):
            stop = start + _BLOCK
            found = _add_block(before[start:stop], after[start:stop], threshold, row)
            max_delta = max(max_delta, found[0])
            max_before = max(max_before, found[1])
            max_after = max(max_after, found[2])
        safe = row[8] == 0
        for column, bits in enumerate((max_delta, max_before, max_after)):
            largest = _widen(bits)
            row[9 + column] = largest
            safe &= largest == 0 or tame_least <= largest <= tame_most
        if refresh and safe and max_delta:
            for index in range(length):
                before[index] = after[index]


@njit(**OPTIONS)
def _canonical(values, words, infinity):
    """Copy the bits with one zero and one NaN, and count the non-finite values."""
    narrow = values.dtype.type
    unsigned, nonfinite = narrow(np.iinfo(narrow).max), narrow(0)
    for index in range(len(values)):
        word = values[index]
        magnitude = narrow(word & unsigned)
        nonfinite = narrow(nonfinite + (magnitude >= narrow(infinity)))
        word = narrow(infinity + 1) if magnitude > narrow(infinity) else word
        words[index] = narrow(0) if magnitude == 0 else word
    return nonfinite


@njit(**OPTIONS)
def _keyed_sum(words, keys):
    total = np.int64(0)
    for index in range(len(words)):
        total += np.int64(words[index]) * np.int64(keys[index])
    return total


def keyed_sums(work, out, like, keys, infinity):
    """For each row of ``work`` (an address and a length), a keyed sum and a non-finite count."""
    # Two loops, because one would run entirely at the few lanes of its 64-bit sum.
    bits = np.empty(_WORDS * 4 // like.itemsize, like.dtype)
    words = bits.view(np.int32)
    for segment in range(len(work)):
        values = carray(_pointer(work[segment, 0], like), work[segment, 1])
        for start in range(0, len(values), len(bits)):
            block = values[start : start + len(bits)]
            ahead = work[segment, 0] + start * like.itemsize + _PREFETCH_BYTES
            for line in range(0, _WORDS * 4, 64):
                _prefetch(ahead + line)
            out[segment, 1] += _canonical(block, bits, infinity)
            if len(block) < len(bits):
                bits[len(block)] = 0  # the partner of an odd last value
            count, first = (block.nbytes + 3) // 4, start * like.itemsize // 4
            out[segment, 0] += _keyed_sum(words[:count], keys[first:])
