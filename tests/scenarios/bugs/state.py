"""Optimizers that are given, keep or forget the wrong thing, and steps of an absurd size."""

import numpy as np
import torch
from torch import nn

from tests.scenarios.bugs.expected import ENCODER, HEAD, reported
from tests.scenarios.scenario import WIDTH, Adapted, Scenario

MATRICES = [name for name in ENCODER + HEAD if name.endswith("weight")]


@reported("resume-incomplete", "warning", ["encoder.0.lora_B.weight"], 3, "these weights were not")
class OnlyTheOptimizerRestored(Adapted):
    skip = ("attach",)  # it would watch the earlier run

    def optimizers(self):
        optimizer = self.adamw([p for p in self.parameters() if p.requires_grad])
        for _ in range(12):
            self.loss().backward()
            optimizer.step()
            optimizer.zero_grad()
        if self.bug:
            nn.init.zeros_(self.encoder[0].lora_B.weight)
        return [optimizer]


@reported("optimizer-rebuilt", "warning", ENCODER + HEAD, 20, "3 times")
class StateEmptiedAgainAndAgain(Scenario):
    def optimizers(self):
        optimizer = self.adamw(self.parameters())
        self.optimizer = lambda: optimizer
        return [optimizer]

    def after_step(self):
        if self.bug and self.batch % 6 == 0:
            self.optimizer().state.clear()


@reported("updated-twice", "warning", HEAD, 1, "listed more than once")
class ListedTwice(Scenario):
    def optimizers(self):
        return [self.adamw([*self.parameters(), *(self.head.parameters() if self.bug else ())])]


@reported("updated-twice", "warning", HEAD, 3, "both step on the same gradient")
class TwoOptimizersOnOneGradient(Scenario):
    def optimizers(self):
        return [self.adamw(self.parameters()), self.adamw(self.head.parameters())]

    def train_batch(self, optimizers, backward):
        for number, optimizer in enumerate(optimizers):
            if not (self.bug and number):
                self.zero_grad()
                backward(self.loss())
            optimizer.step()


@reported("rates-flattened", "warning", ENCODER + HEAD, 20, "a factor of 100")
class ScheduleFlattensTheGroups(Scenario):
    def optimizers(self):
        slow = {"params": list(self.encoder.parameters()), "lr": self.lr / 100}
        optimizer = self.adamw([slow, {"params": list(self.head.parameters())}])
        self.groups = lambda: optimizer.param_groups
        return [optimizer]

    skip = ("transformers",)  # it brings a scheduler

    def after_step(self):
        for group, share in zip(self.groups(), (0.01, 1), strict=True):
            group["lr"] = self.lr * np.cos(self.batch / 99) * (1 if self.bug else share)


@reported("gradient-not-cleared", "warning", ENCODER + HEAD, 20, "call optimizer.zero_grad()")
class NoZeroGrad(Scenario):
    def train_batch(self, optimizers, backward):
        backward(self.loss())
        optimizers[0].step()
        if not self.bug:
            optimizers[0].zero_grad(set_to_none=False)


@reported("gradient-not-cleared", "warning", HEAD, 20, "A module's zero_grad()")
class OnlyOneModuleCleared(Scenario):
    def train_batch(self, optimizers, backward):
        for parameter in (self.encoder if self.bug else self).parameters():
            if parameter.grad is not None:
                parameter.grad.data.zero_()
        backward(self.loss())
        backward(self.loss())
        optimizers[0].step()


@reported("gradient-not-cleared", "warning", ENCODER + HEAD, 20)
class NoZeroGradUnderLongAccumulation(NoZeroGrad):
    steps, skip = 20, ("lightning", "accelerate", "fabric", "transformers", "attach")

    def train_batch(self, optimizers, backward):
        for _ in range(70):
            backward(self.loss())
        super().train_batch(optimizers, backward)


@reported("rate-too-high", "warning", MATRICES, 1, "at a learning rate of 1")
class RateOfOne(Scenario):
    def optimizers(self):
        return [self.adamw(self.parameters(), lr=1.0 if self.bug else 0.1)]


@reported("eps-dominates", "warning", ENCODER + HEAD, 20, "eps of 1e-08")
class LossScaledUnderEps(Scenario):
    def loss(self):
        return super().loss() * (1e-9 if self.bug else 1e-3)


@reported("noise-gradient", "warning", ["shift.weight"], 20, "rounding noise")
class ShiftThatSoftmaxIgnores(Scenario):
    def build(self):
        self.shift = nn.Linear(WIDTH, 1 if self.bug else 2, bias=False)

    def loss(self):
        logits = self.head(self.features(x := self.inputs())) + self.shift(x)
        return nn.functional.cross_entropy(logits, (x[:, 0] > 0).long())


@reported("gradient-spike", "warning", ENCODER[:2], 20, "at step 15, before any clipping")
class SpikeBehindClipping(Scenario):
    options = {"trace_gradients": True}  # noqa: RUF012

    def features(self, x):
        hidden = self.encoder[:2](x)
        if self.bug and self.batch == 15:
            hidden.register_hook(lambda gradient: gradient * 1e4)
        return self.encoder[2](hidden)

    def after_backward(self):
        nn.utils.clip_grad_norm_(self.parameters(), 1.0)


@reported("non-finite", "error", ENCODER[:2], 33, "first appeared at step 23, before any clipping")
class NanSpreadByClipping(SpikeBehindClipping):
    steps = 45

    def features(self, x):
        hidden = self.encoder[:2](x)
        if self.bug and self.batch == 23:
            hidden.register_hook(lambda gradient: gradient * torch.nan)
        return self.encoder[2](hidden)


@reported("non-finite", "error", ENCODER + HEAD, 67, "trace_gradients=True")
class NanBetweenChecks(Scenario):
    steps = 90

    def loss(self):
        return super().loss() * (torch.nan if self.bug and self.batch == 57 else 1)


@reported("non-finite", "error", ENCODER, 67)
class NanInOneOfTwoNetworks(Scenario):
    steps = 90
    skip = ("transformers",)  # which scales every gradient by their joint norm, clipping or not

    def loss(self):
        x, spoilt = self.inputs(), self.bug and self.batch == 57
        first = (self.encoder(x) - x).square().mean() * (torch.nan if spoilt else 1)
        return first + (self.head(x) - x[:, :2]).square().mean()
