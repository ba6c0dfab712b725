"""What the probes read at a check. Each column declares how the ranks' values combine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, IntEnum, auto
from functools import cache
from typing import TYPE_CHECKING, Annotated, Any, NamedTuple, TypeVar

import numpy as np

from ckpt_callbacks._core.figures import Total, Totals
from ckpt_callbacks._core.model.tensors import TensorInfo

_Reading = TypeVar("_Reading")


class Merge(Enum):
    MAX = auto()
    MIN = auto()
    SUM = auto()  # a tensor's shards add up, and its replicas count once


# Evidence counts when any rank has it, since a shard alone may be empty or at rest.
OnAnyRank = Annotated[bool, Merge.MAX]
Most = Annotated[int, Merge.MAX]
Fewest = Annotated[int, Merge.MIN]
Highest = Annotated[float, Merge.MAX]
Lowest = Annotated[float, Merge.MIN]


@cache
def _defaults(kind: type) -> Any:
    return kind()


class Readings(dict[type, Any]):
    """One tensor's readings, or the run's, by their class. One not taken has its defaults."""

    def __missing__(self, kind: type) -> Any:
        return _defaults(kind)

    if TYPE_CHECKING:

        def __getitem__(self, kind: type[_Reading]) -> _Reading: ...


class Forward(IntEnum):
    """What a tensor's module does in the forward pass."""

    UNKNOWN = 0
    NEVER_RAN = 1
    RAN_WITHOUT_GRADIENTS = 2
    RAN = 3


class Input(IntEnum):
    """What a tensor's module is given."""

    UNKNOWN = 0
    ZEROS = 1  # that no trainable layer has made
    OTHER = 2


class Reach(IntEnum):
    """How far a tensor's values get in a batch in which it has no gradient."""

    UNKNOWN = 0
    UNUSED = 1  # by any operation that runs with gradients on
    UNREAD = 2  # used, in a result that the loss does not read
    LOST = 3  # cut from the graph, and not seen at the loss
    # The rest are cut from the graph, and seen at the loss.
    UNDER_NO_GRAD = 4
    CHECKPOINTED = 5  # reentrantly, with no input that requires a gradient
    CUT = 6

    @property
    def is_proven_cut(self) -> bool:
        return self > Reach.LOST


class Unread(IntEnum):
    """Why a tensor's values cannot be read."""

    NOT = 0
    NO_MEMORY = 1
    ELSEWHERE = 2
    LAYOUT = 3
    SUBCLASS = 4


class FlagReading(NamedTuple):
    ignored: OnAnyRank = False
    trainable: OnAnyRank = False
    expect_frozen: OnAnyRank = False
    fingerprinted: OnAnyRank = False  # frozen, and still checked for any change


class MovementReading(NamedTuple):
    unread: Annotated[Unread, Merge.MAX] = Unread.NOT
    new: OnAnyRank = False  # it has no earlier snapshot to compare with
    measured: OnAnyRank = False  # it has a DeltaReading
    estimated: OnAnyRank = False
    moved: OnAnyRank = False  # since the previous check
    reverted: OnAnyRank = False  # what seemed movement at the previous check was undone afterwards


class DeltaReading(NamedTuple):
    """Since the previous logged check. ``Total`` says how each of its columns combines."""

    totals: Totals = np.zeros(len(Total))


class GradientReading(NamedTuple):
    followed: OnAnyRank = False  # looked at in every step, and not just before the check
    hooked: OnAnyRank = False  # looked at in backward too
    out_of_sight: OnAnyRank = False  # an engine keeps its gradient
    steps_seen: Most = 0
    steps_present: Most = 0
    size: Highest = 0.0  # the largest magnitude
    backward_passes: Most = 0  # that reached it
    backward_size: Highest = 0.0
    leftover_steps: Most = 0  # that used an old gradient while it was frozen
    in_eval: OnAnyRank = False


