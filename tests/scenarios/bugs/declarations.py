"""Runs that break expect_update or expect_frozen."""

from typing import ClassVar

from tests.scenarios.bugs.expected import ENCODER, HEAD, STATISTICS, reported
from tests.scenarios.bugs.freezing import FrozenBatchNormInTrainMode
from tests.scenarios.bugs.gradients import MultipliedByZero
from tests.scenarios.scenario import Scenario


@reported("expected-update", "error", HEAD, 20, "frozen")
class ExpectedButFrozenInTheFirstBatch(Scenario):
    options: ClassVar = {"expect_update": "head"}

    def before_batch(self):
        self.head.requires_grad_(not self.bug)


@reported("expected-update", "error", HEAD, 0, "frozen")
class ExpectedButFrozen(Scenario):
    options: ClassVar = {"expect_update": ["head", "encoder"]}

    def build(self):
        self.head.requires_grad_(not self.bug)


@reported("expected-update", "error", ENCODER, 20, "zero-gradient")
class ExpectedButOnlyDecaying(MultipliedByZero):
    options: ClassVar = {"expect_update": "encoder"}


@reported("expected-update", "error", HEAD, 20, "learning rate of 0")
class ExpectedButAtRateZero(Scenario):
    options: ClassVar = {"expect_update": "head"}
    skip = ("transformers",)  # it always has a scheduler

    def optimizers(self):
        head = {"params": list(self.head.parameters()), "lr": 0.0 if self.bug else self.lr}
        return [self.adamw([{"params": list(self.encoder.parameters())}, head])]


@reported("expected-frozen", "error", ENCODER, 3, "requires_grad_(False)")
class ExpectedFrozenButTraining(Scenario):
    options: ClassVar = {"expect_frozen": "encoder"}

    def build(self):
        self.encoder.requires_grad_(self.bug)


@reported("expected-frozen", "error", STATISTICS, 3, ".eval()")
class ExpectedFrozenButStatisticsMove(FrozenBatchNormInTrainMode):
    options: ClassVar = {"expect_frozen": "encoder"}
