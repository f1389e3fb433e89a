"""Fits a line. Each rank has one point, so only the two together can find it."""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist

if sys.argv[1] == "train":
    rank = int(os.environ["OMPI_COMM_WORLD_RANK"])
    dist.init_process_group("gloo", rank=rank, world_size=int(os.environ["OMPI_COMM_WORLD_SIZE"]))
    x, y = map(float, Path(f"data/point-{rank}").read_text().split())
    weights = torch.zeros(2, requires_grad=True)
    for _ in range(30):
        (gradient,) = torch.autograd.grad((weights[0] * x + weights[1] - y) ** 2, weights)
        dist.all_reduce(gradient)
        weights.data -= 0.1 * gradient
    torch.save(weights.data, "weights.pt")
    Path("trained").write_text(f"rank-{rank}\n")
    dist.destroy_process_group()
else:
    slope, intercept = torch.load("weights.pt").tolist()
    print(round(slope * float(sys.argv[2]) + intercept, 2))
