"""Test hosts with real sshd, on a network that has no route out. It needs Linux and root."""

from .bed import Bed, Host, why_not

__all__ = ["Bed", "Host", "why_not"]
