"""A live check's figures as a report."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Set
from dataclasses import replace

from ckpt_callbacks._core.categories import Categories
from ckpt_callbacks._core.figures import GroupFigures, TensorFigures, group_figures, tensor_figures
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._live.sighting import Sighting
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._rules.evidence import RunEvidence


class Reporter:
    def __init__(self, categories: Categories) -> None:
        self._categories = categories
        self._category_of: dict[str, str] = {}

    def report(self, sighting: Sighting, run: RunEvidence, learned: Set[str], since: int) -> Report:
        """Figures cover trainable tensors, so that a frozen base does not drown its adapters."""
        tensors: dict[str, TensorFigures] = {}
        members: dict[str, dict[str, int]] = defaultdict(dict)
        all_values: Counter[str] = Counter()
        trainable_values: Counter[str] = Counter()
        for index, (info, seen) in enumerate(zip(sighting.infos, sighting.tensors, strict=True)):
            if seen.ignored or info.is_buffer or (info.unregistered and not seen.trainable):
                continue
            if (category := self._category_of.get(info.name)) is None:
                category = self._category_of[info.name] = self._categories.of(info.name, info.kind)
            all_values[category] += info.values
            trainable_values[category] += info.values if seen.trainable else 0
            if seen.measured and not seen.unreadable:
                members[category][info.name] = members["all"][info.name] = index
                tensors[info.name] = tensor_figures(
                    sighting.totals[index],
                    shape=info.shape,
                    dtype=info.dtype,
                    category=category,
                    kind=info.kind,
                    exact=not seen.estimated,
                )

        def group(category: str, trainable: int, total: int) -> GroupFigures:
            names = members[category]
            learning = sum(name in learned and tensors[name].changed for name in names)
            return replace(
                group_figures(sighting.totals[list(names.values())], [tensors[n] for n in names]),
                trainable_fraction=trainable / total if total else 0.0,
                learning_fraction=learning / len(names) if names else 0.0,
            )

        # A trainable category with nothing measured is left out, so as not to look frozen.
        shown = [name for name in all_values if members[name] or not trainable_values[name]]
        return Report(
            summary=group("all", trainable_values.total(), all_values.total()),
            categories={
                name: group(name, trainable_values[name], all_values[name])
                for name in self._categories.order(shown)
            },
            tensors=tensors,
            components={
                label: any(tensor.name in learned for tensor in under)
                for label, under in {**run.critical, **run.expect_update}.items()
                if under
            },
            before="snapshot",
            after="live weights",
            step_before=since,
            step=run.step,
            notes=limits(sighting),
        )


def limits(sighting: Sighting) -> list[str]:
    """What this check could not see, or saw only in part."""
    trainable = [seen for seen in sighting.tensors if seen.trainable]
    notes = []
    if count := sum(bool(seen.estimated) for seen in trainable):
        reason = "memory ran out" if sighting.run.out_of_memory else "memory_budget is spent"
        notes.append(
            f"Magnitudes are estimates for {counted(count, 'tensor')}, since {reason}. "
            "Whether a tensor changed is still exact."
        )
    if sighting.run.real_steps and (count := sum(bool(seen.unreadable) for seen in trainable)):
        notes.append(f"Not checked: {counted(count, 'tensor')} whose values cannot be read.")
    if any(seen.out_of_sight for seen in trainable):
        notes.append(
            "Not checked: gradients, which DeepSpeed keeps. Its master weights are diffed."
        )
    return notes
