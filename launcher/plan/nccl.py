"""The NCCL, Gloo and EFA environment: today's by default, imagenet18's on request."""

import math
from collections.abc import Sequence
from itertools import accumulate, count

from .facts import Facts
from .shell import variable

_OLD = variable("LD_LIBRARY_PATH")
_EFA_LIBRARIES = (
    "/opt/amazon/efa/lib",
    "/opt/amazon/ofi-nccl/lib",
    "/opt/amazon/ofi-nccl/lib/x86_64-linux-gnu",
)
_EFA_2019 = {
    "FI_PROVIDER": "efa",
    "FI_OFI_RXR_RX_COPY_UNEXP": "1",
    "FI_OFI_RXR_RX_COPY_OOO": "1",
    "FI_EFA_MR_CACHE_ENABLE": "1",
    "FI_OFI_RXR_INLINE_MR_ENABLE": "1",
    "NCCL_TREE_THRESHOLD": "42949672960",
    "LD_LIBRARY_PATH": f"/usr/local/cuda/lib:/usr/local/cuda/lib64:/opt/amazon/efa/lib64:{_OLD}",
    "NCCL_DEBUG": "INFO",
}

PRESET_NOTES = {
    "rings": "NCCL ignores NCCL_RINGS from version 2.5 on; the preset is for old images.",
    "simple-rings": "Today's NCCL still obeys the 16 rings, and they can slow EFA down.",
    "efa-2019": "The preset is for 2019 images; today's NCCL and libfabric ignore most of it.",
}


def environment(machine: Facts, workers: Sequence[int], preset: str) -> dict[str, str]:
    """Return the variables for one machine, given the number of workers on each."""
    # Left alone, Gloo follows the host name to loopback, and NCCL may pick a container's bridge.
    env = {
        "GLOO_SOCKET_IFNAME": machine.interface,
        "NCCL_SOCKET_IFNAME": f"={machine.interface}",
        "NCCL_DEBUG": "WARN",
    }
    several = len(workers) > 1
    if preset == "efa-2019":
        return env | _EFA_2019
    if machine.efa and several:
        # The plug-in tunes itself. The log is the only place that shows a fall-back to TCP.
        env["LD_LIBRARY_PATH"] = ":".join([*_EFA_LIBRARIES, _OLD])
        env |= {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_SUBSYS": "INIT,NET"}
    if preset == "default":
        return env
    if not several:
        return env | {"NCCL_DEBUG": "VERSION"}
    if preset == "rings":
        env |= {"NCCL_RINGS": rings(workers), "NCCL_SINGLE_RING_THRESHOLD": "10"}
    else:
        env |= {"NCCL_MIN_NRINGS": "16", "NCCL_MAX_NRINGS": "16"}
    return env | {"NCCL_DEBUG": "INFO"}


def rings(workers: Sequence[int]) -> str:
    """Return imagenet18's ring orders. Each ring visits every rank once, whatever the size."""
    first_ranks = [0, *accumulate(workers)]
    ranks = list(range(first_ranks[-1]))
    found = [ranks, ranks[::-1]]
    if len(workers) % 4 == 0 and set(workers) == {8}:
        order = _skip_order(len(workers))
        found.append([first_ranks[m] + gpu for m in order for gpu in (3, 2, 1, 0, 7, 6, 5, 4)])
        found.append(
            [first_ranks[m] + gpu for m in order[::-1] for gpu in (0, 3, 6, 1, 4, 7, 2, 5)]
        )
    return " | ".join(" ".join(map(str, ring)) for ring in found)


def _skip_order(machines: int) -> list[int]:
    if machines == 4:
        return [0, 2, 1, 3]
    # A step that shares a factor with the count would come back before it had seen every machine.
    step = next(s for s in count(5 if machines == 16 else 3) if math.gcd(s, machines) == 1)
    return [position * step % machines for position in range(machines)]
