"""What mpirun needs beyond torchrun: a way from machine 0 to the others, and two checks."""

import posixpath
from collections.abc import Mapping, Sequence

from ...cluster import keys
from ...cluster.commands import ExitStatus
from ...cluster.connection import Connection
from ...diagnosis.cause import ranks_text
from ...errors import CommandError, MachineError
from ...lines import last_lines
from ...parallel import combine, on_all, on_live
from ...plan import mpi, shell
from ...timeouts import silence_seconds
from ..logs import LogFollower, all_exits

_RECEIVER = "receive"


def prepare(folders: Mapping[Connection, str]) -> None:
    """Write the program that mpirun calls in place of ssh, and give it a way to each machine.

    `folders` has the attempt's MPI folder on each machine, by node rank.
    """
    head, *others = folders
    on_all(others, lambda conn: _write_receiver(conn, folders[conn]))
    if head.facts.is_local:
        receivers = (shell.quote(f"{folders[conn]}/{_RECEIVER}") for conn in others)
        routes = [f'SSH_ORIGINAL_COMMAND="$*" sh {receiver}' for receiver in receivers]
    else:
        routes = _ssh_routes(folders)
    names = mpi.host_names([conn.facts.address for conn in folders])[1:]
    script = [
        "#!/bin/sh",
        f"cd {shell.quote(folders[head])} || exit",
        "host=$1; shift",
        "[ \"$*\" != 'echo $SHELL' ] || exec echo /bin/bash",
        "case $host in",
    ]
    for name, route, conn in zip(names, routes, others, strict=True):
        message = (
            f"gpulaunch: machine 0 cannot log in to {conn.machine.label} at {conn.facts.address}. "
            "mpirun needs that; torchrun does not."
        )
        script.append(f"{name}) {route} || {{ echo {shell.quote(message)} >&2; exit 1; }} ;;")
    script += ['*) echo "no machine is called $host" >&2; exit 1 ;;', "esac\n"]
    _write(head, f"{folders[head]}/{mpi.REMOTE_SHELL}", "\n".join(script), mode=0o700)


def blame_idle(followers: Sequence[LogFollower], seconds: float) -> Exception | None:
    """Return an error that names the machines for which mpirun still waits, if there are any.

    mpirun starts no rank until every daemon has called back, and waits for ever for one.
    """
    idle = [follower for follower in followers if follower.only_serves and not follower.has_workers]
    if not idle:
        return None
    joined = on_live([f.conn for f in idle], lambda conn: conn.agent.is_connected(idle[0].command))
    error = MachineError(
        f"mpirun has not started its workers after {seconds:g} s",
        "Check that it and machine 0 reach each other on all ports, with the same Open MPI.",
    )
    blamed = [follower for follower in idle if not joined.get(follower.conn)] or idle
    return combine({follower.index: error for follower in blamed})


def check_ranks_ended(followers: Sequence[LogFollower], workers: int) -> None:
    """Raise if mpirun has succeeded though some ranks never finished.

    Open MPI 5 may exit 0 after it has lost a daemon and killed the other machines' ranks.
    One of those may still have recorded its end.
    """
    ended = {end.source.rank for end in all_exits(followers) if not end.code or end.was_asked}
    missing = [rank for rank in range(workers) if rank not in ended]
    if missing and followers[0].exit_status == ExitStatus(0):
        message = f"mpirun ended before {ranks_text(missing)} had finished"
        raise combine({0: CommandError(message, last_lines(followers[0].last_output()))})


def _ssh_routes(folders: Mapping[Connection, str]) -> list[str]:
    """Let machine 0 log in to each of the others. Returns the command for each."""
    head, *others = folders
    key = keys.new_key(head, f"{folders[head]}/key")

    def authorize(conn: Connection) -> str:
        # The login starts at home, and from there the path holds nothing that needs quoting.
        receiver = posixpath.relpath(f"{folders[conn]}/{_RECEIVER}", conn.facts.home)
        conn.agent.authorize(key, origin=head.facts.address, command=f"sh {receiver}")
        return keys.known_host(conn)

    def route(conn: Connection) -> str:
        ssh = ["ssh", "-nT", "-F", "config", f"-oHostKeyAlias=machine-{conn.index}"]
        target = ["-l", conn.facts.user, "-p", str(conn.machine.ssh_port), conn.facts.address]
        return f'{shell.join(ssh + target)} "$@"'

    _write(head, f"{folders[head]}/known_hosts", "".join(on_all(others, authorize)))
    options = {
        "IdentityFile": "key",
        "IdentitiesOnly": "yes",
        "IdentityAgent": "none",
        "UserKnownHostsFile": "known_hosts",
        "StrictHostKeyChecking": "yes",
        "UpdateHostKeys": "no",
        "BindAddress": head.facts.address,
        "BatchMode": "yes",
        "ConnectTimeout": str(round(2 * silence_seconds())),
    }
    _write(head, f"{folders[head]}/config", "".join(f"{k} {v}\n" for k, v in options.items()))
    return [route(conn) for conn in others]


def _write_receiver(conn: Connection, folder: str) -> None:
    """Write the script that takes one command from mpirun, once."""
    # The daemon never calls the remote shell, but will not start unless it finds it.
    _write(conn, f"{folder}/{mpi.REMOTE_SHELL}", "#!/bin/sh\nexit 1\n", mode=0o700)
    conn.agent.make_pipe(f"{folder}/{mpi.DAEMON_COMMAND}")
    pipe = shell.quote(f"{folder}/{mpi.DAEMON_COMMAND}")
    script = f'mkdir {pipe}.taken && printf "%s" "$SSH_ORIGINAL_COMMAND" >{pipe}\n'
    _write(conn, f"{folder}/{_RECEIVER}", script)


def _write(conn: Connection, path: str, text: str, mode: int | None = None) -> None:
    conn.agent.write(path, text.encode(errors="surrogateescape"), mode)
