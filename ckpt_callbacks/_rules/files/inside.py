"""The live rules on experts, rows and frozen statistics, as two checkpoints show them."""

from collections import defaultdict

from ckpt_callbacks._core.figures import TensorFigures, lineage
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import is_running_statistic, numbered_expert
from ckpt_callbacks._core.text import counted, listed, ranges
from ckpt_callbacks._rules.file_evidence import PairEvidence, has_shrunk
from ckpt_callbacks._rules.live import freezing, parts
from ckpt_callbacks._rules.rule import Claims, claim, off_option

_FEW_STEPS = 10  # in which an expert may get no token by chance
# Cosines of a change with the weights. Steps of one size towards zero give -0.8.
_TOWARDS_ZERO, _HOLDING = -0.75, -0.4
# Vocabularies are padded to a multiple of this, with rows that no token has.
_PADDING, _LEAST_VOCABULARY = 64, 1000


@parts.IDLE_EXPERTS.judges(PairEvidence)
def idle_experts_pair(pair: PairEvidence) -> Claims:
    if pair.is_dead or (pair.steps is not None and 0 < pair.steps < _FEW_STEPS):
        return
    found = {}
    for layer, experts in _expert_layers(pair).items():
        every = (tensor for own in experts.values() for tensor in own.values())
        some_hold = any(tensor.changed and (tensor.cosine or 0) > _HOLDING for tensor in every)
        idle = [
            number
            for number, own in experts.items()
            if all(_is_idle(t) or (some_hold and _is_pulled_to_zero(t)) for t in own.values())
        ]
        if len(idle) < len(experts):
            names = list(dict.fromkeys(name for number in idle for name in experts[number]))
            found[layer] = parts.IdleExperts(idle, len(experts), names, "did not learn")
    yield from parts.starved(found)


def _expert_layers(pair: PairEvidence) -> dict[str, dict[int, dict[str, TensorFigures]]]:
    """Each expert's matrices, or its share of fused ones. Biases are too small to tell."""
    layers: dict[str, dict[int, dict[str, TensorFigures]]] = defaultdict(lambda: defaultdict(dict))
    for name, tensor in pair.trainable.items():
        if name in pair.experts:
            for number, share in enumerate(pair.experts[name]):
                layers[owner_of(name)][number][name] = share
        elif len(tensor.shape) > 1 and (expert := numbered_expert(name)):
            layers[expert[0]][expert[1]][name] = tensor
    return layers


def _is_idle(tensor: TensorFigures) -> bool:
    return not tensor.max_delta or has_shrunk(tensor)


def _is_pulled_to_zero(tensor: TensorFigures) -> bool:
    """Adam with an L2 term moves every idle value towards zero at one speed, until it is there."""
    own = lineage(tensor)
    if own is None or (tensor.cosine or 0) > _TOWARDS_ZERO:
        return False
    return own.correlation > 0.5 or own.growth < 0.1


@parts.UNTRAINED_ROWS.judges(PairEvidence)
def untrained_rows_pair(pair: PairEvidence) -> Claims:
    if pair.is_dead or not pair.learning:
        return
    added: dict[str, list[str]] = defaultdict(list)
    last: dict[str, list[str]] = defaultdict(list)
    for name, rows in pair.untrained_rows.items():
        if rows and name not in pair.expect_frozen:
            if name not in pair.resized:
                last[ranges(rows)].append(name)
            elif _should_have_trained(pair, name, len(rows)):
                added[ranges(rows)].append(name)
    fix = f"{parts.TRAIN_THE_ROWS}. If no token uses them, pass {off_option(parts.UNTRAINED_ROWS)}."
    for numbers, names in added.items():
        message = f"Added rows ({numbers}) were never trained, in {counted(len(names), 'tensor')}:"
        yield claim("warning", names, f"{message}\n{listed(names)}\n{parts.SUCH_A_ROW}", fix)
    for numbers, names in last.items():
        message = f"The last rows ({numbers}) are untrained and stood still, in"
        message += f" {counted(len(names), 'tensor')}:\n{listed(names)}\n{parts.SUCH_A_ROW}"
        yield claim("info", names, message, fix)


def _should_have_trained(pair: PairEvidence, name: str, untrained: int) -> bool:
    """Files do not show which tokens were used, so a few idle rows beside trained ones pass."""
    before, after = pair.tensors[name].shape_before[0], pair.tensors[name].shape[0]
    if untrained < after - before:
        return False
    is_padded = before >= _LEAST_VOCABULARY and untrained < _PADDING and not after % _PADDING
    return name not in pair.learning or not (untrained == 1 or is_padded)


@freezing.FROZEN_STATS_DRIFT.judges(PairEvidence)
def frozen_stats_drift_pair(pair: PairEvidence) -> Claims:
    moved = [n for n in pair.statistics if pair.tensors[n].changed and is_running_statistic(n)]
    if not moved or not (pair.moved or pair.only_after) or pair.is_dead:
        return
    declared = {owner_of(name) for names in pair.expect_update.values() for name in names}
    declared |= {owner_of(name) for name in pair.expect_frozen}
    differs: dict[str, list[bool]] = defaultdict(list)  # for a module's own weights
    within: dict[str, list[bool]] = defaultdict(list)  # for all the matrices under it
    for name, tensor in pair.weights.items():
        differs[owner_of(name)].append(has_moved := tensor.changed or bool(tensor.max_delta))
        while len(tensor.shape) > 1 and name:
            within[name := owner_of(name)].append(has_moved)

    def is_frozen(norm: str) -> bool:
        """Behind a layer that learns, statistics should follow even if the norm's own do not."""
        block = owner_of(norm)
        while block and block not in within:
            block = owner_of(block)
        enough = any if norm in differs else all
        return not any(differs.get(norm, ())) and enough(not moved for moved in within[block])

    if names := [n for n in moved if owner_of(n) not in declared and is_frozen(owner_of(n))]:
        yield claim(
            "warning",
            names,
            f"{counted(len(names), 'running statistic')} moved in BatchNorm layers whose weights "
            f"did not, so the frozen part gives other outputs than it did:\n{listed(names, 4)}",
            "call .eval() on the frozen part after every model.train(). If its statistics should "
            f"adapt to the new data, pass {off_option(freezing.FROZEN_STATS_DRIFT)}.",
        )
