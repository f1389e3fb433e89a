"""The dispatcher's process: python -m gpulaunch.supervisor.sweep NAME NUMBER [WHY]

With no WHY it is on the client, and has inherited the sweep's lock. On a controller, WHY is
`accept` from a client, `boot` from systemd or cron, which want it in the foreground, or `prove`.
"""

import os
import sys
import time

from ... import kept_code, state_dir
from ...common.state_files import try_lock

_PAUSES = (1, 2, 10, 60, 300)  # Before each of the restarts in a row.
_HEALTHY_SECONDS = 3600


def main(name: str, number: str, why: str = "") -> None:
    kept_code.keep()
    os.environ["GPULAUNCH_HOME"] = str(state_dir.home())
    os.chdir("/")  # The working folder may be deleted.
    if why in ("", "accept"):
        _detach()
    from ...sweeps.record import SweepFiles
    from . import service

    files = SweepFiles(name, int(number))
    if why == "prove":
        return service.prove(files.load())
    if why:
        if not try_lock(os.open(files.supervisor_lock, os.O_WRONLY | os.O_CREAT, 0o600)):
            return
        with files.supervisor_log.open("ab") as log:
            os.dup2(log.fileno(), 1)
            os.dup2(log.fileno(), 2)
    restarts = 0
    while child := os.fork():  # As with a supervisor, a parent starts it again if it dies.
        began = time.monotonic()
        status = os.waitpid(child, 0)[1]
        restarts = 0 if time.monotonic() > began + _HEALTHY_SECONDS else restarts
        if not status or restarts == len(_PAUSES) or not files.folder.exists():
            os._exit(0)
        time.sleep(_PAUSES[restarts])
        restarts += 1
    service.serve(files.load(), is_boot=why == "boot")


def _detach() -> None:
    """Go on in a new process, and have this one exit, as whoever started it waits for that."""
    if os.fork():
        os._exit(0)
    os.setsid()


if __name__ == "__main__":
    main(*sys.argv[1:])
