"""Gradients that are missing, zero or thrown away."""

import torch
from torch import nn

from tests.scenarios.bugs.expected import ADAPTERS, ENCODER, HEAD, reported
from tests.scenarios.scenario import Adapted, Scenario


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
