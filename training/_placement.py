"""Where this process stands among the workers, as told by whatever started it."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import dataclass

from ._errors import InputError


@dataclass(frozen=True)
class Placement:
    """This worker's rank among all workers, and among those of its machine."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launched: bool = False
    """Whether a launcher started the process, even as the only worker."""


def find_placement(environ: Mapping[str, str], local_rank: int | None = None) -> Placement:
    """Read torch's variables, or else Open MPI's. With neither, the process is alone."""
    rank = whole_number(environ, "RANK", "OMPI_COMM_WORLD_RANK")
    size = whole_number(environ, "WORLD_SIZE", "OMPI_COMM_WORLD_SIZE")
    if rank is None and size in (None, 1):
        return Placement(local_rank=local_rank or 0)
    if rank is None or size is None:
        raise InputError("RANK and WORLD_SIZE must be set together")
    if rank >= size:
        raise InputError(f"RANK is {rank}, but must be less than WORLD_SIZE, which is {size}")
    if local_rank is None:
        local_rank = whole_number(environ, "LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK") or 0
    local_size = whole_number(environ, "LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE")
    return Placement(rank, size, local_rank, local_size or local_rank + 1, launched=True)


def cores_per_worker(environ: Mapping[str, str], placement: Placement) -> int:
    """This worker's even share of the cores that its machine may use; at least one."""
    cores = whole_number(environ, "GPULAUNCH_CPUS") or usable_cores()
    return max(1, cores // placement.local_size)


def usable_cores() -> int:
    if hasattr(os, "sched_getaffinity"):
        return len(os.sched_getaffinity(0))
    return os.cpu_count() or 1


def whole_number(environ: Mapping[str, str], *names: str) -> int | None:
    """The value of the first of these variables that is set."""
    for name in names:
        text = environ.get(name, "").strip()
        if text.isdecimal():
            return int(text)
        if text:
            raise InputError(f"{name} must be a whole number, not {text!r}")
    return None
