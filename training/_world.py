"""Joining the other workers, and the few exchanges that they need besides gradients."""

from __future__ import annotations

import os
import pickle
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from ._errors import InputError, TrainingError
from ._placement import Placement, find_placement

T = TypeVar("T")

_PIECE_BYTES = 64 << 20  # Of a long message, this much is on the device at a time.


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

    def wait_for_all(self) -> None:
        self.gather(0)

    def collect(self, value: T) -> list[T]:
        """Every worker's value, in rank order."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def leader_does(self, action: Callable[[], T]) -> T:
        """Run `action` on the leader alone. All workers get its result, or its TrainingError."""
        outcome: Any = None
        if self.is_leader:
            try:
                outcome = action()
            except TrainingError as error:
                outcome = error
        message = self.bytes_from_leader(pickle.dumps(outcome))
        result: T = outcome if self.is_leader else pickle.loads(message)
        if isinstance(result, TrainingError):
            raise result
        return result

    def copy_from_leader(self, tensor: torch.Tensor) -> None:
        if self.backend:
            dist.broadcast(tensor, src=0)

    def bytes_from_leader(self, content: bytes) -> bytes:
        length = self.gather(len(content))[0]
        if self.size == 1 or length == 0:
            return content[:length]
        buffer = bytearray(content if self.is_leader else length)
        for piece in torch.split(torch.frombuffer(buffer, dtype=torch.uint8), _PIECE_BYTES):
            on_device = piece.to(self.device)
            self.copy_from_leader(on_device)
            piece.copy_(on_device)
        return bytes(buffer)


def current_world() -> World:
    """The workers of torch's default process group, whoever made it."""
    if not dist.is_initialized():
        if find_placement(os.environ).size > 1:
            raise InputError("there is no process group: call gpulaunch_training.init() first")
        return World(torch.device("cpu"))
    backend = dist.get_backend_config()  # Such as "cpu:gloo,cuda:nccl".
    device = torch.device("cpu")
    if "cpu:" not in backend:
        device = torch.device("cuda", torch.cuda.current_device())
    return World(device, dist.get_rank(), dist.get_world_size(), backend)


@contextmanager
def join(placement: Placement, backend: str | None = None, url: str = "env://") -> Iterator[World]:
    """Choose this worker's device and, if a launcher started it, join the process group."""
    backend = backend or default_backend()
    device = claim_device(placement, backend)
    if not placement.launched:
        yield World(device)
        return
    open_group(placement, backend, url)
    world = World(device, placement.rank, placement.size, backend)
    # No `finally`: after a failure, closing the group could wait for ever on the other workers.
    yield world
    world.wait_for_all()  # The leader hosts the store, so it must not leave first.
    dist.destroy_process_group()


def default_backend() -> str:
    return "nccl" if torch.cuda.is_available() else "gloo"


def open_group(
    placement: Placement, backend: str, url: str = "env://", timeout: timedelta | None = None
) -> None:
    if not placement.launched:
        store = dist.HashStore()  # type: ignore[attr-defined]
        dist.init_process_group(backend, store=store, rank=0, world_size=1)
        return
    if url == "env://":
        _complete_rendezvous_variables(placement)
    dist.init_process_group(backend, url, timeout, rank=placement.rank, world_size=placement.size)


def refuse_cpu_fallback() -> None:
    """Raise if the launcher rented this machine for its GPUs, and torch cannot use them."""
    if os.environ.get("GPULAUNCH_GPUS") and not torch.cuda.is_available():
        raise TrainingError(
            f"this machine is rented with GPUs, and torch sees none (torch {torch.__version__})\n"
            "  To train on the CPU all the same, launch with --allow-missing-gpus."
        )


def claim_device(placement: Placement, backend: str) -> torch.device:
    refuse_cpu_fallback()
    if not torch.cuda.is_available():
        if backend == "nccl":
            raise InputError("the nccl backend needs a GPU, and torch sees none")
        return torch.device("cpu")
    gpus = torch.cuda.device_count()
    if backend == "nccl" and placement.local_rank >= gpus:
        raise InputError(
            f"local rank {placement.local_rank} has no GPU of its own: this machine shows {gpus}\n"
            "  Start one worker a GPU, or share GPUs with the gloo backend (--dist-backend gloo)."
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
