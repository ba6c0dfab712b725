"""Let ranks act together without ever hanging.

A collective is safe only when every rank enters it. So ranks first meet in the process group's
key-value store, where waiting can time out and a rank that has left can say so. One atomic write
decides each meeting, so either all ranks go on to the collective or none does.
"""

from __future__ import annotations

import hashlib
import json
import time
from contextlib import suppress
from enum import Enum, auto
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import distributed

# Ranks have just finished the same batch, so they normally arrive within milliseconds.
PATIENCE_SECONDS = 30.0
# For a rank that may well never come: it has run out of batches, or it has no monitor.
SHORT_PATIENCE_SECONDS = 2.0
# Inside a check the others are known to be on their way, however large their share of the work.
_PATIENCE_INSIDE_A_CHECK = 600.0
_MOST_MISSED_MEETINGS = 2
_SHORTEST_PAUSE, _LONGEST_PAUSE = 1e-4, 0.05

# Why a rank has left. Any other text describes a fault.
_CLOSED, _LOST = "closed", "lost"


class RankFault(Exception):
    """Another rank's monitor has switched itself off."""


class _Outcome(Enum):
    MET = auto()
    MISSED = auto()
    LEFT = auto()


class Ranks:
    def __init__(self) -> None:
        self.device = torch.device("cpu")  # the model's
        active = distributed.is_available() and distributed.is_initialized()
        self.rank = distributed.get_rank() if active else 0
        self.size = distributed.get_world_size() if active else 1
        self.together = self.size > 1  # false for good once a rank has left
        self.lost = False  # ranks stopped coming to checks without saying so
        self._missed = 0
        self._parting = False
        self._shared: dict[str, dict[int, bytes]] = {}  # each topic's latest payloads, by digest
        if self.together:
            self._place = _MeetingPlace(self.rank, self.size)

    def meet(self, uneven: bool = False) -> bool:
        """Whether every rank has come to this check. Only then may they reduce and share."""
        if self._parting or not distributed.is_available() or not distributed.is_initialized():
            self.leave()
        if not self.together:
            return False
        outcome = self._attend(self._patience(uneven))
        self._missed = self._missed + 1 if outcome is _Outcome.MISSED else 0
        if self._missed >= _MOST_MISSED_MEETINGS:
            self.lost = not uneven
            self._leave(_LOST if self.lost else _CLOSED)
        return outcome is _Outcome.MET

    def part_after_this_check(self) -> None:
        """For all ranks to call together, when their next checks would not be the same one."""
        self._parting = True

    def leave(self, fault: str | None = None) -> None:
        self._leave(_CLOSED if fault is None else f"On rank {self.rank}: {fault}")

    def maximum(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._reduce(array, distributed.ReduceOp.MAX)

    def sum(self, array: NDArray[Any]) -> NDArray[Any]:
        return self._reduce(array, distributed.ReduceOp.SUM)

    def share(self, topic: str, payload: bytes) -> list[bytes]:
        """Every rank's payload. Equal ones travel once, and not again while they stay the same."""
        labels = np.zeros((self.size, 2), dtype=np.int64)
        labels[self.rank] = _digest(payload), len(payload)
        digests, lengths = self.sum(labels).T.tolist()
        known = self._shared.get(topic, {})
        if len(set(digests)) == 1:
            known = {digests[0]: payload}
        elif news := {d: n for d, n in zip(digests, lengths, strict=True) if d not in known}:
            known = known | self._exchange(news, payload)
        self._shared[topic] = {digest: known[digest] for digest in digests}
        return [known[digest] for digest in digests]

    def share_json(self, value: Any) -> list[Any]:
        return [json.loads(payload) for payload in self.share("json", json.dumps(value).encode())]

    def _patience(self, uneven: bool) -> float:
        if uneven:
            return SHORT_PATIENCE_SECONDS
        if self._place.everyone_has_a_monitor():
            return PATIENCE_SECONDS
        # After a batch that all ranks took part in, a monitor that is still missing never comes.
        return SHORT_PATIENCE_SECONDS if self._missed else PATIENCE_SECONDS / 2

    def _exchange(self, lengths: dict[int, int], own: bytes) -> dict[int, bytes]:
        """Each rank fills in its payload's place in a buffer of zeros."""
        places = {digest: np.zeros(length, np.uint8) for digest, length in lengths.items()}
        if _digest(own) in places:
            places[_digest(own)] = np.frombuffer(own, np.uint8)
        filled = self.maximum(np.concatenate(list(places.values())))
        pieces = np.split(filled, np.cumsum(list(lengths.values()))[:-1])
        return {digest: piece.tobytes() for digest, piece in zip(lengths, pieces, strict=True)}

    def _reduce(self, array: NDArray[Any], operation: Any) -> NDArray[Any]:
        device = collective_device(distributed.get_backend_config(), self.device)
        tensor = torch.tensor(array, device=device).contiguous()
        # Any line since the last meeting may have failed on one rank alone.
        if self._attend(_PATIENCE_INSIDE_A_CHECK) is not _Outcome.MET:
            raise RankFault("Another rank left in the middle of a check.")
        distributed.all_reduce(tensor, operation)
        return tensor.cpu().numpy()

    def _attend(self, patience: float) -> _Outcome:
        try:
            if self._place.wait(patience):
                return _Outcome.MET
            reason = self._place.why_a_rank_left()
        except RuntimeError:  # the rank that hosted the store has exited
            reason = _CLOSED
        if reason is None:
            return _Outcome.MISSED
        self.together, self.lost = False, reason == _LOST
        if reason not in (_CLOSED, _LOST):
            raise RankFault(reason)
        return _Outcome.LEFT

    def _leave(self, reason: str) -> None:
        if self.together:
            self.together = False
            with suppress(RuntimeError):
                self._place.leave(reason)


class _MeetingPlace:
    """The keys that one monitor, with its twins on the other ranks, keeps in the store."""

    def __init__(self, rank: int, size: int) -> None:
        store = distributed.distributed_c10d._get_default_store()
        # Counted in the store, which can outlive a restarted process.
        instance = store.add(f"ckpt_callbacks/monitors/{rank}", 1)
        self._store = distributed.PrefixStore(f"ckpt_callbacks/{instance}", store)  # type: ignore[attr-defined]
        self._present = self._store.add("present", 1)
        self._size = size
        self._meeting, self._oldest_kept = 0, 1

    def wait(self, patience: float) -> bool:
        """Whether all ranks arrive in time. They all get the same answer."""
        self._meeting += 1
        store, outcome = self._store, f"outcome/{self._meeting}"
        is_last = store.add(f"arrivals/{self._meeting}", 1) == self._size
        start = time.monotonic()
        # The store's own wait() cannot watch two keys, and logs an error when it times out.
        while not (is_last or store.check([outcome]) or store.check(["left"])):
            if (waited := time.monotonic() - start) > patience:
                break
            time.sleep(min(max(waited / 8, _SHORTEST_PAUSE), _LONGEST_PAUSE))
        if store.compare_set(outcome, "", "met" if is_last else "missed") != b"met":
            return False
        past, self._oldest_kept = range(self._oldest_kept, self._meeting), self._meeting
        for meeting in past if is_last else ():
            with suppress(RuntimeError):  # not every store can delete
                store.delete_key(f"arrivals/{meeting}")
                store.delete_key(f"outcome/{meeting}")
        return True

    def everyone_has_a_monitor(self) -> bool:
        if self._present < self._size:
            with suppress(RuntimeError):
                self._present = self._store.add("present", 0)
        return self._present == self._size

    def leave(self, reason: str) -> None:
        self._store.compare_set("left", "", reason)

    def why_a_rank_left(self) -> str | None:
        return self._store.get("left").decode() if self._store.check(["left"]) else None


def _digest(payload: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(payload, digest_size=7).digest(), "big")


def collective_device(backends: str, model_device: torch.device) -> torch.device:
    """A device that the backend accepts. ``backends`` reads like ``"cpu:gloo,cuda:nccl"``."""
    types = [pair.partition(":")[0] for pair in backends.split(",")]
    if "cpu" in types:
        return torch.device("cpu")
    return model_device if model_device.type in types else torch.device(types[0])
