"""A LightningModule and a DataModule, in a module of the user's own."""

import numpy
import pytorch_lightning as pl
import torch

numpy.Inf = numpy.inf  # Lightning 1.9 is older than NumPy 2.


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layers = torch.nn.Sequential(
            torch.nn.Linear(3, 4), torch.nn.Tanh(), torch.nn.Linear(4, 1)
        )
        self.gradients = []

    def loss(self, inputs, targets):
        return torch.nn.functional.mse_loss(self.layers(inputs), targets)

    def training_step(self, batch, _):
        return self.loss(*batch)

    def validation_step(self, batch, _):
        self.log("val_loss", self.loss(*batch), sync_dist=True)

    def on_before_optimizer_step(self, *_):
        self.gradients.append([weight.grad.clone() for weight in self.parameters()])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.05, momentum=0.9)


class Data(pl.LightningDataModule):
    def __init__(self):
        super().__init__()
        self.inputs, self.targets = torch.randn(16, 3), torch.randn(16, 1)

    def train_dataloader(self):
        import horovod.torch as hvd

        rows = torch.utils.data.TensorDataset(self.inputs, self.targets)
        sampler = torch.utils.data.DistributedSampler(rows, hvd.size(), hvd.rank(), shuffle=False)
        return torch.utils.data.DataLoader(rows, batch_size=4, sampler=sampler)

    val_dataloader = train_dataloader
