"""What the rules are told of a measured pair."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from ckpt_callbacks._compare.plan import Plan
from ckpt_callbacks._compare.rows import untrained_added_rows, untrained_last_rows
from ckpt_callbacks._compare.streaming import count_nans
from ckpt_callbacks._compare.tensors import is_matrix
from ckpt_callbacks._compare.totals import Measured
from ckpt_callbacks._core.figures import TensorFigures, Total, Totals, is_reshaped, tensor_figures
from ckpt_callbacks._core.model.roles import LEAST_TOKENS
from ckpt_callbacks._core.rows import LEAST_COLUMNS
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.options import CompareOptions


def pair_evidence(
    plan: Plan,
    figures: Mapping[str, TensorFigures],
    measured: Measured,
    tables: Collection[str],
    options: CompareOptions,
    steps: tuple[int | None, int | None],
) -> PairEvidence:
    names = [*figures, *plan.only_before]
    differences = measured.rows[:, Total.DIFFERENT].tolist()
    tensors = {name: figures[name] for name in plan.pairs}
    # Gaining rows is no learning, so a resized table is judged by those that both sides have.
    tensors |= {n: replace(figures[n], changed=bool(figures[n].value_update_rate)) for n in tables}
    return PairEvidence(
        tensors=tensors,
        only_before=list(plan.only_before),
        only_after={name: figures[name] for name in plan.only_after},
        factors={name: figures[name] for name in plan.factors},
        tied=plan.ties,
        resized=tables,
        untrained_rows=_untrained_rows(plan, tensors, tables),
        experts={name: _each(figures[name], own) for name, own in measured.experts.items()},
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
        expect_update={str(p): p.among(names) for p in options.due_by(steps[1])},
        critical=options.categories.critical_names(names),
        expect_frozen=frozenset(options.expect_frozen.among(names)),
        threshold=options.threshold,
        step_before=steps[0],
        step=steps[1],
    )


def _untrained_rows(
    plan: Plan, tensors: Mapping[str, TensorFigures], tables: Collection[str]
) -> dict[str, list[int]]:
    found = {}
    for name, tensor in tensors.items():
        if len(tensor.shape) != 2 or tensor.shape[1] < LEAST_COLUMNS:
            continue
        old, new = plan.pairs[name]
        if name in tables and new.shape[0] > old.shape[0] and is_matrix(new):
            found[name] = untrained_added_rows(old, new)
        elif tensor.kind == "embedding" and not (tensor.changed or is_reshaped(tensor)):
            is_table = new.shape[0] >= LEAST_TOKENS and is_matrix(new)
            found[name] = untrained_last_rows(new) if is_table else []
    return found


def _each(stack: TensorFigures, rows: Totals) -> list[TensorFigures]:
    experts = len(rows)
    olds = [replace(stack, dtype=stack.dtype_before)] * experts
    labels = {"category": [stack.category] * experts, "kind": [stack.kind] * experts}
    return tensor_figures(rows, olds, [stack] * experts, **labels, exact=[True] * experts)
