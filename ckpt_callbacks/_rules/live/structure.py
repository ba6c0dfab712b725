"""Rules on a model that is not built, loaded or set as its user thinks."""

from collections import defaultdict
from functools import lru_cache

from ckpt_callbacks._core.dtypes import HALF_PRECISION
from ckpt_callbacks._core.model.names import owner_of
from ckpt_callbacks._core.model.roles import is_adapter, is_called_a_copy
from ckpt_callbacks._core.signals import (
    BuildLines,
    BuildReading,
    CopyReading,
    ModeReading,
    StartReading,
    TieReading,
)
from ckpt_callbacks._core.text import counted, printable
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence, Tensors
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, off_option

_TRAINED_BATCHES = 20  # more than one step accumulates, as a rule
_TOY_VALUES = 1_000_000

NOT_LOADED = Rule(
    name="not-loaded",
    summary="A frozen part of the model runs with weights that look freshly initialised.",
    level=(
        "info, since some networks are random on purpose. Warning for BatchNorm that has tracked "
        "batches, which shows that it was loaded and then initialised again"
    ),
    meaning=(
        "Its norms are at exactly 1 and 0, which training does not leave them at. A part with no "
        "norms shows nothing, and neither do half-precision norms without a bias. Adapters "
        "on a model of under a million values are taken for a test."
    ),
    example="backbone.load_state_dict(saved, strict=False)  # every key has a prefix: none loads",
    fix="Check the result of load_state_dict() for missing keys, and initialise before you load.",
    off_when="When the frozen part is random on purpose.",
    shows="other",
)

TIE_BROKEN = Rule(
    name="tie-broken",
    summary="Weights that should be tied are two tensors.",
    level="warning; info if they differed from the start, as in some published models",
    meaning=(
        "The config says tie_word_embeddings=True, or the two were one tensor earlier in the run. "
        "They now train apart, and whatever ties them on loading throws one of them away."
    ),
    example='LoraConfig(modules_to_save=["embed_tokens", "lm_head"])  # copies them apart',
    fix="Tie them again (in peft, ensure_weight_tying=True), or set tie_word_embeddings=False.",
    off_when="When you untie them in mid-run on purpose.",
    shows="wrong change",
)

SHARED_WEIGHTS = Rule(
    name="shared-weights",
    summary="One module stands where there seem to be several.",
    level="warning for a network that is its own target; info for one that fills a list's slots",
    meaning=(
        "Multiplying a list repeats one layer, and assigning a network makes no copy. Models that "
        "share their layers on purpose are built in the same way."
    ),
    example="self.blocks = nn.ModuleList([Block()] * 12)",
    fix="Build each layer anew, and make a target with copy.deepcopy().",
    off_when="When the sharing is meant.",
    shows="other",
)

BUILT_IN_FORWARD = Rule(
    name="built-in-forward",
    summary="A layer is built anew, at random, in every forward pass.",
    level="warning by step 3",
    meaning=(
        "It takes part in the loss, but no optimizer holds it and the next pass has another. A "
        "layer that is built once, or is filled with fixed values, is not reported."
    ),
    example="def forward(self, x):\n    return nn.Linear(512, 10)(x)",
    fix="Build it in __init__. If its size is not known there, use nn.LazyLinear.",
    off_when="When a fresh random projection is the method.",
    shows="other",
)

COPY_INCOMPLETE = Rule(
    name="copy-incomplete",
    summary="Only part of an average or a target network follows the model.",
    level="warning at patience_steps; info if only running statistics are left out",
    meaning=(
        "A module with the names and shapes of one that trains is updated, and some of its "
        "tensors never move although their sources do."
    ),
    example=(
        "for mean, new in zip(ema.head.parameters(), model.head.parameters()):  # not the body\n"
        "    mean.lerp_(new, 0.01)"
    ),
    fix="Update every tensor of the copy, keep it in float32, and copy the buffers too.",
    off_when="When the rest of the copy is never used.",
)

EVAL_MODE = Rule(
    name="eval-mode",
    summary="A model with dropout or BatchNorm is trained in eval mode.",
    level="warning after patience_steps in a row; info if it was never in train mode",
    meaning=(
        "The model was in train mode, and has been left in eval mode while its optimizer steps. "
        "Dropout is off and running statistics stand still. BatchNorm alone in eval mode is fine."
    ),
    example="model.eval()\nvalidate(model)  # and no model.train() afterwards",
    fix="Call model.train() after validation.",
    off_when="When the last part of training runs in eval mode on purpose.",
    shows="other",
)


