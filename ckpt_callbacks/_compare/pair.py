"""``compare()``: match two sides, measure them and judge the figures."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
from torch import nn

from ckpt_callbacks._compare.plan import Plan, inline
from ckpt_callbacks._compare.sides import Side, Source, both_sides
from ckpt_callbacks._compare.streaming import Pair, Progress, count_nans, measure_pairs
from ckpt_callbacks._core.categories import Categories, CategorySpec
from ckpt_callbacks._core.figures import (
    GroupFigures,
    TensorFigures,
    Total,
    Totals,
    reshaped,
    tensor_figures,
)
from ckpt_callbacks._core.finding import apply_severity
from ckpt_callbacks._core.model.kinds import kinds_of
from ckpt_callbacks._core.model.patterns import PatternList
from ckpt_callbacks._core.text import printable
from ckpt_callbacks._errors import warn
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._rules.engine import Engine
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.files.trend import Trend
from ckpt_callbacks._rules.options import CompareOptions, Expectations, Rules


def compare(
    before: Source,
    after: Source,
    *,
    threshold: float = 0.0,
    categories: CategorySpec = None,
    ignore: PatternList | None = None,
    expect_update: Expectations | None = None,
    expect_frozen: PatternList | None = None,
    severity: Mapping[str, str] | None = None,
    key: str | None = None,
    rules: Rules = None,
) -> Report:
    """Report which tensors changed between two sets of weights, and by how much.

    Findings are listed in the report, never raised. No code from a file is run.

    Args:
        before: The earlier weights: a path or URL of a checkpoint, a state dict or a module.
        after: The later weights, in any of those forms.
        threshold: A value has changed when it moved by more than this.
        categories: ``"layers"``, ``"modules"``, ``"framepack"`` or a mapping of category to
            patterns. By default tensors are grouped by the kind of their layer.
        ignore: Patterns of tensors to leave out.
        expect_update: Patterns under each of which something must have learned. As a mapping
            to steps, each applies once the later checkpoint has reached its step.
        expect_frozen: Patterns of tensors that must not have changed.
        severity: A level for each rule to override, as in ``{"few-updated": "off"}``.
        key: Which model to read from a checkpoint that holds several.
        rules: Your own rules, made with ``ckpt_callbacks.rules.rule``.

    Raises:
        CheckpointError: A side cannot be read, or the two have no names in common.
        ValueError: An option is invalid, or an ``expect_*`` pattern matches no tensor.

    Example:
        >>> report = compare("checkpoint-100", "checkpoint-200", expect_update="lora_B")
        >>> print(report)
    """
    options = CompareOptions(
        threshold=threshold,
        categories=categories,
        ignore=ignore,
        expect_update=expect_update,
        expect_frozen=expect_frozen,
        severity=severity,
        key=key,
        rules=rules,
    )
    report = compare_sources(before, after, options)
    engine = Engine(options.severity, options.rules)
    own, failures = engine.judge_check(report)
    engine.drop(failures)
    engine.warn_of_failures(warn)
    findings = engine.levelled(report.findings + own)
    return replace(report, findings=findings, notes=report.notes + engine.notes)


def compare_sources(
    before: Source, after: Source, options: CompareOptions, progress: Progress | None = None
) -> Report:
    with both_sides(before, after, options.key) as (old, new):
        return compare_sides(old, new, options, progress)


def compare_sides(
    old: Side,
    new: Side,
    options: CompareOptions,
    progress: Progress | None,
    trend: Trend | None = None,
) -> Report:
    """``trend`` remembers the run's earlier pairs, and is told of this one."""
    plan = Plan.of(old, new, options)
    pairs = plan.to_measure()
    rows = _totals(list(pairs.values()), options.threshold, progress)
    figures = describe(pairs, rows, plan.owners, options.categories)
    evidence = _evidence(plan, figures, rows, options, new.step)
    old.verify_unchanged()
    new.verify_unchanged()
    if trend is not None:
        end = printable(new.label) if new.step is None else f"step {new.step:,}"
        steps = None if new.step is None or old.step is None else max(new.step - old.step, 0)
        evidence = trend.add(evidence, end, steps)

    tensors = dict(evidence.tensors)
    # The pairs' rows come first, and in this order.
    in_order, members = list(tensors.values()), defaultdict(list)
    for index, tensor in enumerate(in_order):
        members[tensor.category].append(index)

    def group(indices: Sequence[int]) -> GroupFigures:
        return GroupFigures.of(rows[indices], [in_order[index] for index in indices])

    return Report(
        summary=GroupFigures.of(rows[: len(in_order)], in_order),
        categories={key: group(members[key]) for key in options.categories.order(members)},
        tensors=tensors,
        only_before=list(plan.only_before),
        only_after=list(plan.only_after),
        findings=apply_severity(Engine().judge(evidence), options.severity),
        components={
            label: evidence.has_learned(names)
            for label, names in {**evidence.critical, **evidence.expect_update}.items()
            if names
        },
        before=old.label,
        after=new.label,
        step_before=old.step,
        step=new.step,
        notes=[*plan.notes, *_notes(evidence)],
    )


