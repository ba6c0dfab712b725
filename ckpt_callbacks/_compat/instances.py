"""Recognise and find other libraries' objects, without importing those libraries."""

import gc
from typing import Any


def is_a(value: object, *class_names: str) -> bool:
    """``isinstance`` by name, so that no engine has to be imported."""
    return any(cls.__name__ in class_names for cls in type(value).__mro__)


def live_instances(*classes: type) -> list[Any]:
    """Those of subclasses too. It walks the whole heap, so call it once per run."""
    family = list(classes)
    for cls in family:
        family += type.__subclasses__(cls)
    # Every instance refers to its class. gc.get_objects() would also take hold of tuples that
    # other threads are still building, which breaks them.
    return [item for item in gc.get_referrers(*family) if issubclass(type(item), classes)]
