"""Rules on two checkpoints between which little has moved."""

from ckpt_callbacks._core.model.roles import is_adapter
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.declarations import declared_names
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.files.unchanged import DYING_AWAY
from ckpt_callbacks._rules.precision import precision_loss_pair
from ckpt_callbacks._rules.rule import Claims, Rule, claim

_FEW_TENSORS = 0.1
_TINY_DELTA = 1e-6

FEW_UPDATED = Rule(
    name="few-updated",
    summary="Under 10% of the tensors changed between two checkpoints.",
    level="warning",
    meaning=(
        "Files do not say what was meant to be frozen, so this may be a frozen backbone or a "
        "bug. Where a file holds adapters beside their base, only the adapters are judged."
    ),
    example="optimizer = torch.optim.AdamW(model.head.parameters())  # meant model.parameters()",
    fix="Give the optimizer the missing layers, or declare them with `expect_frozen`.",
    off_when="When you train a small part on purpose. `expect_frozen` also checks the rest.",
    shows="other",
)

TINY_UPDATES = Rule(
    name="tiny-updates",
    summary="The largest change between two checkpoints is under 1e-6.",
    level="warning; in a run's history, info if the updates had been dying away",
    meaning=(
        "The weights differ, but by too little to change what the model does. The learning rate "
        "is close to 0, or the gradients are and the optimizer does not normalise them."
    ),
    example="torch.optim.SGD(model.parameters(), lr=1e-9)",
    fix="Check the learning rate that the scheduler really sets, and any scaling of the loss.",
    off_when="For checkpoints from the first steps of a warm-up or the last of a decay.",
)


@FEW_UPDATED.judges(PairEvidence)
def few_updated(pair: PairEvidence) -> Claims:
    if len(pair.moved) == len(pair.trainable) or pair.factors:
        return
    explained = declared_names(pair) | set(pair.resized)
    adapters = {n: t for n, t in pair.trainable.items() if is_adapter(n, t.kind)}
    judged = {n: t for n, t in (adapters or pair.trainable).items() if n not in explained}
    moved = [name for name, tensor in judged.items() if tensor.changed]
    if len(moved) >= _FEW_TENSORS * len(judged):
        return
    if not _has_no_better_cause(pair) or any(tiny_updates(pair)) or pair.adapters.zero:
        return
    still = [name for name, tensor in judged.items() if not tensor.changed]
    total = counted(len(judged), "adapter tensor" if adapters else "tensor")
    yield claim(
        "warning",
        still,
        f"Only {len(moved):,} of {total} changed ({len(moved) / len(judged):.1%}). "
        f"These did not:\n{listed(still, 4)}",
        "check requires_grad and the optimizer's parameter list. If they are frozen on purpose, "
        "declare them with expect_frozen (--expect-frozen).",
    )


@TINY_UPDATES.judges(PairEvidence)
def tiny_updates(pair: PairEvidence) -> Claims:
    moved = pair.moved
    # A new shape, or NaN that came or went, is a change that no delta measures.
    if not moved or any(not tensor.max_delta for tensor in moved.values()):
        return
    largest = max(tensor.max_delta or 0.0 for tensor in moved.values())
    if largest >= _TINY_DELTA or not _has_no_better_cause(pair):
        return
    yield claim(
        "info" if pair.dying_away else "warning",
        moved,
        f"{counted(len(moved), 'tensor')} changed, but no value by more than {largest:.2g}:\n"
        + listed(moved, 4)
        + DYING_AWAY * pair.dying_away,
        "check the learning rate that the scheduler really sets, and any scaling of the loss.",
    )


def _has_no_better_cause(pair: PairEvidence) -> bool:
    return pair.has_real_updates and not any(precision_loss_pair(pair))
