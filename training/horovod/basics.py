"""Joining the other workers, and where this one stands among them."""

from __future__ import annotations

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from .._lifecycle import leave_quietly
from .._placement import find_placement
from .._world import World, current_world, open_group, refuse_cpu_fallback
from .exceptions import unsupported

# Horovod waits for ever, and scripts rely on that while rank 0 evaluates or prepares data.
_PATIENCE = timedelta(days=1)


@dataclass
class Membership:
    """The workers that `init` has joined, and their places on their machines."""

    world: World
    local_ranks: list[int]
    local_sizes: list[int]
    gradient_group: Any
    """Apart from the script's own exchanges, which may fall between a worker's gradients."""
    is_open: bool = True


_membership: Membership | None = None


def init(comm: object = None, process_sets: object = None) -> None:
    """Join the workers. This chooses no GPU: each tensor is sent from the device that it is on."""
    global _membership
    if comm is not None or process_sets:
        raise unsupported("subsets of workers (comm and process_sets)")
    _membership = _membership or _join()
    _membership.is_open = True


def shutdown() -> None:
    """The groups last until the process ends, because torchrun's store cannot serve them twice."""
    if _membership:
        _membership.is_open = False


def is_initialized() -> bool:
    return _membership is not None and _membership.is_open


def membership() -> Membership:
    if _membership is None or not _membership.is_open:
        raise ValueError("Horovod has not been initialized; call hvd.init() first")
    return _membership


def rank() -> int:
    return membership().world.rank


def size() -> int:
    return membership().world.size


def local_rank() -> int:
    return membership().local_ranks[rank()]


def local_size() -> int:
    return membership().local_sizes[rank()]


def cross_rank() -> int:
    """This worker's place among those with its local rank."""
    return membership().local_ranks[: rank()].count(local_rank())


def cross_size() -> int:
    return membership().local_ranks.count(local_rank())


def is_homogeneous() -> bool:
    return len(set(membership().local_sizes)) == 1


def nccl_built() -> bool:
    return dist.is_nccl_available()


def gloo_built() -> bool:
    return dist.is_gloo_available()


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def _never_used() -> bool:
    return False


gloo_enabled = gloo_built
mpi_built = mpi_enabled = mpi_threads_supported = ccl_built = ddl_built = _never_used


def _join() -> Membership:
    refuse_cpu_fallback()
    placement = find_placement(os.environ)
    if not dist.is_initialized():
        with_gpus = torch.cuda.is_available() and nccl_built()
        open_group(placement, "cpu:gloo,cuda:nccl" if with_gpus else "gloo", timeout=_PATIENCE)
        leave_quietly(close_group=not with_gpus)
    world = current_world()
    if world.device.type != "cpu":
        raise ValueError(
            "the script's own process group cannot send tensors on the CPU\n"
            "  Leave it to hvd.init(), or give it the backend 'cpu:gloo,cuda:nccl'."
        )
    # Before the exchanges, so that no worker can exit while another is still connecting.
    group = dist.new_group(timeout=_PATIENCE) if world.size > 1 else None
    local_ranks = world.gather(placement.local_rank)
    return Membership(world, local_ranks, world.gather(placement.local_size), group)
