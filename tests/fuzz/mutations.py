"""Mutations that keep a pickle or a JSON text well formed, so that they reach what comes after."""

import pickletools
import re
from contextlib import suppress

_JSON_VALUE = re.compile(rb'"(?:[^"\\]|\\.)*"|-?\d+|\[[^][]*\]|\{[^{}]*\}')
_JSON_ODDITIES = rb'null true -1 0 1e999 NaN 1.5 [] {} "" [[]] "\u001b" "\ud800" "../a"'.split()
_JSON_ODDITIES += [b"4294967296", b"9" * 19, b"9" * 400]
_PICKLE_ODDITIES = [
    *(bytes([code]) for code in b"N)]}(02tleusabRQ\x81\x85\x86\x88\x94"),
    *(b"K\0", b"K\x01", b"J\xff\xff\xff\xff", b"J\xff\xff\xff\x7f", b"G\x7f\xf8" + bytes(6)),
    *(b"\x8a\x06\0\0\0\0\0\x01", b"\x8a\x08" + b"\x7f" * 8, b"U\0", b"U\x01\x1b", b"U\x01."),
    *(b"2\x86", b"U\x04step", b"U\x08_modules", b"h\x01", b"h\x05"),
]


def mutated(data, rng):
    if data.startswith(b"{") and (values := list(_JSON_VALUE.finditer(data, 1))):
        chosen = rng.choice(values)
        other = rng.choice([rng.choice(values)[0], rng.choice(_JSON_ODDITIES)])
        return data[: chosen.start()] + other + data[chosen.end() :]
    if operations := _operations(data):
        at, other = rng.randrange(len(operations)), rng.randrange(len(operations))
        new = rng.choice([[rng.choice(_PICKLE_ODDITIES)], operations[other:][: rng.randint(0, 8)]])
        operations[at : at + rng.choice([0, 1, 1, 1, 2])] = new * rng.choice([1] * 8 + [2, 40])
        return b"".join(operations)
    at = rng.randrange(len(data) + 1)
    new = rng.choice([rng.randbytes(1), b"\xff" * 4, bytes(4)])
    return data[:at] + new + data[at + len(new) :]


def _operations(data):
    starts = []
    if data.startswith(b"\x80"):
        with suppress(ValueError, OverflowError, MemoryError):
            for _, _, start in pickletools.genops(data):
                starts.append(start)
    return [data[a:b] for a, b in zip(starts, [*starts[1:], None], strict=False)]
