"""Find the models in a file's content, and choose one."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch

from ckpt_callbacks._checkpoints import limits, naming
from ckpt_callbacks._checkpoints.pickled import Instance, mapping
from ckpt_callbacks._checkpoints.steps import step_from_content
from ckpt_callbacks._checkpoints.tensors import StoredTensor
from ckpt_callbacks._checkpoints.tree import Branch, Leaf, is_optimizer, tensor_tree
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files.faults import NotWeightsError, fault, some

ALL_MODELS = "*"
TOP_LEVEL = "."
_NO_MODEL = 3


@dataclass
class Choice:
    """One model's tensors, and the keys of the others that were on offer."""

    tensors: dict[str, Leaf]
    key: str | None = None
    other_keys: list[str] = field(default_factory=list)
    step: int | None = None
    notes: list[str] = field(default_factory=list)
    is_export: bool = False  # TorchScript


class UnknownKeyError(CheckpointError):
    def __init__(self, message: str, keys: tuple[str, ...] = ()) -> None:
        super().__init__(message)
        self.keys = keys


def unknown_key(path: str, key: str, keys: list[str]) -> UnknownKeyError:
    offer = f"choose from {some(keys, 20)}" if keys else "it holds one model, so leave the key out"
    return UnknownKeyError(str(fault(path, f"nothing under the key {key!r}; {offer}")), tuple(keys))


def choose_model(
    path: str, content: Any, key: str | None, budget: limits.Budget | None = None
) -> Choice:
    tree = tensor_tree(content, budget)
    models = _models(tree)
    step = step_from_content(content)
    if not models and (key is None or not tree.children):
        _refuse_other_content(path, content, tree)
        return Choice({}, step=step)
    keys = list(models)
    if key is None:
        key = keys[0]
        if keys == [TOP_LEVEL]:
            return Choice(models[key], step=step)
    if key == ALL_MODELS:
        return Choice(merged(models), key, step=step)
    if not (tensors := models.get(key) or _under(dict(tree.flat()), key)):
        # A submodule of the default model, such as the generator of a LightningModule.
        if not keys or not (tensors := _under(models[keys[0]], key)):
            raise unknown_key(path, key, [] if keys == [TOP_LEVEL] else keys)
        keys = keys[1:]
    return Choice(tensors, key, [other for other in keys if other != key], step)


def merged(models: dict[str, dict[str, Leaf]]) -> dict[str, Leaf]:
    return {
        name if key == TOP_LEVEL else f"{key}.{name}": tensor
        for key, tensors in models.items()
        for name, tensor in tensors.items()
    }


def _under(tensors: dict[str, Leaf], key: str) -> dict[str, Leaf]:
    prefix = key.replace("/", ".") + "."
    return {name[len(prefix) :]: leaf for name, leaf in tensors.items() if name.startswith(prefix)}


@dataclass
class _Group:
    path: tuple[str, ...]
    tensors: dict[str, Leaf]
    is_module: bool

    @property
    def key(self) -> str:
        return ".".join(self.path) or TOP_LEVEL

    def doubt(self) -> int:
        """0 for a state dict, 1 for loose tensors, 2 for a state dict in an odd place."""
        if any(map(naming.is_training_state, self.path)):
            return 2 if self.is_module else _NO_MODEL
        named = bool(self.path) and naming.names_a_model(self.path[-1])
        layered = any("." in name or name in ("weight", "bias") for name in self.tensors)
        return 0 if self.is_module or named or layered else 1

    def values(self) -> int:
        stored = (leaf for leaf in self.tensors.values() if isinstance(leaf, StoredTensor))
        return sum(tensor.numel for tensor in stored if tensor.dtype.is_floating_point)


def _models(tree: Branch) -> dict[str, dict[str, Leaf]]:
    """The candidates by key, the best default first."""
    groups = [(group.doubt(), group) for group in _groups(tree, ()) if group.tensors]
    least = min((doubt for doubt, _ in groups), default=0)
    best = [group for doubt, group in groups if doubt == least != _NO_MODEL]
    best.sort(key=lambda group: (naming.preference(".".join(group.path)), -group.values()))
    return {group.key: group.tensors for group in best}


def _groups(branch: Branch, path: tuple[str, ...]) -> Iterator[_Group]:
    if branch.is_optimizer:
        return
    if branch.is_module and not branch.holds_optimizer():  # Some loops add it to the state dict.
        yield _Group(path, dict(branch.flat()), is_module=True)
        return
    own: dict[str, Leaf] = {}
    inner: dict[str, Branch] = {}
    for name, child in branch.children.items():
        if not isinstance(child, Branch):
            own[name] = child
        elif "." in name or name == "_extra_state":
            own.update(child.flat(f"{name}."))
        elif not child.is_optimizer:
            inner[name] = child
    layers = {name: child for name, child in inner.items() if not naming.is_training_state(name)}
    if len(layers) + bool(path and own) > 1 and all(map(_is_layer, layers.items())):
        for name, child in layers.items():
            own.update(child.flat(f"{name}."))
            del inner[name]
    if not path and not branch.is_module:
        own = {name: leaf for name, leaf in own.items() if not _is_random_state(name, leaf)}
    yield _Group(path, own, branch.is_module)
    for name, child in inner.items():
        yield from _groups(child, (*path, name))


def _is_layer(item: tuple[str, Branch | Leaf]) -> bool:
    """Whether this is part of a model kept as nested dicts, as in JAX, and no model itself."""
    name, node = item
    if not isinstance(node, Branch):
        return "." not in name
    is_model = node.is_module or node.is_optimizer or naming.names_a_model(name)
    return not is_model and all(map(_is_layer, node.children.items()))


def _is_random_state(name: str, leaf: Leaf) -> bool:
    is_bytes = isinstance(leaf, StoredTensor) and leaf.dtype == torch.uint8
    is_named = name in ("cpu", "cuda", "torch_manual_seed") or naming.is_training_state(name)
    return is_bytes and is_named and "." not in name


def _refuse_other_content(path: str, content: Any, tree: Branch) -> None:
    """Pass only what was meant to be a model and came out empty."""
    items = mapping(content)
    if _is_empty_mapping(content) or list(items) == ["__metadata__"]:
        return
    empty = [name for name, value in items.items() if _is_empty_mapping(value)]
    named = [name for name in empty if isinstance(name, str) and not naming.is_training_state(name)]
    if named and not is_optimizer(content):
        return
    if is_optimizer(content) or tree.holds_optimizer():
        cause = "this is optimizer state, not model weights"
    elif tree.children:
        cause = f"this is training state ({some(list(tree.children))}), not model weights"
    else:
        cause = "the file holds no tensors"
    raise fault(path, cause, NotWeightsError)


def _is_empty_mapping(value: Any) -> bool:
    if isinstance(value, Instance):
        return getattr(value.maker, "name", None) == "OrderedDict" and not value.items
    return isinstance(value, dict) and not value
