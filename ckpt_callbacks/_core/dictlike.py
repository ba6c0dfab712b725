"""A base for results that read the same as objects and as their JSON."""

import math
from collections.abc import Iterator, KeysView, Mapping
from dataclasses import Field
from typing import Any, ClassVar


class DictLike:
    """For dataclasses: ``figures.changed`` and ``figures["changed"]`` are the same thing."""

    __dataclass_fields__: ClassVar[dict[str, Field[Any]]]

    def __getitem__(self, key: str) -> Any:
        if key not in self.keys():
            raise KeyError(key)
        return getattr(self, key)

    def __iter__(self) -> Iterator[str]:
        return iter(self.keys())

    def keys(self) -> KeysView[str]:
        return self.__dataclass_fields__.keys()

    def items(self) -> list[tuple[str, Any]]:
        return [(key, self[key]) for key in self]

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self.keys() else default

    def to_dict(self) -> dict[str, Any]:
        """Plain values that serialise as strict JSON: an undefined figure is ``None``."""
        return {key: _plain(getattr(self, key)) for key in self}


def _plain(value: Any) -> Any:
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping | DictLike):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value]
