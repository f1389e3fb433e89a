"""Logging in to a run's controller, and starting and releasing it."""

import json
import shlex
import time
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import replace

from ...clouds import registry
from ...clouds.base import STOPPED, Machine, Observer
from ...clouds.unlisted_hosts import UnlistedHosts
from ...cluster import commands
from ...cluster.connection import Connection
from ...cluster.task import log
from ...errors import GpulaunchError, MachineError, Unreachable
from ...lines import last_lines
from ...timeouts import reconnect_seconds
from ..record import SupervisedFiles
from . import at_boot, login_key
from .location import RELEASED, Controller


class ControllerStopped(MachineError):
    """The controller has stopped itself. Its disk has the run's results."""


class ControllerGone(MachineError):
    """The controller is known to exist no more."""


def connect(controller: Controller) -> Connection:
    """Return an open connection. `conn.cloud.ssh(conn.machine)` says how a person logs in.

    Raises ControllerStopped or ControllerGone if its cloud says so, and else the login's error.
    """
    assert controller.machine
    try:
        return _logged_in(controller, controller.machine)
    except MachineError as error:
        if controller.host:
            raise
        machine = _listed(controller)
        if machine.state == STOPPED:
            raise ControllerStopped(f"{controller.label} is stopped") from None
        if machine.public_address != controller.machine.public_address:
            return _logged_in(controller, machine)
        if isinstance(error, Unreachable):
            advice = registry.controllers(controller.cloud).login_advice(machine)
            raise Unreachable(str(error), advice) from None
        raise


def connect_again(controller: Controller, check: Callable[[], None] = lambda: None) -> Connection:
    """Connect to one that has answered before, and may be restarting. `check` may raise."""
    end = time.monotonic() + reconnect_seconds()
    while True:
        try:
            return connect(controller)
        except Unreachable:
            if time.monotonic() > end:
                raise
        check()
        time.sleep(1)


def start(controller: Controller, files: SupervisedFiles, observer: Observer) -> Controller:
    """Start a rented controller that has stopped, and return it with its new address."""
    machine = registry.controllers(controller.cloud).start(_listed(controller), observer)
    return controller.save(files, machine=machine)


def run(conn: Connection, *argv: str) -> str:
    """Run a program on the controller, and return its output. Raises if it fails."""
    status, output = commands.run_script(conn, shlex.join(argv))
    if status.code is None and not status.is_full:
        raise Unreachable(f"{argv[0]} was cut short on the controller, as by a restart")
    if status.code != 0:
        raise GpulaunchError(last_lines(output) or f"{argv[0]} failed on the controller")
    return output.decode(errors="replace")


def is_claimed(controller: Controller, conn: Connection) -> bool:
    """Return whether the job's folder there is still this controller's."""
    return not controller.host or _claim(controller, conn) == controller.id


def release(
    controller: Controller, files: SupervisedFiles, warn: Callable[[str], None] = log.warning
) -> None:
    """Terminate a rented controller, or clear a host, with all results that are on it."""
    if not controller.host:
        registry.controllers(controller.cloud).close(controller.job, controller.id)
    elif controller.machine:
        with closing(connect(controller)) as conn:
            clearing = f"clearing {controller.id}"
            if _claim(controller, conn) in (controller.id, clearing, None):  # Else it is another's.
                controller = _as_it_knows(controller, conn, files)
                at_boot.remove(controller, conn)
                # A host that is half cleared has to count as gone, and yet not as free.
                conn.agent.write(controller.paths.claim, clearing.encode())
                conn.agent.remove([_own_record(controller, files)])
                conn.agent.wipe()
        UnlistedHosts().ssh(conn.machine).hang_up()
    left = login_key.revoke(controller, controller.authorized, warn)
    controller.save(files, stage=RELEASED, authorized=left)


def _claim(controller: Controller, conn: Connection) -> str | None:
    with suppress(FileNotFoundError):
        return conn.agent.read(controller.paths.claim).decode(errors="replace")
    return None


def _own_record(controller: Controller, files: SupervisedFiles) -> str:
    return f"{controller.paths.run(int(files.folder.name))}/{files.controller.name}"


def _as_it_knows(controller: Controller, conn: Connection, files: SupervisedFiles) -> Controller:
    """Leave out the hosts from which the controller has taken its key itself."""
    path = _own_record(controller, files)
    with suppress(FileNotFoundError, ValueError, KeyError):
        return replace(controller, authorized=json.loads(conn.agent.read(path))["authorized"])
    return controller


def _logged_in(controller: Controller, machine: Machine) -> Connection:
    cloud = UnlistedHosts() if controller.host else registry.get(controller.cloud)
    conn = Connection(cloud, replace(machine, is_controller=True))
    conn.channel  # noqa: B018
    return conn


def _listed(controller: Controller) -> Machine:
    """Return a rented controller as its cloud lists it now."""
    for machine in registry.controllers(controller.cloud).known(controller.job):
        if machine.job_id == controller.id:
            return machine
    raise ControllerGone(f"{controller.label} is gone")
