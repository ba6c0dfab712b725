"""Planted bugs. With ``bug=False`` each is its own healthy twin."""

import copy
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

from tests.scenarios.scenario import WIDTH, Lora, Scenario

BUGS = {}
ENCODER = ["encoder.0.weight", "encoder.0.bias", "encoder.2.weight", "encoder.2.bias"]
HEAD = ["head.weight", "head.bias"]
ADAPTERS = ["encoder.0.lora_A.weight", "encoder.0.lora_B.weight"]


@dataclass
class Expected:
    rule: str
    severity: str
    names: list
    by_step: int
    says: str
    after: tuple  # milder findings that come first


def reported(rule, severity, names, by_step, says="", after=()):
    def register(scenario):
        BUGS[scenario] = Expected(rule, severity, names, by_step, says, after)
        return scenario

    return register


class Adapted(Scenario):
    def build(self):
        self.requires_grad_(False)
        self.encoder[0] = Lora(self.encoder[0])


@reported("nothing-trainable", "error", ENCODER + HEAD, 0)
class AllFrozen(Scenario):
    def build(self):
        self.requires_grad_(not self.bug)


@reported("nothing-trainable", "warning", ADAPTERS, 0, "is_trainable=True")
class AdaptersFrozen(Adapted):
    def build(self):
        super().build()
        self.head.requires_grad_(True)
        self.encoder[0].lora_A.requires_grad_(not self.bug)
        self.encoder[0].lora_B.requires_grad_(not self.bug)


@reported("stale-optimizer", "error", HEAD, 3, "holds 2 tensors that the model no longer uses")
class HeadReplaced(Scenario):
    def optimizers(self):
        early = super().optimizers()
        self.head = nn.Linear(WIDTH, 2)
        return early if self.bug else super().optimizers()


@reported("stale-optimizer", "error", ENCODER + HEAD, 3)
class LoadedWithAssign(Scenario):
    def optimizers(self):
        optimizers = super().optimizers()
        self.load_state_dict(copy.deepcopy(self.state_dict()), assign=self.bug)
        return optimizers


@reported("not-in-optimizer", "error", HEAD, 3, 'expect_frozen=["head"]')
class HeadLeftOut(Scenario):
    def optimizers(self):
        return [self.adamw((self.encoder if self.bug else self).parameters())]


@reported("not-in-optimizer", "error", HEAD, 3)
class HeadLeftOutDuringWarmUp(HeadLeftOut):
    accumulate = 4

    def schedule(self, step):
        return step / 1000


@reported("not-in-optimizer", "error", ADAPTERS, 3, 'expect_frozen=["lora_*"]')
class AdaptersAddedLate(Scenario):
    def optimizers(self):
        early = super().optimizers()
        self.encoder[0] = Lora(self.encoder[0])
        return early if self.bug else super().optimizers()


@reported("not-in-optimizer", "error", ENCODER, 133 + 2 * 10, "add_param_group")
class UnfrozenLater(Scenario):
    steps = 170
    options: ClassVar = {"every_n_steps": 10}
    skip = ("transformers",)  # its scheduler cannot take a new group

    def optimizers(self):
        self.encoder.requires_grad_(False)
        self.optimizer = self.adamw(self.head.parameters())
        return [self.optimizer]

    def before_batch(self):
        if self.batch == 133:
            self.encoder.requires_grad_(True)
            if not self.bug:
                self.optimizer.add_param_group({"params": list(self.encoder.parameters())})


@reported("unregistered-parameter", "error", ["blocks.0.weight", "blocks.0.bias"], 3, "ModuleList")
class PlainList(Scenario):
    def build(self):
        self.blocks = (list if self.bug else nn.ModuleList)([nn.Linear(WIDTH, WIDTH)])

    def features(self, x):
        return self.blocks[0](self.encoder(x))


@reported("unregistered-parameter", "error", ["gains.left"], 3, "ParameterList")
class PlainDict(Scenario):
    def build(self):
        self.gains = (dict if self.bug else nn.ParameterDict)(
            {"left": nn.Parameter(torch.ones(WIDTH))}
        )

    def features(self, x):
        return self.gains["left"] * self.encoder(x)


