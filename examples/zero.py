"""DeepSpeed ZeRO with DeepSpeed's own checkpoints, and no line of gpulaunch's.

gpulaunch run --machines 2 --checkpoint-dir saves --resume-args=--resume -- zero.py

Each rank saves its own part of the optimizer, so the run must go on with as many workers.
"""

import argparse

import deepspeed
import torch
from torch import nn

STEPS, SAVE_EVERY = 60, 20
SAVES = "saves"

parser = argparse.ArgumentParser()
parser.add_argument("--resume", action="store_true")
parser.add_argument("--stage", type=int, default=2)
parser.add_argument("--local_rank", type=int)  # The deepspeed launcher passes it.
arguments = parser.parse_args()

# Without GPUs, DeepSpeed would first compile an extension that this small model does not need.
deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False
deepspeed.init_distributed("nccl" if torch.cuda.is_available() else "gloo")
torch.manual_seed(0)
model = nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 2))
config = {
    "train_micro_batch_size_per_gpu": 64,
    "zero_optimization": {"stage": arguments.stage, "reduce_bucket_size": 100_000},
}
optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

if arguments.resume:
    engine.load_checkpoint(SAVES)
print(f"starting after step {engine.global_steps}")

for step in range(engine.global_steps + 1, STEPS + 1):
    seed = step * engine.world_size + engine.global_rank
    points = torch.randn(64, 16, generator=torch.Generator().manual_seed(seed))
    labels = (points[:, 0] * points[:, 1] > 0).long()
    loss = nn.functional.cross_entropy(engine(points.to(engine.device)), labels.to(engine.device))
    engine.backward(loss)
    engine.step()
    if step % SAVE_EVERY == 0:
        engine.save_checkpoint(SAVES)
        if engine.global_rank == 0:
            print(f"step {step} loss={loss.item():.6f}")

torch.distributed.destroy_process_group()