@NOT_LOADED.judges(RunEvidence)
def not_loaded(run: RunEvidence) -> Claims:
    starts = {t: t.readings[StartReading] for t in run.tensors.values()}
    fresh = [t for t, s in starts.items() if s.at_default and not (s.off_default or s.never_ran)]
    fresh = [t for t in fresh if not (t.readings[CopyReading].is_copy or is_called_a_copy(t.name))]
    again = [t for t in fresh if starts[t].tracked_batches >= _TRAINED_BATCHES]
    # A norm that was frozen all its life is like that in a model that is otherwise trained.
    if again and not run.resumed and not _is_only_a_norm(again[0], run):
        wording = Wording(
            "[was|were] at exactly 1 and 0 before the first step, in BatchNorm that had already "
            f"tracked {counted(starts[again[0]].tracked_batches, 'batch')}",
            "initialise before you load, or only the new layers: model.apply(init) reaches every "
            f"module. If that is intended, pass {off_option(NOT_LOADED)}.",
            noun="norm weight",
            detail="So this part was trained or loaded, and then initialised again.",
        )
        yield about("warning", again, wording)
    frozen = [t for t in fresh if t not in again and not (t.trainable or _is_only_a_norm(t, run))]
    wording = Wording(
        "[is|are] at exactly [its|their] initial values, in a frozen part that runs",
        "none needed if that part is random on purpose. Otherwise check the result of "
        "load_state_dict() for missing keys, and that nothing initialises it after the load.",
        noun="norm weight",
        detail="Training does not leave norms like that, so this part looks as if never loaded.",
    )
    if frozen and not _is_a_toy_with_adapters(run):
        yield about("info", frozen, wording)


def _is_a_toy_with_adapters(run: RunEvidence) -> bool:
    """Nobody adapts so small a model but to test code, and then it is random on purpose."""
    is_small = sum(tensor.info.values for tensor in run.tensors.values()) < _TOY_VALUES
    return is_small and any(is_adapter(t.name, t.info.kind) for t in run.trainable)


def _is_only_a_norm(tensor: TensorEvidence, run: RunEvidence) -> bool:
    """It is frozen, and the nearest weight matrices around it all train."""
    owner = owner_of(tensor.name)
    while owner and not tensor.trainable:
        owner = owner_of(owner)
        if (flags := _matrix_flags(run).get(owner)) is not None:
            return flags == {True}
    return False


@lru_cache(maxsize=1)
def _matrix_flags(run: RunEvidence) -> dict[str, set[bool]]:
    flags: dict[str, set[bool]] = defaultdict(set)
    for tensor in run.tensors.values():
        owner = tensor.name if len(tensor.info.shape) > 1 and not tensor.info.is_buffer else ""
        while owner:
            flags[owner := owner_of(owner)].add(tensor.trainable)
    return flags


@TIE_BROKEN.judges(RunEvidence)
def tie_broken(run: RunEvidence) -> Claims:
    ties = {t: tie for t in run.tensors.values() if (tie := t.readings[TieReading]).is_broken}
    if any(tensor.trainable for tensor in ties):
        wording = Wording(
            "should be tied into one, by the config or as earlier in the run, but are apart",
            "tie them again: in peft with ensure_weight_tying=True, and after to_empty() or a "
            "replaced layer with model.tie_weights(). If they should differ, set "
            "config.tie_word_embeddings = False.",
            noun="tensor",
            detail="They train separately, and whatever ties them on loading drops one of them.",
        )
        is_old = all(tie.began_apart for tie in ties.values())
        yield about("info" if is_old else "warning", ties, wording, once="group")


@SHARED_WEIGHTS.judges(RunEvidence)
def shared_weights(run: RunEvidence) -> Claims:
    own_copies = [t for t in run.trainable if t.readings[TieReading].shares_with_copy]
    wording = Wording(
        "[is|are] also [its|their] own target or average, which so changes with every step",
        "make the copy with copy.deepcopy(), and update it with copy_() or load_state_dict(). If "
        f"that is intended, pass {off_option(SHARED_WEIGHTS)}.",
    )
    yield about("warning", own_copies, wording)
    if run.age <= run.steps.new:
        yield about("info", (t for t in run.trainable if _slots(t) > 1), _repeated)


