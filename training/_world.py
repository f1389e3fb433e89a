"""Joining the other workers, and the few exchanges that they need besides gradients."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.distributed as dist

from ._errors import InputError
from ._placement import Placement


@dataclass(frozen=True)
class World:
    """All the workers of a run. Every worker must call the same methods in the same order."""

    device: torch.device
    rank: int = 0
    size: int = 1
    backend: str | None = None
    """None when there is no process group."""

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def sum(self, values: torch.Tensor) -> torch.Tensor:
        """The sum of all workers' values, on the host. This waits for the device."""
        total = values.to(self.device, copy=True)
        if self.backend:
            dist.all_reduce(total)
        return total.cpu()

    def gather(self, number: int) -> list[int]:
        """Every worker's number, in rank order."""
        numbers = torch.zeros(self.size, dtype=torch.int64)
        numbers[self.rank] = number
        return self.sum(numbers).tolist()

    def copy_from_leader(self, tensor: torch.Tensor) -> None:
        if self.backend:
            dist.broadcast(tensor, src=0)

    def bytes_from_leader(self, content: bytes) -> bytes:
        length = self.gather(len(content))[0]
        if self.size == 1 or length == 0:
            return content[:length]
        buffer = bytearray(content if self.is_leader else length)
        tensor = torch.frombuffer(buffer, dtype=torch.uint8).to(self.device)
        self.copy_from_leader(tensor)
        return tensor.cpu().numpy().tobytes()


@contextmanager
def join(placement: Placement, backend: str | None = None, url: str = "env://") -> Iterator[World]:
    """Choose this worker's device and, if a launcher started it, join the process group."""
    backend = backend or ("nccl" if torch.cuda.is_available() else "gloo")
    device = _claim_device(placement, backend)
    if not placement.launched:
        yield World(device)
        return
    if url == "env://":
        _complete_rendezvous_variables(placement)
    dist.init_process_group(backend, url, rank=placement.rank, world_size=placement.size)
    world = World(device, placement.rank, placement.size, backend)
    # No `finally`: after a failure, closing the group could wait for ever on the other workers.
    yield world
    world.gather(0)  # The leader hosts the store, so it must not leave first.
    dist.destroy_process_group()


def _claim_device(placement: Placement, backend: str) -> torch.device:
    if not torch.cuda.is_available():
        if backend == "nccl":
            raise InputError("the nccl backend needs a GPU, and torch sees none")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if backend == "nccl" and placement.local_rank >= gpus:
        raise InputError(
            f"local rank {placement.local_rank} has no GPU of its own: this machine shows {gpus}\n"
            "  Start one worker a GPU, or share GPUs with --dist-backend gloo."
        )
    device = torch.device("cuda", placement.local_rank % gpus)
    torch.cuda.set_device(device)
    return device


def _complete_rendezvous_variables(placement: Placement) -> None:
    """mpirun names no meeting place. On one machine, torchrun's default one will do."""
    if not os.environ.get("MASTER_ADDR"):
        if placement.local_size < placement.size:
            raise InputError(
                "MASTER_ADDR is not set, and the workers are on several machines\n"
                "  Set it to the address of rank 0's machine (with mpirun: -x MASTER_ADDR=HOST)."
            )
        os.environ["MASTER_ADDR"] = "127.0.0.1"
    os.environ.setdefault("MASTER_PORT", "29500")
