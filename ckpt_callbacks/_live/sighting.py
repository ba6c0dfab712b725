"""What one check saw, as numbers that ranks can combine by taking their maximum."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from ckpt_callbacks._core.figures import Totals
from ckpt_callbacks._core.model.tensors import TensorInfo


class TensorSighting(NamedTuple):
    """One tensor since the previous check. Flags are 0 or 1."""

    ignored: float = 0
    trainable: float = 0
    expect_frozen: float = 0
    guarded: float = 0  # frozen, and fingerprinted
    unreadable: float = 0  # not a flag: the reason, as an Unread
    new: float = 0  # it has no earlier snapshot to compare with
    measured: float = 0  # its row of totals is filled in
    estimated: float = 0
    moved: float = 0
    reverted: float = 0  # what seemed movement at the previous check was undone afterwards

    held: float = 0
    mastered: float = 0
    line_search: float = 0
    scheduled: float = 0
    rate: float = 0
    highest_rate: float = 0
    rate_rising: float = 0
    warming_up: float = 0
    update_per_rate: float = 0
    own_steps: float = 0
    unstepped_steps: float = 0

    followed: float = 0
    hooked: float = 0
    out_of_sight: float = 0  # an engine keeps its gradient
    looks: float = 0
    present: float = 0
    size: float = 0
    arrivals: float = 0
    arrival_size: float = 0
    leftover_steps: float = 0
    in_eval: float = 0
    forward: float = 0

    replicated: float = 0  # data parallelism should keep it equal on all ranks
    differs: float = 0  # between the ranks that hold it whole


class RunSighting(NamedTuple):
    real_steps: float = 0  # since the previous check
    skipped_steps: float = 0
    minus_zero_rate_steps: float = 0  # negated, since any rank's positive rate ends the streak
    stalled_batches: float = 0
    accumulates: float = 0  # backward has added to the gradients during a stall
    not_accumulating: float = 0
    has_optimizer: float = 0
    outsiders: float = 0
    stale_outsiders: float = 0
    unwatched_values: float = 0
    drifts_on_purpose: float = 0  # local SGD, or uneven inputs under Join
    out_of_memory: float = 0


@dataclass(frozen=True)
class Sighting:
    infos: tuple[TensorInfo, ...]
    tensors: list[TensorSighting]
    totals: Totals
    run: RunSighting
    # For each tensor, on a rank that has others: its digest, if this rank holds it whole.
    digests: list[int | None]
