"""Deliberate choices that come close to a bug in the experts, the optimizer or the model."""

import copy
from typing import ClassVar

import torch
from torch import nn

from tests.scenarios.bugs.inside import TOKENS, AddedTokens, Routed
from tests.scenarios.healthy.groups import quiet
from tests.scenarios.scenario import WIDTH, Long, Scenario

ONE_LOOP = ("lightning", "accelerate", "fabric", "transformers")  # where the loop makes no odds


@quiet
class ExpertsThatRestInTurn(Routed):
    steps, skip = 160, ONE_LOOP

    def routes(self):
        return (self.batch // 10 + torch.randint(4, (16,))) % 8


@quiet
class OneExpertOfEightIdle(Routed):
    steps, skip = 110, ONE_LOOP

    def routes(self):
        return torch.randint(7, (16,))


@quiet
class AddedPaddingFrozen(AddedTokens):
    skip = ONE_LOOP

    def build(self):
        super().build()
        self.table.requires_grad_(False)

    def tokens(self):
        tokens = torch.randint(TOKENS - 3, (16, 6))
        return tokens.masked_fill(torch.arange(6) > torch.randint(6, (16, 1)), TOKENS - 1)


@quiet
class OnlyTheAddedTokensTrain(AddedTokens):
    """As in textual inversion, the other rows are put back after each step."""

    skip = ONE_LOOP

    def before_batch(self):
        self.old_rows = self.table.weight.data[:-3].clone()

    def after_step(self):
        self.table.weight.data[:-3] = self.old_rows


@quiet
class RatesThatReachOneFloor(Long):
    skip = ONE_LOOP

    def optimizers(self):
        slow = {"params": list(self.encoder.parameters()), "lr": self.lr / 10}
        self.optimizer = self.adamw([slow, {"params": list(self.head.parameters())}])
        return [self.optimizer]

    def after_step(self):
        for group in self.optimizer.param_groups if self.batch % 20 == 0 else ():
            group["lr"] = max(group["lr"] / 10, 5e-5)


@quiet
class SlowGroupCatchesUp(RatesThatReachOneFloor):
    def after_step(self):
        if self.batch == 30:
            self.optimizer.param_groups[0]["lr"] = self.lr


@quiet
class FreshOptimizerForEachFold(Long):
    skip = ONE_LOOP

    def optimizers(self):
        self.initial, self.optimizer = (
            copy.deepcopy(self.state_dict()),
            self.adamw(self.parameters()),
        )
        return [self.optimizer]

    def after_step(self):
        if self.batch % 17 == 0:
            self.load_state_dict(self.initial)
            self.optimizer.state.clear()


@quiet
class FoldsLoadedThroughData(FreshOptimizerForEachFold):
    def after_step(self):
        if self.batch % 17 == 0:
            for name, parameter in self.named_parameters():
                parameter.data.copy_(self.initial[name])
            self.optimizer.state.clear()


@quiet
class SinesThenCosines(Scenario):
    skip = ONE_LOOP

    def build(self):
        angles = torch.arange(40.0)[:, None] * 0.7 ** torch.arange(32.0)
        self.positions = nn.Embedding.from_pretrained(torch.cat([angles.sin(), angles.cos()], 1))

    def features(self, x):
        return self.encoder(x) + self.positions(torch.arange(16))[:, :WIDTH]


@quiet
class GradientsAssignedInPlace(Scenario):
    skip = ONE_LOOP

    def optimizers(self):
        return [self.adamw(self.encoder.parameters()), self.adamw(self.head.parameters())]

    def train_batch(self, optimizers, backward):
        loss, head = self.loss(), list(self.head.parameters())
        gradients = torch.autograd.grad(loss, head, retain_graph=True)
        optimizers[0].zero_grad(set_to_none=False)
        loss.backward(inputs=list(self.encoder.parameters()))
        for parameter, gradient in zip(head, gradients, strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.copy_(gradient)
        for optimizer in optimizers:
            optimizer.step()


@quiet
class StaleGradientsClearedBeforeTheirOwnPass(GradientsAssignedInPlace):
    """As a GAN's discriminator has, from the generator's pass."""

    def train_batch(self, optimizers, backward):
        for optimizer, module in zip(optimizers, (self.encoder, self.head), strict=True):
            for parameter in (each for each in module.parameters() if each.grad is not None):
                parameter.grad.data.zero_()
            backward(self.loss())
            optimizer.step()


@quiet
class TinyInitialisation(Scenario):
    skip = ONE_LOOP

    def build(self):
        for parameter in self.parameters():
            nn.init.normal_(parameter, std=1e-4)


@quiet
class VerySlowAverage(Long):
    """Its norm weights round their updates away, even in float32."""

    skip, lr = ONE_LOOP, 1e-5

    def build(self):
        self.encoder[1] = nn.LayerNorm(16)
        self.ema = copy.deepcopy(self.encoder).requires_grad_(False)

    def after_step(self):
        for mean, new in zip(self.ema.parameters(), self.encoder.parameters(), strict=True):
            mean.data.lerp_(new.data, 1e-5)


@quiet
class TargetSyncedWhileALayerJoinsLate(VerySlowAverage):
    lr = 1e-2

    def before_batch(self):
        self.encoder[0].requires_grad_(self.batch > 40)

    def after_step(self):
        if self.batch % 35 == 0:
            self.ema.load_state_dict(self.encoder.state_dict())


@quiet
class BatchNormAloneFrozenLater(Long):
    skip = ONE_LOOP

    def build(self):
        self.encoder[1] = nn.BatchNorm1d(16)

    def before_batch(self):
        self.encoder[1].train(self.batch < 30)


@quiet
class LayerBuiltOnFirstUse(Scenario):
    skip = ONE_LOOP

    def features(self, x):
        if not hasattr(self, "projection"):
            self.projection = nn.Linear(WIDTH, WIDTH).requires_grad_(False)
        return nn.LayerNorm(WIDTH)(self.projection(self.encoder(x)))


@quiet
class OverflowsUnderTheTrace(Long):
    skip, scale = ONE_LOOP, 2.0**127
    options: ClassVar = {"trace_gradients": True}

    def loss(self):
        return super().loss() * 100


@quiet
class GroupAddedAStepAfterTheUnfreeze(Long):
    skip = ONE_LOOP

    def optimizers(self):
        self.encoder.requires_grad_(False)
        self.optimizer = self.adamw(self.head.parameters())
        return [self.optimizer]

    def before_batch(self):
        self.encoder.requires_grad_(self.batch >= 57)
        if self.batch == 60:
            self.optimizer.add_param_group({"params": list(self.encoder.parameters())})
