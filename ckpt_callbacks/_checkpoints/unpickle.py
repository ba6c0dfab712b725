"""Read a pickle as plain data: nothing that it names is imported, built or called.

A ``pickle.Unpickler`` with a strict ``find_class`` is not enough. A few bytes still make it
allocate gigabytes, hash a nested tuple for years, or overflow the C stack.
"""

import io
import pickletools
import struct
import sys
from collections.abc import Callable
from typing import Any

from ckpt_callbacks._checkpoints.pickled import Global, Instance
from ckpt_callbacks._checkpoints.ranges import Bytes
from ckpt_callbacks._files.faults import TRUNCATED, FormatError

# A longer string is no name: it is an array or a vocabulary, and is skipped unread.
_LONGEST_STRING = 2**16
_CODES = {opcode.name: opcode.code.encode("latin-1") for opcode in pickletools.opcodes}
_WORK_PER_CHECK = 10_000
# The units of the budget that an operation takes, where that is more than one.
_WORK = {
    name: work
    for work, names in {
        2: "MARK POP POP_MARK TUPLE1 BUILD BINFLOAT BININT",
        3: "EMPTY_LIST EMPTY_SET EMPTY_DICT TUPLE TUPLE2 TUPLE3 LIST FROZENSET LONG1 LONG4 "
        "APPEND APPENDS ADDITEMS SHORT_BINUNICODE BINUNICODE BINUNICODE8 SHORT_BINSTRING "
        "BINSTRING SHORT_BINBYTES BINBYTES BINBYTES8 BYTEARRAY8",
        4: "PUT GET INT LONG FLOAT STRING UNICODE PERSID",
        8: "DICT SETITEM SETITEMS EXT1 EXT2 EXT4 REDUCE NEWOBJ NEWOBJ_EX OBJ STACK_GLOBAL",
        12: "GLOBAL BINPERSID",
        20: "INST",
    }.items()
    for name in names.split()
}
_DAMAGED = "the file's pickle is damaged"


class Unpickler:
    """Subclasses give meaning to ``call``, ``build`` and ``persistent``."""

    def __init__(self, source: Bytes) -> None:
        self._source, self._stream, self.budget = source, source.stream(), source.budget
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: list[Any] = []

    def call(self, maker: Any, arguments: Any) -> Any:
        instance = Instance(maker, arguments)
        if type(arguments) is tuple and len(arguments) == 1 and type(arguments[0]) is list:
            # Python 2 gave an OrderedDict, or a subclass of any name, its items as pairs.
            pairs = arguments[0]
            self.budget.spend(4 * len(pairs))
            if all(map(_is_item, pairs)):
                instance.items = {_cheap_to_hash(key): value for key, value in pairs}
        return instance

    def build(self, state: Any, target: Any) -> None:
        if isinstance(target, Instance):
            target.state = state

    def persistent(self, identity: Any) -> Any:
        return None

    @property
    def position(self) -> int:
        return self._stream.tell()

    def load(self) -> Any:
        """The next pickle in the stream."""
        actions = {_CODES[name]: (do, _WORK.get(name, 1)) for name, do in self._actions().items()}
        read, work = self._stream.read, 0
        try:
            while (code := read(1)) in actions:
                action, units = actions[code]
                action()
                work += units
                if work > _WORK_PER_CHECK:
                    self.budget.spend(work)
                    work = 0
        finally:
            self._memo.clear()
        if code != b".":
            raise FormatError(_DAMAGED if code else TRUNCATED)
        self.budget.spend(work)
        return self._stack.pop()

    def _actions(self) -> dict[str, Callable[[], object]]:
        stack, memo, marked = self._stack, self._memo, self._marked
        push, pop, number, line, top = stack.append, stack.pop, self._number, self._line, self._top
        put = self._put
        return {
            "PROTO": lambda: number(1),
            "FRAME": lambda: number(8),
            "MARK": lambda: self._marks.append(len(stack)),
            "POP": lambda: marked() if self._marks[-1:] == [len(stack)] else pop(),
            "POP_MARK": marked,
            "DUP": lambda: push(stack[-1]),
            "MEMOIZE": lambda: memo.append(stack[-1]),
            "BINPUT": lambda: put(number(1)),
            "LONG_BINPUT": lambda: put(number(4)),
            "PUT": lambda: put(int(line())),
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
            "DICT": lambda: push(self._as_dict(marked())),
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
            "BUILD": lambda: self.build(pop(), stack[-1]),
            "BINPERSID": lambda: push(self.persistent(pop())),
        }

    def _exactly(self, count: int) -> bytes:
        data = self._stream.read(count)
        if len(data) < count:
            raise FormatError(TRUNCATED)
        return data

    def _number(self, width: int) -> int:
        # One that is cut short is the last thing read, and load() then finds no end.
        return int.from_bytes(self._stream.read(width), "little")

    def _put(self, index: int) -> None:
        if (gap := index - len(self._memo)) < 0:
            self._memo[index] = self._stack[-1]
            return
        if gap:
            self.budget.spend(gap)
            self._memo += [None] * gap
        self._memo.append(self._stack[-1])

    def _counted(self, width: int) -> bytes:
        count = self._number(width)
        if count > _LONGEST_STRING:
            self._source.require(self.position, count)
            self._stream.seek(count, io.SEEK_CUR)
            if self._source.is_deflated:
                self.budget.spend_on_inflating(count)
            return b""
        if count > 31:
            self.budget.spend(count // 32)
        return self._exactly(count)

    def _text(self, width: int) -> str:
        data = self._counted(width)
        return data.decode() if data.isascii() else self._wide_text(data)

    def _wide_text(self, data: bytes) -> str:
        text = data.decode(errors="backslashreplace")
        self.budget.spend((sys.getsizeof(text) - len(data)) // 32)
        return text

    def _line(self) -> str:
        data = self._stream.readline(_LONGEST_STRING)
        if not data.endswith(b"\n"):
            raise FormatError(TRUNCATED)
        self.budget.spend(len(data) // 2)
        return data[:-1].decode(errors="backslashreplace")

    def _top(self, count: int) -> tuple[Any, ...]:
        return self._take(len(self._stack) - count)

    def _marked(self) -> tuple[Any, ...]:
        return self._take(self._marks.pop())

    def _take(self, start: int) -> tuple[Any, ...]:
        if start < 0:
            raise FormatError(_DAMAGED)
        values = tuple(self._stack[start:])
        del self._stack[start:]
        return values

    def _extend(self, values: tuple[Any, ...]) -> None:
        target = self._stack[-1]
        (target.elements if isinstance(target, Instance) else target).extend(values)

    def _update(self, pairs: tuple[Any, ...]) -> None:
        target = self._stack[-1]
        (target.items if isinstance(target, Instance) else target).update(self._as_dict(pairs))

    def _as_dict(self, pairs: tuple[Any, ...]) -> dict[Any, Any]:
        self.budget.spend(len(pairs))
        return dict(zip(map(_cheap_to_hash, pairs[::2]), pairs[1::2], strict=True))


def _is_item(pair: Any) -> bool:
    return type(pair) in (list, tuple) and len(pair) == 2 and type(pair[0]) in (str, int)


def _cheap_to_hash(key: Any) -> Any:
    if type(key) in (str, Instance) or (isinstance(key, int) and abs(key) < 2**32):
        return key
    return object()


def _string(value: Any) -> str:
    return value if isinstance(value, str) else ""
