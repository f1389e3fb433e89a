"""The key with which a controller logs in to the user's hosts, for as long as one run lasts.

It is made on the controller, and its private half stays there. On each host, a small folder holds
the script through which that key logs in. Removing the folder also ends the logins that are open.
"""

import re
import shlex
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from ipaddress import ip_address

from ...clouds.unlisted_hosts import UnlistedHosts, describe
from ...cluster import commands, keys
from ...cluster.connection import Connection
from ...errors import GpulaunchError, MachineError, Unreachable
from ...parallel import together
from ...remote.openssh import config_path, config_word
from ...spec import hosts as hosts_file
from ...timeouts import silence_seconds
from .location import Controller

LOGIN_END_SECONDS = 2  # An open login ends within this time after `revoke`.

_LOGIN = """\
folder=$(cd "${0%/*}" && pwd) || exit 255
(
    while test -e "$folder/login" && kill -0 $$; do sleep 1; done
    test -e "$folder/login" || kill $$
) </dev/null >/dev/null 2>&1 &
exec sh -c "$SSH_ORIGINAL_COMMAND"
"""


@dataclass(frozen=True)
class _Route:
    """How the controller reaches a host, whatever the client's own ssh config says of it."""

    name: str  # As in the hosts file.
    address: str
    port: int
    user: str
    host_keys: list[str]


def authorize(controller: Controller, conn: Connection, lines: Sequence[str]) -> dict[str, str]:
    """Let the controller log in to these hosts. Return why it cannot, for each line that failed."""
    paths, routes, problems = controller.paths, [], {}
    key = keys.new_key(conn, paths.login_key)
    # A terminal and forwarded ports are for `gpulaunch ssh` from another computer.
    options = f'restrict,pty,port-forwarding,command="sh {_folder(controller)}/login"'
    entry = f"{options} {key} gpulaunch-{controller.id}"

    def add(line: str) -> None:
        try:
            with closing(_connect(controller, line)) as host:
                host.agent.write(f"{host.facts.folder}/login", _LOGIN.encode())
                host.agent.add_managed_lines(f"{host.facts.home}/.ssh/authorized_keys", [entry])
                routes.append(_route(conn, host))
        except (GpulaunchError, OSError) as error:
            problems[line] = str(error).split("\n")[0]

    together(lines, add)
    _configure_ssh(controller, conn, routes)
    return problems


def revoke(controller: Controller, lines: Sequence[str], warn: Callable[[str], None]) -> list[str]:
    """Take the controller's key off these hosts. Return the lines of those that keep it."""
    left = []

    def remove(line: str) -> None:
        try:
            with closing(_connect(controller, line)) as host:
                host.agent.wipe()
            UnlistedHosts().ssh(host.machine).hang_up()
        except (GpulaunchError, OSError) as error:
            # Hosts may share a home, so that the key has gone with that of another.
            if isinstance(error, Unreachable) or not controller.is_this_computer:
                left.append(line)
                reason = str(error).split("\n")[0]
                remedy = f"Delete its line gpulaunch-{controller.id} in ~/.ssh/authorized_keys."
                warn(f"{line} may still accept the controller's key: {reason}\n  {remedy}")

    together(lines, remove)
    return left


def _folder(controller: Controller) -> str:
    return f".gpulaunch-jobs/controller-{controller.id}"


def _connect(controller: Controller, line: str) -> Connection:
    return Connection(UnlistedHosts(), describe(controller.job, line, _folder(controller)))


def _route(controller: Connection, host: Connection) -> _Route:
    """Prefer the address that the client uses, and else the one at which the host saw it come."""
    machine, ssh = host.machine, UnlistedHosts().ssh(host.machine)
    config = dict(ssh.config())
    seen = (machine.facts.address, machine.ssh_port)
    candidates = [] if ssh.is_proxied else [(config["hostname"], int(config["port"]))]
    candidates = [each for each in (*candidates, seen) if not _is_loopback(each[0])]
    refusals = controller.agent.probe_ports(candidates, silence_seconds() / 2)
    for (address, port), refusal in zip(candidates, refusals, strict=True):
        if not refusal:
            name = hosts_file.parse(machine.host).host
            return _Route(name, address, port, config["user"], keys.host_keys(host))
    tried = ", ".join(f"{a}:{p} ({why})" for (a, p), why in zip(candidates, refusals, strict=True))
    raise MachineError(f"the controller cannot reach {machine.host}: {tried or 'no known address'}")


def _is_loopback(address: str) -> bool:
    """Such an address would lead the controller to itself."""
    with suppress(ValueError):
        return ip_address(address).is_loopback
    return address in ("", "localhost")


def _configure_ssh(controller: Controller, conn: Connection, routes: Sequence[_Route]) -> None:
    """Put an `ssh` first on the controller's PATH that knows the hosts by the user's names."""
    paths = controller.paths
    known_hosts, config = f"{paths.home}/known_hosts", f"{paths.root}/ssh_config"
    blocks = [
        f"Host {route.name}\n HostName {config_path(route.address)}\n Port {route.port}\n"
        f" User {config_word(route.user)}\n HostKeyAlias {_alias(route)}\n"
        for route in routes
    ]
    blocks.append(
        f"Host *\n IdentityFile {config_path(paths.login_key)}\n IdentitiesOnly yes\n"
        f" UserKnownHostsFile {config_path(known_hosts)}\n GlobalKnownHostsFile /dev/null\n"
    )
    pins = [f"{_alias(route)} {key}\n" for route in routes for key in route.host_keys]
    status, found = commands.run_script(conn, "type -P ssh")
    if status.code:
        raise GpulaunchError("the controller has no ssh on PATH", "Install OpenSSH's client there.")
    script = f'#!/bin/sh\nexec {shlex.join([found.decode().strip(), "-F", config])} "$@"\n'
    conn.agent.make_folders([paths.bin, paths.home])
    conn.agent.write(config, "".join(blocks).encode())
    conn.agent.write(known_hosts, "".join(pins).encode())
    conn.agent.write(f"{paths.bin}/ssh", script.encode(), mode=0o700)


def _alias(route: _Route) -> str:
    return re.sub(r"[^a-z0-9.-]", "-", route.name.lower())
