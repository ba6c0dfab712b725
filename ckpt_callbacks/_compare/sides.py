"""A path, a URL, a state dict or a module as one side of a comparison."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from ckpt_callbacks._checkpoints import Checkpoint, open_checkpoint
from ckpt_callbacks._checkpoints.models import UnknownKeyError, choose_model
from ckpt_callbacks._compare.tensors import AnyTensor, View, read
from ckpt_callbacks._compat.torch_modules import locate
from ckpt_callbacks._core.model.names import plain_names
from ckpt_callbacks._diff.readable import why_unreadable
from ckpt_callbacks._files.faults import blaming, fault

Source = str | os.PathLike[str] | Mapping[str, Any] | nn.Module
_CONTAINERS = Mapping, nn.Module, list


@dataclass(eq=False)
class Side:
    label: str
    tensors: dict[str, AnyTensor]  # by name, without wrappers
    step: int | None = None
    notes: list[str] = field(default_factory=list)
    owners: dict[str, nn.Module] = field(default_factory=dict)
    unreadable: frozenset[str] = frozenset()  # left out of `tensors`; the notes say why
    verify_unchanged: Callable[[], None] = lambda: None
    factors: dict[str, AnyTensor] = field(default_factory=dict)  # of an adapter merged into it


@contextmanager
def both_sides(before: Source, after: Source, key: str | None) -> Iterator[list[Side]]:
    """A side that holds just one model needs no ``key``, provided that the other has it."""
    with ExitStack() as files:
        sides, refusals = [], []
        for source, argument in ((before, "before"), (after, "after")):
            try:
                sides.append(_side(source, argument, key, files))
            except UnknownKeyError as error:
                sides.append(_side(source, argument, None, files))
                sides[-1].notes.append(f"has no key {key!r}, so its only model was used.")
                refusals.append(error)
                if len(error.keys) > 1 or len(refusals) == 2:
                    raise max(refusals, key=lambda refusal: len(refusal.keys)) from None
        yield sides


def stored_side(checkpoint: Checkpoint) -> Side:
    return Side(
        checkpoint.path,
        _renamed(checkpoint.tensors),
        checkpoint.step,
        [note.removeprefix(f"{checkpoint.path}: ") for note in checkpoint.notes],
        unreadable=frozenset(plain_names(checkpoint.unreadable)),
        verify_unchanged=checkpoint.verify_unchanged,
    )


def _side(source: object, argument: str, key: str | None, files: ExitStack) -> Side:
    if isinstance(source, str | os.PathLike):
        return stored_side(files.enter_context(open_checkpoint(source, key=key)))
    if isinstance(source, nn.Module):
        side = _module_side(source, argument)
        if key:
            side = _nested_side(side.tensors, argument, key)
    elif not isinstance(source, Mapping):
        raise TypeError(
            f"{argument} takes a path, a state dict or a module, not {type(source).__name__}"
        )
    elif key or any(issubclass(kind, _CONTAINERS) for kind in set(map(type, source.values()))):
        side = _nested_side(source, argument, key)
    else:
        side = Side(argument, _renamed(_tensors_in(source)))
    if not side.tensors:
        raise fault(argument, "it holds no tensors")
    return side


def _renamed(tensors: Mapping[str, AnyTensor]) -> dict[str, AnyTensor]:
    return {name: tensors[key] for name, key in plain_names(tensors).items()}


def _tensors_in(state: Mapping[Any, Any]) -> dict[str, Tensor]:
    return {str(key): value for key, value in state.items() if isinstance(value, Tensor)}


def _module_side(module: nn.Module, label: str) -> Side:
    side = Side(label, {})
    for key, tensor in _tensors_in(module.state_dict()).items():
        name, owner = locate(module, key)
        side.tensors[name], side.owners[name] = tensor, owner
    return side


def _nested_side(content: Mapping[Any, Any], label: str, key: str | None) -> Side:
    """Choose from a loaded checkpoint just as from its file."""
    with blaming(label):
        choice = choose_model(label, _as_stored(content, {}), key or None)
    held = {name: leaf.source for name, leaf in choice.tensors.items() if isinstance(leaf, _Held)}
    if choice.other_keys and not key:
        others = ", ".join(map(repr, choice.other_keys))
        choice.notes.append(
            f"holds several models; chose {choice.key!r}. key= can choose {others}."
        )
    return Side(label, _renamed(held), choice.step, choice.notes)


def _as_stored(value: Any, seen: dict[int, Any]) -> Any:
    if isinstance(value, Tensor):
        return _Held(value)
    if isinstance(value, nn.Module):
        return {name: _as_stored(t, seen) for name, t in _module_side(value, "").tensors.items()}
    if not isinstance(value, Mapping | list | tuple):
        return value
    if id(value) not in seen:
        copy: dict[Any, Any] = {}
        # Entered first, as a container may hold itself; kept alive, so that its id stays its own.
        seen[id(value)] = copy, value
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        copy.update((name, _as_stored(item, seen)) for name, item in items)
    return seen[id(value)][0]


class _Held(View):
    """A tensor in memory, in the form that the choice of a model works on."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor, () if why_unreadable(tensor) else tensor.shape, tensor.dtype)

    def read(self, start: int, stop: int, out: Tensor | None = None) -> Tensor:
        return read(self.source, start, stop)
