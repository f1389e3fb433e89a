"""Operations on the machine as a whole."""

from __future__ import annotations

import os
import time
from contextlib import suppress

from . import folders, keepers, keys
from .state import State

# Below the range from which the kernel picks ports for outgoing connections.
_PORTS = range(20000, 30000)


def clock(state: State) -> float:
    return time.time()


def free_port(state: State) -> int:
    import socket

    while True:
        port = _PORTS[int.from_bytes(os.urandom(4), "big") % len(_PORTS)]
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("", port))
            return port


def is_listening(state: State, port: int) -> bool:
    import socket

    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def halt(state: State) -> None:
    """End all that gpulaunch started here, and nothing else."""
    with suppress(FileNotFoundError):
        os.remove(state.boot)
    keepers.stop_all(state)
    keys.revoke(state)


def wipe(state: State) -> None:
    """`halt`, and delete the job's folder."""
    halt(state)
    folder = os.path.dirname(state.root)
    folders.remove_tree(folder)
    with suppress(OSError):  # Unless other jobs are in it.
        os.rmdir(os.path.dirname(folder))
