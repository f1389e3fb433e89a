"""Joining the other workers, and where this one stands among them."""

from __future__ import annotations

import os
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import torch.distributed as dist

from .._lifecycle import leave_quietly
from .._placement import find_placement
from .._world import World, current_world, open_group, refuse_cpu_fallback
from .exceptions import NotInitialized, unsupported
from .process_sets import (
    PATIENCE,
    ProcessSet,
    add_process_set,
    close_all,
    global_process_set,
    open_all,
)


@dataclass
class Membership:
    """The workers that `init` has joined, and their places on their machines."""

    world: World
    local_ranks: list[int]
    local_sizes: list[int]


_membership: Membership | None = None


def init(comm: object = None, process_sets: Iterable[ProcessSet] | str | None = None) -> None:
    """Join the workers. This chooses no GPU: each tensor is sent from the device that it is on."""
    global _membership
    if comm is not None:
        raise unsupported("comm; use process_sets")
    if isinstance(process_sets, str):
        if process_sets.lower() != "dynamic":
            raise ValueError(f"process_sets must be a list or 'dynamic', not {process_sets!r}")
        process_sets = None  # Sets can always be added.
    _membership = _membership or _join()
    open_all()
    for place in (rank, size, local_rank, local_size, cross_rank, cross_size):
        os.environ[f"HOROVOD_{place.__name__.upper()}"] = str(place())
    for process_set in process_sets or ():
        if process_set.process_set_id is None:
            add_process_set(process_set)


def shutdown() -> None:
    """The groups last until the process ends, because torchrun's store cannot serve them twice."""
    close_all()


def is_initialized() -> bool:
    return global_process_set.process_set_id is not None


def membership() -> Membership:
    if _membership is None or not is_initialized():
        raise NotInitialized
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
        open_group(placement, "cpu:gloo,cuda:nccl" if with_gpus else "gloo", timeout=PATIENCE)
        leave_quietly(close_group=not with_gpus)
    world = current_world()
    if world.device.type != "cpu":
        raise ValueError(
            "the script's own process group cannot send tensors on the CPU\n"
            "  Leave it to hvd.init(), or give it the backend 'cpu:gloo,cuda:nccl'."
        )
    return Membership(world, world.gather(placement.local_rank), world.gather(placement.local_size))
