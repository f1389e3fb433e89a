"""Keys with which machines log in to each other. What one machine says goes in another's files."""

import re

from ..errors import MachineError
from .connection import Connection

_KEY = re.compile(r"[a-z][\w@.-]* [A-Za-z0-9+/]+=*", re.ASCII)


def new_key(conn: Connection, path: str) -> str:
    """Return the public half of the key at `path`, which is made if need be."""
    return _checked(conn, conn.agent.make_key(path))


def known_host(conn: Connection) -> str:
    """Return the lines of a known_hosts file in which the machine is called machine-INDEX."""
    return "".join(f"machine-{conn.index} {key}\n" for key in host_keys(conn))


def host_keys(conn: Connection) -> list[str]:
    keys = conn.agent.host_keys(conn.facts.address, conn.machine.ssh_port)
    if not keys:
        raise MachineError(f"cannot read the host key of {conn.machine.label}")
    return [_checked(conn, key) for key in keys]


def _checked(conn: Connection, key: str) -> str:
    if not _KEY.fullmatch(key):
        raise MachineError(f"{conn.machine.label} gave {key[:200]!r} for an SSH key")
    return key
