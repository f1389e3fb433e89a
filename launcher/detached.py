"""Starting a process that outlives the command: a run's supervisor, or a job's limit enforcer."""

import fcntl
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from . import kept_code
from .common.state_files import try_lock


def spawn_detached(
    module: str,
    arguments: Sequence[str],
    *,
    lock: Path,
    log: Path,
    wait_for_lock: bool = False,
    once_locked: Callable[[], object] | None = None,
    cwd: str | None = None,
    env: Mapping[str, str] | None = None,
) -> bool:
    """Start `python -m module`, unless a process holds `lock`. Return whether it was started.

    The process inherits the lock, which proves it alive. It must call `kept_code.keep`, and then
    fork at once and let its parent exit, since that parent is waited for.
    """
    with lock.open("a") as held:
        if wait_for_lock:
            fcntl.flock(held, fcntl.LOCK_EX)
        elif not try_lock(held.fileno()):
            return False
        if once_locked:
            once_locked()
        with log.open("ab") as output, kept_code.passed_on(env, str(lock.parent)) as variables:
            subprocess.run(
                [sys.executable, "-P", "-m", module, *arguments],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[held.fileno()],
                start_new_session=True,
                cwd=cwd,
                env=variables,
            )
    return True
