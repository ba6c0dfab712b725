"""Rules on freezing that went too far, or not far enough."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._core.model.lora import LORA_KINDS
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Idle
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence
from ckpt_callbacks._rules.phrases import about, switch_off
from ckpt_callbacks._rules.rule import Rule

NOTHING_TRAINABLE = Rule(
    name="nothing-trainable",
    summary="No parameter requires a gradient, or the model has adapters and all are frozen.",
    level="error at start; warning when only the adapters are frozen, or after the run has learned",
    meaning=(
        "With enable_input_require_grads() or gradient checkpointing, backward still runs on a "
        "wholly frozen model, so nothing else complains. peft loads adapters frozen by default."
    ),
    example='model = PeftModel.from_pretrained(base, "adapter")  # is_trainable=False',
    fix="Pass is_trainable=True, or call requires_grad_(True) on what should learn.",
    switch_off="When the loop turns requires_grad on only inside each phase, as StyleGAN does.",
)

FROZEN_MOVED = Rule(
    name="frozen-moved",
    summary="A frozen tensor is still moved by its optimizer.",
    level="error",
    meaning=(
        "Optimizers ignore requires_grad and update whatever has a .grad. A gradient left from "
        "before the freeze, even one of zeros, keeps momentum and weight decay going."
    ),
    example="backbone.requires_grad_(False)\noptimizer.zero_grad(set_to_none=False)",
    fix="Set .grad to None when you freeze: backbone.zero_grad(set_to_none=True).",
    switch_off="When frozen tensors should go on decaying.",
)

FROZEN_MID_RUN = Rule(
    name="frozen-mid-run",
    summary="A tensor that was learning has had requires_grad turned off, and stands still.",
    level=(
        "info, once it has stood still for patience_steps or the run ends. Five times that in a "
        "loop that toggles the flags"
    ),
    meaning=(
        "This is often meant, as in staged training. It also happens when evaluation code, or an "
        "adapter switch, freezes a part and never unfreezes it. A freeze within the first three "
        "steps counts as part of the set-up."
    ),
    example="if step == 1000:\n    encoder.requires_grad_(False)",
    fix="If it should go on learning, call requires_grad_(True) again after whatever froze it.",
    switch_off="When you freeze layers in stages.",
)

MISSPELT_FREEZE = Rule(
    name="misspelt-freeze",
    summary="An assignment that was meant to freeze something froze nothing.",
    level="warning",
    meaning=(
        "Python accepts any attribute name. require_grad on a parameter and requires_grad on a "
        "module are new attributes that torch never reads."
    ),
    example="model.backbone.requires_grad = False  # a module has no such flag",
    fix="Call requires_grad_(False), which works on modules and parameters alike.",
    switch_off="When your own module uses an attribute of that name for something else.",
)

FROZEN_STATS_DRIFT = Rule(
    name="frozen-stats-drift",
    summary="A frozen BatchNorm's running statistics still move.",
    level="info",
    meaning=(
        "Running statistics follow train mode, not requires_grad, so a frozen backbone's output "
        "changes as it sees new data."
    ),
    example="backbone.requires_grad_(False)\nmodel.train()  # the backbone's BatchNorm adapts",
    fix="Call backbone.eval() after every model.train().",
    switch_off="When the statistics should adapt to the new data.",
)

_UNFREEZE_ADAPTERS = "load the adapter with is_trainable=True, or call model.set_adapter(name)."


def nothing_trainable(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    # In between, a loop that toggles the flags has not yet shown that it does.
    if 0 < run.age < run.patience:
        return
    severity: Severity = "warning" if run.has_learned else "error"
    parameters = [tensor for tensor in run.tensors.values() if not tensor.info.is_buffer]
    adapters = [t for t in parameters if t.info.kind in LORA_KINDS and not t.expect_frozen]
    if not (run.trainable or run.outsiders):
        if not run.has_said(NOTHING_TRAINABLE, severity):
            fix = (
                _UNFREEZE_ADAPTERS
                if adapters
                else "call requires_grad_(True) on what should learn."
            )
            yield NOTHING_TRAINABLE.finding(
                severity,
                [tensor.name for tensor in adapters or parameters],
                f"None of the model's {counted(len(parameters), 'parameter tensor')} requires a "
                f"gradient{', not even its adapters' if adapters else ''}.",
                f"{fix} If the loop unfreezes them itself, pass {switch_off(NOTHING_TRAINABLE)}.",
                run.step,
            )
        return
    tensors = run.unsaid(NOTHING_TRAINABLE, "warning", adapters)
    if tensors and not any(tensor.trainable or tensor.has_learned for tensor in adapters):
        fix = f'{_UNFREEZE_ADAPTERS} If they should stay fixed, pass expect_frozen=["lora_*"].'
        claim = "[is|are] frozen, and the model has no other adapter"
        yield about(NOTHING_TRAINABLE, "warning", tensors, run, claim, fix, noun="adapter tensor")


def frozen_moved(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    # One step on a gradient made just before the freeze is harmless.
    moved = [
        t for t in run.tensors.values() if t.moved and t.leftover_steps > 1 and not t.trainable
    ]
    if tensors := run.unsaid(FROZEN_MOVED, "error", moved):
        yield about(
            FROZEN_MOVED,
            "error",
            tensors,
            run,
            "still [holds|hold] an old .grad, so the optimizer keeps moving [it|them]",
            "clear the gradient when you freeze: module.zero_grad(set_to_none=True).",
            noun="frozen tensor",
        )


def frozen_mid_run(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    by_time: dict[tuple[int, int], list[TensorEvidence]] = defaultdict(list)
    for tensor in run.tensors.values():
        if tensor.frozen_between and _stays_frozen(tensor, run):
            by_time[tensor.frozen_between].append(tensor)
    for (after, by), frozen in by_time.items():
        if tensors := run.unsaid(FROZEN_MID_RUN, "info", frozen):
            yield about(
                FROZEN_MID_RUN,
                "info",
                tensors,
                run,
                f"that had been learning [was|were] frozen between steps {after:,} and {by:,}",
                "none needed if that is meant. Otherwise call requires_grad_(True) on them again "
                "after whatever turned it off.",
                noun="tensor",
            )


def _stays_frozen(tensor: TensorEvidence, run: RunEvidence) -> bool:
    if run.toggles or tensor.moves_frozen:
        return tensor.still_steps >= run.long_patience
    if run.final and run.age >= run.patience:
        return True
    # The turn of an optimizer that is not stepping may be yet to come.
    waits = tensor.unstepped_steps >= run.patience
    return tensor.still_steps >= (run.long_patience if waits else run.patience)


def misspelt_freeze(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    misspelt = [tensor for tensor in run.trainable if tensor.info.misspelling]
    if tensors := run.unsaid(MISSPELT_FREEZE, "warning", misspelt):
        written = " and ".join(sorted({f"`{tensor.info.misspelling}`" for tensor in tensors}))
        yield about(
            MISSPELT_FREEZE,
            "warning",
            tensors,
            run,
            f"[is|are] still trainable, because {written} sets an attribute that torch never reads",
            "call requires_grad_(False) on the module or the parameter instead.",
            noun="tensor",
        )


def frozen_stats_drift(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    # The only buffers watched outside a declaration are those of frozen BatchNorm layers.
    moved = [
        t for t in run.tensors.values() if t.info.is_buffer and t.moved and not t.expect_frozen
    ]
    meant = {t.name.rpartition(".")[0] for under in run.expect_update.values() for t in under}
    moved = [tensor for tensor in moved if tensor.name.rpartition(".")[0] not in meant]
    if tensors := run.unsaid(FROZEN_STATS_DRIFT, "info", moved):
        yield about(
            FROZEN_STATS_DRIFT,
            "info",
            tensors,
            run,
            "of frozen BatchNorm layers [keeps|keep] moving, because the layers are in train mode",
            "to hold them still, call .eval() on the frozen part after every model.train().",
            noun="running statistic",
        )
