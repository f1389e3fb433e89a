"""Measure a step with Horovod's DistributedOptimizer beside the same step with DDP.

Two workers train copies of each model on a fixed batch. The loops take turns, and each reports
its median step. The workers use GPUs if there are any, and may share one.
"""

import copy
import os
import subprocess
import sys
from collections.abc import Callable
from functools import partial

import measuring
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gpulaunch_training.horovod as hvd
from gpulaunch_training.imagenet.resnet import ResNet

TARGET = 1.1
WORKERS = 2


def main() -> int:
    if "RANK" not in os.environ:
        return start_workers()
    on_gpu = torch.cuda.is_available()
    if on_gpu and torch.cuda.device_count() < WORKERS:
        os.environ["NCCL_HOSTID"] = os.environ["RANK"]  # Or NCCL refuses two ranks on one GPU.
    hvd.init()
    device = torch.device("cpu")
    if on_gpu:
        device = torch.device("cuda", hvd.local_rank() % torch.cuda.device_count())
    if hvd.rank() == 0:
        hardware = torch.cuda.get_device_name() if on_gpu else "one CPU thread each"
        print(f"{WORKERS} workers, {hardware}, torch {torch.__version__}")
    pictures = torch.randn((64, 3, 224, 224) if on_gpu else (8, 3, 64, 64), device=device)
    compare("ResNet-50", ResNet("resnet50", 10).to(device), pictures, rounds=20)
    # Little arithmetic and many gradients, so that the cost of each one shows.
    layers = [layer for _ in range(50) for layer in (nn.Linear(128, 128), nn.LayerNorm(128))]
    compare(
        "100 small layers",
        nn.Sequential(*layers).to(device),
        torch.randn(32, 128).to(device),
        rounds=200,
    )
    return 0


def start_workers() -> int:
    """A miss is read from their report, since torchrun takes a failing worker for a crash."""
    torchrun = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={WORKERS}"]
    place = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    env = os.environ | {"OMP_NUM_THREADS": "1"}
    done = subprocess.run([*torchrun, *place, __file__], env=env, stdout=subprocess.PIPE, text=True)
    print(done.stdout, end="")
    return int(done.returncode != 0 or "MISSED" in done.stdout)


def compare(name: str, model: nn.Module, inputs: torch.Tensor, rounds: int) -> None:
    peer = DistributedDataParallel(copy.deepcopy(model))
    optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters())
    state = hvd.elastic.TorchState(model, optimizer)
    loops = (
        partial(train, peer, sgd(peer), inputs),
        partial(train, model, optimizer, inputs),
        partial(train, model, optimizer, inputs, state.commit),
    )
    ddp, ours, committing = measuring.medians(rounds, *loops)
    if hvd.rank() == 0:
        figures = f"{ours * 1e3:.1f} ms; DDP {ddp * 1e3:.1f} ms; {ours / ddp:.2f} x"
        measuring.report(f"{name}, a step", figures, f"at most {TARGET} x", ours / ddp <= TARGET)
        print(f"{'  with a commit':<34} {committing * 1e3:.1f} ms; {committing / ddp:.2f} x")


def sgd(model: nn.Module) -> torch.optim.SGD:
    return torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)


def train(
    model: nn.Module,
    optimizer: torch.optim.Optimizer,
    inputs: torch.Tensor,
    after_step: Callable[[], object] = lambda: None,
) -> None:
    labels = torch.arange(len(inputs), device=inputs.device) % 10
    optimizer.zero_grad()
    nn.functional.cross_entropy(model(inputs), labels).backward()
    optimizer.step()
    after_step()
    if inputs.is_cuda:
        torch.cuda.synchronize(inputs.device)


if __name__ == "__main__":
    sys.exit(main())
