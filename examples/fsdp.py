"""FSDP2 with asynchronous sharded checkpoints, and no line of gpulaunch's.

gpulaunch run --machines 2 --checkpoint-dir saves -- fsdp.py

Each rank writes only its own shards. After a loss, every machine has the files that it reads.
"""

import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

STEPS, SAVE_EVERY = 60, 20
SAVES = Path("saves")

local_rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cpu")
if torch.cuda.is_available():
    device = torch.device("cuda", local_rank)
    torch.cuda.set_device(device)
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
rank, size = dist.get_rank(), dist.get_world_size()
saving_group = dist.new_group(backend="gloo")  # A save's collectives run beside the training's.

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
mesh = init_device_mesh(device.type, (size,))
for module in (model[0], model[2], model):
    fully_shard(module, mesh=mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)


def current_state():
    weights, moments = get_state_dict(model, optimizer)
    return {"model": weights, "optimizer": moments}


def finish_save(future, step):
    """Wait for a save, then delete the older ones on every machine."""
    future.result()
    if local_rank == 0:
        for folder in SAVES.iterdir():
            if int(folder.name) < step:
                shutil.rmtree(folder)


# A save is whole once it has its .metadata, which is written last.
done = max((int(path.parent.name) for path in SAVES.glob("*/.metadata")), default=0)
if done:
    state = current_state()
    dcp.load(state, checkpoint_id=SAVES / str(done))
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"]
    )
print(f"starting after step {done}")

pending = None
for step in range(done + 1, STEPS + 1):
    points = torch.randn(64, 16, generator=torch.Generator().manual_seed(step * size + rank))
    labels = (points[:, 0] * points[:, 1] > 0).long()
    loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % SAVE_EVERY == 0:
        if pending:
            finish_save(*pending)
        folder = SAVES / str(step)
        future = dcp.async_save(current_state(), checkpoint_id=folder, process_group=saving_group)
        pending = future, step
        if rank == 0:
            print(f"step {step} loss={loss.item():.6f}")

if pending:
    finish_save(*pending)
dist.destroy_process_group()
