"""Read a pickle as plain data: nothing that it names is imported, built or called.

A ``pickle.Unpickler`` with a strict ``find_class`` is not enough. A few bytes still make it
allocate gigabytes, hash a nested tuple for years, or overflow the C stack.
"""

import io
import pickletools
import struct
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._files.faults import TRUNCATED, FormatError

# A longer string is no name: it is an array or a vocabulary, and is skipped unread.
_LONGEST_STRING = 2**16
_OPERATIONS_PER_CHECK = 10_000
_OPCODES = {opcode.name: opcode for opcode in pickletools.opcodes}


@dataclass(frozen=True, slots=True)
class Global:
    """A class or function, by name only."""

    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """What a call would have been given, and what would have been put into its result."""

    maker: Any
    arguments: Any
    state: Any = None
    items: dict[Any, Any] = field(default_factory=dict)
    elements: list[Any] = field(default_factory=list)


class Unpickler:
    """Subclasses give meaning to ``call`` and ``persistent``."""

    def __init__(self, stream: io.BufferedReader) -> None:
        self._stream = stream
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._kept_bytes = 0

    def call(self, maker: Any, arguments: Any) -> Any:
        return Instance(maker, arguments)

    def persistent(self, identity: Any) -> Any:
        return None

    def load(self, most_operations: int | None = None) -> Any:
        """The next pickle in the stream."""
        most_operations = most_operations or limits.MAX_PICKLE_OPERATIONS
        actions = {
            _OPCODES[name].code.encode("latin-1"): do for name, do in self._actions().items()
        }
        read = self._stream.read
        try:
            for _ in range(0, most_operations, _OPERATIONS_PER_CHECK):
                for _ in range(_OPERATIONS_PER_CHECK):
                    code = read(1)
                    if code in actions:
                        actions[code]()
                    elif code == b".":
                        return self._stack.pop()
                    else:
                        raise FormatError("the file's pickle is damaged" if code else TRUNCATED)
                if len(self._stack) + len(self._marks) > limits.MAX_PICKLE_STACK:
                    raise limits.over("the depth of the pickle's stack", limits.MAX_PICKLE_STACK)
        finally:
            self._memo.clear()
        raise limits.over("the number of pickle operations", most_operations)

    def _actions(self) -> dict[str, Callable[[], object]]:
        stack, memo, marked = self._stack, self._memo, self._marked
        push, pop, number, line, top = stack.append, stack.pop, self._number, self._line, self._top
        return {
            "PROTO": lambda: number(1),
            "FRAME": lambda: number(8),
            "MARK": lambda: self._marks.append(len(stack)),
            "POP": lambda: marked() if self._marks[-1:] == [len(stack)] else pop(),
            "POP_MARK": marked,
            "DUP": lambda: push(stack[-1]),
            "MEMOIZE": lambda: memo.__setitem__(len(memo), stack[-1]),
            "BINPUT": lambda: memo.__setitem__(number(1), stack[-1]),
            "LONG_BINPUT": lambda: memo.__setitem__(number(4), stack[-1]),
            "PUT": lambda: memo.__setitem__(int(line()) % 2**32, stack[-1]),
            "BINGET": lambda: push(memo[number(1)]),
            "LONG_BINGET": lambda: push(memo[number(4)]),
            "GET": lambda: push(memo[int(line())]),
            "NONE": lambda: push(None),
            "NEWTRUE": lambda: push(True),
            "NEWFALSE": lambda: push(False),
            "BININT1": lambda: push(number(1)),
            "BININT2": lambda: push(number(2)),
            "BININT": lambda: push(int.from_bytes(self._exactly(4), "little", signed=True)),
            "LONG1": lambda: push(int.from_bytes(self._counted(1), "little", signed=True)),
            "LONG4": lambda: push(int.from_bytes(self._counted(4), "little", signed=True)),
            "BINFLOAT": lambda: push(struct.unpack(">d", self._exactly(8))[0]),
            **dict.fromkeys(("INT", "LONG"), lambda: push(int(line().rstrip("L")))),
            **dict.fromkeys(("FLOAT", "STRING", "UNICODE", "PERSID"), lambda: push(line())),
            **dict.fromkeys(("SHORT_BINUNICODE", "SHORT_BINSTRING"), lambda: push(self._text(1))),
            **dict.fromkeys(("BINUNICODE", "BINSTRING"), lambda: push(self._text(4))),
            "BINUNICODE8": lambda: push(self._text(8)),
            "SHORT_BINBYTES": lambda: push(self._counted(1)),
            "BINBYTES": lambda: push(self._counted(4)),
            **dict.fromkeys(("BINBYTES8", "BYTEARRAY8"), lambda: push(self._counted(8))),
            "READONLY_BUFFER": lambda: None,
            "EMPTY_TUPLE": lambda: push(()),
            "TUPLE1": lambda: push((pop(),)),
            "TUPLE2": lambda: push(top(2)),
            "TUPLE3": lambda: push(top(3)),
            "TUPLE": lambda: push(marked()),
            # Sets become lists, so that nothing from the file is hashed.
            **dict.fromkeys(("EMPTY_LIST", "EMPTY_SET"), lambda: push([])),
            **dict.fromkeys(("LIST", "FROZENSET"), lambda: push(list(marked()))),
            "APPEND": lambda: self._extend(top(1)),
            **dict.fromkeys(("APPENDS", "ADDITEMS"), lambda: self._extend(marked())),
            "EMPTY_DICT": lambda: push({}),
            "DICT": lambda: push(_as_dict(marked())),
            "SETITEM": lambda: self._update(top(2)),
            "SETITEMS": lambda: self._update(marked()),
            "GLOBAL": lambda: push(Global(line(), line())),
            "STACK_GLOBAL": lambda: push(Global(*map(_string, top(2)))),
            "EXT1": lambda: push(Instance(None, number(1))),
            "EXT2": lambda: push(Instance(None, number(2))),
            "EXT4": lambda: push(Instance(None, number(4))),
            **dict.fromkeys(("REDUCE", "NEWOBJ"), lambda: push(self.call(*top(2)))),
            "NEWOBJ_EX": lambda: push(self.call(*top(3)[:2])),
            "INST": lambda: push(Instance(Global(line(), line()), marked())),
            "OBJ": lambda: push(Instance(None, marked())),
            "BUILD": lambda: self._build(pop()),
            "BINPERSID": lambda: push(self.persistent(pop())),
        }

    def _exactly(self, count: int) -> bytes:
        data = self._stream.read(count)
        if len(data) < count:
            raise FormatError(TRUNCATED)
        return data

    def _number(self, width: int) -> int:
        return int.from_bytes(self._exactly(width), "little")

    def _counted(self, width: int) -> bytes:
        count = self._number(width)
        if count > _LONGEST_STRING:
            self._stream.seek(count, io.SEEK_CUR)
            return b""
        return self._kept(self._exactly(count))

    def _text(self, width: int) -> str:
        return self._counted(width).decode(errors="backslashreplace")

    def _line(self) -> str:
        data = self._stream.readline(_LONGEST_STRING)
        if not data.endswith(b"\n"):
            raise FormatError(TRUNCATED)
        return self._kept(data)[:-1].decode(errors="backslashreplace")

    def _kept(self, data: bytes) -> bytes:
        self._kept_bytes += len(data)
        if self._kept_bytes > limits.MAX_HEADER_BYTES:
            raise limits.over("the size of the pickle's text in bytes", limits.MAX_HEADER_BYTES)
        return data

    def _top(self, count: int) -> tuple[Any, ...]:
        return self._take(len(self._stack) - count)

    def _marked(self) -> tuple[Any, ...]:
        return self._take(self._marks.pop())

    def _take(self, start: int) -> tuple[Any, ...]:
        if start < 0:
            raise FormatError("the file's pickle is damaged")
        values = tuple(self._stack[start:])
        del self._stack[start:]
        return values

    def _extend(self, values: tuple[Any, ...]) -> None:
        target = self._stack[-1]
        (target.elements if isinstance(target, Instance) else target).extend(values)

    def _update(self, pairs: tuple[Any, ...]) -> None:
        target = self._stack[-1]
        (target.items if isinstance(target, Instance) else target).update(_as_dict(pairs))

    def _build(self, state: Any) -> None:
        if isinstance(target := self._stack[-1], Instance):
            target.state = state


def attributes(value: Any) -> Mapping[Any, Any]:
    """What a pickled object would have had in its ``__dict__`` and its slots."""
    state = value.state if isinstance(value, Instance) else None
    if isinstance(state, tuple) and len(state) == 2 and isinstance(state[1], dict):
        return ChainMap(state[1], state[0]) if isinstance(state[0], dict) else state[1]
    return state if isinstance(state, dict) else {}


def mapping(value: Any) -> dict[Any, Any]:
    """The items of a dict, or of a pickled subclass of one."""
    if isinstance(value, Instance):
        return value.items
    return value if isinstance(value, dict) else {}


def _as_dict(pairs: tuple[Any, ...]) -> dict[Any, Any]:
    return dict(zip(map(_cheap_to_hash, pairs[::2]), pairs[1::2], strict=True))


def _cheap_to_hash(key: Any) -> Any:
    if isinstance(key, str | Instance) or (isinstance(key, int) and abs(key) < 2**32):
        return key
    return Instance(None, (key,))


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""
