"""What became of each tensor over a run, kept up to date in memory that does not grow with it."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpt_callbacks._core.dictlike import DictLike
from ckpt_callbacks._files.paths import segments
from ckpt_callbacks._record.frames import Frame, Header, TensorTable
from ckpt_callbacks._record.states import ABSENT, TensorState

# A branch that runs rarely can sit out a run's last few steps.
_FEW_STEPS = 20
_TALLY = np.dtype(
    [
        ("trainable", bool),  # at any check
        ("measured", bool),  # while it was trainable
        ("checks_learning", np.int64),
        ("last_learned", np.int64),  # on the clock
        ("longest_pause", np.int64),  # after which it learned again
        ("last_trainable", bool),
        ("last_state", np.int8),
    ]
)


class Activity(NamedTuple):
    """One check, with a value for each tensor of its table."""

    header: Header
    table: TensorTable
    state: NDArray[np.int8]
    trainable: NDArray[np.bool_]
    learning: NDArray[np.bool_]

    @classmethod
    def of(cls, frame: Frame) -> "Activity":
        flags = (frame.spread(column, bool) for column in ("trainable", "learning"))
        return cls(frame.header, frame.table, frame.spread("state", np.int8), *flags)


@dataclass(frozen=True)
class Stop(DictLike):
    """Tensors that were last seen learning at the same check."""

    step: int | None
    check: str
    names: list[str]


@dataclass(frozen=True, kw_only=True)
class Outcome(DictLike):
    """Each tensor is in one of these lists."""

    learning: list[str] = field(default_factory=list)
    stopped: list[Stop] = field(default_factory=list)
    never_learned: list[str] = field(default_factory=list)
    not_checked: list[str] = field(default_factory=list)
    frozen: list[str] = field(default_factory=list)
    non_finite: list[str] = field(default_factory=list)  # at the last check

    @property
    def stopped_names(self) -> list[str]:
        return [name for stop in self.stopped for name in stop.names]


class Tally:
    """Takes a run's checks in order. Its clock counts their steps, or them if they have none."""

    def __init__(self) -> None:
        self.column_of: dict[str, int] = {}
        self.categories: dict[str, str] = {}
        self.checks = self._clock = 0
        self.first_step: int | None = None
        self.step: int | None = None
        self.tensors = np.zeros(0, _TALLY)
        self._labels: dict[int, tuple[int | None, str]] = {}  # by the clock
        self._table: TensorTable | None = None

    def add(self, check: Activity) -> NDArray[np.intp]:
        """Returns the columns of the check's tensors."""
        header, columns, tensors = check.header, self._columns_of(check.table), self.tensors
        has_steps = header.step is not None and header.step_before is not None
        span = max((header.step or 0) - (header.step_before or 0), 1) if has_steps else _FEW_STEPS
        self.first_step = self.first_step if self.checks else header.step_before
        self.step, self.checks = header.step, self.checks + 1
        trainable = check.trainable & self._may_learn
        tensors["trainable"][columns[trainable]] = True
        tensors["measured"][columns[trainable & (check.state != ABSENT)]] = True
        tensors["last_trainable"], tensors["last_state"] = False, ABSENT
        tensors["last_trainable"][columns], tensors["last_state"][columns] = trainable, check.state
        learning = columns[trainable & check.learning]
        again = learning[tensors["checks_learning"][learning] > 0]
        pauses = self._clock - tensors["last_learned"][again]
        tensors["longest_pause"][again] = np.maximum(tensors["longest_pause"][again], pauses)
        self._clock += span
        tensors["last_learned"][learning] = self._clock
        tensors["checks_learning"][learning] += 1
        self._labels[self._clock] = header.step, check_label(header, self.checks - 1)
        if len(self._labels) > 2 * len(tensors) + 1:
            needed = set(tensors["last_learned"].tolist())
            self._labels = {key: label for key, label in self._labels.items() if key in needed}
        return columns

    @property
    def learned(self) -> int:
        """How many tensors have, at any check."""
        return int(np.count_nonzero(self.tensors["checks_learning"]))

    def last_learned(self, column: int) -> tuple[int | None, str]:
        """The step and the label of the last check at which a tensor was learning."""
        return self._labels.get(int(self.tensors["last_learned"][column]), (None, "never"))

    def outcome(self) -> Outcome:
        tensors, names = self.tensors, list(self.column_of)
        idle = self._clock - tensors["last_learned"]
        has_learned = tensors["checks_learning"] > 0
        # Experts and layers that train in turns pause, so a stop must outlast any earlier pause.
        is_long = (idle >= min(_FEW_STEPS, self._clock / 4)) & (idle > 2 * tensors["longest_pause"])
        is_unread = tensors["last_trainable"] & (tensors["last_state"] == ABSENT)
        is_sound = tensors["last_state"] != TensorState.NON_FINITE
        stopped = has_learned & is_long & is_sound & ~is_unread

        def named(chosen: NDArray[Any]) -> list[str]:
            return [names[column] for column in np.flatnonzero(chosen)]

        stops: dict[int, list[str]] = defaultdict(list)
        for column in np.flatnonzero(stopped):
            stops[int(tensors["last_learned"][column])].append(names[column])
        return Outcome(
            learning=named(has_learned & is_sound & ~stopped),
            stopped=[Stop(*self._labels[clock], stops[clock]) for clock in sorted(stops)],
            never_learned=named(tensors["measured"] & is_sound & ~has_learned),
            not_checked=named(tensors["trainable"] & ~tensors["measured"]),
            frozen=named(~tensors["trainable"]),
            non_finite=named(tensors["measured"] & ~is_sound),
        )

    def _columns_of(self, table: TensorTable) -> NDArray[np.intp]:
        if table is not self._table:
            known = self.column_of
            self._columns = np.array([known.setdefault(n, len(known)) for n in table.name], np.intp)
            self._table, self._may_learn = table, np.array(table.may_learn, bool)
            self.categories.update(zip(table.name, table.category, strict=True))
            added = np.zeros(len(known) - len(self.tensors), _TALLY)
            self.tensors = np.concatenate([self.tensors, added])
        return self._columns


def check_label(header: Header, index: int) -> str:
    if header.step is not None:
        return f"step {header.step:,}"
    return f"#{index + 1} {short_name(header.after)}".strip()


def short_name(path: str) -> str:
    return segments(path.replace("\\", "/"))[-1]
