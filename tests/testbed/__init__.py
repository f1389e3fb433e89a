"""Test hosts with real sshd, on a network that has no route out. It needs Linux and root.

A test host has its own network, mounts, processes and home. It can be killed, frozen and cut off.
Each has a name that leads to loopback, no DNS and a `docker0`. Some get a real Docker or Podman,
and one a registry (`containers.py`); those packages are unpacked, not installed.
"""

from .bed import Bed, Host, why_not

__all__ = ["Bed", "Host", "why_not"]