class OptimizerReading(NamedTuple):
    held: OnAnyRank = False  # an optimizer holds it, or its master copy
    mastered: OnAnyRank = False  # updates collect in a copy of higher precision
    line_search: OnAnyRank = False  # its optimizer stops moving once it has converged
    scheduled: OnAnyRank = False
    rate_is_known: OnAnyRank = False
    rate: Highest = 0.0
    highest_rate: Highest = 0.0
    rate_rising: OnAnyRank = False
    warming_up: OnAnyRank = False  # a schedule has not yet reached its declared peak
    update_per_rate: Highest = 0.0  # a typical value's step, divided by the rate
    new_steps: Most = 0  # its optimizer's real steps at a positive rate, since the previous check
    all_at_zero: OnAnyRank = False  # no group of its optimizer has ever had a positive rate
    unstepped_steps: Most = 0  # the run's real steps since its optimizer last stepped


class ForwardReading(NamedTuple):
    forward: Annotated[Forward, Merge.MAX] = Forward.UNKNOWN
    input: Annotated[Input, Merge.MAX] = Input.UNKNOWN


class ReachReading(NamedTuple):
    traced: OnAnyRank = False  # since the previous check
    reach: Annotated[Reach, Merge.MAX] = Reach.UNKNOWN
    cleared_by_assignment: OnAnyRank = False  # its gradient was, and not by a zero_grad()


class TurnReading(NamedTuple):
    may_get_gradients: OnAnyRank = True  # while its optimizer waits for others


class OriginReading(NamedTuple):
    """The modules around a tensor. A module's depth is the number of segments in its name."""

    library: Most = -1  # the least depth from which installed libraries have built everything
    dicts: Most = 0  # a bit for each depth at which there is one, as for the next
    lists: Most = 0


class ReplicaReading(NamedTuple):
    """For a tensor that this rank holds whole."""

    replicated: OnAnyRank = False  # data parallelism should keep it equal on all ranks
    on_purpose: OnAnyRank = False  # local SGD, or uneven inputs under Join, lets it drift
    highest_digest: Highest = -math.inf
    lowest_digest: Lowest = math.inf

    @property
    def differs(self) -> bool:
        return self.highest_digest > self.lowest_digest


class StepReading(NamedTuple):
    """The run's steps. A real step is one that no gradient scaler skipped."""

    new: Most = 0  # real steps since the previous check
    skipped: Most = 0  # in a row, up to now
    at_zero_rate: Fewest = 0  # in a row; any rank's positive rate ends the streak
    stalled_batches: Most = 0  # since the last step
    overdue_batches: Most = 0  # those beyond the longest stall that a step has ended
    accumulates: OnAnyRank = False  # backward has added to the gradients during a stall
    not_accumulating: OnAnyRank = False  # the declared accumulation cannot explain the stall
    drops_gradients: OnAnyRank = False  # they have come and gone during the stall
    has_optimizer: OnAnyRank = True
    has_several_optimizers: OnAnyRank = False
    latest: Most = 0  # the ranks' own step counts
    earliest: Fewest = 0


class BackwardReading(NamedTuple):
    may_have_run: OnAnyRank = True  # since the previous check
    has_loss: OnAnyRank = False  # the last batch to be traced computed one


class LoopReading(NamedTuple):
    updates_by_hand: OnAnyRank = False  # the user's code reads gradients and writes to tensors


class Lines(NamedTuple):
    """Where each traced tensor was cut off, or its gradient cleared. Text stays on its rank."""

    by_tensor: Mapping[str, str] = {}


class OptimizerLines(NamedTuple):
    built_at: tuple[str, ...] = ()


class OutsiderReading(NamedTuple):
    """The run's trainable tensors that an optimizer holds and the model does not."""

    tensors: Most = 0
    stale: Most = 0  # those of them that get no gradient
    unwatched_values: Most = 0  # in those that do get one, and stand in for none of the model's
    holds_frozen: OnAnyRank = False  # an optimizer holds one of the model's that is not trainable


class UserRuleReading(NamedTuple):
    are_due: OnAnyRank = False


class MemoryReading(NamedTuple):
    ran_out: OnAnyRank = False
    filled_the_device: OnAnyRank = False


@dataclass(frozen=True)
class Observation:
    """All that the probes read at one check, on one rank or merged over all of them."""

    infos: tuple[TensorInfo, ...]
    tensors: list[Readings]  # in the order of ``infos``
    run: Readings
