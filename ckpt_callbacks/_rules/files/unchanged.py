"""Rules on two checkpoints between which nothing has moved, or only by decay."""

from ckpt_callbacks._core.model.roles import is_adapter, weight_names, zero_partners
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.declarations import declared_names
from ckpt_callbacks._rules.file_evidence import FileEvidence, PairEvidence, zero_adapters
from ckpt_callbacks._rules.files.inside import idle_experts_pair
from ckpt_callbacks._rules.files.layout import new_head
from ckpt_callbacks._rules.rule import Claims, Rule, claim

DYING_AWAY = "\nThe updates had been dying away, as they do when a schedule ends at 0."

NOTHING_UPDATED = Rule(
    name="nothing-updated",
    summary="No weight differs between two checkpoints.",
    level=(
        "error; a warning if the later one has a new head or new rows, and in a run's history the "
        "first time if the updates had been dying away"
    ),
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
    off_when="When you check that two files are equal; `expect_frozen='*'` says so directly.",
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
    off_when="When the file holds a spare adapter that is trained later; or `ignore` that one.",
)

DECAY_ONLY = Rule(
    name="decay-only",
    summary="Tensors only shrank in proportion between two checkpoints.",
    level="warning; info for experts, which may simply not have been routed to",
    meaning=(
        "Every value was multiplied by the same factor just under 1, which is what weight decay "
        "does when the gradient is zero. Such tensors count as changed, but learned nothing. "
        "LoRA's A in the first step, while B is still zero, is not reported. Nor is a bias whose "
        "weight learns, as before a BatchNorm."
    ),
    example="labels[:] = -100  # every label masked, so AdamW only applies its decay",
    fix="Find out why the gradient is zero: masked labels, a loss weight of 0 or a closed gate.",
    off_when="For layers that your data rarely reaches; or `ignore` them.",
)


@NOTHING_UPDATED.judges(PairEvidence)
def nothing_updated(pair: PairEvidence) -> Claims:
    if any(tensor.changed for tensor in pair.weights.values()) or pair.is_dead:
        return
    declared_frozen = pair.expect_frozen and not pair.trainable
    # A base model against the same base with a trained adapter: all the learning is in new names.
    adapted = any(is_adapter(n, t.kind) for n, t in pair.only_after.items())
    if declared_frozen or adapted or pair.factors:
        return
    subject = counted(len(pair.weights), "weight tensor")
    if pair.threshold:
        message = f"In {subject}, no value moved by more than {pair.threshold:g}."
    else:
        message = f"In {subject}, not one value differs between the two checkpoints."
    if others := [name for name, tensor in pair.tensors.items() if tensor.changed]:
        message += f" Only counters and running statistics moved:\n{listed(others, 3)}"
    if added := [*new_head(pair), *pair.with_new_rows]:
        message += f"\nFiles cannot show whether what is new in these trained:\n{listed(added, 3)}"
    yield claim(
        "warning" if pair.dying_away or added else "error",
        pair.trainable,
        message + DYING_AWAY * pair.dying_away,
        "check that these are two different saves of the model that the optimizer updates. If "
        "they are, add ParamUpdateMonitor to the run: it names the reason why nothing learns.",
    )


@ADAPTER_UNTRAINED.judges(PairEvidence)
def adapter_untrained(pair: PairEvidence) -> Claims:
    if not (pair.diverged or any(nothing_updated(pair))):
        yield from _still_zero(*pair.adapters)


@ADAPTER_UNTRAINED.judges(FileEvidence)
def adapter_untrained_file(file: FileEvidence) -> Claims:
    return _still_zero(*zero_adapters(file.tensors, file.step))


def _still_zero(zero: list[str], matrices: int) -> Claims:
    if 0 < len(zero) == matrices:
        yield claim(
            "error",
            zero,
            f"Every LoRA B matrix ({len(zero):,}) is still zero, so the adapter has no effect:\n"
            + listed(zero),
            "create the optimizer after adding the adapter, load adapters with is_trainable=True, "
            "check that not all labels are masked, and save the model that was trained.",
        )
    elif zero:
        yield claim(
            "warning",
            zero,
            f"B is still zero in {len(zero):,} of {matrices:,} LoRA layers, which therefore have "
            f"no effect:\n{listed(zero)}",
            "check that these modules run in the forward pass and are in the optimizer, or take "
            "them out of the adapter's target modules.",
        )


@DECAY_ONLY.judges(PairEvidence)
def decay_only(pair: PairEvidence) -> Claims:
    if not pair.decayed or pair.is_dead:
        return
    shrunk, explained = pair.decayed, declared_names(pair)
    explained |= {name for starved in idle_experts_pair(pair) for name in starved.names}
    # A has no gradient while its B is zero, which is healthy at first and reported after.
    partners = zero_partners(pair.tensors).items()
    waiting = {name for name, partner in partners if pair.tensors[partner].max_abs_before == 0}
    # A norm or a softmax cancels a bias, whose weight learns all the same.
    explained |= {n for n in shrunk if any(w in pair.learning for w in weight_names(n))}
    names = [name for name in shrunk if name not in explained and name not in waiting]
    if not names:
        return
    tensors = [pair.tensors[name] for name in names]
    most = max(tensor.relative_update or 0.0 for tensor in tensors)
    only_experts = all(t.kind == "moe" for t in tensors) and len(shrunk) < len(pair.moved)
    yield claim(
        "info" if only_experts else "warning",
        names,
        f"{counted(len(names), 'tensor')} only shrank in proportion, by up to {100 * most:.2g}%, "
        f"as weight decay does without a gradient:\n{listed(names)}",
        "find out why their gradient is zero: masked labels, a loss weight of 0, a closed gate, "
        "or data that never reaches them.",
    )
