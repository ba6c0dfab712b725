"""Every tensor of the models, under the name that the user knows it by."""

import weakref
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from ckpt_callbacks._compat.torch_distributed import Replicas
from ckpt_callbacks._compat.torch_modules import unwrapped, wrappers_around
from ckpt_callbacks._compat.torch_shards import Released
from ckpt_callbacks._compat.torch_tensors import version
from ckpt_callbacks._live.model.walk import ModelWalk, TensorEntry


class ModelIndex:
    """The one holder of the run's models. Every other part finds them here when it needs them."""

    def __init__(self) -> None:
        self.entries: dict[str, TensorEntry] = {}
        self.replicas = Replicas([])
        self._models: dict[str, weakref.ref[nn.Module]] = {}
        self._wrappers: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._given: list[nn.Module] = []
        self._kept_alive: list[nn.Module] = []

    def add(self, models: Mapping[str, nn.Module], wrappers: Iterable[nn.Module] = ()) -> None:
        """``wrappers`` are around the models, and are where FSDP keeps the weights."""
        around = [*wrappers, *models.values()]
        self._given += models.values()
        self._kept_alive += [*around, *wrappers_around(around)]
        self._wrappers.update(self._kept_alive)
        self._models |= {prefix: weakref.ref(unwrapped(model)) for prefix, model in models.items()}
        self.replicas = Replicas(self._kept_alive)

    @property
    def prefixes(self) -> list[str]:
        return list(self._models)

    def find(self, names: Iterable[str]) -> list[TensorEntry]:
        """Those of these tensors that this rank has."""
        return [self.entries[name] for name in names if name in self.entries]

    def model_of(self, name: str) -> tuple[nn.Module | None, list[str]]:
        """The model that holds a tensor, and the segments of its name within that."""
        fitting = (prefix for prefix in self._models if not prefix or name.startswith(f"{prefix}."))
        prefix = max(fitting, key=len)
        return self._models[prefix](), name[len(prefix) + bool(prefix) :].split(".")

    def modules(self) -> Iterator[nn.Module]:
        return (module for model in self._given for module in model.modules())

    def parameters(self) -> Iterator[Tensor]:
        return (parameter for model in self._given for parameter in model.parameters())

    @property
    def is_sharded(self) -> bool:
        return any(entry.shard.is_sharded for entry in self.entries.values())

    def spans_ranks(self) -> bool:
        self.refresh()
        return self.replicas.are_whole or self.is_sharded

    def main_device(self) -> torch.device:
        """Where most values are; an accelerator if there is one: the rest may be offloaded."""
        values: Counter[torch.device] = Counter()
        for entry in self.entries.values():
            values[entry.shard.compute_device] += entry.info.values
        usable = [device for device in values if device.type != "meta"]
        return max(usable, key=lambda d: (d.type != "cpu", values[d]), default=torch.device("cpu"))

    def refresh(self) -> None:
        """Walk the models again: layers are added, replaced and unfrozen during a run."""
        models = {key: model for key, ref in self._models.items() if (model := ref()) is not None}
        if len(models) < len(self._models):
            return
        walk = ModelWalk(self.entries, self._wrappers)
        for prefix, model in models.items():
            walk.add_model(prefix, model)
        walk.add_unregistered()
        self.entries = walk.finish()

    def versions(self) -> list[int]:
        """They change when a parameter is written to in the ordinary way, as by loading."""
        entries = (e for e in self.entries.values() if e.info.values and not e.info.is_buffer)
        return [version(entry.shard.tensor) for entry in entries]

    def release(self) -> None:
        """Let the models be freed. What is known of their tensors stays, without the values."""
        self._given, self._kept_alive, self.replicas, nowhere = [], [], Replicas([]), nn.Module()
        self.entries = {
            name: TensorEntry(entry.info, Released(entry.shard), nowhere)
            for name, entry in self.entries.items()
        }

    @contextmanager
    def current(self) -> Iterator[None]:
        """The tensors as they are now. After ``release()``, only within this block."""
        try:
            self.refresh()
            yield
        finally:
            if not self._kept_alive:
                self.release()
