"""What a machine reports about itself: its hardware, its health and its ranks' stacks."""

from __future__ import annotations

from typing import Tuple, TypedDict

Address = Tuple[str, int]  # A host and a TCP port.
StackFrame = Tuple[str, int, str, str]  # The file, line, function and source text.


class ProbeReport(TypedDict):
    """A Linux host, as `probe.host` sees it from an SSH login."""

    home: str
    user: str
    python: str
    has_bash: bool
    gpus: int | None  # None if nvidia-smi does not answer.
    cpus: int
    efa: bool
    interfaces: list[list[str]]  # The name and "address/netmask" of each.
    ssh_address: str  # Where the login arrived.
    ssh_port: int


class SmiOutput(TypedDict):
    """How nvidia-smi ended, and the comma-separated rows or the error that it printed."""

    code: int | None  # None if it did not end in time.
    text: str


class _GpuHealth(TypedDict, total=False):
    gpus: SmiOutput  # Index, UUID, name, driver and uncorrected errors.
    users: SmiOutput  # The GPU's UUID, process id, MiB and name of each process.
    kernel: list[str]  # The kernel's lines on GPU faults and on kills for lack of memory.
    buses: str  # Rows of index, UUID and bus address, if one of those lines is an Xid.


class Health(_GpuHealth):
    """What a health check finds. The keys about GPUs are absent on a machine with none."""

    disk: list[int]  # The free and the total bytes; empty if there is no such folder.
    shm: list[int]
    rdma: int  # How many devices there are.
    efa: int
    efa_down: list[str]


class RankStack(TypedDict, total=False):
    """Where one rank's Python is. It has a `rank`, and either `frames` or a `state`."""

    rank: int
    frames: list[StackFrame]  # The outermost first.
    collectives: int | None  # How many it has begun.
    state: str  # Why there are no frames.


class Postmortem(TypedDict):
    """What a machine shows after a failed attempt. `kernel` and `buses` are as in `Health`."""

    free: int  # Bytes of disk.
    kernel: list[str]
    buses: str
    stacks: list[RankStack]


class CudaStatus(TypedDict):
    """What NVIDIA's driver says when CUDA is started."""

    code: int | None  # CUDA's error number, or 0. None if the driver did not answer.
    error: str  # Empty if CUDA starts.
    devices: int
    version: int  # The newest CUDA that the driver serves, as in 12080 for 12.8.
    has_mig: bool  # GPUs are split into slices, so `devices` does not count them.
