"""What a comparison will measure, settled from names and shapes before the long read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from torch import Tensor, nn

from ckpt_callbacks._compare.experts import fused_like, turned_alike
from ckpt_callbacks._compare.matching import find_ties, match
from ckpt_callbacks._compare.sides import Side
from ckpt_callbacks._compare.tensors import AnyTensor, Pair
from ckpt_callbacks._core.text import collapse, printable
from ckpt_callbacks._diff.readable import is_plain, readable, why_unreadable
from ckpt_callbacks._errors import CheckpointError
from ckpt_callbacks._rules.options import CompareOptions


@dataclass
class Plan:
    """The pairs to measure, the tensors left over, and what the report should say of them."""

    pairs: dict[str, Pair] = field(default_factory=dict)
    only_before: dict[str, AnyTensor] = field(default_factory=dict)
    only_after: dict[str, AnyTensor] = field(default_factory=dict)
    factors: dict[str, AnyTensor] = field(default_factory=dict)  # of a merged adapter
    ties: dict[str, str] = field(default_factory=dict)
    owners: dict[str, nn.Module] = field(default_factory=dict)
    skipped: dict[str, list[str]] = field(default_factory=dict)  # names by the reason
    notes: list[str] = field(default_factory=list)

    @classmethod
    def of(cls, old: Side, new: Side, options: CompareOptions) -> Plan:
        old, new = fused_like(old, new), fused_like(new, old)
        matching = match(old, new)
        factors = old.factors | new.factors
        everything = [*matching.common, *matching.only_before, *matching.only_after, *factors]
        options.expect_update.require_matches(everything)
        options.expect_frozen.require_matches(everything)

        plan = cls(notes=[*_order_notes(old, new), *_reader_notes(old, new), *matching.notes])
        for name in options.kept(matching.common):
            old_name, new_name = matching.common[name]
            pair = old.tensors[old_name], new.tensors[new_name]
            if plan._accepts(name, *pair):
                plan.pairs[name] = turned_alike(name, pair)
                if (owner := new.owners.get(new_name, old.owners.get(old_name))) is not None:
                    plan.owners[name] = owner
        if not plan.pairs:
            raise plan._nothing_left(old, new, options)
        plan.only_before = plan._spare(options.kept(matching.only_before), old, new)
        plan.only_after = plan._spare(options.kept(matching.only_after), new, old)
        plan.factors = factors
        for index, spare in enumerate((plan.only_before, plan.only_after)):
            plan.ties |= find_ties(spare, {name: pair[index] for name, pair in plan.pairs.items()})
        plan.notes += plan._skipped_notes()
        if all(_is_one_tensor(*pair) for pair in plan.pairs.values()) and not factors:
            plan.notes.append(
                "Both sides are the same tensors in memory, since state_dict() makes no copy. "
                "Keep the earlier weights with copy.deepcopy(model.state_dict())."
            )
        if plan.ties:
            plan.notes.append(
                f"{inline(plan.ties)} is on one side only, as a tied copy of "
                f"{inline(plan.ties.values())}."
            )
        return plan

    def to_measure(self) -> dict[str, Pair]:
        """New tensors have no deltas, but may still hold NaN or an untrained adapter."""
        alone = self.only_after | self.factors
        return self.pairs | {name: (tensor, tensor) for name, tensor in alone.items()}

    def _accepts(self, name: str, *tensors: AnyTensor) -> bool:
        if reason := _obstacle(*tensors):
            self.skipped.setdefault(reason, []).append(name)
        return reason is None

    def _spare(self, names: Iterable[str], side: Side, other: Side) -> dict[str, AnyTensor]:
        return {
            name: side.tensors[name]
            for name in names
            if name not in other.unreadable and self._accepts(name, side.tensors[name])
        }

    def _skipped_notes(self) -> list[str]:
        return [f"{inline(names)} was not compared: {why}." for why, names in self.skipped.items()]

    def _nothing_left(self, old: Side, new: Side, options: CompareOptions) -> Exception:
        if not self.skipped:
            return ValueError(f"ignore={str(options.ignore)!r} leaves no tensors to compare")
        return CheckpointError(
            printable(f"{old.label} and {new.label} cannot be compared. {self._skipped_notes()[0]}")
        )


def inline(names: Iterable[str], most: int = 3) -> str:
    """Collapsed names, for use inside a sentence."""
    groups = collapse(names)
    more = f" and {len(groups) - most:,} more like these" if len(groups) > most else ""
    return ", ".join(groups[:most]) + more


def _obstacle(*tensors: AnyTensor) -> str | None:
    sharded = 0
    for tensor in tensors:
        if isinstance(tensor, Tensor) and not is_plain(tensor):
            if reason := why_unreadable(tensor):
                return reason
            sharded += hasattr(tensor, "to_local") and readable(tensor).shape != tensor.shape
    return "only one side is sharded over ranks" if 0 < sharded < len(tensors) else None


def _is_one_tensor(old: AnyTensor, new: AnyTensor) -> bool:
    if not (isinstance(old, Tensor) and isinstance(new, Tensor)):
        return False
    old, new = readable(old), readable(new)
    return (old.device, old.data_ptr()) == (new.device, new.data_ptr())


def _order_notes(old: Side, new: Side) -> Iterator[str]:
    if old.step is not None and new.step is not None and old.step > new.step:
        yield (
            f"The checkpoints are in reverse step order: step {old.step:,} comes before step "
            f"{new.step:,}. Swap them to follow the training."
        )


def _reader_notes(old: Side, new: Side) -> Iterator[str]:
    """What both readers say is said once; what only one says is marked with its side."""
    for note in dict.fromkeys([*old.notes, *new.notes]):
        sides = [side.label for side in (old, new) if note in side.notes]
        yield f"{'Each side' if len(sides) == 2 else sides[0]}: {note}"