def _slots(tensor: TensorEvidence) -> int:
    """How many places of one list it fills, if it is in a layer with a weight matrix."""
    if (
        not tensor.info.aliases
        or tensor.info.kind in ("norm", "embedding")
        or tensor.info.values < 2
    ):
        return 1
    own = tensor.name.split(".")
    others = (alias.split(".") for alias in tensor.info.aliases)
    differences = [
        [(a, b) for a, b in zip(own, other, strict=True) if a != b]
        for other in others
        if len(other) == len(own)
    ]
    return 1 + sum(len(each) == 1 and all(map(str.isdigit, each[0])) for each in differences)


def _repeated(tensors: Tensors) -> Wording:
    return Wording(
        f"[fills|fill] {max(map(_slots, tensors))} slots of a list, so those layers are one",
        "none needed if they share their weights on purpose. Otherwise build each anew: "
        "[Block() for _ in range(n)], and not [Block()] * n.",
    )


@BUILT_IN_FORWARD.judges(RunEvidence)
def built_in_forward(run: RunEvidence) -> Claims:
    lines = " and ".join(map(printable, run.readings[BuildLines].lines[:3]))
    wording = Wording(
        "[is|are] in a module that also builds a new, random layer in every forward pass",
        "build that layer in __init__. If its size is not known there, use nn.LazyLinear. If it "
        f"should be random, pass {off_option(BUILT_IN_FORWARD)}.",
        noun="tensor",
        detail=f"{f'It is built at {lines}. ' if lines else ''}Nothing trains it or saves it.",
    )
    builders = (t for t in run.tensors.values() if t.readings[BuildReading].builds_layers)
    yield about("warning", builders, wording, once="run")


@COPY_INCOMPLETE.judges(RunEvidence)
def copy_incomplete(run: RunEvidence) -> Claims:
    def wording(tensors: Tensors) -> Wording:
        following = sum(t.readings[CopyReading].follows for t in run.tensors.values())
        fix = "update every tensor of the copy, in place"
        if any(tensor.info.dtype in HALF_PRECISION for tensor in tensors):
            fix += ", and keep it in float32: half precision rounds an average's updates away"
        return Wording(
            f"of an average or a target never moved, while [its|their] [source|sources] and "
            f"{counted(following, 'other tensor')} of the copy did",
            f"{fix}. If they are never used, pass {off_option(COPY_INCOMPLETE)}.",
            noun="tensor",
        )

    copies = {t: c for t in run.tensors.values() if (c := t.readings[CopyReading]).left_behind}
    behind = [t for t, copy in copies.items() if not copy.follows and run.age >= run.patience]
    yield about("warning", (tensor for tensor in behind if not tensor.info.is_buffer), wording)
    statistics = Wording(
        "of an average or a target never moved, while its weights follow the model",
        "none needed if you compute them at the end, as update_bn() does. Otherwise copy the "
        "buffers with each update.",
        noun="running statistic",
    )
    yield about("info", (tensor for tensor in behind if tensor.info.is_buffer), statistics)


@EVAL_MODE.judges(RunEvidence)
def eval_mode(run: RunEvidence) -> Claims:
    modes = {
        t: m for t in run.trainable if (m := t.readings[ModeReading]).eval_steps >= run.patience
    }
    if not modes:
        return
    steps = counted(max(mode.eval_steps for mode in modes.values()), "step")
    left = Wording(
        f"trained in eval mode for {steps} in a row, after having been in train mode",
        f"call model.train() after validation. If that is intended, pass {off_option(EVAL_MODE)}.",
        detail="In eval mode dropout is off, and BatchNorm's statistics stand still.",
    )
    never = Wording(
        f"[has|have] trained for {steps}, and never in train mode",
        "none needed if that is meant. Otherwise call model.train(), as after from_pretrained().",
        detail=left.detail,
    )
    yield about("warning", (t for t, mode in modes.items() if mode.has_trained), left, once="run")
    yield about("info", (t for t, mode in modes.items() if not mode.has_trained), never, once="run")