def _evidence(
    plan: Plan,
    figures: Mapping[str, TensorFigures],
    rows: Totals,
    options: CompareOptions,
    step: int | None,
) -> PairEvidence:
    names, differences = [*figures, *plan.only_before], rows[:, Total.DIFFERENT].tolist()
    return PairEvidence(
        tensors={name: figures[name] for name in plan.pairs},
        only_before=list(plan.only_before),
        only_after={name: figures[name] for name in plan.only_after},
        tied=plan.ties,
        nans={
            name: (count_nans(old) if figures[name].nonfinite_before else 0, count_nans(new))
            for name, (old, new) in plan.to_measure().items()
            if figures[name].nonfinite_after
        },
        differing={
            name: differing / tensor.values
            for (name, tensor), differing in zip(figures.items(), differences, strict=True)
            if options.threshold and tensor.values
        },
        expect_update={str(p): p.among(names) for p in options.due_by(step)},
        critical=options.categories.critical_names(names),
        expect_frozen=frozenset(options.expect_frozen.among(names)),
        threshold=options.threshold,
        step=step,
    )


def describe(
    pairs: Mapping[str, Pair],
    rows: Totals,
    owners: Mapping[str, nn.Module],
    categories: Categories,
) -> dict[str, TensorFigures]:
    kinds = kinds_of({name: later.shape for name, (_, later) in pairs.items()}, owners)
    figures = tensor_figures(
        rows,
        [old for old, _ in pairs.values()],
        [new for _, new in pairs.values()],
        category=categories.assign(kinds).values(),
        kind=kinds.values(),
        exact=[True] * len(rows),
    )
    return dict(zip(pairs, figures, strict=True))


def _totals(pairs: Sequence[Pair], threshold: float, progress: Progress | None) -> Totals:
    """One pass measures everything; where the shapes differ, each side against itself."""
    unlike = [index for index, (old, new) in enumerate(pairs) if old.shape != new.shape]
    work = list(pairs)
    for index in unlike:
        old, new = pairs[index]
        work[index] = new, new
        work.append((old, old))
    rows, earlier = np.split(measure_pairs(work, threshold, progress), [len(pairs)])
    for index, before_row in zip(unlike, earlier, strict=True):
        rows[index] = reshaped(before_row, rows[index])
    return rows


def _notes(evidence: PairEvidence) -> Iterator[str]:
    if evidence.threshold:
        yield f"A value counts as changed when it moved by more than {evidence.threshold:g}."
    if absent := [part for part, names in evidence.critical.items() if not names]:
        yield f"No tensor belongs to these critical components: {', '.join(absent)}."
    if old_nans := [n for n, (nans, _) in evidence.nans.items() if nans and n in evidence.tensors]:
        yield f"NaN was already there on the earlier side, in {inline(old_nans)}."
