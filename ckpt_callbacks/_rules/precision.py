"""The rule on updates that half precision rounds away."""

from collections.abc import Iterator
from statistics import median

from ckpt_callbacks._core.dtypes import HALF_PRECISION, rounding_step
from ckpt_callbacks._core.figures import TensorFigures, is_recast
from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.causes import Cause, cause_of, loses_precision
from ckpt_callbacks._rules.evidence import RunEvidence, Tensors
from ckpt_callbacks._rules.file_evidence import PairEvidence
from ckpt_callbacks._rules.rule import Claims, Rule, Wording, about, claim, off_option

PRECISION_LOSS = Rule(
    name="precision-loss",
    summary="Updates round away in bf16 or fp16 weights: most values stand still.",
    level="one warning for all the tensors affected; info under stochastic rounding",
    meaning=(
        "bf16 keeps 8 significant bits, so adding 1e-5 to a weight of 0.02 gives 0.02 again. The "
        "few values near zero do move, which makes each tensor count as changed. In checkpoints "
        "it shows as few changed values, each by about one rounding step."
    ),
    example="model = model.to(torch.bfloat16)\noptimizer = AdamW(model.parameters(), lr=1e-5)",
    fix=(
        "Keep the trainable weights in float32 and compute under autocast (bf16-mixed), or use "
        "an optimizer with master weights, Kahan summation or stochastic rounding."
    ),
    off_when="When only norm weights are named and you accept that they stay where they are.",
)

# Weights with a spread of 0.02 in bfloat16 register Adam's steps of 2e-5 in 30% of their values.
_FEW_VALUES = 1 / 3
_STOCHASTIC = Wording(
    "[moves|move] in few of [its|their] values at a time",
    "none needed.",
    detail="Values jump on steps that rounding to nearest would lose, so the optimizer rounds "
    "stochastically or carries the remainder, and no update is lost on average.",
)


@PRECISION_LOSS.judges(RunEvidence)
def precision_loss(run: RunEvidence) -> Claims:
    steps_needed = 1 if run.final and run.age < 2 * run.patience else run.patience
    due = (t for t in run.trainable if t.own_steps >= steps_needed and not t.optimizer.rate_rising)
    if tensors := [tensor for tensor in due if loses_precision(tensor, run)]:
        yield about("warning", tensors, _wording, once="run")
    half = (tensor for tensor in run.trainable if tensor.info.dtype in HALF_PRECISION)
    still = [tensor for tensor in half if tensor.rounds_stochastically and tensor.moved_share < 0.5]
    if still and run.age >= run.patience:
        yield about("info", still, _STOCHASTIC, once="run")


@PRECISION_LOSS.due
def _steps_left(run: RunEvidence) -> Iterator[int]:
    losing = (t for t in run.trainable if t.own_steps < run.patience and loses_precision(t, run))
    return (run.patience - t.own_steps for t in losing if cause_of(t, run) is not Cause.UNSTEPPED)


def _wording(tensors: Tensors) -> Wording:
    values = sum(tensor.info.values for tensor in tensors)
    lost = 1 - sum(tensor.moved_share * tensor.info.values for tensor in tensors) / values
    dtypes = " and ".join(sorted({tensor.info.dtype for tensor in tensors}))
    # A step registers once it passes half the gap to the next value.
    needed = median(tensor.resolution / 2 / tensor.update_per_rate for tensor in tensors)
    rate = median(tensor.optimizer.rate for tensor in tensors)
    return Wording(
        f"[loses|lose] most updates to {dtypes} rounding",
        "keep the trainable weights in float32 and compute under autocast (bf16-mixed), or use "
        "an optimizer with master weights or stochastic rounding. To accept the loss, pass "
        f"{off_option(PRECISION_LOSS)}.",
        detail=f"{lost:.0%} of these values stood still. The learning rate is {rate:.1e}; a "
        f"typical update would register from about {max(needed, 2 * rate):.0e}.",
    )


@PRECISION_LOSS.judges(PairEvidence)
def precision_loss_pair(pair: PairEvidence) -> Claims:
    if not pair.has_real_updates or pair.factors:  # a merged adapter is never rounded
        return
    half = {
        name: tensor
        for name, tensor in pair.moved.items()
        if tensor.dtype in HALF_PRECISION and not is_recast(tensor)
    }
    shares = {n: pair.differing.get(n, t.value_update_rate or 0.0) for n, t in half.items()}
    stuck = {name: tensor for name, tensor in half.items() if _rounds_away(tensor, shares[name])}
    values = sum(tensor.values for tensor in stuck.values())
    # A healthy run has some such tensors too, like norm weights near 1. Tables are left out of
    # the vote, since most of their rows stand still anyway.
    voters = [t for n, t in half.items() if n in stuck or shares[n] >= _FEW_VALUES]
    if 2 * values <= sum(tensor.values for tensor in voters):
        return
    share = sum(shares[name] * tensor.values for name, tensor in stuck.items()) / values
    dtypes = " and ".join(sorted({tensor.dtype for tensor in stuck.values()}))
    yield claim(
        "warning",
        stuck,
        f"In {counted(len(stuck), f'{dtypes} tensor')}, {1 - share:.1%} of the values stand still "
        f"and the rest moved by about one rounding step:\n{listed(stuck, 4)}",
        "keep the weights in float32 and use mixed precision, or raise the learning rate. If "
        "they already are and only the saves are rounded, compare checkpoints further apart.",
    )


def _rounds_away(tensor: TensorFigures, share: float) -> bool:
    if not 0 < share < _FEW_VALUES or not tensor.mean_delta or not tensor.max_delta:
        return False
    step = 2 * rounding_step(tensor.dtype)
    typical_fits = tensor.mean_delta / share <= step * (tensor.mean_abs_before or 0.0)
    return typical_fits and tensor.max_delta <= step * (tensor.max_abs_before or 0.0)
