"""Stand in for a method of another library's object, for as long as that is needed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, MutableMapping
from dataclasses import dataclass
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
    @property
    def is_training(self) -> bool: ...
    def before_save(self, path: object, *, collective: bool, rotates: bool = False) -> None: ...
    def announce(self, path: Any) -> None: ...
    def after_save(self, *, at_once: bool = False) -> None: ...
    def cannot_keep(self, path: Any) -> bool: ...
    def store_state(self, folder: Any) -> None: ...
    def load_state(self, folder: Any) -> None: ...
    def end_run(self) -> None: ...


@dataclass(eq=False)
class Subscription:
    """The listener hears of saves for as long as it keeps this."""

    listener: SaveListener


class SaveHooks:
    """Tells monitors of the saves for which a framework sends no event.

    That outlasts a run, since the last save usually follows it. The patches are undone when the
    last monitor has been freed, has switched itself off or has gone on to another run.
    """

    methods: ClassVar[tuple[str, ...]]  # each has its wrapper here, under the same name
    _by_owner: ClassVar[MutableMapping[int, SaveHooks]] = weakref.WeakValueDictionary()

    def __init__(self, owner: Any) -> None:
        self.owner = owner
        self._subscriptions: list[weakref.ref[Subscription]] = []
        self._patches: list[Patch] = []

    @classmethod
    def of(cls, owner: object) -> SaveHooks:
        return cls._by_owner.get(id(owner)) or cls._by_owner.setdefault(id(owner), cls(owner))

    def subscribe(self, listener: SaveListener) -> Subscription:
        subscription = Subscription(listener)
        # The saves of a new run are no business of a finished one.
        kept = [ref for ref in self._subscriptions if (each := ref()) and each.listener.is_training]
        self._subscriptions = [*kept, weakref.ref(subscription, self._undo_unless_needed)]
        if not self._patches:
            self._patches = [Patch(self.owner, name, getattr(self, name)) for name in self.methods]
        return subscription

    def listeners(self) -> list[SaveListener]:
        return [each.listener for ref in self._subscriptions if (each := ref()) is not None]

    def _undo_unless_needed(self, _: object) -> None:
        while self._patches and not self.listeners():
            self._patches.pop().undo()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_subscriptions": [], "_patches": []}
