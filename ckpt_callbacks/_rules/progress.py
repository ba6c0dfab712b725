"""The rule on a run in which nothing learns, whatever the cause."""

from ckpt_callbacks._core.text import counted
from ckpt_callbacks._rules.causes import Cause, cause_of, main_cause
from ckpt_callbacks._rules.evidence import RunEvidence, TensorEvidence, names_of
from ckpt_callbacks._rules.rule import Claims, Rule, claim, switch_off

NOTHING_LEARNING = Rule(
    name="nothing-learning",
    summary="No tensor has learned since the run began.",
    level=(
        "error after 5 x patience_steps, unless a schedule is still raising the rate or holds it "
        "at 0, or LBFGS has converged"
    ),
    meaning=(
        "The last line of defence: whatever the cause, this run is making no progress. Movement "
        "from weight decay alone does not count. The finding names the cause that it found."
    ),
    example="loss = 0 * criterion(output, target)",
    fix="Fix the cause that the finding names.",
    switch_off="When the run is meant to change nothing, as when timing a training loop.",
)


@NOTHING_LEARNING.judges(RunEvidence)
def nothing_learning(run: RunEvidence) -> Claims:
    if run.has_learned or run.age < run.long_patience:
        return
    tensors = [tensor for tensor in run.trainable if not tensor.expect_frozen]
    if not tensors or any(_is_excused(tensor, run) for tensor in tensors):
        return
    message = f"No tensor has learned in {counted(run.age, 'step')}."
    fix = "check that the loss depends on the model and that the optimizer holds its parameters."
    if cause := main_cause(tensors, run):
        message += f" They {cause.value}."
        fix = "remove that cause; `ckpt-callbacks rules` explains each one."
    yield claim(
        "error",
        names_of(tensors),
        message,
        f"{fix} If nothing is meant to learn, pass {switch_off(NOTHING_LEARNING)}.",
        once="run",
    )


@NOTHING_LEARNING.due
def _steps_left(run: RunEvidence) -> list[int]:
    return [] if run.has_learned else [run.long_patience - run.age]


def _is_excused(tensor: TensorEvidence, run: RunEvidence) -> bool:
    optimizer, at_zero = tensor.optimizer, run.steps.at_zero_rate > 0
    unseen = not tensor.checked or tensor.nonfinite > 0 or tensor.waited_steps < run.patience
    held_back = optimizer.rate == 0 and at_zero and (optimizer.scheduled or run.resumed)
    warming_up = optimizer.warming_up and cause_of(tensor, run) in (Cause.FAINT, Cause.ROUNDED)
    return unseen or held_back or warming_up or optimizer.rate_rising or optimizer.line_search
