"""Rules on what an optimizer is given, keeps and forgets."""

from ckpt_callbacks._core.finding import Severity
from ckpt_callbacks._core.model.roles import starts_at_zero
from ckpt_callbacks._core.signals import ClearingReading, Flattening, GroupReading, RestartReading
from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import GRACE_STEPS
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence, Tensors
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, off_option

STALE_STEPS = 3  # in a row
_RESTARTS = 3  # two stages, or three, may well have an optimizer each
# A state of fewer steps is no loss, and a warm-up may not have moved the weights by then.
_LEAST_STEPS = 10
# A warm-up's rate grows by less than this in a step, once it has had ten.
_RATE_JUMP = 1.3

RESUME_INCOMPLETE = Rule(
    name="resume-incomplete",
    summary="A resume has left behind the optimizer's state, the weights or the schedule.",
    level=f"warning by step {GRACE_STEPS} of the resumed run; info for the schedule",
    meaning=(
        "The step count was restored and the optimizer starts empty. Or the optimizer has moments "
        "for weights that are as initialised: LoRA's B at zero, or norms at 1. Or it was restored "
        "and its rate warms up again, as it would in a second stage on purpose."
    ),
    example=(
        'state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}\n'
        "dcp.load(state, checkpoint_id=path)  # a new Adam has no moments to fill"
    ),
    fix="Save and load the model, the optimizer and the scheduler together.",
    off_when="When you save only the model, and accept a fresh optimizer.",
    shows="other",
    per_process=True,
)

OPTIMIZER_REBUILT = Rule(
    name="optimizer-rebuilt",
    summary="An optimizer's state is thrown away again and again.",
    level=f"warning after {_RESTARTS} times",
    meaning=(
        "Each new optimizer starts without moments, so its first steps are large and noisy. One "
        "that follows a load of weights, that holds other tensors or that has no state is fine."
    ),
    example="for epoch in range(100):\n    train_one_epoch(model, Adam(model.parameters()))",
    fix="Build the optimizer once, outside the loop.",
    off_when="When the restarts are the method, as in some continual learning.",
    shows="other",
)

UPDATED_TWICE = Rule(
    name="updated-twice",
    summary="A tensor is stepped twice on one gradient.",
    level="warning",
    meaning=(
        "It is listed twice in an optimizer, or two optimizers hold it and step on the same "
        "gradient. Two that share a tensor and each bring their own gradient are fine."
    ),
    example="optimizer = Adam([*actor.parameters(), *critic.parameters()])  # a shared trunk",
    fix="List each tensor once, as parameters() of a module that holds them all does.",
    off_when="When a shared part should move twice as fast.",
    shows="wrong change",
)

RATES_FLATTENED = Rule(
    name="rates-flattened",
    summary="Parameter groups were given different learning rates, and now have the same.",
    level="warning after half of patience_steps; info under a scheduler or at a warm-up's start",
    meaning=(
        "A schedule writes one rate into every group. Groups that reach a common floor, and a "
        "slow group that catches up with the others, are not reported."
    ),
    example='for group in optimizer.param_groups:\n    group["lr"] = rate_at(step)',
    fix="Multiply each group's own base rate by the schedule's factor, as LambdaLR does.",
    off_when="When the groups should have the same rate from then on.",
    shows="wrong change",
)

GRADIENT_NOT_CLEARED = Rule(
    name="gradient-not-cleared",
    summary="Each step's gradient is added to the previous step's.",
    level=f"warning, once {STALE_STEPS} steps in a row have shown it",
    meaning=(
        "zero_grad() is missing, or does not cover these tensors, so every step uses the sum of "
        "all gradients so far. Accumulation within a step is fine."
    ),
    example="loss.backward()\noptimizer.step()  # and no zero_grad()",
    fix="Call optimizer.zero_grad() once in each step.",
    off_when="When the running sum is the method.",
    shows="wrong change",
)


@RESUME_INCOMPLETE.judges(RunEvidence)
def state_lost(run: RunEvidence) -> Claims:
    begun_at, readings = run.step - run.age, _restarts(run)
    counts = [reading.loaded_steps for reading in readings.values()]
    # To have something to load into, torch's helper takes one empty step.
    lost = [t for t, r in readings.items() if r.state_lost or r.loaded_steps == 1]
    # One optimizer of several may not have begun by the time of the save.
    if (
        run.resumed
        and begun_at >= _LEAST_STEPS
        and len(lost) == len(readings) > 0
        and max(counts) < 2
    ):
        wording = Wording(
            f"had no optimizer state when the run resumed at step {begun_at:,}",
            "load the optimizer's state too. With torch.distributed.checkpoint, use "
            "get_optimizer_state_dict() and set_optimizer_state_dict(), since a new optimizer has "
            "nothing to load into. If you save only the model, pass "
            f"{off_option(RESUME_INCOMPLETE)}.",
            detail="The moments start from nothing, which often shows as a jump in the loss.",
        )
        yield about("warning", lost, wording, once="group")


