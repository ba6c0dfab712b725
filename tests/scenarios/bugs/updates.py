"""Updates that are lost, undone or not finite."""

import copy

import torch

from tests.scenarios.bugs.expected import ENCODER, HEAD, reported
from tests.scenarios.scenario import Scenario


@reported("precision-loss", "warning", ENCODER + HEAD, 20, "bfloat16")
class UpdatesRoundAway(Scenario):
    lr = 1e-5

    def build(self):
        self.to(torch.bfloat16 if self.bug else torch.float32)


@reported("not-updating", "warning", HEAD, 21, "overwrites")
class OverwrittenAfterEachStep(Scenario):
    def build(self):
        self.saved = copy.deepcopy(self.head.state_dict())

    def after_step(self):
        if self.bug:
            self.head.load_state_dict(self.saved)


@reported("not-updating", "warning", ENCODER + HEAD, 60 + 2 * 50, "overwrites")
class RestoredAtEachBatchLater(Scenario):
    steps = 160

    def before_batch(self):
        if self.batch == 60:
            self.saved = copy.deepcopy(self.state_dict())
        if self.bug and self.batch > 60:
            self.load_state_dict(self.saved)


@reported("nothing-learning", "error", ENCODER + HEAD, 100, "not-updating", ["not-updating"])
class RestoredAtEachBatch(Scenario):
    steps = 110

    def build(self):
        self.saved = copy.deepcopy(self.state_dict())

    def schedule(self, step):
        return 0.5

    def before_batch(self):
        if self.bug:
            self.load_state_dict(self.saved)


@reported("not-updating", "warning", ENCODER + HEAD, 20, "scheduler.step()")
class WarmUpStuckNearZero(Scenario):
    def schedule(self, step):
        return 1e-11 if self.bug else max(1e-11, step / 100)


@reported("not-updating", "warning", HEAD, 20, "too small")
class RateTooSmallToRegister(Scenario):
    def optimizers(self):
        head = {"params": list(self.head.parameters()), "lr": 1e-14 if self.bug else self.lr}
        return [self.adamw([{"params": list(self.encoder.parameters())}, head])]


@reported("nothing-learning", "error", ENCODER + HEAD, 100, "zero-gradient", ["zero-gradient"])
class LossScaledByZero(Scenario):
    steps = 110

    def loss(self):
        return super().loss() * (0.0 if self.bug else 1.0)


@reported("non-finite", "error", HEAD[1:], 50, "2 new NaN")
class NanAppears(Scenario):
    steps = 60

    def after_backward(self):
        if self.bug and self.batch == 50:
            self.head.bias.data.fill_(torch.nan)
