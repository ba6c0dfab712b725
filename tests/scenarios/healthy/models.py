"""Unusual models that must give no warning."""

import copy

import torch
from torch import nn
from torch.nn.utils import prune

from tests.scenarios.healthy.groups import quiet
from tests.scenarios.scenario import WIDTH, Adapted, Long, Scenario, mlp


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
class RarelyRoutedExperts(Long):
    def build(self):
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def features(self, x):
        return self.experts[2 if self.batch % 45 == 0 else self.batch % 2](self.encoder(x))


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
class ParameterOwnedByTheLoss(Long):
    def optimizers(self):
        temperature = nn.Parameter(torch.zeros(()))
        self.weigh = lambda loss: loss * temperature.exp() - temperature
        return [self.adamw([*self.parameters(), temperature])]

    def loss(self):
        return self.weigh(super().loss())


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


@quiet
class WeightsMaskedInEachForward(Long):
    def features(self, x):
        self.encoder[2].weight.data.tril_(-1)
        return self.encoder(x)


@quiet
class ScriptedAndNormalisedLayers(Long):
    def build(self):
        self.head = torch.jit.script(self.head)
        self.encoder[1] = nn.BatchNorm1d(16)
        nn.utils.parametrizations.weight_norm(self.encoder[0])
        self.shows_the_device = nn.Parameter(torch.empty(0))

    def optimizers(self):
        return [torch.optim.SGD(self.parameters(), self.lr)]
