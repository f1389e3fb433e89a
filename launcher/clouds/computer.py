"""What the client has to share out among local machines."""

import os
from contextlib import suppress
from pathlib import Path

from ..common import probe
from ..errors import GpulaunchError


def gpus() -> list[str]:
    """Return the GPUs that this process may use, as CUDA_VISIBLE_DEVICES would name them."""
    chosen = os.environ.get("CUDA_VISIBLE_DEVICES")
    if chosen in ("", "-1"):
        return []
    count = probe.gpu_count()
    if count is None:
        raise GpulaunchError(
            f"nvidia-smi did not answer within {probe.NVIDIA_SMI_SECONDS} s",
            "To run on the CPU, set CUDA_VISIBLE_DEVICES to empty text.",
        )
    if chosen is None or not count:
        return [str(index) for index in range(count)]
    names = []
    for name in map(str.strip, chosen.split(",")):
        # Like CUDA, stop at the first entry that names no GPU.
        if not (name.startswith(("GPU-", "MIG-")) or (name.isdigit() and int(name) < count)):
            break
        names.append(name)
    return names


def free_memory() -> int:
    """Return the bytes that new processes can have. Where that is unknown, all of the memory."""
    free = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with suppress(OSError, IndexError):
        free = int(Path("/proc/meminfo").read_text().split("MemAvailable:")[1].split()[0]) * 1024
    with suppress(OSError, ValueError):
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return free
