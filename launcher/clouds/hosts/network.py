"""Choosing the address at which each machine is reached by the others."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from ipaddress import IPv4Interface

from ...errors import UsageError

_VIRTUAL = re.compile(r"docker|br-|veth|virbr|cni|flannel|cali|lxcbr|lxdbr|podman|kube")


@dataclass(frozen=True)
class Seen:
    """What a host says of itself."""

    label: str
    interfaces: Sequence[tuple[str, IPv4Interface]]
    ssh_address: str  # Its own end of the SSH connection.
    wanted: str | None = None


def choose(hosts: Sequence[Seen], subnet: str | None = None) -> list[tuple[str, IPv4Interface]]:
    """Choose each host's interface: on the subnet that most share, private, and else SSH's.

    Names are never resolved, so a host name that leads to loopback does no harm. Hosts that join
    others are given those others' `subnet`.
    """
    computers = {frozenset(interface for _, interface in host.interfaces) for host in hosts}
    holders = Counter(interface.ip for computer in computers for interface in computer)
    sharers = Counter(net for computer in computers for net in {i.network for i in computer})

    def best(host: Seen) -> tuple[str, IPv4Interface]:
        if host.wanted:
            candidates = [pair for pair in host.interfaces if str(pair[1].ip) == host.wanted]
            problem = f"no interface of {host.label} has the address {host.wanted}"
        else:
            # An address that several hosts have, as with docker0, leads each to itself.
            candidates = [pair for pair in host.interfaces if holders[pair[1].ip] == 1]
            problem = f"{host.label} has no IPv4 address at which the others could reach it"
        if not candidates:
            raise UsageError(problem, "Give the right one as address=IP in the hosts file.")
        return max(
            candidates,
            key=lambda pair: (
                not pair[1].is_loopback and not pair[1].is_link_local,
                not _VIRTUAL.match(pair[0]) or str(pair[1].ip) == host.ssh_address,
                str(pair[1].network) == subnet,
                sharers[pair[1].network],
                not pair[1].is_global,
                str(pair[1].ip) == host.ssh_address,
            ),
        )

    return [best(host) for host in hosts]
