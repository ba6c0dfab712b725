"""The rule on weights that keep nothing of their earlier values."""

import math
from collections.abc import Iterator
from statistics import median

from ckpt_callbacks._core.figures import Lineage, TensorFigures, lineage
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import is_head, starts_at_zero
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.files.grown import grown, grown_together
from ckpt_callbacks._rules.files.inside import idle_experts_pair
from ckpt_callbacks._rules.rule import Claims, Rule, claim

# In five pairs of published models with one ancestor, no matrix correlated at under 0.59.
_UNRELATED, _RELATED = 0.15, 0.75
_LEAST_VALUES, _LEAST_NORM_VALUES = 128, 16
_MOST_LAYERS = 0.75
_CHECK_LOADING = "check what loaded the weights: pass strict=True or read missing_keys"

REINITIALISED = Rule(
    name="reinitialised",
    summary="Layers keep nothing of their earlier weights, as if they were drawn afresh.",
    level="warning; info for a task's head, and for a whole model since step 0",
    meaning=(
        "Training adds to weights, so they stay correlated with what they were. These matrices "
        "are uncorrelated while the others are not, or these norms are back at 1 and 0. Usually "
        "their names did not match on loading. If nearly all layers are uncorrelated, the later "
        f"model did not start from the earlier. Matrices under {_LEAST_VALUES} values are not "
        "judged."
    ),
    example="model.load_state_dict(old_names, strict=False)  # skips what it cannot place",
    fix="Load with strict=True, or read missing_keys, and initialise before loading.",
    off_when="When layers are reset on purpose, or the two models were trained apart.",
    shows="wrong change",
)


@REINITIALISED.judges(PairEvidence)
def reinitialised(pair: PairEvidence) -> Claims:
    is_suspect = any(own.correlation < _RELATED for own in pair.lineages.values())
    if pair.diverged or not (is_suspect or pair.experts or any(_reset_norms(pair))):
        return
    if unrelated := _whole_model(pair):
        yield claim(
            "info" if pair.step_before == 0 else "warning",
            unrelated,
            f"{counted(len(unrelated), 'weight tensor')}, nearly all that could be judged, are "
            "uncorrelated with their earlier values. The later model keeps next to nothing of the "
            f"earlier:\n{listed(unrelated, 4)}",
            f"if it should have started from these weights, {_CHECK_LOADING}. After long training "
            "from scratch, none is needed.",
        )
        return
    fresh = dict.fromkeys(name for name in _judged(pair) if _has_fresh_part(pair, name))
    others = [own.correlation for name, own in pair.lineages.items() if name not in fresh]
    # Long training wears every layer's start away, and then none stands out.
    if not others or median(others) < _RELATED:
        return
    heads = [name for name in fresh if is_head(name) and not pair.is_vocabulary(name)]
    explained = {*heads, *grown(pair), *(n for each in idle_experts_pair(pair) for n in each.names)}
    layers = [name for name in fresh if name not in explained]
    if layers := [*layers, *_reset_norms(pair)]:
        yield claim(
            "warning",
            layers,
            f"{counted(len(layers), 'tensor')} kept nothing of the earlier values, as if drawn "
            f"afresh, while the other matrices correlate at {median(others):.2f}:\n"
            + listed(layers),
            f"{_CHECK_LOADING}, and see that nothing initialises these layers afterwards.",
        )
    if heads:
        message = f"The head kept nothing of its earlier values:\n{listed(heads)}"
        yield claim("info", heads, message, "none needed if it was replaced for a new task.")


def _judged(pair: PairEvidence) -> list[str]:
    return [name for name in pair.lineages if pair.tensors[name].values >= _LEAST_VALUES]


def _whole_model(pair: PairEvidence) -> list[str]:
    """The uncorrelated matrices, if they are nearly all and have not simply blown up."""
    judged = _judged(pair)
    names = [n for n in judged if _is_uncorrelated(pair.lineages[n], pair.tensors[n].values)]
    is_most = len(names) >= max(2, _MOST_LAYERS * len(judged))
    return names if is_most and not grown_together(pair) else []


def _is_uncorrelated(own: Lineage, values: int) -> bool:
    return abs(own.correlation) < _UNRELATED + 2 / math.sqrt(values)


def _has_fresh_part(pair: PairEvidence, name: str) -> bool:
    parts = pair.experts.get(name, ())
    return any(map(_is_fresh, (pair.tensors[name], *parts))) and not starts_at_zero(name)


def _is_fresh(tensor: TensorFigures) -> bool:
    if tensor.values < _LEAST_VALUES or not (own := lineage(tensor)):
        return False
    # A layer that starts near zero loses its correlation too, but its start is still in it.
    error = own.growth / math.sqrt(tensor.values)
    is_gone = own.kept + 3 * error < 0.7
    # One that decay has worn down to nearly nothing was not drawn at all.
    return (
        is_gone
        and (own.growth > 0.02 or not tensor.max_abs_after)
        and _is_uncorrelated(own, tensor.values)
    )


def _reset_norms(pair: PairEvidence) -> Iterator[str]:
    """Those whose weights went a long way to end at 1, with the bias beside each."""
    for name, tensor in pair.moved.items():
        if tensor.kind == "norm" and name.endswith(("weight", "gamma")) and _is_at_one(tensor):
            yield name
            if (bias := f"{owner_of(name)}.bias") in pair.moved:
                yield bias


def _is_at_one(tensor: TensorFigures) -> bool:
    if len(tensor.shape) != 1 or tensor.values < _LEAST_NORM_VALUES or not tensor.mean_delta:
        return False
    off = max(abs((size or 0) - 1) for size in (tensor.mean_abs_after, tensor.max_abs_after))
    # A young norm wanders about 1 by itself.
    return tensor.mean_delta > max(3 * off, 0.02)
