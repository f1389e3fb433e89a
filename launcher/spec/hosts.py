"""Hosts files: one machine a line."""

import ipaddress
import re
from dataclasses import dataclass, replace
from pathlib import Path

from ..errors import UsageError
from . import units
from .limits import LONGEST_HOST_LINE, MOST_MACHINES, MOST_WORKERS
from .text import read_text

_HOST = re.compile(
    r"(?:(?P<user>\w[\w.@\\$-]*)@)?"
    r"(?:\[(?P<v6>[0-9A-Fa-f:.]+(?:%[\w.-]+)?)\]|(?P<host>\w[\w.+-]*))"
    r"(?::(?P<port>[0-9]+))?"
    r"(?::\[(?P<gpus>[^]]*)\])?",
    re.ASCII,
)
_FORM = "A line is [user@]host[:port], then any of slots=N, gpus=0,2 and address=IP."
# `host:8` is a worker count to Horovod and mpirun, and no sshd listens that low.
_LEAST_PORT = 17


@dataclass(frozen=True)
class Host:
    """One machine of a hosts file."""

    host: str
    user: str | None = None
    port: int | None = None
    slots: int | None = None
    gpus: tuple[int, ...] | None = None
    address: str | None = None  # The one that the other machines should use.

    def __str__(self) -> str:
        user = f"{self.user}@" if self.user else ""
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"{user}{host}:{self.port}" if self.port else f"{user}{host}"

    @property
    def line(self) -> str:
        """Text that `parse` reads back as this."""
        gpus = ",".join(map(str, self.gpus or ()))
        options = {"slots": self.slots, "gpus": gpus, "address": self.address}
        return " ".join([str(self), *(f"{key}={value}" for key, value in options.items() if value)])


def read(path: Path) -> list[Host]:
    hosts: list[Host] = []
    positions: dict[str, list[int]] = {}
    for number, line in enumerate(read_text(path).split("\n"), 1):
        if not (line := line.partition("#")[0].strip()):
            continue
        try:
            host = parse(line)
            _add(host, hosts, positions.setdefault(str(host).lower(), []))
        except ValueError as error:
            raise UsageError(f"{path}:{number}: {error}", f"> {line[:200]}", _FORM) from None
        if len(hosts) > MOST_MACHINES:
            raise UsageError(f"{path}:{number}: a job can have at most {MOST_MACHINES:,} machines")
    if not hosts:
        raise UsageError(f"{path} names no hosts", _FORM)
    return hosts


def _add(host: Host, hosts: list[Host], earlier: list[int]) -> None:
    """Add a line's host. `earlier` has the positions in `hosts` of those with the same name."""
    if earlier and not host.gpus and not hosts[earlier[0]].gpus:
        # As in an MPI hostfile, naming a host again adds to its slots.
        first = hosts[earlier[0]]
        if host.address and first.address not in (None, host.address):
            raise ValueError(f"{host} is named twice with different addresses")
        slots = _slots(str((first.slots or 1) + (host.slots or 1)))
        hosts[earlier[0]] = replace(first, slots=slots, address=first.address or host.address)
        return
    for other in (hosts[at] for at in earlier):
        if not (host.gpus and other.gpus) or set(host.gpus) & set(other.gpus):
            raise ValueError(f"{host} is named twice with the same GPUs")
    earlier.append(len(hosts))
    hosts.append(host)


def parse(line: str) -> Host:
    """Parse one line of a hosts file. Raises ValueError."""
    if len(line) > LONGEST_HOST_LINE:
        raise ValueError(f"the line is longer than {LONGEST_HOST_LINE:,} characters")
    line = re.sub(r"\[[\d\s,]*\]", lambda found: "".join(found[0].split()), line)
    first, *options = re.sub(r"\s*([=,])\s*", r"\1", line).split()
    found = _HOST.fullmatch(f"[{first}]" if _is_ipv6(first) else first)
    if not found or (found["v6"] and not _is_ipv6(found["v6"])):
        raise ValueError(f"{first!r} is not a host")
    if re.fullmatch(r"[0-9]+(\.[0-9]+)+", found["host"] or ""):
        # The resolver would take 010.0.0.1 for 8.0.0.1, and 10.0.1 for 10.0.0.1.
        _ipv4(found["host"])
    port = int(found["port"]) if found["port"] else None
    if port is not None and not _LEAST_PORT <= port <= 65535:
        hint = f"; for {port} workers write slots={port}" if 0 < port < _LEAST_PORT else ""
        raise ValueError(f"{port} is not an SSH port{hint}")
    values = {} if found["gpus"] is None else {"gpus": found["gpus"]}
    for option in options:
        written, equals, value = option.partition("=")
        key = written.lower().replace("-", "_")
        if not equals or key not in ("slots", "max_slots", "gpus", "address"):
            raise ValueError(f"{option!r} is not an option")
        if key in values:
            raise ValueError(f"{key} is given twice")
        values[key] = re.sub(r"""^(["'])(.*)\1$""", r"\2", value)
    slots = [_slots(values[key]) for key in ("slots", "max_slots") if key in values]
    if slots != sorted(slots):
        raise ValueError("slots is above max_slots")
    return Host(
        host=found["v6"] or found["host"],
        user=found["user"],
        port=port,
        slots=slots[0] if slots else None,
        gpus=_gpus(values["gpus"]) if "gpus" in values else None,
        address=_ipv4(values["address"]) if "address" in values else None,
    )


def _slots(text: str) -> int:
    try:
        return units.whole(text, most=MOST_WORKERS)
    except ValueError as error:
        raise ValueError(f"slots: {error}, not {text!r}") from None


def _gpus(text: str) -> tuple[int, ...]:
    names = text.removeprefix("[").removesuffix("]").split(",")
    gpus = tuple(int(name) for name in names if re.fullmatch("[0-9]{1,3}", name))
    if len(set(gpus)) != len(names):
        raise ValueError(f"expected different GPU numbers, such as 0,2, not {text!r}")
    return gpus


def _ipv4(text: str) -> str:
    try:
        return str(ipaddress.IPv4Address(text))
    except ValueError as error:
        raise ValueError(f"not an IPv4 address: {error}") from None


def _is_ipv6(text: str) -> bool:
    try:
        return bool(ipaddress.IPv6Address(text))
    except ValueError:
        return False
