"""Reduce whatever a file holds to a tree of its tensors."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.pickled import Instance, attributes, mapping
from ckpt_callbacks._checkpoints.tensors import StoredTensor, Unreadable

Leaf = StoredTensor | Unreadable


@dataclass(eq=False)
class Branch:
    """A container with at least one tensor somewhere inside."""

    children: dict[str, Branch | Leaf] = field(default_factory=dict)
    is_module: bool = False  # A pickled nn.Module, or what its state_dict() returned.
    is_optimizer: bool = False
    tensors: int = 0
    branches: int = 1
    name_bytes: int = 0
    depth: int = 1

    def add(self, name: str, child: Branch | Leaf) -> None:
        self.children[name] = child
        inside = child if isinstance(child, Branch) else _ONE_TENSOR
        # Counted on the way up, since containers that share children multiply their names.
        self.tensors += inside.tensors
        self.branches += inside.branches
        self.name_bytes += inside.name_bytes + inside.tensors * (len(name) + 1)
        self.depth = max(self.depth, inside.depth + 1)

    def check_size(self, most_names: int) -> None:
        limits.check("the number of names for its tensors", self.tensors, most_names)
        limits.check("the number of containers around its tensors", self.branches, most_names)
        most_bytes = most_names * limits.MAX_MEAN_NAME_BYTES
        limits.check("the size of the tensors' names in bytes", self.name_bytes, most_bytes)
        limits.check("the depth of nesting", self.depth, limits.MAX_NESTING)

    def holds_optimizer(self) -> bool:
        branches = (child for child in self.children.values() if isinstance(child, Branch))
        return any(branch.is_optimizer for branch in branches)

    def flat(self, prefix: str = "") -> Iterator[tuple[str, Leaf]]:
        for name, child in self.children.items():
            if isinstance(child, Branch):
                yield from child.flat(f"{prefix}{name}.")
            else:
                yield prefix + name, child


_ONE_TENSOR = Branch(tensors=1, branches=0, depth=0)
_CONTAINERS = (dict, list, tuple, Instance)
_NODES = (Branch, StoredTensor, Unreadable)
_PLAIN = frozenset((str, bytes, int, float, bool, type(None)))
_WORK_PER_CONTAINER = 10


def tensor_tree(content: Any, budget: limits.Budget | None) -> Branch:
    """What is in memory already has no budget."""
    if isinstance(content, Leaf):
        content = {"tensor": content}
    return _Pruner(budget).prune(content, 0) or Branch()


def is_optimizer(value: Any) -> bool:
    keys = mapping(value) or attributes(value)
    return "param_groups" in keys and "state" in keys


class _Pruner:
    def __init__(self, budget: limits.Budget | None) -> None:
        self._seen: dict[int, Branch | None] = {}
        self._budget = budget
        self._most_names = budget.allowed_names if budget else limits.MAX_TENSORS

    def prune(self, value: Any, depth: int) -> Branch | None:
        if id(value) in self._seen:
            return self._seen[id(value)]
        limits.check("the depth of nesting", depth, limits.MAX_NESTING)
        self._seen[id(value)] = None  # What a container that holds itself finds there.
        branch, position, work = Branch(), 0, _WORK_PER_CONTAINER
        for position, (key, child) in enumerate(self._children(value)):
            if type(child) in _PLAIN or (type(child) in _CONTAINERS and not child):
                continue
            work += 1
            if isinstance(child, _CONTAINERS):
                child = self.prune(child, depth + 1)
            if child is not None and isinstance(child, _NODES):
                branch.add(str(key if isinstance(key, str | int) else position), child)
                work += 4
                if branch.tensors > self._most_names:
                    break
        self._spend(work + position // 4)
        if not branch.children:
            return None
        branch.check_size(self._most_names)
        branch.is_module = "_modules" in attributes(value) or "_metadata" in attributes(value)
        branch.is_optimizer = is_optimizer(value)
        self._seen[id(value)] = branch
        return branch

    def _children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        if isinstance(value, dict):
            return value.items()
        if isinstance(value, list | tuple):
            return enumerate(value)
        if not isinstance(value, Instance):
            return ()
        fields = attributes(value)
        if "_modules" in fields:
            return self._module_children(fields)
        if value.items or value.elements or fields:
            return (value.items or fields).items() or enumerate(value.elements)
        # A named tuple keeps its fields in its arguments, a slotted dataclass in its state.
        return self._children(
            value.state if isinstance(value.state, list | tuple) else value.arguments
        )

    def _module_children(self, fields: Mapping[Any, Any]) -> Iterable[tuple[Any, Any]]:
        """The entries that ``state_dict()`` would give."""
        unsaved = fields.get("_non_persistent_buffers_set") or []
        if isinstance(unsaved, Instance):  # Below protocol 4, a set is a call with a list.
            unsaved = unsaved.arguments[0] if unsaved.arguments else []
        buffers = mapping(fields.get("_buffers")).items()
        self._spend(len(unsaved) + len(buffers))
        skipped = {name for name in unsaved if isinstance(name, str)}
        return chain(
            mapping(fields.get("_parameters")).items(),
            ((name, buffer) for name, buffer in buffers if name not in skipped),
            mapping(fields["_modules"]).items(),
        )

    def _spend(self, units: int) -> None:
        if self._budget:
            self._budget.spend(units)
