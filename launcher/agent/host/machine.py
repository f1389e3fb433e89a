"""Operations on the machine as a whole."""

from __future__ import annotations

import glob
import os
import time
from contextlib import suppress

from ...common import file_tree
from ...common.polling import polls
from ...common.run_folder import ATTEMPT_SUFFIX, DAEMON_SUFFIX
from ...common.state_files import load_json
from ..exec import runner
from ..files import filesystem
from ..paths import AgentPaths
from . import ssh_keys

# Below the range from which the kernel picks ports for outgoing connections.
_PORTS = range(20000, 30000)
_LAST_WRITES_SECONDS = 3


def clock(agent_dir: AgentPaths) -> float:
    return time.time()


def free_port(agent_dir: AgentPaths) -> int:
    import socket

    while True:
        port = _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port


def is_listening(agent_dir: AgentPaths, port: int) -> bool:
    import socket

    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def clear_runs(agent_dir: AgentPaths) -> None:
    """End the runs that were given up while this machine was out of reach. Results stay."""
    names = [
        name
        for name in os.listdir(agent_dir.runners)
        if name.endswith((ATTEMPT_SUFFIX, DAEMON_SUFFIX))
    ]
    if names := [name for name in names if not os.path.exists(agent_dir.command(name, "status"))]:
        runner.stop(agent_dir, names)
    drop_secrets(agent_dir)
    remove_container(agent_dir, only_runs=True)


def remove_container(agent_dir: AgentPaths, only_runs: bool) -> None:
    """Remove the machine's container. With `only_runs`, one that is the job's stays."""
    if os.path.isdir(agent_dir.container()):
        from ..containers import lifecycle  # Slow to import, and seldom needed.

        lifecycle.remove(agent_dir, only_runs)


def drop_secrets(agent_dir: AgentPaths) -> None:
    """Remove the runs' keys and secrets, and the logs in which secrets may stand unmasked."""
    ssh_keys.revoke(agent_dir)
    runs = glob.escape(agent_dir.runs)
    for path in glob.glob(f"{runs}/*/secrets"):
        logs = [os.path.join(os.path.dirname(path), "logs")] if load_json(path) else []
        filesystem.remove(agent_dir, [*logs, path])
    filesystem.remove(agent_dir, [*glob.glob(f"{runs}/*/mpi-*"), *glob.glob(f"{runs}/*/peers.pem")])


def halt(agent_dir: AgentPaths) -> None:
    with suppress(FileNotFoundError):
        os.remove(agent_dir.boot)
    try:
        runner.stop_all(agent_dir)
        drop_secrets(agent_dir)
    finally:
        remove_container(agent_dir, only_runs=False)


def wipe(agent_dir: AgentPaths) -> None:
    halt(agent_dir)
    ssh_keys.remove_managed_lines(agent_dir)
    folder = os.path.dirname(agent_dir.root)
    for _ in polls(_LAST_WRITES_SECONDS):  # Another connection's agent may be ending a request.
        with suppress(OSError):
            file_tree.remove_tree(folder)
        if not os.path.lexists(folder):
            break
    else:
        file_tree.remove_tree(folder)
    with suppress(OSError):  # Unless other jobs are in it.
        os.rmdir(os.path.dirname(folder))
