"""Lets a script that names its own MASTER_ADDR, MASTER_PORT or tcp:// address form its group.

Under torchrun no rank listens for the others: all connect to the launcher's store. So a script that
picks another port would wait for good, as would one that picks localhost on several machines. Needs
only the standard library of Python 3.8.
"""

from __future__ import annotations

import functools
import os
import sys
from typing import Any, Callable

_LAUNCHED = "GPULAUNCH_RENDEZVOUS"  # The launcher's address, port and world size.
_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_LOOPBACK = ("localhost", "127.0.0.1", "::1", "0.0.0.0")
_CHILD_HOOK = os.path.join(os.path.dirname(os.path.abspath(__file__)), "_hook", ".")

_worker_pid: int | None = None  # None in a process that the worker has spawned.


def note_address() -> None:
    """Keep what the launcher has set, before the script can change it."""
    values = (os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))
    os.environ[_LAUNCHED] = " ".join(values)


def adapt_rendezvous(rendezvous: Any) -> None:
    """Send a group of all workers to the launcher's address. Any other keeps the script's."""
    global _worker_pid
    _worker_pid = os.getpid()
    wrap_store(rendezvous)


def adapt_spawn(module: Any) -> None:
    """Let processes that the worker spawns meet at the script's own port. They have no hook."""
    launch = module.Popen.__init__

    def launch_adapted(self: Any, process: Any) -> None:
        if "torch" in sys.modules and getattr(process, "_target", None):
            process._target = functools.partial(_run_spawned, process._target)
        launch(self, process)

    module.Popen.__init__ = launch_adapted


def adapt_subprocess(subprocess: Any) -> None:
    """Give a Python that the script starts the part of the hook that calls `wrap_store`."""
    start = subprocess.Popen.__init__

    @functools.wraps(start)
    def start_adapted(self: Any, args: Any, *more: Any, **options: Any) -> None:
        is_inherited = options.get("env") is None
        env = os.environ if is_inherited else options["env"]
        is_python = any(mark in repr(args) for mark in ("python", ".py"))
        if not is_python or env is os.environb or env.get(_AGENT_STORE) != "True":
            return start(self, args, *more, **options)  # type: ignore[no-any-return]
        before = env.get("PYTHONPATH")
        path = f"{_CHILD_HOOK}{os.pathsep}{before}" if before else _CHILD_HOOK
        if is_inherited:
            # Not in a copy of os.environ, since making one counts as reading the stop file's path.
            os.putenv("PYTHONPATH", path)
        else:
            options["env"] = {**env, "PYTHONPATH": path}
        try:
            start(self, args, *more, **options)
        finally:
            if is_inherited and before is None:
                os.unsetenv("PYTHONPATH")
            elif is_inherited:
                os.putenv("PYTHONPATH", str(before))

    subprocess.Popen.__init__ = start_adapted


def _run_spawned(function: Callable[..., Any], /, *args: Any, **options: Any) -> Any:
    if rendezvous := sys.modules.get("torch.distributed.rendezvous"):
        wrap_store(rendezvous)
    return function(*args, **options)


def wrap_store(rendezvous: Any) -> None:
    """Have rank 0 of a group listen at the script's own port, unless it is that of all workers."""
    create = getattr(rendezvous, "_create_c10d_store", None)
    launched = os.environ.get(_LAUNCHED, "").split()
    if not create or len(launched) != 3:
        return
    address, own_port, workers = launched[0], int(launched[1]), int(launched[2])

    def create_store(host: str, port: int, rank: int, size: int, *args: Any, **options: Any) -> Any:
        has_agent = os.environ.get(_AGENT_STORE) == "True"
        is_whole = size == workers and os.getpid() == _worker_pid
        if (host, port) != (address, own_port) and is_whole and (has_agent or host in _LOOPBACK):
            if rank == 0:
                sys.stderr.write(
                    f"gpulaunch: the script asks for {host}:{port}. "
                    f"Its workers meet at the launcher's {address}:{own_port} instead.\n"
                )
            store = create(address, own_port, rank, size, *args, **options)
            # A script that forms a second group at a second port expects an empty store.
            return sys.modules["torch.distributed"].PrefixStore(f"port-{port}", store)
        if not has_agent or port == own_port:
            return create(host, port, rank, size, *args, **options)
        del os.environ[_AGENT_STORE]  # So that the group's rank 0 listens.
        try:
            return create(host, port, rank, size, *args, **options)
        finally:
            os.environ[_AGENT_STORE] = "True"

    rendezvous._create_c10d_store = create_store
