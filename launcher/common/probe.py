"""What a computer has: GPUs, cores, addresses.

This file is also sent by itself to a host on which nothing may be stored yet, so it imports nothing
of ours when it runs.
"""

from __future__ import annotations

import fcntl
import glob
import os
import pwd
import shutil
import struct
import subprocess
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .protocol.host import ProbeReport

NVIDIA_SMI_SECONDS = 20

_SIOCGIFFLAGS, _SIOCGIFADDR, _SIOCGIFNETMASK = 0x8913, 0x8915, 0x891B
_IFF_UP = 1
_RDMA_DRIVERS = "/sys/class/infiniband/*/device/driver"


def host(nvidia_smi_seconds: float) -> ProbeReport:
    """Describe this Linux host, as seen from an SSH login."""
    reached_at = [*os.environ.get("SSH_CONNECTION", "").split()[2:], "", "22"]
    return {
        "home": os.path.expanduser("~"),
        "user": user(),
        "python": sys.executable,
        "has_bash": bool(shutil.which("bash")),
        "gpus": gpu_count(nvidia_smi_seconds),
        "cpus": cpus(),
        "efa": any(os.path.realpath(path).endswith("/efa") for path in glob.glob(_RDMA_DRIVERS)),
        "interfaces": _interfaces(),
        "ssh_address": reached_at[0],
        "ssh_port": int(reached_at[1] if reached_at[0] else 22),
    }


def user() -> str:
    with suppress(KeyError):
        return pwd.getpwuid(os.getuid()).pw_name
    return str(os.getuid())


def gpu_count(seconds: float = NVIDIA_SMI_SECONDS) -> int | None:
    """Return how many GPUs there are, or None if nvidia-smi does not answer."""
    try:
        smi = subprocess.Popen(
            ["nvidia-smi", "--list-gpus"],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
        )
    except OSError:
        return 0
    try:
        listing = smi.communicate(timeout=seconds)[0]
    except subprocess.TimeoutExpired:
        smi.kill()  # Not waited for: stuck in the driver, it may never end.
        return None
    return sum(line.startswith(b"GPU ") for line in listing.splitlines())


def cpus() -> int:
    """Return how many cores this process may use."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with suppress(OSError, ValueError), open("/sys/fs/cgroup/cpu.max") as file:
        quota, period = map(int, file.read().split())  # "max" stands for no limit.
        return max(1, min(count or 1, quota // period))
    return count or 1


def _interfaces() -> list[list[str]]:
    """The name and "address/netmask" of each interface that is up and has an IPv4 address."""
    import socket  # Slow to import, and a dry run does not need it.

    found = []
    with socket.socket() as handle:
        for _, name in socket.if_nameindex():
            with suppress(OSError):
                flags, address, mask = (
                    fcntl.ioctl(handle, request, struct.pack("256s", name.encode()))
                    for request in (_SIOCGIFFLAGS, _SIOCGIFADDR, _SIOCGIFNETMASK)
                )
                if struct.unpack_from("H", flags, 16)[0] & _IFF_UP:
                    dotted = (socket.inet_ntoa(reply[20:24]) for reply in (address, mask))
                    found.append([name, "/".join(dotted)])
    return found
