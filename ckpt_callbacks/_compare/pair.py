"""``compare()``: match two sides, measure them and judge the figures."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

from ckpt_callbacks._compare.adapters.merge import with_adapter_merged
from ckpt_callbacks._compare.evidence import pair_evidence
from ckpt_callbacks._compare.figures import describe, group_figures
from ckpt_callbacks._compare.plan import Plan, inline
from ckpt_callbacks._compare.rows import find_resized
from ckpt_callbacks._compare.sides import Side, Source, both_sides
from ckpt_callbacks._compare.streaming import Progress
from ckpt_callbacks._compare.totals import measure_all
from ckpt_callbacks._core.categories import CategorySpec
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
        return compare_sides(*with_adapter_merged(old, new, options), options, progress)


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
    kinds = kinds_of({name: later.shape for name, (_, later) in pairs.items()}, plan.owners)
    tables = find_resized(plan.pairs, kinds)
    measured = measure_all(pairs, tables, options.threshold, progress)
    figures = describe(pairs, measured.rows, kinds, options.categories)
    evidence = pair_evidence(plan, figures, measured, tables, options, (old.step, new.step))
    old.verify_unchanged()
    new.verify_unchanged()
    if trend is not None:
        end = printable(new.label) if new.step is None else f"step {new.step:,}"
        evidence = trend.add(evidence, end, evidence.steps)

    tensors = {name: figures[name] for name in plan.pairs}  # whose rows come first
    summary, categories = group_figures(tensors, measured.rows, evidence.statistics)
    return Report(
        summary=summary,
        categories={key: categories[key] for key in options.categories.order(categories)},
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


def _notes(evidence: PairEvidence) -> Iterator[str]:
    if evidence.threshold:
        yield f"A value counts as changed when it moved by more than {evidence.threshold:g}."
    if absent := [part for part, names in evidence.critical.items() if not names]:
        yield f"No tensor belongs to these critical components: {', '.join(absent)}."
    if old_nans := [n for n, (nans, _) in evidence.nans.items() if nans and n in evidence.tensors]:
        yield f"NaN was already there on the earlier side, in {inline(old_nans)}."
