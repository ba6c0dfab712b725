"""Which optimizer holds which tensor, directly, through master weights, or through an engine."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Set
from typing import NamedTuple

from torch import Tensor

from ckpt_callbacks._compat.optimizers import offloaded_copies
from ckpt_callbacks._core.readings import OutsiderReading
from ckpt_callbacks._live.model.walk import TensorEntry
from ckpt_callbacks._live.steps.optimizers import ParamGroup, TrackedOptimizer

_PADDING = 1.01


class Membership(NamedTuple):
    """The parameter group of each tensor that has one."""

    groups: dict[TensorEntry, ParamGroup]
    mastered: set[TensorEntry]
    offloaded: Set[TensorEntry] = frozenset()  # mastered, but in no higher precision
    outsiders: OutsiderReading = OutsiderReading()


def find_membership(
    entries: Collection[TensorEntry],
    optimizers: Iterable[TrackedOptimizer],
    with_gradient: Set[int],
) -> Membership:
    """Of two optimizers that hold a tensor, the later wins. ``with_gradient`` holds tensor ids."""
    by_tensor: dict[int, tuple[Tensor, ParamGroup]] = {}
    last_groups: list[ParamGroup] = []
    copies: dict[int, Tensor] = {}
    for tracked in optimizers:
        copies |= offloaded_copies(tracked.optimizer())
        last_groups = list(tracked.groups_now())
        for group in last_groups:
            by_tensor.update((id(tensor), (tensor, group)) for tensor in group.settings["params"])
    groups, mastered, offloaded, unheld = {}, set(), set(), []
    for entry in entries:
        if (found := by_tensor.get(id(entry.shard.tensor))) is not None:
            groups[entry] = found[1]
        elif found := by_tensor.pop(id(copies.get(id(entry.shard.tensor))), None):
            groups[entry] = found[1]
            mastered.add(entry)
            if found[0].element_size() <= entry.shard.tensor.element_size():
                offloaded.add(entry)
        elif entry.shard.under_engine:
            if (index := entry.shard.engine_group) is not None and index < len(last_groups):
                groups[entry] = last_groups[index]
                mastered.add(entry)
        elif entry.shard.tensor.requires_grad:
            unheld.append(entry)
    if any(entry.shard.under_engine for entry in entries):
        return Membership(groups, mastered)  # its flat partitions are no tensors of the user's
    ours = {id(entry.shard.tensor) for entry in entries}
    outsiders = [found for key, found in by_tensor.items() if key not in ours]
    active = [found for found in outsiders if id(found[0]) in with_gradient]
    masters = _match_masters(unheld, active)
    trainable = [tensor for tensor, _ in outsiders if tensor.requires_grad]
    stale = sum(id(tensor) not in with_gradient for tensor in trainable)
    # Flat master weights are often padded, and then match nothing.
    stood_for = _PADDING * sum(
        e.info.values for e in unheld if e in masters or e.shard.tensor.element_size() < 4
    )
    unwatched = max(0, int(sum(tensor.numel() for tensor, _ in active) - stood_for))
    reading = OutsiderReading(len(trainable), stale, unwatched)
    return Membership(groups | masters, mastered | set(masters), offloaded, reading)


def _match_masters(
    unheld: list[TensorEntry], active: list[tuple[Tensor, ParamGroup]]
) -> dict[TensorEntry, ParamGroup]:
    """Master weights are outsiders that do get gradients, and match by shape or in total size."""
    if not (unheld and active):
        return {}
    by_shape = defaultdict(list)
    for tensor, group in reversed(active):
        by_shape[tuple(tensor.shape)].append((tensor, group))
    matched = {}
    for entry in unheld:
        twins = by_shape[entry.info.shape]
        if twins and twins[-1][0].element_size() > entry.shard.tensor.element_size():
            matched[entry] = twins.pop()[1]
    same_size = sum(e.info.values for e in unheld) == sum(tensor.numel() for tensor, _ in active)
    return dict.fromkeys(unheld, active[0][1]) | matched if same_size else matched
