"""Runs that look odd and are fine. QUIET ones give no warning; NOISY ones never raise."""

import copy

import torch
from torch import nn
from torch.nn.utils import prune

from tests.scenarios.bugs import Adapted, UnderNoGrad
from tests.scenarios.scenario import WIDTH, Scenario, mlp

QUIET, NOISY = [], []


def quiet(scenario):
    QUIET.append(scenario)
    return scenario


def noisy(scenario):
    NOISY.append(scenario)
    return scenario


class Long(Scenario):
    steps = 110  # past the last rule's patience


@quiet
class FrozenBackboneInTheOptimizer(Long):
    def build(self):
        self.encoder.requires_grad_(False)


@quiet
class FrozenBackboneOutOfTheOptimizer(FrozenBackboneInTheOptimizer):
    def optimizers(self):
        return [self.adamw(self.head.parameters())]


@quiet
class LoraWithDecay(Adapted, Long):
    pass


@quiet
class LoraWithoutDecay(Adapted, Long):
    def optimizers(self):
        return [self.adamw(self.parameters(), weight_decay=0.0)]


@quiet
class LoraForOneStep(Adapted):
    steps = 1


@quiet
class LoraForThreeStepsFromRateZero(Adapted):
    steps = 3

    def schedule(self, step):
        return step / 100


@quiet
class ChainOfZeroGates(Long):
    def build(self):
        self.chain = mlp(*[WIDTH] * 7)
        for layer in self.chain[::2]:
            nn.init.zeros_(layer.weight)

    def features(self, x):
        return x + self.chain(self.encoder(x))


@quiet
class ChainOfZeroGatesInAShortRun(ChainOfZeroGates):
    steps = 5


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
class LongAccumulation(Scenario):
    steps, accumulate = 4, 64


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
class RarelyRoutedExperts(Long):
    def build(self):
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def features(self, x):
        return self.experts[2 if self.batch % 45 == 0 else self.batch % 2](self.encoder(x))


@quiet
class AdafactorWithoutARate(Long):
    skip = ("transformers",)  # its scheduler needs a rate

    def optimizers(self):
        from transformers import Adafactor

        return [Adafactor(self.parameters(), lr=None, warmup_init=True)]


@quiet
class LayerDrop(Scenario):
    steps = 210

    def build(self):
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(6))

    def features(self, x):
        x = self.encoder(x)
        for layer in self.layers:
            x = x + layer(x) if torch.rand(()) < 0.5 else x
        return x


@quiet
class SparseEmbedding(Long):
    skip = ("transformers",)  # it clips, which sparse gradients do not allow

    def build(self):
        self.table = nn.Embedding(5000, WIDTH, sparse=True)

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), 0.1)]

    def features(self, x):
        return self.encoder(x) + self.table(torch.randint(5000, (16,)))


@quiet
class NoiseGradients(Long):
    def build(self):
        self.encoder[1] = nn.BatchNorm1d(16)
        self.key = nn.Linear(WIDTH, WIDTH)

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), self.lr)]

    def features(self, x):
        x = self.encoder(x)
        return (x @ self.key(x).T).softmax(-1) @ x


@quiet
class TiedWeights(Long):
    def build(self):
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.second.weight = self.first.weight

    def features(self, x):
        return self.second(self.first(self.encoder(x)))


@quiet
class LazyModule(Long):
    skip = ("transformers",)  # it counts the parameters first

    def build(self):
        self.head = nn.LazyLinear(2)


@quiet
class EmaTeacher(Long):
    flag = False

    def build(self):
        self.teacher = copy.deepcopy(self.encoder).requires_grad_(self.flag)

    def after_step(self):
        for mine, its in zip(self.encoder.parameters(), self.teacher.parameters(), strict=True):
            its.data.lerp_(mine.data, 0.01)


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
class ParameterOwnedByTheLoss(Long):
    def optimizers(self):
        temperature = nn.Parameter(torch.zeros(()))
        self.weigh = lambda loss: loss * temperature.exp() - temperature
        return [self.adamw([*self.parameters(), temperature])]

    def loss(self):
        return self.weigh(super().loss())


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
class PruningMasks(Long):
    def build(self):
        prune.l1_unstructured(self.encoder[0], "weight", 0.9)


@quiet
class TeacherHiddenInAList(Long):
    def build(self):
        self.hidden = [mlp(WIDTH, WIDTH)]

    def features(self, x):
        with torch.no_grad():
            x = self.hidden[0](x)
        return self.encoder(x)


@quiet
class MaskThatStartsWithInf(Long):
    def build(self):
        self.mask = nn.Parameter(torch.tensor([0.0] * (WIDTH - 1) + [-torch.inf]))

    def features(self, x):
        return (self.encoder(x) + self.mask).softmax(-1)


@noisy
class UnusedPooler(Long):
    def build(self):
        self.pooler = mlp(WIDTH, 64, 64)


@noisy
class LargeTeacherUnderNoGrad(UnderNoGrad, Long):
    def build(self):
        self.bug, self.encoder = True, mlp(WIDTH, 128, WIDTH)


@noisy
class PerceptualLossInEvalMode(Long):
    def build(self):
        self.vgg = mlp(WIDTH, 64, WIDTH)

    def optimizers(self):
        return [self.adamw([*self.encoder.parameters(), *self.head.parameters()])]

    def features(self, x):
        return self.vgg.eval()(self.encoder(x))


@noisy
class DetachedTeacherInEvalMode(Long):
    def features(self, x):
        return self.encoder.eval()(x).detach()


@noisy
class DiscriminatorStartsLate(Gan):
    def generators_turn(self):
        return True

    def critics_turn(self):
        return self.batch > 70


@noisy
class LongPhases(Gan):
    steps = 210

    def generators_turn(self):
        return self.batch // 60 % 2 == 0

    def critics_turn(self):
        return not self.generators_turn()


@noisy
class GradientCancelledOnPurpose(Long):
    def after_backward(self):
        self.head.weight.grad = None


@noisy
class AveragedCopyWithItsFlagOn(EmaTeacher):
    flag = True


@noisy
class TowerIdleOnTextOnlyBatches(Long):
    def features(self, x):
        return self.encoder(x) if self.batch > 80 else x


@noisy
class Bf16NormWeights(Long):
    lr = 1e-3

    def build(self):
        self.encoder[1] = nn.LayerNorm(16)
        self.bfloat16()


@noisy
class PureBf16FineTuning(Bf16NormWeights):
    lr = 1e-5


@noisy
class FirstEpochAtRateZero(Scenario):
    steps = 160

    def schedule(self, step):
        return step // 120
