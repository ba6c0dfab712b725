"""The evidence of a live check, as the figures that users and sinks get."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from ckpt_callbacks._core.categories import Categories
from ckpt_callbacks._core.check import ParameterState
from ckpt_callbacks._core.experts import ExpertLayer
from ckpt_callbacks._core.figures import GroupFigures, TensorFigures, Totals, tensor_figures
from ckpt_callbacks._core.readings import DeltaReading, GradientReading, MemoryReading
from ckpt_callbacks._core.signals import ClearingReading, StepSizeReading
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._live.learning import LearningTracker
from ckpt_callbacks._outputs.report import Report
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence
from ckpt_callbacks._rules.live.parts import expert_layers


def live_report(learning: LearningTracker, categories: Categories) -> Report:
    """Figures cover trainable tensors, so that a frozen base does not drown its adapters."""
    run, learned = learning.evidence, learning.learned_in_window
    parameters: dict[str, ParameterState] = {}
    members: dict[str, dict[str, Totals]] = defaultdict(dict)
    all_values: Counter[str] = Counter()
    trainable_values: Counter[str] = Counter()
    kinds = {n: t.info.kind for n, t in run.tensors.items() if t.info.is_weight(t.trainable)}
    assigned = categories.assign(kinds)
    tensors = _figures(run, assigned)
    for name, category in assigned.items():
        tensor = run.tensors[name]
        info = tensor.info
        all_values[category] += info.values
        trainable_values[category] += info.values if tensor.trainable else 0
        if name in tensors:
            members[category][name] = members["all"][name] = tensor.readings[DeltaReading].totals
        is_learning = name in learned and name in tensors and tensors[name].changed
        parameters[name] = _state(tensor, category, is_learning)

    experts = expert_layers(run)

    def group(category: str, trainable: int, total: int) -> GroupFigures:
        rows = members[category]
        learners = sum(parameters[name].learning for name in rows)
        layers = [layer for layer in experts.values() if not rows.keys().isdisjoint(layer.tensors)]
        return replace(
            GroupFigures.of(np.array(list(rows.values())), [tensors[name] for name in rows]),
            trainable_fraction=trainable / total if total else 0.0,
            learning_fraction=learners / len(rows) if rows else 0.0,
            **_step_figures([run.tensors[name].readings[StepSizeReading] for name in rows]),
            **_expert_figures(layers, run.step - learning.window_start),
        )

    # A trainable category with nothing measured is left out, so as not to look frozen.
    shown = [name for name in all_values if members[name] or not trainable_values[name]]
    return Report(
        summary=group("all", trainable_values.total(), all_values.total()),
        categories={
            name: group(name, trainable_values[name], all_values[name])
            for name in categories.order(shown)
        },
        tensors=tensors,
        components={
            label: any(tensor.name in learned for tensor in under)
            for label, under in {**run.critical, **run.expect_update}.items()
            if under
        },
        before="snapshot",
        after="live weights",
        step_before=learning.window_start,
        step=run.step,
        notes=list(_limits(run)),
        parameters=parameters,
        experts=experts,
    )


def _figures(run: RunEvidence, categories: dict[str, str]) -> dict[str, TensorFigures]:
    candidates = (run.tensors[name] for name in categories)
    measured = [t for t in candidates if t.movement.measured and not t.movement.unread]
    infos = [tensor.info for tensor in measured]
    figures = tensor_figures(
        np.array([tensor.readings[DeltaReading].totals for tensor in measured]),
        infos,
        infos,
        category=[categories[tensor.name] for tensor in measured],
        kind=[info.kind for info in infos],
        exact=[not tensor.movement.estimated for tensor in measured],
    )
    return {tensor.name: each for tensor, each in zip(measured, figures, strict=True)}


def _step_figures(readings: list[StepSizeReading]) -> dict[str, Any]:
    if not any(reading.has_gradient for reading in readings):
        return {}
    total = StepSizeReading(*map(sum, zip(*readings, strict=True)))  # type: ignore[arg-type]
    return {
        "gradient_norm": _root(total.gradient_squares, 1),
        "step_update": _root(total.step_squares, total.weight_squares),
        "adam_step": _root(total.adam_squares, total.adam_values),
    }


def _root(squares: float, over: float) -> float | None:
    return math.sqrt(squares / over) if over and math.isfinite(squares / over) else None


def _expert_figures(layers: list[ExpertLayer], steps: int) -> dict[str, Any]:
    if not layers:
        return {}
    idle = sum(len(layer.idle_for(steps)) for layer in layers)
    return {
        "idle_experts": idle / sum(len(layer.numbers) for layer in layers),
        "weakest_expert": min((min(each.shares) for each in layers if each.shares), default=None),
    }


def _state(tensor: TensorEvidence, category: str, is_learning: bool) -> ParameterState:
    facts = tensor.info.shape, tensor.info.dtype, tensor.info.kind, category
    if not tensor.trainable:
        return ParameterState(*facts)
    optimizer, unseen = tensor.optimizer, tensor.gradient in (Gradient.UNSURE, Gradient.NOT_CHECKED)
    gradient = None if unseen else tensor.gradient.name.lower()
    rate = optimizer.rate if optimizer.rate_is_known else None
    return ParameterState(
        *facts, True, optimizer.held, rate, gradient, is_learning, tensor.idle_steps
    )


def _limits(run: RunEvidence) -> Iterator[str]:
    """What this check could not see, or saw only in part."""
    if count := sum(tensor.movement.estimated for tensor in run.trainable):
        memory, reason = run.readings[MemoryReading], "memory_budget is spent"
        if memory.ran_out:
            reason = "memory ran out"
        elif memory.filled_the_device:
            reason = "copies on a GPU stop at 64 MiB (a memory_budget over 1GiB uses the host too)"
        yield (
            f"Magnitudes are estimates for {counted(count, 'tensor')}, since {reason}. "
            "Whether a tensor changed is still exact."
        )
    if run.steps.new and (count := sum(not tensor.checked for tensor in run.trainable)):
        yield f"Not checked: {counted(count, 'tensor')} whose values cannot be read."
    if any(tensor.readings[GradientReading].out_of_sight for tensor in run.trainable):
        yield (
            "Not checked: gradients, which DeepSpeed keeps, and so single experts, a missing "
            "zero_grad() and the optimizer's state. Its master weights are diffed."
        )
    elif any(tensor.readings[StepSizeReading].state_unread for tensor in run.trainable):
        yield "Not checked: Adam's moments and eps, since its state is quantised or kept elsewhere."
    if any(tensor.readings[ClearingReading].out_of_sight for tensor in run.trainable):
        yield "Not checked: a missing zero_grad(), which does not show under FSDP1."
