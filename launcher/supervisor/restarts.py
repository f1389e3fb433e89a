"""Starting a run's supervisor again when it crashes or is killed, with no terminal attached.

The supervisor is the child of a small process that only waits for it. That parent does not hold
the run's lock, so a run is shown as supervised only while it is, and a terminal may start a
supervisor first. Each is forked from the parent, and so runs the code that the run began with.

The launcher waits for `fork_supervisor`, so the slow imports are left until a supervisor has died.
"""

import os
import signal
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from ..common.state_files import try_lock
from ..errors import GpulaunchError

if TYPE_CHECKING:
    from ..runs.record import RunFiles

HANDING_OVER = 75  # The exit status of a supervisor that leaves the run to a controller.

_PAUSES = (0, 2, 10, 60, 300)  # Before each of the restarts in a row.
_HEALTHY_SECONDS = 3600  # After a supervisor has lasted this long, the count begins again.
_POLL_SECONDS = 0.5


def fork_supervisor(name: str, number: int) -> bool:
    """Detach, and return only in a process that is to supervise: whether it is a restart."""
    _detach()
    from ..clouds import registry

    registry.share_keys_with_forks()
    restarts, is_restart = 0, False
    while child := os.fork():
        _close_files()
        began = time.monotonic()
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if time.monotonic() > began + _HEALTHY_SECONDS:
            restarts = 0
        is_restart = True
        if status == HANDING_OVER:
            if not _prepare_hand_over(name, number):
                os._exit(0)
        elif status and _prepare_restart(name, number, status, restarts):
            restarts += 1
        else:
            os._exit(0)
    return is_restart


def _detach() -> None:
    """Go on in a new process, and have this one exit, as the launcher waits for it."""
    if os.fork():
        os._exit(0)
    os.setsid()


def _close_files() -> None:
    """Leave the run's lock to the child alone."""
    os.closerange(3, max(map(int, os.listdir("/dev/fd"))) + 1)


def _prepare_hand_over(name: str, number: int) -> bool:
    """Take the run's lock for the process that sends its state, unless a terminal started one."""
    from ..runs.record import RunFiles

    return _take_lock(RunFiles(name, number), seconds=1)  # One that looks holds it for a moment.


def _prepare_restart(name: str, number: int, status: int, restarts: int) -> bool:
    """Pause, take the run's lock, and say what happened. Return whether to start a supervisor."""
    from ..runs.record import RunFiles

    files = RunFiles(name, number)
    what = f"the supervisor crashed (see {files.supervisor_log})"
    if status < 0:
        what = f"the supervisor was killed by signal {-status} ({signal.strsignal(-status)})"
    if restarts == len(_PAUSES):
        advice = f"Nothing replaces or releases machines until: gpulaunch attach {name}"
        _warn(files, f"{what}, and is left so after {restarts} restarts.\n  {advice}")
        return False
    due = time.monotonic() + _PAUSES[restarts]
    try:
        while not files.load().is_over:
            if files.is_supervised:
                _warn(files, f"{what}, and a terminal has started another.")
                break
            if time.monotonic() >= due and _take_lock(files):
                _warn(files, f"{what}. Restart {restarts + 1} of {len(_PAUSES)}.")
                return True
            time.sleep(_POLL_SECONDS)
    except (GpulaunchError, OSError) as error:
        _warn(files, f"{what}, and cannot be started again: {error}")
    return False


def _take_lock(files: "RunFiles", seconds: float = 0) -> bool:
    """Lock the run, if nobody else has. The file stays open for the next supervisor."""
    try:
        lock = os.open(files.supervisor_lock, os.O_WRONLY | os.O_CREAT, 0o666)
    except OSError:  # The disk is read-only, and is waited for.
        return False
    if try_lock(lock, seconds):
        return True
    os.close(lock)
    return False


def _warn(files: "RunFiles", text: str) -> None:
    """Say it in the journal, or else in the log. A full disk must not prevent a restart."""
    from ..runs.controller.location import HANDED_OVER, STARTING, Controller
    from ..runs.journal import Journal

    with suppress(GpulaunchError, OSError):
        controller = Controller.load(files)
        # A journal that a controller has got must stay as it is, or the two would part.
        if (
            not controller
            or controller.is_this_computer
            or controller.stage not in (STARTING, HANDED_OVER)
        ):
            return Journal(files.load()).warn(text)
    with suppress(OSError):
        os.write(2, f"{text}\n".encode(errors="replace"))
