"""Stand in for a method of another library's object, for as long as that is needed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, MutableMapping
from functools import partial
from typing import Any, ClassVar, Protocol


class Patch:
    """Calls ``wrapper(original, ...)`` in place of a method of one object, until it is undone."""

    def __init__(self, owner: object, name: str, wrapper: Callable[..., Any]) -> None:
        self._owner, self._name, self._was_its_own = owner, name, name in vars(owner)
        self._wrapper: Callable[..., Any] | None = wrapper
        self.__wrapped__ = getattr(owner, name)
        setattr(owner, name, self)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if self._wrapper is None:
            return self.__wrapped__(*args, **kwargs)
        return self._wrapper(self.__wrapped__, *args, **kwargs)

    def undo(self) -> None:
        """Under somebody else's later patch, it stays and only passes calls on."""
        self._wrapper = None
        if vars(self._owner).get(self._name) is not self:
            return
        if self._was_its_own:
            setattr(self._owner, self._name, self.__wrapped__)
        else:
            delattr(self._owner, self._name)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self.__wrapped__,)  # a copy of the owner is no business of ours


class SaveListener(Protocol):
    is_listening: bool

    @property
    def is_training(self) -> bool: ...
    def before_save(self, path: object, *, collective: bool, rotates: bool = False) -> None: ...
    def announce(self, path: Any) -> None: ...
    def after_save(self, *, at_once: bool = False) -> None: ...
    def cannot_keep(self, path: Any) -> bool: ...
    def store_state(self, folder: Any) -> None: ...
    def load_state(self, folder: Any) -> None: ...
    def end_run(self) -> None: ...


class SaveHooks:
    """Tells monitors of the saves for which a framework sends no event.

    That outlasts a run, since the last save usually follows it. The patches are undone when the
    last monitor has been freed, has switched itself off or has gone on to another run.
    """

    methods: ClassVar[tuple[str, ...]]  # each has its wrapper here, under the same name
    _by_owner: ClassVar[MutableMapping[int, SaveHooks]] = weakref.WeakValueDictionary()

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._subscribed: dict[weakref.ref[SaveListener], int] = {}  # with its callback's id
        self._patches: list[Patch] = []

    @classmethod
    def of(cls, owner: object) -> SaveHooks:
        return cls._by_owner.get(id(owner)) or cls._by_owner.setdefault(id(owner), cls(owner))

    def subscribe(self, listener: SaveListener, callback: object) -> None:
        # The saves of a new run are no business of a finished one.
        earlier = self._subscribed.items()
        self._subscribed = {ref: c for ref, c in earlier if (each := ref()) and each.is_training}
        self._subscribed[weakref.ref(listener, self.undo_unless_needed)] = id(callback)
        if listener.is_listening and not self._patches:
            self._patches = [Patch(self.owner, name, getattr(self, name)) for name in self.methods]

    def listeners(self, among: Iterable[object] | None = None) -> list[SaveListener]:
        """``among`` is a Trainer's callbacks: one that has been taken out hears no more."""
        ids = self._subscribed.values() if among is None else set(map(id, among))
        return [each for ref, c in self._subscribed.items() if c in ids and (each := ref())]

    def undo_unless_needed(self, _: object = None) -> None:
        while self._patches and not any(each.is_listening for each in self.listeners()):
            self._patches.pop().undo()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_subscribed": {}, "_patches": []}
