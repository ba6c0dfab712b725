"""Let ranks act together without ever hanging.

A collective is safe only when every rank enters it. So ranks first meet in the process group's
key-value store, where waiting can time out and a rank that has left can say so. One atomic write
decides each meeting, so either all ranks go on to the collectives or none does.
"""

from __future__ import annotations

import hashlib
import itertools
import json
import time
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

# Ranks have just finished the same batch, so they normally arrive within milliseconds.
PATIENCE_SECONDS = 30.0
_UNEVEN_PATIENCE_SECONDS = 1.0
_MOST_MISSED_MEETINGS = 2
_FAULT = "fault: "

_instances = itertools.count()


class RankFault(Exception):
    """Another rank's monitor has switched itself off."""


class Ranks:
    def __init__(self) -> None:
        self.device = torch.device("cpu")  # the model's
        active = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if active else 0
        self.size = distributed.get_world_size() if active else 1
        self.together = self.size > 1  # false for good once a rank has left
        self.lost = False  # ranks stopped coming to meetings without saying so
        self._meetings = self._missed = 0
        self._shared: dict[int, bytes] = {}
        if self.together:
            store = distributed.distributed_c10d._get_default_store()
            self._store = distributed.PrefixStore(f"ckpt_callbacks/{next(_instances)}", store)

    def meet(self, uneven: bool = False) -> bool:
        """Whether every rank is here. Only then may ``reduce`` and ``share`` be called."""
        if not self.together:
            return False
        self._meetings += 1
        try:
            met = self._wait(_UNEVEN_PATIENCE_SECONDS if uneven else PATIENCE_SECONDS)
            reason = (
                self._store.get("left").decode()
                if not met and self._store.check(["left"])
                else None
            )
        except RuntimeError:  # the rank that hosted the store has exited
            met, reason = False, "closed"
        self._missed = 0 if met else self._missed + 1
        if reason is not None:
            self.together, self.lost = False, reason == "lost"
            if reason.startswith(_FAULT):
                raise RankFault(reason.removeprefix(_FAULT))
        elif self._missed >= _MOST_MISSED_MEETINGS:
            self.lost = not uneven
            self._leave("lost" if self.lost else "uneven")
        return met

    def leave(self, fault: str | None = None) -> None:
        self._leave("closed" if fault is None else f"{_FAULT}on rank {self.rank}, {fault}")

    def reduce(self, array: NDArray[Any], operation: Any) -> NDArray[Any]:
        device = collective_device(distributed.get_backend_config(), self.device)
        tensor = torch.from_numpy(np.ascontiguousarray(array)).to(device)
        distributed.all_reduce(tensor, operation)
        return tensor.cpu().numpy()

    def share(self, payload: bytes) -> list[bytes]:
        """Every rank's payload. One that is the same as last time costs no traffic."""
        digest = int.from_bytes(hashlib.blake2b(payload, digest_size=7).digest(), "big")
        if digest not in self._shared:
            self._store.set(f"payload/{digest}", zlib.compress(payload))  # type: ignore[arg-type]
            self._shared[digest] = payload
        mine = np.zeros(self.size, dtype=np.int64)
        mine[self.rank] = digest
        digests = self.reduce(mine, distributed.ReduceOp.SUM).tolist()
        for key in set(digests) - self._shared.keys():
            self._shared[key] = zlib.decompress(self._store.get(f"payload/{key}"))
        return [self._shared[key] for key in digests]

    def share_json(self, value: Any) -> list[Any]:
        return [json.loads(payload) for payload in self.share(json.dumps(value).encode())]

    def _wait(self, patience: float) -> bool:
        store, arrivals, outcome = (
            self._store,
            f"arrivals/{self._meetings}",
            f"outcome/{self._meetings}",
        )
        if store.add(arrivals, 1) == self.size:
            store.compare_set(outcome, "", "met")
            # Everyone is past the previous meeting, so its keys can go.
            with suppress(RuntimeError):
                store.delete_key(f"arrivals/{self._meetings - 1}")
                store.delete_key(f"outcome/{self._meetings - 1}")
        deadline, pause = time.monotonic() + patience, 1e-4
        while not store.check([outcome]) and not store.check(["left"]):
            if time.monotonic() > deadline:
                break
            time.sleep(pause)
            pause = min(pause * 1.5, 0.02)
        return store.compare_set(outcome, "", "missed") == b"met"

    def _leave(self, reason: str) -> None:
        if self.together:
            self.together = False
            with suppress(RuntimeError):
                self._store.compare_set("left", "", reason)


def collective_device(backends: str, model_device: torch.device) -> torch.device:
    """A device that the backend accepts. ``backends`` reads like ``"cpu:gloo,cuda:nccl"``."""
    types = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    return model_device if model_device.type in types else torch.device(types[0])
