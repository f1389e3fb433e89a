"""What `ControllerPaths.start` runs: python -m gpulaunch.supervisor.controller NAME NUMBER [WHY]

It starts the supervisor and the controller's service, unless they run. WHY is `accept` at the
hand-over, and `boot` from systemd or cron, which want the service in the foreground.
"""

import os
import sys
import time

from ... import kept_code
from ...common.state_files import try_lock
from ...runs.controller.location import Controller
from ...runs.handle import spawn_supervisor
from ...runs.record import RunFiles
from . import service

_RESTART_SECONDS = 2


def main(name: str, number: str, why: str = "") -> None:
    kept_code.keep()
    os.chdir("/")
    files = RunFiles(name, int(number))
    controller = Controller.load(files)
    if controller and why == "accept":
        controller = service.accept(files, controller)
    if not (controller and controller.is_in_charge):
        return
    if not (record := files.load()).is_over:
        spawn_supervisor(record, is_first=False)
    if not try_lock(os.open(files.folder / "service.lock", os.O_WRONLY | os.O_CREAT, 0o600)):
        return
    if why != "boot":
        if os.fork():
            os._exit(0)
        os.setsid()
    with files.supervisor_log.open("ab") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    while child := os.fork():  # As with the supervisor, a parent starts it again if it dies.
        if not os.waitpid(child, 0)[1] or not files.folder.exists():
            os._exit(0)
        time.sleep(_RESTART_SECONDS)
    service.serve(files, controller, is_boot=why == "boot")


if __name__ == "__main__":
    main(*sys.argv[1:])
