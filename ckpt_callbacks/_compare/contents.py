"""Read one checkpoint through, and judge what it shows by itself."""

from collections.abc import Callable, Iterable

from ckpt_callbacks._checkpoints import open_checkpoint
from ckpt_callbacks._compare.figures import describe
from ckpt_callbacks._compare.sides import stored_side
from ckpt_callbacks._compare.streaming import Progress, count_nans, measure_pairs
from ckpt_callbacks._core.contents import CheckpointContents, GroupContents, TensorContents
from ckpt_callbacks._core.finding import apply_severity
from ckpt_callbacks._core.model.kinds import kinds_of
from ckpt_callbacks._core.model.roles import is_constant, is_statistic
from ckpt_callbacks._rules.engine import Engine
from ckpt_callbacks._rules.file_evidence import FileEvidence
from ckpt_callbacks._rules.options import CompareOptions


def inspect_checkpoint(
    path: str, options: CompareOptions, progress: Progress | None = None
) -> CheckpointContents:
    with open_checkpoint(path, key=options.key) as checkpoint:
        side = stored_side(checkpoint)
        stored = side.tensors
        pairs = {name: (stored[name], stored[name]) for name in options.kept(stored)}
        if not pairs:
            raise ValueError(f"ignore={str(options.ignore)!r} leaves no tensors to inspect")
        rows = measure_pairs(list(pairs.values()), progress=progress)
        kinds = kinds_of({name: stored[name].shape for name in pairs})
        figures = describe(pairs, rows, kinds, options.categories)
        nans = {name: count_nans(stored[name]) for name, t in figures.items() if t.nonfinite_after}
        checkpoint.verify_unchanged()

    tensors = {
        name: TensorContents(
            shape=tensor.shape,
            dtype=tensor.dtype,
            category=tensor.category,
            kind=tensor.kind,
            values=tensor.values,
            bytes=tensor.values * stored[name].dtype.itemsize,
            nonfinite=tensor.nonfinite_after,
            nans=nans.get(name, 0),
            mean_abs=tensor.mean_abs_after,
            max_abs=tensor.max_abs_after,
            is_weight=not (is_statistic(name, tensor, figures) or is_constant(name)),
        )
        for name, tensor in figures.items()
    }
    evidence = FileEvidence(tensors=figures, nans=nans, step=checkpoint.step)
    categories = _grouped(tensors.values(), lambda tensor: tensor.category)
    return CheckpointContents(
        path=checkpoint.path,
        step=checkpoint.step,
        key=checkpoint.key,
        other_keys=list(checkpoint.other_keys),
        summary=GroupContents.of(list(tensors.values())),
        dtypes=_grouped(tensors.values(), lambda tensor: tensor.dtype),
        categories={name: categories[name] for name in options.categories.order(categories)},
        tensors=tensors,
        findings=apply_severity(Engine().judge(evidence), options.severity),
        notes=side.notes,
    )


def _grouped(
    tensors: Iterable[TensorContents], label: Callable[[TensorContents], str]
) -> dict[str, GroupContents]:
    members: dict[str, list[TensorContents]] = {}
    for tensor in tensors:
        members.setdefault(label(tensor), []).append(tensor)
    return {name: GroupContents.of(group) for name, group in members.items()}
