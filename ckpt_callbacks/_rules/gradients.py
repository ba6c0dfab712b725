"""Rules on tensors whose gradient is missing, lost or zero."""

from __future__ import annotations

from collections.abc import Iterator

from ckpt_callbacks._core.finding import Finding, Severity
from ckpt_callbacks._core.model.lora import LORA_KINDS, zero_partners
from ckpt_callbacks._core.model.roles import is_expert
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Cause, Idle, split_by_intent
from ckpt_callbacks._rules.evidence import Forward, Gradient, RunEvidence, TensorEvidence
from ckpt_callbacks._rules.phrases import about, way_out
from ckpt_callbacks._rules.rule import Rule

NO_GRADIENT = Rule(
    name="no-gradient",
    summary="A trainable tensor never gets a gradient.",
    level=(
        "warning at patience_steps; error when modules that run and are cut off hold over half "
        "of the model, or when adapters run and none gets a gradient; info for single experts"
    ),
    meaning=(
        "Backward does not reach the tensor. The finding says whether its module never ran, ran "
        "with gradients off, or ran and was cut off from the loss. In a compiled model that "
        "cannot be seen, and the finding stays a warning."
    ),
    example="features = self.encoder(x).detach()  # the encoder is cut off",
    fix="Remove the detach() or no_grad(), or call the module, as the finding says.",
    switch_off="For an unused pooler, a teacher or an idle tower: freeze it, or ignore it.",
)

GRADIENT_DISCARDED = Rule(
    name="gradient-discarded",
    summary="Backward makes a gradient that is gone when the optimizer steps.",
    level="warning at patience_steps; error when nothing learns",
    meaning="Something clears the gradient between backward() and step().",
    example="loss.backward()\noptimizer.zero_grad()  # too early\noptimizer.step()",
    fix="Call zero_grad() before backward() or after step().",
    switch_off="When a layer's gradient is cancelled on purpose, as in the first epoch of DINO.",
)

ZERO_GRADIENT = Rule(
    name="zero-gradient",
    summary="A tensor's gradient is exactly zero at every step.",
    level="warning at patience_steps; info for single experts",
    meaning=(
        "Backward reaches the tensor with nothing to say. Weight decay may still move it, which "
        "makes it look alive. Typical causes are masked labels, a loss weight of 0, dead ReLUs, "
        "round() or sign(), and two factors that both start at zero."
    ),
    example="labels[:] = -100  # every label is masked",
    fix="Follow the path from these tensors to the loss, starting with the labels.",
    switch_off="When a loss term is weighted by 0 for a while, or a hinge loss is fully met.",
)

# For each state of the forward pass: what was seen, and what to do.
_FORWARD_ADVICE = {
    Forward.RAN: (
        "The module ran, but was cut off from the loss",
        "look between it and the loss for .detach(), .data, .item(), torch.tensor(...), argmax, "
        "or an output that is never used.",
    ),
    Forward.RAN_WITHOUT_GRADIENTS: (
        "The module ran with gradients off",
        "move it out of torch.no_grad(). Under gradient checkpointing, pass use_reentrant=False "
        "or call model.enable_input_require_grads().",
    ),
    Forward.NEVER_RAN: (
        "The module never ran in training",
        "call the module in the forward pass, or remove it.",
    ),
    Forward.UNKNOWN: (
        "Whether the module ran is unknown, as it always is under torch.compile",
        "check that it is called, outside torch.no_grad(), and that nothing detaches its output.",
    ),
}
_BYPASSED_ADVICE = (
    "The adapter never ran: nn.MultiheadAttention reads out_proj.weight and never calls out_proj",
    "target the nn.MultiheadAttention module itself instead of its out_proj.",
)
# Zero-initialised layers open one another step by step, so a short run needs this many.
_STEPS_TO_OPEN = 3


