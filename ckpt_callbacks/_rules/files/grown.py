"""The rule on weights that have grown beyond what healthy training does."""

from statistics import median

from ckpt_callbacks._core.figures import TensorFigures, lineage
from ckpt_callbacks._core.model.roles import starts_at_zero
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.rule import Claims, Rule, claim

# How many times a norm must grow: from trained weights, to a large size, and to any size.
_FROM_TRAINED, _TO_LARGE, _TO_ANY = 4, 10, 30
_LARGE = 0.5  # mean magnitude; Muon takes weights of 0.02 nearly this far
_HEAVY_TAILS = 8  # the largest magnitude over the mean; no random start reaches it

BLOWN_UP = Rule(
    name="blown-up",
    summary="Weights have grown to many times their size between two checkpoints.",
    level="warning",
    meaning=(
        f"At least half of the matrices that moved grew {_FROM_TRAINED} times from trained "
        f"weights, {_TO_LARGE} times to values that average {_LARGE}, or {_TO_ANY} times. Or some "
        f"tensors grew {_TO_LARGE} times from trained weights, or {_TO_ANY} times to values that "
        "average 1. The run has probably diverged, though nothing is NaN yet. Biases and layers "
        "that start at zero do not count."
    ),
    example="optimizer = AdamW(model.parameters(), lr=1.0)",
    fix="Go back to the earlier checkpoint, lower the learning rate and clip the gradients.",
    off_when="When the weights must grow a great deal, as for targets that are not normalised.",
    shows="wrong change",
)


@BLOWN_UP.judges(PairEvidence)
def blown_up(pair: PairEvidence) -> Claims:
    if found := grown(pair):
        low, high = (f"{pick(found.values()):,.0f}" for pick in (min, max))
        yield claim(
            "warning",
            found,
            f"{counted(len(found), 'weight tensor')} grew to "
            f"{low if low == high else f'between {low} and {high}'} times the earlier norm:\n"
            + listed(found, 4),
            "go back to the earlier checkpoint, lower the learning rate and clip the gradients.",
        )


def grown(pair: PairEvidence) -> dict[str, float]:
    if pair.diverged:
        return {}
    scales = {
        name: own
        for name, tensor in pair.moved.items()
        if tensor.kind == "norm" and name.endswith("weight")
        if (tensor.mean_abs_before or 0) > 0.1 and (own := lineage(tensor))
    }
    alone = {
        name: own.growth
        for name, own in (pair.lineages | scales).items()
        if own.growth >= _TO_LARGE and _is_too_much_alone(name, pair.tensors[name], own.growth)
    }
    return grown_together(pair) | alone


def _is_too_much_alone(name: str, tensor: TensorFigures, growth: float) -> bool:
    size = tensor.mean_abs_after or 0
    # An adapter, a head or a gate that began at zero has heavy tails after its first steps.
    was_trained = _tails(tensor) > _HEAVY_TAILS and size >= _LARGE / 2 and not starts_at_zero(name)
    return was_trained or (growth >= _TO_ANY and size >= 1)


def _tails(tensor: TensorFigures) -> float:
    return (tensor.max_abs_before or 0) / (tensor.mean_abs_before or 1)


def grown_together(pair: PairEvidence) -> dict[str, float]:
    if not any(own.growth >= _FROM_TRAINED for own in pair.lineages.values()):
        return {}
    judged = {name: pair.tensors[name] for name in pair.lineages if not starts_at_zero(name)}
    moved = {name: tensor for name, tensor in judged.items() if tensor.changed}
    if not moved:
        return {}
    usual = median(tensor.mean_abs_before or 0.0 for tensor in judged.values())
    tails = median(map(_tails, moved.values()))

    def is_too_much(growth: float, size: float) -> bool:
        least = _FROM_TRAINED if tails > _HEAVY_TAILS else _TO_LARGE if size >= _LARGE else _TO_ANY
        # A layer that began near zero is measured against the others.
        return growth >= least and size >= least / 2 * usual

    found = {
        name: growth
        for name, tensor in moved.items()
        if is_too_much(growth := pair.lineages[name].growth, tensor.mean_abs_after or 0)
    }
    return found if len(found) >= max(2, len(moved) / 2) else {}