@reported("unregistered-parameter", "error", ["gain"], 3, "nn.Parameter(tensor.to(...))")
class LostThroughTo(Scenario):
    def build(self):
        ones = torch.ones(WIDTH, dtype=torch.float64)
        self.gain = nn.Parameter(ones).to(torch.float32) if self.bug else nn.Parameter(ones.float())

    def features(self, x):
        return self.gain * self.encoder(x)


@reported("no-gradient", "error", ENCODER, 20, "ran, but was cut off")
class MostOfTheModelDetached(Scenario):
    def features(self, x):
        return self.encoder(x).detach() if self.bug else self.encoder(x)


@reported("no-gradient", "warning", ENCODER[:2], 20, "ran, but was cut off")
class OneLayerDetached(Scenario):
    def features(self, x):
        hidden = self.encoder[0](x)
        return self.encoder[1:](hidden.detach() if self.bug else hidden)


@reported("no-gradient", "warning", ENCODER[:2], 5, "no gradient in 5 steps")
class DetachedInAShortRun(OneLayerDetached):
    steps = 5


@reported("no-gradient", "warning", ENCODER, 20, "gradients off")
class UnderNoGrad(Scenario):
    def features(self, x):
        with torch.set_grad_enabled(not self.bug):
            return self.encoder(x)


@reported("no-gradient", "warning", ENCODER, 20, "never ran")
class NeverCalled(Scenario):
    def features(self, x):
        return x if self.bug else self.encoder(x)


@reported("no-gradient", "error", ADAPTERS, 20, "use_reentrant=False")
class AdaptersUnderReentrantCheckpointing(Adapted):
    def build(self):
        super().build()
        self.head.requires_grad_(True)

    def features(self, x):
        return torch.utils.checkpoint.checkpoint(self.encoder, x, use_reentrant=self.bug)


@reported("no-gradient", "warning", ENCODER, 143 + 2 * 50, "cut off")
class CutOffLater(Scenario):
    steps = 400

    def features(self, x):
        return self.encoder(x).detach() if self.bug and self.batch > 143 else self.encoder(x)


@reported("zero-gradient", "warning", ENCODER, 20, "weight decay")
class MultipliedByZero(Scenario):
    def features(self, x):
        return x + (0.0 if self.bug else 1.0) * self.encoder(x)


@reported("zero-gradient", "warning", ENCODER, 20)
class ZeroGradientUnderCoupledDecay(MultipliedByZero):
    def optimizers(self):
        return [torch.optim.Adam(self.parameters(), self.lr, weight_decay=0.1)]


@reported("zero-gradient", "warning", ENCODER, 143 + 2 * 50, "the last")
class ZeroedLater(Scenario):
    steps = 300

    def features(self, x):
        return x + (0.0 if self.bug and self.batch > 143 else 1.0) * self.encoder(x)


@reported("zero-gradient", "warning", ADAPTERS, 20)
class BothFactorsStartAtZero(Adapted):
    def build(self):
        super().build()
        if self.bug:
            nn.init.zeros_(self.encoder[0].lora_A.weight)


@reported("gradient-discarded", "error", ENCODER + HEAD, 20, "zero_grad()")
class ZeroGradBeforeStep(Scenario):
    set_to_none = True

    def after_backward(self):
        if self.bug:
            self.zero_grad(self.set_to_none)


@reported("gradient-discarded", "error", ENCODER + HEAD, 20)
class ZeroedInPlaceBeforeStep(ZeroGradBeforeStep):
    set_to_none = False


@reported("gradient-discarded", "warning", HEAD, 20)
class OneGradientDiscarded(Scenario):
    def after_backward(self):
        if self.bug:
            self.head.zero_grad()


@reported("never-stepped", "error", ENCODER + HEAD, 0, "optimizer.step()")
class StepForgotten(Scenario):
    def train_batch(self, optimizers, backward):
        backward(self.loss())
        if not self.bug:
            optimizers[0].step()
        optimizers[0].zero_grad()


