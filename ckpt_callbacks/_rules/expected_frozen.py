"""The rule that holds a run to ``expect_frozen``."""

from __future__ import annotations

from ckpt_callbacks._core.text import counted, listed
from ckpt_callbacks._rules.evidence import RunEvidence, Tensors
from ckpt_callbacks._rules.files.evidence import PairEvidence
from ckpt_callbacks._rules.phrases import Wording, about
from ckpt_callbacks._rules.rule import Claims, Rule, claim

EXPECTED_FROZEN = Rule(
    name="expected-frozen",
    summary="A parameter or buffer under an expect_frozen pattern has changed.",
    level="error",
    meaning="You declared a part of the model fixed. Running statistics count as part of it.",
    example='ParamUpdateMonitor(expect_frozen=["teacher"])\noptimizer = SGD(model.parameters())',
    fix="Call requires_grad_(False) on it, and eval() if it has BatchNorm layers.",
    switch_off="When only its statistics may move: add them to ignore.",
    shows="wrong change",
)


@EXPECTED_FROZEN.judges(RunEvidence)
def expected_frozen(run: RunEvidence) -> Claims:
    yield about("error", (t for t in run.tensors.values() if t.expect_frozen and t.moved), _wording)


def _wording(tensors: Tensors) -> Wording:
    if any(tensor.trainable for tensor in tensors):
        fix = "call requires_grad_(False) on them, or leave them out of the optimizer."
    elif all(tensor.info.beside_statistics and tensor.info.is_buffer for tensor in tensors):
        fix = (
            "call .eval() on the frozen part after every model.train(). If its statistics may "
            'move, pass ignore=["running_*","num_batches_tracked"].'
        )
    else:
        fix = (
            "look for code that writes to them, or for an old .grad that the optimizer still uses."
        )
    return Wording("under expect_frozen [has|have] changed", fix, noun="tensor")


@EXPECTED_FROZEN.judges(PairEvidence)
def expected_frozen_pair(pair: PairEvidence) -> Claims:
    moved = {n: t for n, t in pair.tensors.items() if t.changed and n in pair.expect_frozen}
    if not moved:
        return
    largest = max(tensor.max_delta or 0.0 for tensor in moved.values())
    amount = f", by up to {largest:.2g}" if largest else ""
    yield claim(
        "error",
        moved,
        f"{counted(len(moved), 'tensor')} under expect_frozen changed{amount}:\n{listed(moved)}",
        "call requires_grad_(False) on them before training, and keep them out of the optimizer."
        if any(name in pair.weights for name in moved)
        else "these are running statistics: keep their modules in eval mode while training.",
    )
