"""The weights of a TorchScript file, under the names that its ``state_dict()`` gives them.

The pickle holds each module's attributes. Which of them are parameters and buffers is said only in
the head of its class, among the archive's code. That is searched as text, and never compiled.
"""

import re
from typing import Any

from ckpt_callbacks._checkpoints import limits
from ckpt_callbacks._checkpoints.formats.archive import Archive
from ckpt_callbacks._checkpoints.formats.torch_file import read_record
from ckpt_callbacks._checkpoints.pickled import Global, Instance, attributes
from ckpt_callbacks._checkpoints.tensors import StoredTensor, Unreadable
from ckpt_callbacks._checkpoints.tree import Leaf
from ckpt_callbacks._files.faults import FormatError, NotWeightsError, fault

_MODULE = Global("torch.jit", "ScriptModule")
_CLASS_HEAD = re.compile(
    rb"\nclass ([^\s(]+)\(Module\):\n  __parameters__ = \[(.*)\]\n(?:  __buffers__ = \[(.*)\])?"
)
_WORK_PER_MODULE = 20
_WORK_PER_SOURCE = 200
_FROZEN = (
    "a frozen or optimized TorchScript file, or a traced function, whose weights are constants "
    "without names; save the module before torch.jit.freeze, or its state_dict()"
)


def read_torch_zip(archive: Archive, root: str) -> Any:
    """What ``torch.save`` or ``torch.jit.save`` wrote."""
    content = read_record(archive, root)
    if f"{root}constants.pkl" not in archive:
        return content
    modules = _Modules(archive, root)
    if (module := modules.rebuilt(content, 0)) is None:
        raise FormatError("the file is damaged: a TorchScript archive without its module's class")
    # Freezing also removes `training`. It leaves the attributes that it was told to preserve.
    if not modules.has_weights or "training" not in attributes(content):
        constants = read_record(archive, root, "constants")
        if constants and not modules.has_weights:
            raise fault(archive.file.path, _FROZEN, NotWeightsError)
        for index, constant in enumerate(constants):
            if isinstance(constant, StoredTensor) and constant.numel > 1:
                archive.file.budget.spend(_WORK_PER_MODULE)
                reason = "frozen into a TorchScript constant"
                module.state["_parameters"][f"CONSTANTS.c{index}"] = Unreadable(reason)
    return module


def is_scripted(content: Any) -> bool:
    return isinstance(content, Instance) and content.maker is _MODULE


class _Modules:
    """Gives scripted modules the form of pickled ``nn.Module``s."""

    def __init__(self, archive: Archive, root: str) -> None:
        self._archive, self._root, self._budget = archive, root, archive.file.budget
        self._sources: dict[str, dict[str, set[str] | None]] = {}
        self._done: dict[Instance, Instance] = {}
        self.has_weights = False

    def rebuilt(self, value: Any, depth: int) -> Instance | None:
        """None for anything but a module."""
        if not (isinstance(value, Instance) and isinstance(value.maker, Global)):
            return None
        classes = self._classes_in(value.maker.module)
        if value.maker.name not in classes:
            return None
        if value not in self._done:
            limits.check("the depth of nesting", depth, limits.MAX_NESTING)
            state = self._state(value, classes[value.maker.name], depth)
            self.has_weights |= bool(state["_parameters"])
            self._done[value] = Instance(_MODULE, (), state)
        return self._done[value]

    def _state(self, value: Instance, saved: set[str] | None, depth: int) -> dict[str, Any]:
        own: dict[str, Leaf] = {}
        inner: dict[str, Instance] = {}
        self._budget.spend(_WORK_PER_MODULE + 2 * len(attributes(value)))
        if not isinstance(value.state, dict):
            own["_state"] = Unreadable("packed by a TorchScript module's own __getstate__")
        for name, item in attributes(value).items():
            if isinstance(item, Leaf):
                if saved is None or name in saved:
                    own[name] = item
            elif module := self.rebuilt(item, depth + 1):
                inner[name] = module
            elif name == "_packed_params":
                own[name] = Unreadable("quantized with torch.ao")
        return {"_parameters": own, "_modules": inner}

    def _classes_in(self, module: str) -> dict[str, set[str] | None]:
        """The parameters and buffers of each class. None where old torch listed no buffers."""
        if module not in self._sources:
            classes = self._sources[module] = {}
            if source := self._archive.get(f"{self._root}code/{module.replace('.', '/')}.py"):
                self._budget.spend(_WORK_PER_SOURCE + source.size // 12)
                for head in _CLASS_HEAD.finditer(b"\n" + source.read(0, source.size)):
                    self._budget.spend(_WORK_PER_MODULE + len(head[0]) // 2)
                    name, *lists = (text.decode(errors="replace") for text in head.groups(b""))
                    listed = {item[1:] for item in "".join(lists).split('", ')}
                    classes[name] = None if head[3] is None else listed
        return self._sources[module]
