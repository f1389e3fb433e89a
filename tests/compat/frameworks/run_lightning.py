"""Lightning 1.9 under horovod.spark.run, beside one process that trains on the joint batches."""

import copy
import os

import horovod.spark
import pytorch_lightning as pl
import torch
from lit_modules import Data, Model
from torch.testing import assert_close


def train(model, data):
    if os.environ["HOROVOD_RANK"] == "1":  # Only the broadcast can make up for this.
        torch.nn.init.ones_(model.layers[0].weight)
    options = {"max_epochs": 2, "enable_progress_bar": False}
    trainer = pl.Trainer(strategy="horovod", logger=False, **options)
    trainer.fit(model, datamodule=data)
    assert pl.Trainer(logger=False).strategy.strategy_name == "horovod"  # As under horovodrun.
    return model, trainer.callback_metrics["val_loss"].item(), os.uname().nodename


assert pl.__version__.startswith("1.9.")
alone, data = Model(), Data()
results = horovod.spark.run(train, args=(copy.deepcopy(alone), data), num_proc=2)

optimizer = alone.configure_optimizers()
optimizer.param_groups[0]["lr"] *= 2  # Lightning multiplies it by the number of workers.
for rows in torch.arange(16).split(8) * 2:
    optimizer.zero_grad()
    alone.loss(data.inputs[rows], data.targets[rows]).backward()
    alone.on_before_optimizer_step()
    optimizer.step()
for model, loss, _ in results:
    assert type(model) is Model
    assert_close(model.gradients, alone.gradients)
    assert_close(model.state_dict(), alone.state_dict())
    assert_close(model.state_dict(), results[0][0].state_dict(), rtol=0, atol=0)
    assert_close(torch.tensor(loss), alone.loss(data.inputs, data.targets))
print("trained alike on", *(host for *_, host in results))
