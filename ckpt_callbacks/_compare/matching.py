"""Pair up the tensors of two sides whose names were written by different savers."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

import torch

from ckpt_callbacks._compare.renames import find_renames
from ckpt_callbacks._compare.sides import Side
from ckpt_callbacks._compare.streaming import measure_pairs
from ckpt_callbacks._compare.tensors import AnyTensor, count, glimpse
from ckpt_callbacks._core.figures import Total
from ckpt_callbacks._core.model.names import canonical, respelt, without_module, without_peft
from ckpt_callbacks._core.text import counted, printable
from ckpt_callbacks._errors import CheckpointError

_DEEPEST_PREFIX = 4


@dataclass
class Matching:
    common: dict[str, tuple[str, str]]  # name as reported -> its name on each side
    only_before: list[str]
    only_after: list[str]
    notes: list[str] = field(default_factory=list)

    def pair_up(self, old_name: Callable[[str], str], new_name: Callable[[str], str]) -> None:
        """Match the spare names that become equal, and unique, under these two functions."""
        old, new = _unique(self.only_before, old_name), _unique(self.only_after, new_name)
        pairs = [(old[key], new[key]) for key in new if key in old]
        # The plainer name, and of two spellings the later one.
        self.add({min(pair[::-1], key=lambda name: len(respelt(name))): pair for pair in pairs})

    def add(self, named: Mapping[str, tuple[str, str]]) -> None:
        self.common |= named
        pairs = named.values()
        paired_old, paired_new = {pair[0] for pair in pairs}, {pair[1] for pair in pairs}
        self.only_before = [name for name in self.only_before if name not in paired_old]
        self.only_after = [name for name in self.only_after if name not in paired_new]


def match(old: Side, new: Side) -> Matching:
    matching = Matching(
        {name: (name, name) for name in new.tensors if name in old.tensors},
        [name for name in old.tensors if name not in new.tensors],
        [name for name in new.tensors if name not in old.tensors],
    )
    if matching.only_before and matching.only_after:
        matching.pair_up(without_module, without_module)
        order = {name: place for place, name in enumerate(new.tensors)}
        matching.common = dict(sorted(matching.common.items(), key=lambda item: order[item[1][1]]))
    matching.pair_up(without_peft, without_peft)
    matching.pair_up(canonical, canonical)
    # A head may keep its name while the body gains a prefix, as with `transformer.` in GPT-2.
    if len(matching.common) < min(len(matching.only_before), len(matching.only_after)):
        _match_prefix(matching, old, new)
    _match_values(matching, old, new)
    if not matching.common:
        raise CheckpointError(
            f"{old.label} and {new.label} have no tensor names in common.\n"
            + "".join(f"  {side.label}: {_a_few(side.tensors)}\n" for side in (old, new))
            + "Check that both hold the same model. If a file holds several, choose one with "
            "key (--key)."
        )
    return matching


def _match_values(matching: Matching, old: Side, new: Side) -> None:
    renames = find_renames(
        {name: old.tensors[name] for name in matching.only_before},
        {name: new.tensors[name] for name in matching.only_after},
    )
    if renames:
        matching.add({later: (earlier, later) for earlier, later in renames.items()})
        earlier, later = map(printable, next(iter(renames.items())))
        matching.notes.append(
            f"{counted(len(renames), 'renamed tensor')} were recognised by their values, such as "
            f"{later}, which was {earlier}."
        )


def _unique(names: Iterable[str], key_of: Callable[[str], str]) -> dict[str, str]:
    keys = {name: key_of(name) for name in names}
    uses = Counter(keys.values())
    return {key: name for name, key in keys.items() if uses[key] == 1}


def _match_prefix(matching: Matching, old: Side, new: Side) -> None:
    """One side may hold the other as a submodule, as a LightningModule holds its ``model``."""
    spare = {old: matching.only_before, new: matching.only_after}
    votes: Counter[tuple[Side, str]] = Counter()
    for outer, inner in ((old, new), (new, old)):
        shapes = {canonical(name): inner.tensors[name].shape for name in spare[inner]}
        for name in spare[outer]:
            shape = outer.tensors[name].shape
            votes.update((outer, head) for head, rest in _splits(name) if shapes.get(rest) == shape)
    if not votes:
        return
    ((side, prefix), best), *others = votes.most_common(2)
    # A tie is a student beside its teacher: either could be meant.
    if (others and others[0][1] == best) or 2 * best <= min(map(len, spare.values())):
        return

    def inside(name: str) -> str:
        return canonical(name).removeprefix(prefix)

    matching.pair_up(*((inside, canonical) if side is old else (canonical, inside)))
    which = "earlier" if side is old else "later"
    matching.notes.append(f"Names were matched without the {which} side's prefix '{prefix}'.")


def _splits(name: str) -> Iterator[tuple[str, str]]:
    segments = canonical(name).split(".")
    for depth in range(1, min(len(segments), _DEEPEST_PREFIX + 1)):
        if segments[depth - 1].isdigit():  # A layer's number is no wrapper.
            return
        yield ".".join(segments[:depth]) + ".", ".".join(segments[depth:])


def _a_few(names: Iterable[str], most: int = 3) -> str:
    names = list(names)
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(map(printable, names[:most])) + more or "no tensors"


def find_ties(spare: Mapping[str, AnyTensor], shared: Mapping[str, AnyTensor]) -> dict[str, str]:
    """The spare tensors that only repeat a shared one. Savers differ in writing both names."""
    matrices = {name: t for name, t in spare.items() if len(t.shape) > 1 and count(t)}
    shapes = {tuple(tensor.shape) for tensor in matrices.values()}
    lookalikes: dict[object, list[str]] = defaultdict(list)
    for name, tensor in shared.items() if shapes else ():
        if tuple(tensor.shape) in shapes and (look := _look(tensor)):
            lookalikes[look].append(name)
    ties = {}
    for name, tensor in matrices.items() if lookalikes else ():
        for twin in lookalikes.get(_look(tensor), [])[:1]:
            if not measure_pairs([(shared[twin], tensor)])[0, Total.DIFFERENT]:
                ties[name] = twin
    return ties


def _look(tensor: AnyTensor) -> object:
    """``None`` where the values are all alike."""
    values = glimpse(tensor).resolve_conj().contiguous()
    raw = values.view(torch.uint8).view(len(values), -1)
    if bool((raw == raw[0]).all()):
        return None
    return tuple(tensor.shape), tensor.dtype, raw.numpy().tobytes()
