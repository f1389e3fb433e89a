"""A plain DistributedDataParallel script, which gpulaunch runs as it is.

gpulaunch run --machines 2 -- ddp.py

If it loses a machine it starts over. resumable.py is the same script, made to go on.
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 5
RATE_PER_WORKER = 0.05

device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()

torch.manual_seed(0)
points = torch.randn(2000, 16)
dataset = TensorDataset(points, (points[:, 0] * points[:, 1] > 0).long())
net = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 2))
torch.manual_seed(1 + rank)  # Each worker drops out other units.

model = DistributedDataParallel(net.to(device))
optimizer = torch.optim.SGD(model.parameters(), RATE_PER_WORKER * size, momentum=0.9)
sampler = DistributedSampler(dataset)
loader = DataLoader(dataset, batch_size=32, sampler=sampler)

for epoch in range(EPOCHS):
    sampler.set_epoch(epoch)
    for inputs, labels in loader:
        loss = nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    if rank == 0:
        print(f"epoch {epoch + 1} loss={loss.item():.3f}")

if rank == 0:
    torch.save(net.state_dict(), "model.pt")  # What it writes here is downloaded to outputs/.
dist.destroy_process_group()
