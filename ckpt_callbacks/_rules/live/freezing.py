"""Rules on freezing that went too far, or not far enough."""

from collections import defaultdict

from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import LORA_KINDS, lora_pattern
from ckpt_callbacks._core.readings import OutsiderReading
from ckpt_callbacks._core.repeats import Reported
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence, Tensors, names_of
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, claim, off_option

NOTHING_TRAINABLE = Rule(
    name="nothing-trainable",
    summary="No parameter requires a gradient, or the model has adapters and all are frozen.",
    level=(
        "error at start, or if an optimizer holds the frozen tensors, when backward fails or at "
        "patience_steps; warning when only the adapters are frozen, or after the run has learned"
    ),
    meaning=(
        "With enable_input_require_grads() or gradient checkpointing, backward still runs on a "
        "wholly frozen model, so nothing else complains. peft loads adapters frozen by default."
    ),
    example='model = PeftModel.from_pretrained(base, "adapter")  # is_trainable=False',
    fix="Pass is_trainable=True, or call requires_grad_(True) on what should learn.",
    off_when="When the loop turns requires_grad on only after its first steps.",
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
    off_when="When frozen tensors should go on decaying.",
    shows="wrong change",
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
    off_when="When you freeze layers in stages.",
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
    off_when="When your own module uses an attribute of that name for something else.",
    shows="other",
)

FROZEN_STATS_DRIFT = Rule(
    name="frozen-stats-drift",
    summary="A frozen BatchNorm's running statistics still move.",
    level="info in a live run, while it can still be put right; warning between two checkpoints",
    meaning=(
        "Running statistics follow train mode, not requires_grad, so a frozen backbone's output "
        "changes as it sees new data."
    ),
    example="backbone.requires_grad_(False)\nmodel.train()  # the backbone's BatchNorm adapts",
    fix="Call backbone.eval() after every model.train().",
    off_when="When the statistics should adapt to the new data.",
    shows="other",
)

_UNFREEZE_ADAPTERS = "load the adapter with is_trainable=True, or call model.set_adapter(name)."


@NOTHING_TRAINABLE.judges(RunEvidence)
def nothing_trainable(run: RunEvidence) -> Claims:
    # In between, a loop that toggles the flags has not yet shown that it does.
    if run.age and run.age < run.patience and (run.has_learned or not run.final):
        return
    parameters = [tensor for tensor in run.tensors.values() if not tensor.info.is_buffer]
    adapters = [t for t in parameters if t.info.kind in LORA_KINDS and not t.expect_frozen]
    if not (run.trainable or run.readings[OutsiderReading].tensors):
        # The loop may turn the flags on just before each forward pass, as StyleGAN's does.
        if run.readings[OutsiderReading].holds_frozen and not (run.age or run.final or adapters):
            return
        fix = _UNFREEZE_ADAPTERS if adapters else "call requires_grad_(True) on what should learn."
        yield claim(
            "warning" if run.has_learned else "error",
            names_of(adapters or parameters),
            f"None of the model's {counted(len(parameters), 'parameter tensor')} requires a "
            f"gradient{', not even its adapters' if adapters else ''}.",
            f"{fix} If the loop unfreezes them itself, pass {off_option(NOTHING_TRAINABLE)}.",
            once="run",
        )
    elif adapters and not any(tensor.trainable or tensor.has_learned for tensor in adapters):
        pattern = lora_pattern(adapters[0].name)
        fix = f'{_UNFREEZE_ADAPTERS} If they should stay fixed, pass expect_frozen=["{pattern}"].'
        what = "[is|are] frozen, and the model has no other adapter"
        yield about("warning", adapters, Wording(what, fix, noun="adapter tensor"))


@FROZEN_MOVED.judges(RunEvidence)
def frozen_moved(run: RunEvidence) -> Claims:
    # One step on a gradient made just before the freeze is harmless.
    stepped = (t for t in run.tensors.values() if t.leftover_steps > 1 and not t.trainable)
    what = "still [holds|hold] an old .grad, so the optimizer keeps moving [it|them]"
    fix = "clear the gradient when you freeze: module.zero_grad(set_to_none=True)."
    yield about("error", (t for t in stepped if t.moved), Wording(what, fix, noun="frozen tensor"))


@FROZEN_MID_RUN.judges(RunEvidence)
def frozen_mid_run(run: RunEvidence) -> Claims:
    by_time: dict[tuple[int, int], Tensors] = defaultdict(list)
    for tensor in run.tensors.values():
        if tensor.frozen_between and _stays_frozen(tensor, run):
            by_time[tensor.frozen_between].append(tensor)
    for (after, by), frozen in by_time.items():
        what = f"that had been learning [was|were] frozen between steps {after:,} and {by:,}"
        fix = (
            "none needed if that is meant. Otherwise call requires_grad_(True) on them again "
            "after whatever turned it off."
        )
        yield about("info", frozen, Wording(what, fix, noun="tensor"))


def freshly_frozen(run: RunEvidence, reported: Reported) -> set[str]:
    """The frozen tensors that must be fingerprinted, to tell a freeze from a toggled flag."""
    names = (tensor.name for tensor in run.tensors.values() if tensor.frozen_between)
    return {name for name in names if not reported.has(FROZEN_MID_RUN.name, name=name)}


def _stays_frozen(tensor: TensorEvidence, run: RunEvidence) -> bool:
    if run.toggles or tensor.moves_frozen:
        return tensor.still_steps >= run.long_patience
    if run.final and run.age >= run.patience:
        return True
    # The turn of an optimizer that is not stepping may be yet to come.
    waits = tensor.optimizer.unstepped_steps >= run.patience
    return tensor.still_steps >= (run.long_patience if waits else run.patience)


@MISSPELT_FREEZE.judges(RunEvidence)
def misspelt_freeze(run: RunEvidence) -> Claims:
    def wording(tensors: Tensors) -> Wording:
        written = " and ".join(sorted({f"`{tensor.info.misspelling}`" for tensor in tensors}))
        return Wording(
            f"[is|are] still trainable, because {written} sets an attribute that torch never reads",
            "call requires_grad_(False) on the module or the parameter instead.",
            noun="tensor",
        )

    yield about("warning", (tensor for tensor in run.trainable if tensor.info.misspelling), wording)


@FROZEN_STATS_DRIFT.judges(RunEvidence)
def frozen_stats_drift(run: RunEvidence) -> Claims:
    # The only buffers watched outside a declaration are those of frozen BatchNorm layers.
    buffers = (t for t in run.tensors.values() if t.info.is_buffer and not t.expect_frozen)
    meant = {owner_of(tensor.name) for under in run.expect_update.values() for tensor in under}
    moved = (tensor for tensor in buffers if tensor.moved and owner_of(tensor.name) not in meant)
    what = "of frozen BatchNorm layers [keeps|keep] moving, because the layers are in train mode"
    fix = "to hold them still, call .eval() on the frozen part after every model.train()."
    yield about("info", moved, Wording(what, fix, noun="running statistic"))
