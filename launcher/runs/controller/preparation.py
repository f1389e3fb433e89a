"""Getting a controller ready to run the launcher. What then runs there is the caller's choice."""

import posixpath
import shlex
import time
from collections.abc import Callable
from contextlib import closing

from ...clouds import registry
from ...clouds.base import Machine, Observer
from ...clouds.unlisted_hosts import UnlistedHosts, describe
from ...cluster import commands
from ...cluster.connection import Connection
from ...errors import GpulaunchError, UsageError
from ...formatting import duration_text
from ...spec import images, settings
from ...spec.run import RunSpec
from ..policy_state import Rules
from . import access
from .choice import rental_of
from .location import CONTROLLERS_FOLDER, Controller, ControllerPaths

_MOST_SKEW_SECONDS = 60  # A run's deadline and timeline are times of day.


def check_host(job: str, host: str) -> None:
    """Raise unless this host answers, and has no controller of a job with this name."""
    machine = _describe(job, host)
    claim = ControllerPaths(machine.facts.home, job).claim
    if UnlistedHosts().has_file(machine, claim):
        raise _taken(job, host)


def get_machine(controller: Controller, spec: RunSpec, job_id: str, observer: Observer) -> Machine:
    """Rent the controller, or take the job's folder on its host. Safe to repeat."""
    if controller.host:
        return _claim(controller)
    rental, roles = rental_of(spec), registry.roles(controller.cloud)
    if not (role := roles.controller_role(rental)):
        raise GpulaunchError(roles.why_no_role(rental))
    return registry.controllers(controller.cloud).rent(
        controller.job,
        controller.id,
        rental,
        job_id=job_id,
        role=role,
        patience=patience(spec),
        observer=observer,
    )


def patience(spec: RunSpec) -> float:
    """Return the most seconds for which the run may rightly have no machines."""
    return spec.rental.wait_for_capacity + (spec.recovery_timeout or Rules.recovery_timeout)


def install(
    controller: Controller, conn: Connection, spec: RunSpec, say: Callable[[str], None]
) -> None:
    """Make `ControllerPaths.python`, and what it needs to act at the cloud as the client would."""
    from . import runtime  # Slow to import, and every run imports this module.

    assert controller.machine
    paths, variables, files = controller.paths, {}, {}
    _check_clock(conn)
    conn.agent.make_folders([paths.home])
    access.run(conn, "chmod", "700", paths.root)
    if not controller.host:
        controllers = registry.controllers(controller.cloud)
        variables = controllers.variables(controller.machine)
        files = controllers.files(controller.machine)
    elif registry.capabilities(controller.cloud).provisions:
        owner = registry.roles(controller.cloud).owner(rental_of(spec))
        variables = registry.controllers(controller.cloud).host_variables(owner)
    for name, data in {**files, **_own_image(spec)}.items():
        conn.agent.make_folders([posixpath.dirname(f"{paths.home}/{name}")])
        conn.agent.write(f"{paths.home}/{name}", data, mode=0o600)
    if not runtime.install(conn, paths, spec, variables):
        say("The controller has this version of gpulaunch, so nothing is installed there.")


def _own_image(spec: RunSpec) -> dict[str, bytes]:
    """Return a config for the controller, if the job's image is named in the user's."""
    if not registry.capabilities(spec.cloud).provisions:
        return {}
    entry = registry.account(spec.cloud).image(rental_of(spec).image)
    if entry.name not in settings.own_images(spec.cloud):
        return {}
    return {"config.yaml": images.config_text(spec.cloud, entry).encode()}


def _describe(job: str, host: str) -> Machine:
    return describe(job, host, f"{CONTROLLERS_FOLDER}/{job}")


def _claim(controller: Controller) -> Machine:
    """People share accounts, and may have chosen the same name."""
    machine = _describe(controller.job, controller.host)
    claim = shlex.quote(ControllerPaths(machine.facts.home, controller.job).claim)
    script = f'(set -C; printf %s {controller.id} >{claim}); [ "$(<{claim})" = {controller.id} ]'
    with closing(Connection(UnlistedHosts(), machine)) as conn:
        if commands.run_script(conn, script)[0].code:
            raise _taken(controller.job, controller.host)
    return machine


def _taken(job: str, host: str) -> UsageError:
    return UsageError(
        f"{host} has another run of {job}, or results of one that have not been downloaded",
        f"See it with: gpulaunch connect {job} --controller {host}",
        f"Or choose another --name, or delete ~/{CONTROLLERS_FOLDER}/{job} there.",
    )


def _check_clock(conn: Connection) -> None:
    conn.agent.clock()  # The first request also loads the operation.
    before = time.time()
    theirs = conn.agent.clock()
    if (skew := max(before - theirs, theirs - time.time())) > _MOST_SKEW_SECONDS:
        raise GpulaunchError(
            f"the controller's clock differs from this computer's by {duration_text(skew)}",
            "That would move the run's deadline. Set both clocks.",
        )
