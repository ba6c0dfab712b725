"""Rules on trainable tensors that no optimizer holds."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Cause, Idle, split_by_intent
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, TensorEvidence
from ckpt_callbacks._rules.phrases import about, way_out
from ckpt_callbacks._rules.rule import Rule

# Steps that a tensor gets to show that something other than an optimizer updates it.
GRACE_STEPS = 3

NOT_IN_OPTIMIZER = Rule(
    name="not-in-optimizer",
    summary="A trainable tensor gets gradients, but no optimizer holds it.",
    level=(
        "error by step 3, or within two checks of a later unfreezing; warning when its module is "
        "in eval mode while the others train, or a Lightning fine-tuning callback manages it"
    ),
    meaning=(
        "An optimizer updates only the tensors that it was given. Whatever is added, wrapped or "
        "unfrozen afterwards pays for its gradients and never moves."
    ),
    example=(
        "optimizer = AdamW(model.parameters())\n"
        "model = get_peft_model(model, config)  # the adapters come too late"
    ),
    fix=(
        "Create the optimizer once the model is complete, or call optimizer.add_param_group() "
        "when you unfreeze."
    ),
    switch_off=(
        "When part of the model is left out on purpose. requires_grad_(False) is better still, "
        "since it also saves the gradients."
    ),
)

STALE_OPTIMIZER = Rule(
    name="stale-optimizer",
    summary="The optimizer holds old copies of tensors that the model has since replaced.",
    level="error by step 3",
    meaning=(
        "The model's tensors get the gradients and the optimizer's get none. Replacing a head, "
        "resize_token_embeddings, copy.deepcopy, load_state_dict(assign=True) and fully_shard all "
        "make new Parameter objects."
    ),
    example=(
        "optimizer = AdamW(model.parameters())\n"
        "model.fc = nn.Linear(512, 10)  # the optimizer keeps the old fc"
    ),
    fix="Create the optimizer after the last change to the model.",
    switch_off="When the new tensors should stay fixed: name them in expect_frozen.",
)

UNREGISTERED_PARAMETER = Rule(
    name="unregistered-parameter",
    summary="A parameter takes part in the forward pass, but model.parameters() does not list it.",
    level="as not-in-optimizer",
    meaning=(
        "torch does not look inside a plain list or dict, and .to() on a Parameter returns a plain "
        "tensor. Such weights reach neither the optimizer nor the checkpoint."
    ),
    example="self.blocks = [Block() for _ in range(12)]  # a plain list",
    fix=(
        "Use nn.ModuleList, nn.ModuleDict or nn.ParameterList, and write "
        "nn.Parameter(tensor.to(...)) with the conversion inside."
    ),
    switch_off="When a fixed network is hidden on purpose: call requires_grad_(False) on it.",
)


def left_out(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    tensors = [tensor for tensor in idle[Cause.LEFT_OUT] if _has_waited(tensor, run)]
    accidental, intended = split_by_intent(tensors, run)
    proven = {tensor.name for tensor in accidental if _is_proven(tensor, run)}
    doubtful = [tensor for tensor in accidental if tensor.name not in proven]
    yield from _findings("error", [t for t in accidental if t.name in proven], run)
    yield from _findings("warning", doubtful + intended, run)


def _has_waited(tensor: TensorEvidence, run: RunEvidence) -> bool:
    if tensor.has_learned:
        return tensor.waited_steps >= run.patience
    return tensor.waited_steps >= (1 if run.final else _grace(tensor, run))


def _grace(tensor: TensorEvidence, run: RunEvidence) -> int:
    unfrozen_later = run.age > max(tensor.waited_steps, GRACE_STEPS)
    return min(GRACE_STEPS, run.every_n_steps) if unfrozen_later else GRACE_STEPS


def _is_proven(tensor: TensorEvidence, run: RunEvidence) -> bool:
    # A branch that first runs deep into training is not worth stopping days of work for.
    latest = max(run.long_patience, 2 * run.every_n_steps)
    in_time = _grace(tensor, run) <= tensor.waited_steps <= latest
    return in_time and not (tensor.has_learned or run.managed)


def _findings(
    severity: Severity, tensors: list[TensorEvidence], run: RunEvidence
) -> Iterator[Finding]:
    # Zero gradients alone prove nothing: a loss term may be weighted by 0 until its turn comes.
    if not any(t.gradient is Gradient.PRESENT or t.waited_steps >= run.patience for t in tensors):
        return
    if not any(tensor.gradient is Gradient.PRESENT for tensor in tensors):
        severity = "warning"
    for rule in (UNREGISTERED_PARAMETER, STALE_OPTIMIZER, NOT_IN_OPTIMIZER):
        tensors = run.unsaid(rule, severity, tensors)
    if hidden := [tensor for tensor in tensors if tensor.info.unregistered]:
        yield _unregistered(severity, hidden, run)
    if registered := [tensor for tensor in tensors if not tensor.info.unregistered]:
        yield (_stale if run.stale_outsiders else _not_in_optimizer)(severity, registered, run)


def _otherwise(rule: Rule, tensors: list[TensorEvidence], run: RunEvidence) -> str:
    option = way_out(rule, tensors, run, for_good=True)
    return f"If they should stay fixed, call requires_grad_(False) on them or pass {option}."


def _not_in_optimizer(
    severity: Severity, tensors: list[TensorEvidence], run: RunEvidence
) -> Finding:
    detail = ""
    if run.managed and all(tensor.info.beside_statistics for tensor in tensors):
        detail = (
            "The fine-tuning callback left these BatchNorm layers trainable. With train_bn=False "
            "it never adds them to the optimizer, not even when it unfreezes the rest."
        )
        fix = "pass train_bn=True, or add them to the optimizer yourself."
    elif run.managed or run.age > tensors[0].waited_steps + GRACE_STEPS:
        fix = "call optimizer.add_param_group() with these tensors when you unfreeze them."
    else:
        fix = "create the optimizer after adding these modules, from all of their parameters."
    claim = "[gets|get] gradients, but no optimizer holds [it|them]"
    fix = f"{fix} {_otherwise(NOT_IN_OPTIMIZER, tensors, run)}"
    return about(NOT_IN_OPTIMIZER, severity, tensors, run, claim, fix, detail=detail)


def _stale(severity: Severity, tensors: list[TensorEvidence], run: RunEvidence) -> Finding:
    return about(
        STALE_OPTIMIZER,
        severity,
        tensors,
        run,
        "[gets|get] gradients, but no optimizer holds [it|them]",
        "create the optimizer after the last change to the model: a new head, "
        "resize_token_embeddings, deepcopy, load_state_dict(assign=True) or fully_shard. "
        + _otherwise(STALE_OPTIMIZER, tensors, run),
        detail=f"The optimizer holds {counted(run.stale_outsiders, 'tensor')} that the model no "
        "longer uses, so it was built before the model's tensors were replaced.",
    )


def _unregistered(severity: Severity, tensors: list[TensorEvidence], run: RunEvidence) -> Finding:
    ways = {tensor.info.unregistered for tensor in tensors}
    fixes = []
    if "container" in ways:
        fixes.append(
            "replace the plain list or dict with nn.ModuleList, nn.ModuleDict or nn.ParameterList"
        )
    if "cast" in ways:
        fixes.append("write nn.Parameter(tensor.to(...)) instead of nn.Parameter(tensor).to(...)")
    return about(
        UNREGISTERED_PARAMETER,
        severity,
        tensors,
        run,
        "[gets|get] gradients, but model.parameters() does not list [it|them], so no optimizer "
        "or checkpoint holds [it|them]",
        f"{', and '.join(fixes)}. {_otherwise(UNREGISTERED_PARAMETER, tensors, run)}",
    )
