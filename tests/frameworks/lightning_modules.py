import lightning as L
import pytorch_lightning as pl
from torch.utils.data import DataLoader

from ckpt_callbacks import ParamUpdateMonitor
from tests.frameworks.runs import Lit, Net, Steps, adamw, samples, without_head


def monitored(**options):
    return ParamUpdateMonitor(**{"device_check": False} | options)


class OldLit(Steps, pl.LightningModule):
    pass


class Gan(L.LightningModule):
    def __init__(self, toggle=True, wrapped=True, forgets_generator=False):
        super().__init__()
        self.automatic_optimization = False
        self.generator, self.critic = Net(), Net(seed=1)
        self.toggle, self.wrapped, self.forgets_generator = toggle, wrapped, forgets_generator

    def training_step(self, batch, index):
        for optimizer in self.optimizers(use_pl_optimizer=self.wrapped):
            if self.toggle:
                self.toggle_optimizer(optimizer)
            loss = self.generator(**batch)["loss"] + self.critic(**batch)["loss"]
            self.manual_backward(loss)
            optimizer.step()
            optimizer.zero_grad()
            if self.toggle:
                self.untoggle_optimizer(optimizer)
        self.log("loss", loss)

    def configure_optimizers(self):
        make = without_head if self.forgets_generator else adamw
        return [make(self.generator), adamw(self.critic)]


class Tunable(Lit):
    def __init__(self):
        super().__init__()
        self.lr, self.batch_size = 1e-2, 2

    def train_dataloader(self):
        return DataLoader(samples(), batch_size=self.batch_size)

    def configure_optimizers(self):
        return adamw(self.net, lr=self.lr)