@reported("never-stepped", "warning", HEAD, 20)
class SecondOptimizerForgotten(Scenario):
    def optimizers(self):
        return [self.adamw(self.encoder.parameters()), self.adamw(self.head.parameters())]

    def train_batch(self, optimizers, backward):
        backward(self.loss())
        for optimizer in optimizers[: 1 if self.bug else 2]:
            optimizer.step()
        self.zero_grad()


@reported("steps-skipped", "error", ENCODER + HEAD, 50, "50 steps", after=["steps-skipped"])
class ScalerAlwaysSkips(Scenario):
    steps, scale, fused, from_batch = 60, 1024.0, False, 1

    def optimizers(self):
        return [self.adamw(self.parameters(), fused=self.fused)]

    def loss(self):
        return super().loss() * (torch.nan if self.bug and self.batch >= self.from_batch else 1)


@reported("steps-skipped", "error", ENCODER + HEAD, 50, "50 steps", after=["steps-skipped"])
class ScalerAlwaysSkipsFused(ScalerAlwaysSkips):
    fused = True


@reported("steps-skipped", "error", ENCODER + HEAD, 80, "50 steps", after=["steps-skipped"])
class ScalerSkipsLaterUnderAccumulation(ScalerAlwaysSkips):
    steps, accumulate, from_batch = 90, 3, 30 * 3 + 1


@reported("zero-lr", "error", ENCODER + HEAD, 20, "No scheduler")
class RateOfZero(Scenario):
    skip = ("transformers",)  # it always has a scheduler

    def optimizers(self):
        return [self.adamw(self.parameters(), lr=0.0 if self.bug else self.lr)]


@reported("zero-lr", "warning", ENCODER + HEAD, 20, "scheduler.step()")
class WarmUpStuck(Scenario):
    steps = 120

    def schedule(self, step):
        return 0.0 if self.bug else min(1, step / 10)


@reported("zero-lr", "warning", ENCODER + HEAD, 50, "of the run to go")
class ScheduleTooShort(Scenario):
    steps = 120
    skip = ("torch", "accelerate", "fabric")  # they do not know how long the run is

    def schedule(self, step):
        return max(0, 1 - step / (25 if self.bug else 120))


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


@reported("frozen-moved", "error", ENCODER, 20, "set_to_none=True")
class FrozenWithLeftoverGradient(Scenario):
    def train_batch(self, optimizers, backward):
        if self.batch == 3:
            self.encoder.requires_grad_(False)
            if not self.bug:
                self.encoder.zero_grad(set_to_none=True)
        backward(self.loss())
        optimizers[0].step()
        optimizers[0].zero_grad(set_to_none=False)


@reported("misspelt-freeze", "warning", ENCODER, 0, "parameter.require_grad = False")
class MisspeltFlag(Scenario):
    def build(self):
        for parameter in self.encoder.parameters():
            setattr(parameter, "require_grad" if self.bug else "requires_grad", False)


@reported("misspelt-freeze", "warning", ENCODER, 0, "module.requires_grad = False")
class FlagOnAModule(Scenario):
    def build(self):
        if self.bug:
            self.encoder.requires_grad = False
        else:
            self.encoder.requires_grad_(False)


@reported("frozen-stats-drift", "info", ["encoder.1.running_mean", "encoder.1.running_var"], 3)
class FrozenBatchNormInTrainMode(Scenario):
    def build(self):
        self.encoder[1] = nn.BatchNorm1d(16)
        self.encoder.requires_grad_(False)

    def before_batch(self):
        self.encoder.train(self.bug)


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


STATISTICS = [
    f"encoder.1.{name}" for name in ("running_mean", "running_var", "num_batches_tracked")
]


@reported("expected-frozen", "error", STATISTICS, 3, ".eval()")
class ExpectedFrozenButStatisticsMove(FrozenBatchNormInTrainMode):
    options: ClassVar = {"expect_frozen": "encoder"}