@RESUME_INCOMPLETE.judges(RunEvidence)
def state_at_odds(run: RunEvidence) -> Claims:
    loaded = {t: r for t, r in _restarts(run).items() if r.loaded_steps >= _LEAST_STEPS}
    if not loaded:
        return
    steps = counted(max(reading.loaded_steps for reading in loaded.values()), "step")
    telling = [tensor for tensor, reading in loaded.items() if reading.may_show_loading]
    for kind in ([t for t in telling if starts_at_zero(t.name)], telling):
        if kind and all(loaded[tensor].as_initialised for tensor in kind):
            wording = Wording(
                f"[was|were] still as initialised, while the optimizer had the state of {steps}",
                "load the weights too, and check the result of load_state_dict() for missing keys.",
                detail="So the optimizer was restored, and these weights were not.",
            )
            yield about("warning", kind, wording, once="group")
            break
    wording = Wording(
        f"[is|are] warming up again, although the optimizer had the state of {steps}",
        "none needed if a second warm-up is meant. Otherwise load the scheduler's state too.",
    )
    yield about(
        "info", (t for t, r in loaded.items() if r.rate_jump > _RATE_JUMP), wording, "group"
    )


def _restarts(run: RunEvidence) -> dict[TensorEvidence, RestartReading]:
    """For the tensors whose optimizer's start has just been read."""
    readings = {tensor: tensor.readings[RestartReading] for tensor in run.trainable}
    return {t: r for t, r in readings.items() if r.state_lost or r.had_state}


@OPTIMIZER_REBUILT.judges(RunEvidence)
def optimizer_rebuilt(run: RunEvidence) -> Claims:
    def wording(tensors: Tensors) -> Wording:
        times = max(tensor.readings[RestartReading].restarts for tensor in tensors)
        return Wording(
            f"lost [its|their] optimizer state {times:,} times in {counted(run.age, 'step')}",
            "build the optimizer once, outside the loop. To change its rate, write to "
            f"param_groups. If the restarts are meant, pass {off_option(OPTIMIZER_REBUILT)}.",
            detail="Each time a new or emptied optimizer took over, while the weights carried on.",
        )

    often = (t for t in run.trainable if t.readings[RestartReading].restarts >= _RESTARTS)
    yield about("warning", often, wording)


@UPDATED_TWICE.judges(RunEvidence)
def updated_twice(run: RunEvidence) -> Claims:
    way_out = f"If that is intended, pass {off_option(UPDATED_TWICE)}."
    listed = Wording(
        "[is|are] listed more than once in an optimizer, and so updated as often in each step",
        "list each tensor once: take parameters() of one module that holds them all, or pass the "
        f"list through dict.fromkeys(). {way_out}",
    )
    shared = Wording(
        "[is|are] held by two optimizers, and both step on the same gradient",
        f"give each tensor to one optimizer. {way_out}",
    )
    readings = {tensor: tensor.readings[GroupReading] for tensor in run.trainable}
    yield about("warning", (t for t, r in readings.items() if r.listings > 1), listed)
    yield about("warning", (t for t, r in readings.items() if r.shared_gradient), shared)


@RATES_FLATTENED.judges(RunEvidence)
def rates_flattened(run: RunEvidence) -> Claims:
    def wording(tensors: Tensors) -> Wording:
        ratio = max(tensor.readings[GroupReading].former_ratio for tensor in tensors)
        return Wording(
            f"[is|are] in groups whose rates differed by a factor of {ratio:,.3g}, and are now all "
            f"{tensors[0].optimizer.rate:.2g}",
            "multiply each group's own base rate by the schedule's factor, as LambdaLR does. Give "
            "OneCycleLR a max_lr for each group. If that is intended, pass "
            f"{off_option(RATES_FLATTENED)}.",
        )

    levels: dict[Flattening, Severity] = {
        Flattening.SUDDEN: "warning",
        Flattening.MAY_BE_MEANT: "info",
    }
    for flattening, level in levels.items():
        flat = (t for t in run.trainable if t.readings[GroupReading].flattening is flattening)
        yield about(level, flat, wording)


@GRADIENT_NOT_CLEARED.judges(RunEvidence)
def gradient_not_cleared(run: RunEvidence) -> Claims:
    stale = [tensor for tensor in run.trainable if tensor.readings[ClearingReading].is_stale]
    if not stale:
        return
    fix = "call optimizer.zero_grad() once in each step, before backward() or after step()"
    if 2 * len(stale) < len(run.trainable):
        fix = "call zero_grad() on their optimizer too. A module's zero_grad() clears only its own"
    wording = Wording(
        "still held the last step's gradient when backward added the next one",
        f"{fix}. If the running sum is meant, pass {off_option(GRADIENT_NOT_CLEARED)}.",
        detail="So each step uses the sum of all the gradients so far.",
    )
    yield about("warning", stale, wording, once="run")