def no_gradient(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    due = [tensor for tensor in idle[Cause.NO_GRADIENT] if run.is_due(tensor)]
    experts, rest = _split_off_experts(due, run)
    yield from _idle_experts(NO_GRADIENT, experts, run)
    fatal = _fatally_cut_off(rest, run)
    groups: dict[tuple[Severity, tuple[str, str]], list[TensorEvidence]] = {}
    for tensor in rest:
        severity: Severity = "error" if tensor.name in fatal else "warning"
        advice = _BYPASSED_ADVICE if tensor.info.bypassed else _FORWARD_ADVICE[tensor.forward]
        groups.setdefault((severity, advice), []).append(tensor)
    for (severity, (seen, fix)), group in groups.items():
        if tensors := run.unsaid(NO_GRADIENT, severity, group):
            option = way_out(NO_GRADIENT, tensors, run, for_good=severity == "error")
            if len(tensors) == len(run.trainable):
                fix += " Also check that backward() runs: a training_step must return its loss."
            yield about(
                NO_GRADIENT,
                severity,
                tensors,
                run,
                f"got no gradient in {_span(tensors)}",
                f"{fix} If that is intended, call requires_grad_(False) on them or pass {option}.",
                detail=f"{seen}.",
            )


def _fatally_cut_off(tensors: list[TensorEvidence], run: RunEvidence) -> set[str]:
    if run.resumed or run.age > run.long_patience:
        return set()
    accidental, _ = split_by_intent(tensors, run)
    proven = [
        t for t in accidental if t.held and t.idle_steps >= run.patience and not t.has_learned
    ]
    cut_off = [tensor for tensor in proven if tensor.forward is Forward.RAN]
    model_values = sum(t.info.values for t in run.tensors.values() if not t.info.is_buffer)
    if 2 * sum(tensor.info.values for tensor in cut_off) > model_values:
        return {tensor.name for tensor in cut_off}
    adapters = [tensor for tensor in run.trainable if tensor.info.kind in LORA_KINDS]
    # Beside a whole other network that learns, idle adapters belong to a teacher.
    student = 3 * sum(t.info.values for t in run.trainable if t.has_learned) > model_values
    if not student and all(t.gradient is Gradient.NONE and not t.has_learned for t in adapters):
        ran = [t for t in proven if t.forward >= Forward.RAN_WITHOUT_GRADIENTS]
        if any(tensor.info.kind in LORA_KINDS for tensor in ran):
            return {tensor.name for tensor in ran}
    return set()


def gradient_discarded(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    due = [tensor for tensor in idle[Cause.DISCARDED] if run.is_due(tensor)]
    proven = any(tensor.idle_steps >= run.patience for tensor in due)
    severity: Severity = "error" if proven and not run.has_learned else "warning"
    if tensors := run.unsaid(GRADIENT_DISCARDED, severity, due):
        yield about(
            GRADIENT_DISCARDED,
            severity,
            tensors,
            run,
            f"got a gradient in backward that was gone by optimizer.step(), in {_span(tensors)}",
            "call zero_grad() before backward() or after step(), never between them. If they "
            f"are cleared on purpose, pass {way_out(GRADIENT_DISCARDED, tensors, run)}.",
        )


def zero_gradient(run: RunEvidence, idle: Idle) -> Iterator[Finding]:
    if run.opening or (idle[Cause.DISCARDED] and not run.has_learned):
        return
    # While a LoRA B matrix is stuck at zero for a cause of its own, its A gets zeros.
    stuck = {t.name for cause in Cause if cause is not Cause.ZERO_GRADIENT for t in idle[cause]}
    partners = zero_partners(run.tensors)
    due = [
        tensor
        for tensor in idle[Cause.ZERO_GRADIENT]
        if run.is_due(tensor)
        and tensor.idle_steps >= min(_STEPS_TO_OPEN, run.patience)
        and partners.get(tensor.name) not in stuck
    ]
    experts, rest = _split_off_experts(due, run)
    yield from _idle_experts(ZERO_GRADIENT, experts, run)
    if not (tensors := run.unsaid(ZERO_GRADIENT, "warning", rest)):
        return
    if any(tensor.gradient is Gradient.PRESENT for tensor in run.trainable):
        fix = "look after them for a factor of 0, dead ReLUs, round() or sign()"
    else:
        fix = "check that the labels are not all masked (-100) and that the loss is not scaled by 0"
    decays = any(tensor.moved for tensor in tensors)
    yield about(
        ZERO_GRADIENT,
        "warning",
        tensors,
        run,
        f"got a gradient of exactly zero in {_span(tensors)}",
        f"{fix}. If that is intended, pass {way_out(ZERO_GRADIENT, tensors, run)}.",
        detail="What movement there is comes from weight decay or momentum." if decays else "",
    )


def _span(tensors: list[TensorEvidence]) -> str:
    steps = counted(min(tensor.idle_steps for tensor in tensors), "step")
    return f"the last {steps}" if any(tensor.has_learned for tensor in tensors) else steps


def _is_expert(tensor: TensorEvidence) -> bool:
    return is_expert(tensor.name, tensor.info.kind)


def _split_off_experts(
    tensors: list[TensorEvidence], run: RunEvidence
) -> tuple[list[TensorEvidence], list[TensorEvidence]]:
    """Idle experts are normal as long as other experts learn."""
    if tensors and any(tensor.learning and _is_expert(tensor) for tensor in run.trainable):
        return [t for t in tensors if _is_expert(t)], [t for t in tensors if not _is_expert(t)]
    return [], tensors


def _idle_experts(rule: Rule, experts: list[TensorEvidence], run: RunEvidence) -> Iterator[Finding]:
    if tensors := run.unsaid(rule, "info", experts):
        yield about(
            rule,
            "info",
            tensors,
            run,
            f"had nothing routed to [it|them] in {_span(tensors)}, while other experts learned",
            "none needed if routing is sparse. If it lasts, check the load-balancing loss.",
            noun="expert tensor",
        )
