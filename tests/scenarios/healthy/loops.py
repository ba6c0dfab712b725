"""Unusual optimizers, schedules and loops that must give no warning."""

import torch
from torch import nn

from tests.scenarios.healthy.groups import quiet
from tests.scenarios.healthy.models import FrozenBackboneInTheOptimizer
from tests.scenarios.scenario import WIDTH, Long, Scenario


@quiet
class LongWarmUp(Long):
    lr = 1e-6

    def build(self):
        self.encoder[1] = nn.LayerNorm(16)

    def schedule(self, step):
        return step / 1000


@quiet
class LongWarmUpWithSgd(LongWarmUp):
    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), self.lr)]


@quiet
class ScheduleEndsAtZero(Scenario):
    steps = 210

    def schedule(self, step):
        return max(0, 1 - step / 170) ** 8


@quiet
class OneGroupAtRateZero(Long):
    def optimizers(self):
        groups = [{"params": list(part.parameters())} for part in (self.encoder, self.head)]
        return [self.adamw([{**groups[0], "lr": 0.0}, groups[1]])]


@quiet
class Gan(Long):
    critic_steps = 5

    def optimizers(self):
        return [self.adamw(self.encoder.parameters()), self.adamw(self.head.parameters())]

    def generators_turn(self):
        return self.batch % self.critic_steps == 0

    def critics_turn(self):
        return True

    def train_batch(self, optimizers, backward):
        for turn, part, optimizer in zip(
            (self.generators_turn(), self.critics_turn()),
            (self.encoder, self.head),
            optimizers,
            strict=True,
        ):
            if turn:
                self.requires_grad_(False)
                part.requires_grad_(True)
                optimizer.zero_grad()
                backward(self.loss())
                optimizer.step()


@quiet
class OneOptimizerForPartsThatTakeTurns(Long):
    period = 2

    def before_batch(self):
        self.encoder.requires_grad_(self.batch % self.period != 0)
        self.head.requires_grad_(self.batch % self.period == 0)


@quiet
class AdafactorWithoutARate(Long):
    skip = ("transformers",)  # its scheduler needs a rate

    def optimizers(self):
        from transformers import Adafactor

        return [Adafactor(self.parameters(), lr=None, warmup_init=True)]


@quiet
class MasterWeights(Long):
    lr = 1e-4

    def build(self):
        self.encoder[1] = nn.LayerNorm(16)
        self.bfloat16()

    def optimizers(self):
        masters = [weight.detach().float().requires_grad_() for weight in self.parameters()]
        return [self.adamw(masters)]

    def train_batch(self, optimizers, backward):
        backward(self.loss())
        pairs = list(zip(self.parameters(), optimizers[0].param_groups[0]["params"], strict=True))
        for weight, master in pairs:
            master.grad, weight.grad = weight.grad.float(), None
        optimizers[0].step()
        for weight, master in pairs:
            weight.data.copy_(master)


@quiet
class FlatMasterWeights(MasterWeights):
    def optimizers(self):
        return [
            self.adamw(
                [nn.utils.parameters_to_vector(self.parameters()).detach().float().requires_grad_()]
            )
        ]

    def train_batch(self, optimizers, backward):
        backward(self.loss())
        [master] = optimizers[0].param_groups[0]["params"]
        master.grad = torch.cat([weight.grad.flatten() for weight in self.parameters()]).float()
        self.zero_grad()
        optimizers[0].step()
        nn.utils.vector_to_parameters(master.detach().bfloat16(), self.parameters())


@quiet
class HandWrittenUpdates(Long):
    def optimizers(self):
        return []

    def train_batch(self, optimizers, backward):
        backward(self.loss())
        for weight in self.parameters():
            weight.data -= 0.01 * weight.grad
        self.zero_grad()


@quiet
class HandWrittenUpdatesBesideAnUnusedOptimizer(HandWrittenUpdates):
    optimizers = Scenario.optimizers


@quiet
class OneLayerUpdatedByHand(Long):
    def optimizers(self):
        return [self.adamw(self.encoder.parameters())]

    def after_backward(self):
        for weight in self.head.parameters():
            weight.data -= 0.01 * weight.grad
        self.head.zero_grad()


@quiet
class GradientsAssignedByHand(Long):
    def train_batch(self, optimizers, backward):
        weights = list(self.parameters())
        for weight, gradient in zip(
            weights, torch.autograd.grad(self.loss(), weights), strict=True
        ):
            weight.grad = gradient
        optimizers[0].step()


@quiet
class GradientsAssignedToFrozenTensors(FrozenBackboneInTheOptimizer):
    def after_backward(self):
        for weight in self.encoder.parameters():
            weight.grad = torch.randn_like(weight)


@quiet
class StepInsideBackward(Long):
    def optimizers(self):
        optimizers = {weight: self.adamw([weight]) for weight in self.parameters()}

        def step(weight):
            optimizers[weight].step()
            optimizers[weight].zero_grad()

        for weight in optimizers:
            weight.register_post_accumulate_grad_hook(step)
        return list(optimizers.values())

    def train_batch(self, optimizers, backward):
        backward(self.loss())


@quiet
class ConvergedLbfgs(Long):
    def build(self):
        self.encoder, self.x = nn.Identity(), torch.randn(16, WIDTH)

    def inputs(self):
        return self.x

    def optimizers(self):
        return [torch.optim.LBFGS(self.parameters())]

    def train_batch(self, optimizers, backward):
        def closure():
            optimizers[0].zero_grad()
            backward(loss := self.loss())
            return loss

        optimizers[0].step(closure)


@quiet
class OptimizerRebuiltAfterUnfreezing(Long):
    def optimizers(self):
        self.encoder.requires_grad_(False)
        return [self.adamw(self.head.parameters())]

    def train_batch(self, optimizers, backward):
        if self.batch == 12:
            self.rebuilt = self.adamw(self.requires_grad_(True).parameters())
        backward(self.loss())
        (optimizers[0] if self.batch < 12 else self.rebuilt).step()
        self.zero_grad()


@quiet
class WeightAveraging(Long):
    def optimizers(self):
        average = torch.optim.swa_utils.AveragedModel(self.encoder)
        self.after_step = lambda: average.update_parameters(self.encoder)
        return super().optimizers()


@quiet
class FlagsOnOnlyDuringBackward(Long):
    """As in StyleGAN. The critic's last bias cancels out, so its gradient is exactly zero."""

    def train_batch(self, optimizers, backward):
        optimizers[0].zero_grad()
        self.requires_grad_(True)
        real, fake = self.head(self.encoder(torch.randn(2, 16, WIDTH)))
        backward(fake.mean() - real.mean())
        self.requires_grad_(False)
        optimizers[0].step()


@quiet
class FlagOnOnlyUntilTheStep(Long):
    def train_batch(self, optimizers, backward):
        self.encoder.requires_grad_(True)
        backward(self.loss())
        optimizers[0].step()
        optimizers[0].zero_grad()
        self.encoder.requires_grad_(False)


@quiet
class ConvergedAdam(Scenario):
    steps, lr = 500, 0.05
    skip = ("fabric", "transformers")  # long, and no different

    def build(self):
        self.encoder, self.x, self.y = nn.Identity(), torch.randn(64, WIDTH), torch.randn(64, 2)

    def optimizers(self):
        return [torch.optim.Adam(self.parameters(), self.lr)]

    def loss(self):
        return (self.head(self.x) - self.y).square().mean()
