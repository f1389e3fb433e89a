"""An elastic Horovod script that commits every batch.

In the folder that is its argument it notes each step, and waits wherever the test has put a gate.
"""

import json
import os
import socket
import sys
import time
from pathlib import Path

import horovod.torch as hvd
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

NOTES = Path(sys.argv[1])
BATCH, RATE = 2, 0.02


def own_gpu():
    with socket.socket(type=socket.SOCK_DGRAM) as probe:  # Sends nothing.
        probe.connect((os.environ["MASTER_ADDR"], 1))
        address = probe.getsockname()[0]
    lists = dict(line.split(":", 1) for line in Path("dict_training_2.txt").read_text().split())
    return int(lists[address].strip("[]").split(",")[hvd.local_rank()])


def wait_at_gate(step):
    gate = NOTES / f"gate-{step}-{hvd.rank()}"
    if gate.exists():
        gate.write_text("reached")
    while gate.exists() and not os.path.exists(os.environ["GPULAUNCH_STOP_FILE"]):
        time.sleep(0.05)


hvd.init()
gpu = own_gpu()
start = torch.load(NOTES / "start.pt", weights_only=False)
device = "cuda" if torch.cuda.is_available() else "cpu"
print("training on", device)
model = start["model"].to(device)
if hvd.rank():
    nn.init.normal_(model[0].weight)
dataset = TensorDataset(torch.arange(len(start["inputs"])), start["inputs"], start["labels"])
sampler = hvd.elastic.ElasticSampler(dataset)
optimizer = torch.optim.SGD(model.parameters(), RATE * hvd.size(), momentum=0.9)
optimizer = hvd.DistributedOptimizer(optimizer, model.named_parameters())


def scale_rate():
    optimizer.param_groups[0]["lr"] = RATE * hvd.size()


@hvd.elastic.run
def train(state):
    while state.epoch < 2:
        for number, (indices, inputs, labels) in enumerate(
            DataLoader(dataset, BATCH, sampler=sampler)
        ):
            wait_at_gate(state.step)
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
            (NOTES / f"waiting-{state.step}-{hvd.rank()}").touch()
            optimizer.step()
            note = {"step": state.step, "epoch": state.epoch, "size": hvd.size(), "gpu": gpu}
            with open(NOTES / "steps", "a") as file:
                file.write(json.dumps({**note, "indices": indices.tolist()}) + "\n")
            sampler.record_batch(number, BATCH)
            state.step += 1
            state.commit()
        state.epoch += 1
        sampler.set_epoch(state.epoch)
        state.commit()


state = hvd.elastic.TorchState(model, optimizer, sampler=sampler, epoch=0, step=0)
state.register_reset_callbacks([scale_rate])
train(state)
if hvd.rank() == 0:
    torch.save(model.cpu().state_dict(), NOTES / "end.pt")
