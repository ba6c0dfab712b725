"""Rules about how much moved between two checkpoints."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from ckpt_callbacks._core.figures import TensorFigures, is_reshaped
from ckpt_callbacks._core.finding import Finding
from ckpt_callbacks._core.model.lora import starts_at_zero
from ckpt_callbacks._core.model.roles import is_adapter
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.checkpoint_evidence import PairEvidence
from ckpt_callbacks._rules.rule import Rule

_FEW_TENSORS = 0.1
_TINY_DELTA = 1e-6

NOTHING_UPDATED = Rule(
    name="nothing-updated",
    summary="No weight differs between two checkpoints.",
    level="error; in a run's history, a warning the first time if the updates had been dying away",
    meaning=(
        "Either nothing trained between the two saves, or the object that was saved is not the "
        "one that trained. Step counters and running statistics do not count as weights, since "
        "they move without any learning. With a `threshold`, smaller changes do not count either."
    ),
    example=(
        "best = copy.deepcopy(model.state_dict())  # before the loop\n"
        "...\n"
        "torch.save(best, f'step{step}.pt')"
    ),
    fix=(
        "Save the model that the optimizer updates. If it is the right one, run the live monitor, "
        "which names the reason why nothing learns."
    ),
    switch_off="When you check that two files are equal; `expect_frozen='*'` says so directly.",
)

ADAPTER_UNTRAINED = Rule(
    name="adapter-untrained",
    summary="LoRA B matrices are still zero, so the adapter has no effect.",
    level="error when all are zero, warning for some; never for a checkpoint of step 0",
    meaning=(
        "LoRA starts with B at zero, and its output is B times A. While B is zero the model "
        "behaves exactly like its base, even if weight decay has changed A."
    ),
    example=(
        "optimizer = torch.optim.AdamW(model.parameters())\n"
        "model = get_peft_model(model, config)  # too late for the optimizer"
    ),
    fix=(
        "Create the optimizer after adding the adapter, load adapters with `is_trainable=True`, "
        "check that not all labels are masked, and target only modules whose forward runs."
    ),
    switch_off="When the file holds a spare adapter that is trained later; or `ignore` that one.",
)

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
    switch_off="When you train a small part on purpose. `expect_frozen` also checks the rest.",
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
    switch_off="For checkpoints from the first steps of a warm-up or the last of a decay.",
)


def nothing_updated(evidence: PairEvidence) -> Finding | None:
    if any(tensor.changed for tensor in evidence.weights.values()):
        return None
    declared_frozen = evidence.expect_frozen and not evidence.trainable
    # A base model against the same base with a trained adapter: all the learning is in new names.
    adapted = any(is_adapter(n, t.kind) for n, t in evidence.only_after.items())
    if declared_frozen or adapted:
        return None
    subject = counted(len(evidence.weights), "weight tensor")
    if evidence.threshold:
        message = f"In {subject}, no value moved by more than {evidence.threshold:g}."
    else:
        message = f"In {subject}, not one value differs between the two checkpoints."
    if others := [name for name, tensor in evidence.tensors.items() if tensor.changed]:
        message += f" Only counters and running statistics moved:\n{listed(others, 3)}"
    return NOTHING_UPDATED.finding(
        "error",
        evidence.trainable,
        message,
        "check that these are two different saves of the model that the optimizer updates. If "
        "they are, add ParamUpdateMonitor to the run: it names the reason why nothing learns.",
    )


def adapter_untrained(tensors: Mapping[str, TensorFigures], step: int | None) -> Finding | None:
    matrices = [
        n for n, t in tensors.items() if len(t.shape) > 1 and t.values and starts_at_zero(n)
    ]
    zero = [n for n in matrices if not tensors[n].max_abs_after and not tensors[n].nonfinite_after]
    if not zero or step == 0:
        return None
    if len(zero) == len(matrices):
        return ADAPTER_UNTRAINED.finding(
            "error",
            zero,
            f"Every LoRA B matrix ({len(zero):,}) is still zero, so the adapter has no effect:\n"
            + listed(zero),
            "create the optimizer after adding the adapter, load adapters with is_trainable=True, "
            "check that not all labels are masked, and save the model that was trained.",
        )
    return ADAPTER_UNTRAINED.finding(
        "warning",
        zero,
        f"B is still zero in {len(zero):,} of {len(matrices):,} LoRA layers, which therefore have "
        f"no effect:\n{listed(zero)}",
        "check that these modules run in the forward pass and are in the optimizer, or take them "
        "out of the adapter's target modules.",
    )


def few_updated(evidence: PairEvidence, explained: Collection[str]) -> Finding | None:
    adapters = {n: t for n, t in evidence.trainable.items() if is_adapter(n, t.kind)}
    judged = {n: t for n, t in (adapters or evidence.trainable).items() if n not in explained}
    moved = [name for name, tensor in judged.items() if tensor.changed]
    if not evidence.moved or len(moved) >= _FEW_TENSORS * len(judged):
        return None
    idle = [name for name, tensor in judged.items() if not tensor.changed]
    total = counted(len(judged), "adapter tensor" if adapters else "tensor")
    return FEW_UPDATED.finding(
        "warning",
        idle,
        f"Only {len(moved):,} of {total} changed ({len(moved) / len(judged):.1%}). "
        f"These did not:\n{listed(idle, 4)}",
        "check requires_grad and the optimizer's parameter list. If they are frozen on purpose, "
        "declare them with expect_frozen (--expect-frozen).",
    )


def tiny_updates(evidence: PairEvidence) -> Finding | None:
    moved = evidence.moved
    # A new shape, or NaN that came or went, is a change that no delta measures.
    if not moved or any(is_reshaped(tensor) or not tensor.max_delta for tensor in moved.values()):
        return None
    largest = max(tensor.max_delta or 0.0 for tensor in moved.values())
    if largest >= _TINY_DELTA:
        return None
    return TINY_UPDATES.finding(
        "warning",
        moved,
        f"{counted(len(moved), 'tensor')} changed, but no value by more than {largest:.2g}:\n"
        + listed(moved, 4),
        "check the learning rate that the scheduler really sets, and any scaling of the loss.",
    )
