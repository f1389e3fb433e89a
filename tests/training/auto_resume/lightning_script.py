"""A Lightning script that neither saves nor resumes. Its argument is a JSON object of options."""

import hashlib
import json
import os
import sys
import time
from importlib import import_module
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

options = json.loads(sys.argv[1])
pl = import_module(options.get("package", "lightning.pytorch"))
pl.seed_everything(0)


class Model(pl.LightningModule):
    def __init__(self, source=Path("data")):  # An object that torch.load refuses by default.
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.net = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.Linear(16, 1))

    def loss(self, batch):
        return nn.functional.mse_loss(self.net(batch[1]), batch[2])

    def on_train_epoch_start(self):
        self.losses = []

    def training_step(self, batch, index):
        print("batch", batch[0].tolist())
        self.losses.append(self.loss(batch))
        return self.losses[-1]

    def optimizer_step(self, *arguments, **keywords):
        super().optimizer_step(*arguments, **keywords)
        step = self.global_step + 1  # Lightning counts it later.
        print("step", step)
        print("on", self.device.type)
        if step == options.get("freeze_at"):
            self.net[0].requires_grad_(False)
        while step == options.get("pause") and not os.path.exists("go"):
            time.sleep(0.05)

    def validation_step(self, batch, index):
        if not self.trainer.sanity_checking:
            print("validation", self.global_step)
        # It is best at the second step, so that the best checkpoint is an early one.
        self.log("score", self.loss(batch) + 10 * abs(self.global_step - 2), sync_dist=True)

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.01)
        decay = torch.optim.lr_scheduler.ExponentialLR
        schedulers = [
            {"scheduler": decay(optimizer, 0.9), "interval": i} for i in ("step", "epoch")
        ]
        plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)
        return [optimizer], [*schedulers, {"scheduler": plateau, "monitor": "score"}]


class Stream(IterableDataset):
    def __iter__(self):
        return (data[index] for index in torch.randperm(len(data)))


class StatefulLoader:
    """Has no length, and knows its position."""

    position = 0

    def __iter__(self):
        while self.position < len(data):
            self.position += 2
            yield torch.utils.data.default_collate(data[self.position - 2 : self.position])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


data = [(index, torch.randn(4), torch.randn(1)) for index in range(44)]
loader = {
    "shuffled": lambda: DataLoader(data, 2, shuffle=True),
    "generator": lambda: DataLoader(data, 2, True, generator=torch.Generator().manual_seed(1)),
    "persistent": lambda: DataLoader(data, 2, True, num_workers=1, persistent_workers=True),
    "stream": lambda: DataLoader(Stream(), 2),
    "stateful": StatefulLoader,
}[options.get("loader", "shuffled")]()
arguments = {
    "max_epochs": 3,
    "accumulate_grad_batches": 2,
    "enable_checkpointing": False,
    "enable_progress_bar": False,
    "enable_model_summary": False,
    "logger": False,
}
if options.get("best"):
    best = pl.callbacks.ModelCheckpoint(monitor="score")
    arguments |= {"enable_checkpointing": True, "callbacks": [best]}
    arguments["logger"] = pl.loggers.CSVLogger("out")
if options.get("fine_tunes"):
    arguments["callbacks"] = [pl.callbacks.BackboneFinetuning()]
model = Model()
if options.get("fine_tunes"):
    model.backbone = nn.Linear(1, 1)
try:
    for _ in range(options.get("trainings", 1)):
        trainer = pl.Trainer(**arguments | options.get("arguments", {}))
        trainer.fit(model, loader, DataLoader(data[:4], 2))
    if options.get("best"):
        model.load_state_dict(torch.load(best.best_model_path, weights_only=False)["state_dict"])
finally:
    weights = b"".join(weight.detach().cpu().numpy().tobytes() for weight in model.parameters())
    print("weights", hashlib.sha256(weights).hexdigest())
