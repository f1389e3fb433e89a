"""Who may log in to a job's machines. All of it is undone when the job is released."""

import os
from collections.abc import Sequence
from pathlib import Path

from ...cluster.connection import Connection
from ...cluster.keys import known_host, new_key
from ...parallel import on_all
from ...remote.openssh import config_path, config_word
from .._session import Refused

_AUTHORIZED_KEYS = ".ssh/authorized_keys"
_OWN_KEYS = ("id_ed25519.pub", "id_ecdsa.pub", "id_rsa.pub")


def install(conns: Sequence[Connection], from_task_0: bool) -> None:
    """Let the user's keys log in. With `from_task_0`, machine 0 can log in to all the others."""
    keys = _peoples_keys(conns[0].cloud.capabilities.provisions)
    if from_task_0:
        keys.append(_give_key(conns[0], conns))
    on_all(conns, lambda conn: conn.agent.add_managed_lines(conn.path(_AUTHORIZED_KEYS), keys))


def _peoples_keys(with_own: bool) -> list[str]:
    keys = os.environ.get("NCLUSTER_AUTHORIZED_KEYS", "").split(";")
    own = [Path.home() / ".ssh" / name for name in _OWN_KEYS if with_own]
    keys += [path.read_text(errors="replace") for path in own if path.is_file()]
    lines = [line.strip() for key in keys for line in key.splitlines() if line.strip()]
    if any("PRIVATE KEY" in line for line in lines):
        raise Refused("NCLUSTER_AUTHORIZED_KEYS holds a private key; it takes public ones")
    return lines


def _give_key(head: Connection, conns: Sequence[Connection]) -> str:
    """Give `head` a key that never leaves it. Returns the line that admits it, from there alone."""
    folder = f"{head.facts.state}/ssh"
    head.agent.make_folders([folder])
    key = new_key(head, f"{folder}/key")
    head.agent.write(f"{folder}/known_hosts", "".join(on_all(conns, known_host)).encode())
    config = "".join(_host_entry(conn, folder, head.facts.address) for conn in conns)
    head.agent.write(f"{folder}/config", os.fsencode(config), mode=0o600)
    include = f"Include {config_word(f'{folder}/config')}"
    head.agent.add_managed_lines(head.path(".ssh/config"), [include])
    return f'from="{head.facts.address}" {key}'


def _host_entry(conn: Connection, folder: str, origin: str) -> str:
    options = {
        "HostKeyAlias": f"machine-{conn.index}",
        "User": config_word(conn.facts.user),
        "Port": f"{conn.machine.ssh_port:d}",
        "BindAddress": origin,
        "IdentityFile": config_path(f"{folder}/key"),
        "UserKnownHostsFile": config_path(f"{folder}/known_hosts"),
        "StrictHostKeyChecking": "yes",
    }
    return f"Host {conn.facts.address}\n" + "".join(f"  {k} {v}\n" for k, v in options.items())
