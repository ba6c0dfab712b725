"""What a live run has shown so far, as plain data. Rules read it and never change it."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from ckpt_callbacks._core.dtypes import rounding_step
from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._core.model.tensors import TensorInfo
from ckpt_callbacks._rules.rule import Rule

LONG_PATIENCE_FACTOR = 5

# A (rule, severity, tensor name) that has been reported. The name is "" for the run as a whole.
Said = tuple[str, str, str]
# In place of a name, for a finding that names no tensor. Unlike "", no other finding sets it.
NO_TENSOR = "."


class Gradient(Enum):
    """What a tensor's optimizer finds when it steps."""

    UNSURE = auto()  # nothing at the one step that was looked at; it is followed from now on
    NOT_CHECKED = auto()  # an engine or the user's own update code keeps it out of sight
    NONE = auto()
    DISCARDED = auto()
    ZERO = auto()
    PRESENT = auto()


class Forward(IntEnum):
    """What a tensor's module does in the forward pass. Between ranks, the highest wins."""

    UNKNOWN = 0
    NEVER_RAN = 1
    RAN_WITHOUT_GRADIENTS = 2
    RAN = 3


class Unread(IntEnum):
    """Why a tensor's values cannot be read."""

    NOT = 0
    NO_MEMORY = 1
    ELSEWHERE = 2
    LAYOUT = 3
    SUBCLASS = 4


@dataclass(slots=True)
class TensorEvidence:
    info: TensorInfo
    trainable: bool = False
    unread: Unread = Unread.NOT
    unread_checks: int = 0  # in a row, once training has begun
    expect_frozen: bool = False
    in_eval: bool = False

    held: bool = False  # an optimizer holds it, or its master copy
    mastered: bool = False  # updates collect in a copy of higher precision
    line_search: bool = False  # its optimizer stops moving once it has converged
    scheduled: bool = False
    rate: float = 0.0
    highest_rate: float = 0.0
    rate_rising: bool = False
    warming_up: bool = False  # a schedule has not yet reached its declared peak

    gradient: Gradient = Gradient.UNSURE
    gradient_size: float = 0.0  # the largest magnitude
    highest_gradient: float = 0.0
    forward: Forward = Forward.UNKNOWN
    update_per_rate: float = 0.0  # a typical value's step, divided by the rate

    moved: bool = False  # since the previous check
    moved_share: float = 0.0  # of its values, since the previous logged check
    mean_abs: float = 0.0
    nonfinite: int = 0  # values that became NaN or Inf during the run
    learning: bool = False  # since the previous check
    has_learned: bool = False
    leftover_steps: int = 0  # steps that used an old gradient while it was frozen
    diverged: bool = False

    # These concern a frozen tensor that is fingerprinted.
    frozen_between: tuple[int, int] | None = None  # the checks around a freeze in mid-run
    moves_frozen: bool = False  # as an averaged copy does, or a layer whose flag is toggled
    still_steps: int = 0  # the run's real steps since it was last seen to move

    # "Own" steps are its optimizer's real steps at a positive rate.
    own_steps: int = 0
    idle_steps: int = 0  # own steps since it last learned
    waited_steps: int = 0  # the run's real steps since it last learned or became trainable
    unstepped_steps: int = 0  # the run's real steps since its optimizer last stepped

    @property
    def name(self) -> str:
        return self.info.name

    @property
    def checked(self) -> bool:
        """Whether its values can be read."""
        return not self.unread

    @property
    def resolution(self) -> float:
        """About the gap between a typical value of the tensor and the next one."""
        return self.mean_abs * rounding_step(self.info.dtype)


@dataclass(frozen=True, kw_only=True)
class RunEvidence:
    tensors: Mapping[str, TensorEvidence]
    step: int = 0
    age: int = 0  # real steps since this monitor started
    new_steps: int = 0  # real steps since the previous check
    patience: int = 20
    every_n_steps: int = 50
    final: bool = False
    resumed: bool = False  # it continues a run that had already learned
    has_learned: bool = False
    opening: bool = False  # a zero gradient has just come alive, as behind a zero-initialised gate
    progress: float | None = None  # the share of the planned run that is done

    has_optimizer: bool = True
    outsiders: int = 0  # trainable tensors that an optimizer holds and the model does not
    stale_outsiders: int = 0  # those of them that get no gradient
    unwatched_values: int = 0  # in those that do get one, and stand in for none of the model's
    toggles: bool = False  # the loop has been seen to turn requires_grad on and off
    managed: bool = False  # a fine-tuning callback decides what joins the optimizer
    skipped_steps: int = 0  # in a row, up to now
    zero_rate_steps: int = 0  # in a row, up to now
    stalled_batches: int = 0  # since the last step
    not_accumulating: bool = False  # accumulation cannot explain the stalled batches

    # Each expect_update pattern, and the parameters under it.
    expect_update: Mapping[str, list[TensorEvidence]] = field(default_factory=dict)
    # The same for the components that the categories' preset calls critical.
    critical: Mapping[str, list[TensorEvidence]] = field(default_factory=dict)
    said: Set[Said] = frozenset()

    @property
    def trainable(self) -> list[TensorEvidence]:
        return [tensor for tensor in self.tensors.values() if tensor.trainable]

    @property
    def long_patience(self) -> int:
        return LONG_PATIENCE_FACTOR * self.patience

    def has_said(self, rule: Rule, severity: Severity, name: str = "") -> bool:
        """A cause is reported again only when it has grown into an error."""
        levels = ("error",) if severity == "error" else ("error", "warning", severity)
        return any((rule.name, level, name) in self.said for level in levels)

    def unsaid(
        self, rule: Rule, severity: Severity, tensors: Iterable[TensorEvidence]
    ) -> list[TensorEvidence]:
        return [tensor for tensor in tensors if not self.has_said(rule, severity, tensor.name)]

    def is_due(self, tensor: TensorEvidence) -> bool:
        """Its patience is spent, or a short run is ending and it has never learned."""
        if tensor.idle_steps >= self.patience:
            return True
        short_run = self.final and self.age < 2 * self.patience
        return short_run and tensor.idle_steps > 0 and not tensor.has_learned
