"""Where two runs differ, worst first."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from ckpt_callbacks._core.finding import Finding, Override, apply_severity
from ckpt_callbacks._core.model.names import as_saved
from ckpt_callbacks._core.model.patterns import Patterns
from ckpt_callbacks._core.repeats import Reported
from ckpt_callbacks._core.text import collapse, counted, printable
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._files.paths import absolute
from ckpt_callbacks._record.history import History
from ckpt_callbacks._record.outcome import Tally
from ckpt_callbacks._record.pace import compare_paces, have_steps, spans
from ckpt_callbacks._rules.engine import Engine
from ckpt_callbacks._rules.runs import RunPair, RunSide

LABELS = ("A", "B")


class Differences:
    """Tensors go by the first run's names. ``paths`` says what A and B stand for."""

    def __init__(
        self,
        runs: tuple[History, History],
        paths: tuple[str, str],
        ignore: Patterns | None = None,
        severity: Mapping[str, Override] | None = None,
    ) -> None:
        self.runs, self.paths, self._ignore = runs, paths, ignore or Patterns(None)
        first, second = runs
        for run, path in zip(runs, paths, strict=True):
            if not run.checks:
                raise CheckpointError(f"{printable(path)} holds no check, so it cannot be compared")
        # peft's files leave out a part of each live name.
        key: Callable[[str], str] = str if first.is_live == second.is_live else as_saved
        ours = {key(name): name for name in first.tensors}
        renamed = {name: ours.get(key(name), name) for name in second.tensors}
        self.shared = [
            (name, theirs)
            for theirs, name in renamed.items()
            if name in first.tensors and not self._ignore.matches(name)
        ]
        if not self.shared:
            examples = " and ".join(repr(next(iter(run.tensors), "")) for run in runs)
            raise CheckpointError(f"the runs have no tensors in common. They start with {examples}")
        self._has_steps = have_steps(*runs)
        ranges = [spans(run, self._has_steps) for run in runs]
        low, high = max(each[0, 0] for each in ranges), min(each[-1, 1] for each in ranges)
        self.span = (int(low), int(high)) if low < high else None
        pair = RunPair(self._side(0, {}), self._side(1, renamed))
        told = {name for finding in Engine().judge(pair) for name in finding.names}
        told.update(renamed.get(n, n) for run in runs for n in run.verdict.outcome.non_finite)
        self.paces = compare_paces(first, second, self.shared, told)
        found = Engine().judge(replace(pair, paces=self.paces.worst_first))
        self.findings = apply_severity([*found, *self._one_sided_findings()], severity or {})
        self.notes = list(self._notes(pair))
        self.damage = [
            f"{label}: {damage}"
            for label, run in zip(LABELS, runs, strict=True)
            for damage in run.damage
        ]

    @property
    def summary(self) -> str:
        if any(finding.reaches("warning") for finding in self.findings):
            text = f"the runs differ, in {counted(len(self.shared), 'tensor')} compared"
        elif self.doubt:
            return f"no difference was found, but {self.doubt}"
        else:
            text = "the same tensors learn, at a similar pace"
        if self.span and self._has_steps:
            text += f" from step {self.span[0]:,} to {self.span[1]:,}"
        return text

    @property
    def doubt(self) -> str:
        """Why finding no difference would prove nothing."""
        if self.span is None:
            return "the runs share no steps"
        for label, run in zip(LABELS, self.runs, strict=True):
            ends_first = spans(run, self._has_steps)[-1, 1] == self.span[1]
            if run.damage or run.skipped:
                return f"a part of {label} could not be read"
            if not run.verdict.learned:
                return f"nothing learned in {label}"
            if ends_first and run.verdict.ended not in ("finished", None):
                return f"{label} was not watched to its end"
        return ""

    def _side(self, index: int, renamed: Mapping[str, str]) -> RunSide:
        run, (low, high) = self.runs[index], self.span or (0, math.inf)
        starts, ends = spans(run, self._has_steps).T
        touching = np.flatnonzero((starts < high) & (ends > low)).tolist()
        inside = [i for i in touching if low <= starts[i] and ends[i] <= high] or touching
        widely, surely = _tally(run, touching).outcome(), _tally(run, inside)
        names = [name for name in surely.column_of if not self._ignore.matches(name)]

        def last_learning(checks: Iterable[int]) -> dict[str, int]:
            last = np.full(len(run.tensors), -1)
            for check in checks:
                last[run.learning[check]] = check
            return dict(zip(run.tensors, last.tolist(), strict=True))

        def theirs(name: str) -> str:
            return renamed.get(name, name)

        own, proven, last = surely.tensors, last_learning(inside), last_learning(touching)
        return RunSide(
            label=LABELS[index],
            names=frozenset(theirs(name) for name in run.tensors if not self._ignore.matches(name)),
            is_live=run.is_live,
            trainable=[theirs(name) for name in names if own["trainable"][surely.column_of[name]]],
            frozen=frozenset(map(theirs, widely.frozen)),
            learned={
                theirs(name): int(starts[proven[name]])
                for name in names
                if own["checks_learning"][surely.column_of[name]]
            },
            stopped={
                theirs(n): (int(ends[last[n]]), run.labels[last[n]]) for n in widely.stopped_names
            },
            idle=frozenset(map(theirs, widely.never_learned + widely.frozen)),
        )

    def _one_sided_findings(self) -> Iterator[Finding]:
        for index in (1, 0):
            theirs = Reported()
            for finding in self.runs[1 - index].findings:
                theirs.add(finding)
            for finding in self.runs[index].findings:
                names = [name for name in finding.names if not self._ignore.matches(name)]
                # A stored run may go on for longer than the one that is held against it.
                is_late = (
                    not index
                    and self.span
                    and self._has_steps
                    and (finding.step or 0) > self.span[1]
                )
                is_ignored = finding.names and not names
                if not (
                    is_late or is_ignored or theirs.covers(finding.rule, finding.severity, names)
                ):
                    yield replace(finding, message=f"Only in {LABELS[index]}. {finding.message}")

    def _notes(self, pair: RunPair) -> Iterator[str]:
        for label, run in zip(LABELS, self.runs, strict=True):
            yield from (f"{label}: {note}" for note in run.notes)
            if run.verdict.ended != "finished":
                yield f"{label} has not run to its end."
        records = [(absolute(r.record.path), r.record.last_number) for r in self.runs if r.record]
        if len(set(records)) < len(records):
            yield "A and B are the same record."
        if self.span is None:
            yield "The runs share no steps, so their pace is not compared."
        elif len({(run.tally.first_step, run.tally.step) for run in self.runs}) > 1:
            yield "The runs cover different steps, and only those that both cover are compared."
        if not self.paces.are_alike:
            yield "Where the checks differ in length, pace is relative to the median module's."
        for one, other in pair.both_ways():
            if alone := sorted(one.names - other.names):
                yield f"Only {one.label} has {_some(alone)}."
        first, second = (run.tensors for run in self.runs)
        if reshaped := [a for a, b in self.shared if first[a].shape != second[b].shape]:
            yield f"The shapes differ for {_some(reshaped)}."
        rules = [{f.rule for f in run.findings if f.reaches("warning")} for run in self.runs]
        if both := sorted(rules[0] & rules[1]):
            yield f"Both runs have findings of: {', '.join(both)}."
        ours, theirs = (run.options for run in self.runs)
        for name in (name for name in ours if ours[name] != theirs.get(name, ours[name])):
            yield f"The option {name} is {ours[name]!r} in A and {theirs[name]!r} in B."


def _tally(run: History, checks: Iterable[int]) -> Tally:
    tally = Tally()
    for check in checks:
        tally.add(run.activity[check])
    return tally


def _some(names: list[str]) -> str:
    return f"{counted(len(names), 'tensor')}, such as {collapse(names)[0]}"
