"""Batches that take no step, through accumulation or a scaler, and must give no warning."""

from typing import ClassVar

import torch

from tests.scenarios.healthy.groups import quiet
from tests.scenarios.scenario import Scenario


@quiet
class LongAccumulation(Scenario):
    steps, accumulate = 4, 64


@quiet
class ForwardPassWritesToMostWeightsWhileAccumulating(Scenario):
    steps, accumulate = 25, 6
    options: ClassVar = {"expect_update": "head"}

    def before_batch(self):
        for weight in self.encoder.parameters():
            weight.data.mul_(0.9999)


@quiet
class ScalersFirstSkips(Scenario):
    steps, accumulate, scale, fused = 60, 3, 1024.0, False

    def optimizers(self):
        return [self.adamw(self.parameters(), fused=self.fused)]

    def loss(self):
        overflows = self.batch <= 21 * self.accumulate
        # Make up for the scale that those skips take away, or fp16 gradients would underflow.
        return super().loss() * (torch.inf if overflows else 2.0**21)


@quiet
class ScalersFirstSkipsFused(ScalersFirstSkips):
    fused = True


@quiet
class Fp16GradientsWhoseSumOverflows(Scenario):
    steps, accumulate = 2, 60
    skip = ("transformers",)  # it takes their norm

    def build(self):
        self.half()

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), 1e-6)]

    def loss(self):
        return 600 * sum(weight.float().sum() for weight in self.parameters())
