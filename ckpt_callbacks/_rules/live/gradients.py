"""Rules on tensors whose gradient is missing, lost or zero."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial

from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._core.model.roles import LORA_KINDS, is_expert, zero_partners
from ckpt_callbacks._core.readings import Forward
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import GRACE_STEPS, Cause, idle, patience_left, split_by_intent
from ckpt_callbacks._rules.evidence import Gradient, RunEvidence, Tensors
from ckpt_callbacks._rules.rule import SPARSE_ROUTING_FIX, Claims, Rule, Wording, about, way_out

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
    off_when="For an unused pooler, a teacher or an idle tower: freeze it, or ignore it.",
    cause=Cause.NO_GRADIENT,
)

GRADIENT_DISCARDED = Rule(
    name="gradient-discarded",
    summary="Backward makes a gradient that is gone when the optimizer steps.",
    level="warning at patience_steps; error when nothing learns",
    meaning="Something clears the gradient between backward() and step().",
    example="loss.backward()\noptimizer.zero_grad()  # too early\noptimizer.step()",
    fix="Call zero_grad() before backward() or after step().",
    off_when="When a layer's gradient is cancelled on purpose, as in the first epoch of DINO.",
    cause=Cause.DISCARDED,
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
    off_when="When a loss term is weighted by 0 for a while, or a hinge loss is fully met.",
    cause=Cause.ZERO_GRADIENT,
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


@NO_GRADIENT.judges(RunEvidence)
def no_gradient(run: RunEvidence) -> Claims:
    def wording(level: Severity, seen: str, fix: str, tensors: Tensors) -> Wording:
        option = way_out(NO_GRADIENT, tensors, run, for_good=level == "error")
        if len(tensors) == len(run.trainable):
            fix += " Also check that backward() runs: a training_step must return its loss."
        fix += f" If that is intended, call requires_grad_(False) on them or pass {option}."
        return Wording(f"got no gradient in {_span(tensors)}", fix, detail=f"{seen}.")

    if not (due := list(filter(run.is_due, idle(run)[Cause.NO_GRADIENT]))):
        return
    experts, rest = _split_off_experts(due, run)
    yield about("info", experts, _unrouted)
    fatal = _fatally_cut_off(rest, run)
    groups: dict[tuple[Severity, str, str], Tensors] = defaultdict(list)
    for tensor in rest:
        advice = _BYPASSED_ADVICE if tensor.info.bypassed else _FORWARD_ADVICE[tensor.forward]
        groups[("error" if tensor.name in fatal else "warning", *advice)].append(tensor)
    for key, group in groups.items():
        yield about(key[0], group, partial(wording, *key))


@NO_GRADIENT.due
def _steps_left(run: RunEvidence) -> Iterator[int]:
    yield run.patience - run.age
    yield from patience_left(run, Cause.NO_GRADIENT, Cause.DISCARDED, Cause.ZERO_GRADIENT)
    if run.opening and run.age >= run.patience:
        yield GRACE_STEPS


def _fatally_cut_off(tensors: Tensors, run: RunEvidence) -> set[str]:
    if run.resumed or run.age > run.long_patience:
        return set()
    accidental, _ = split_by_intent(tensors, run)
    never_learned = [t for t in accidental if t.optimizer.held and not t.has_learned]
    proven = [tensor for tensor in never_learned if tensor.idle_steps >= run.patience]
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


@GRADIENT_DISCARDED.judges(RunEvidence)
def gradient_discarded(run: RunEvidence) -> Claims:
    def wording(tensors: Tensors) -> Wording:
        return Wording(
            f"got a gradient in backward that was gone by optimizer.step(), in {_span(tensors)}",
            "call zero_grad() before backward() or after step(), never between them. If they "
            f"are cleared on purpose, pass {way_out(GRADIENT_DISCARDED, tensors, run)}.",
        )

    due = list(filter(run.is_due, idle(run)[Cause.DISCARDED]))
    proven = any(tensor.idle_steps >= run.patience for tensor in due)
    yield about("error" if proven and not run.has_learned else "warning", due, wording)


@ZERO_GRADIENT.judges(RunEvidence)
def zero_gradient(run: RunEvidence) -> Claims:
    def wording(tensors: Tensors) -> Wording:
        fix = "check that the labels are not all masked (-100) and that the loss is not scaled by 0"
        if any(tensor.gradient is Gradient.PRESENT for tensor in run.trainable):
            fix = "look after them for a factor of 0, dead ReLUs, round() or sign()"
        decays = any(tensor.moved for tensor in tensors)
        return Wording(
            f"got a gradient of exactly zero in {_span(tensors)}",
            f"{fix}. If that is intended, pass {way_out(ZERO_GRADIENT, tensors, run)}.",
            detail="What movement there is comes from weight decay or momentum." if decays else "",
        )

    by_cause, least = idle(run), min(_STEPS_TO_OPEN, run.patience)
    due = [t for t in by_cause[Cause.ZERO_GRADIENT] if run.is_due(t) and t.idle_steps >= least]
    if not due or run.opening or (by_cause[Cause.DISCARDED] and not run.has_learned):
        return
    # While a LoRA B matrix is stuck at zero for a cause of its own, its A gets zeros.
    stuck = {t.name for cause in Cause if cause is not Cause.ZERO_GRADIENT for t in by_cause[cause]}
    partners = zero_partners(run.tensors)
    experts, rest = _split_off_experts([t for t in due if partners.get(t.name) not in stuck], run)
    yield about("info", experts, _unrouted)
    yield about("warning", rest, wording)


def _span(tensors: Tensors) -> str:
    steps = counted(min(tensor.idle_steps for tensor in tensors), "step")
    return f"the last {steps}" if any(tensor.has_learned for tensor in tensors) else steps


def _split_off_experts(tensors: Tensors, run: RunEvidence) -> tuple[Tensors, Tensors]:
    """Idle experts are normal as long as other experts learn."""
    experts = {tensor for tensor in run.trainable if is_expert(tensor.name, tensor.info.kind)}
    if not any(expert.learning for expert in experts):
        return [], tensors
    return [t for t in tensors if t in experts], [t for t in tensors if t not in experts]


def _unrouted(experts: Tensors) -> Wording:
    what = f"had nothing routed to [it|them] in {_span(experts)}, while other experts learned"
    return Wording(what, SPARSE_ROUTING_FIX, noun="expert tensor")
