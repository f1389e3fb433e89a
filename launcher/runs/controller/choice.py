"""Where a run is supervised: what --controller comes to, and what the user is told of it."""

from dataclasses import dataclass

from ...clouds import registry
from ...errors import NO_CREDENTIALS, CloudError, UsageError
from ...spec.rental import Rental
from ...spec.run import RunSpec

AUTO, CLOUD, LOCAL = "auto", "cloud", "local"


@dataclass(frozen=True)
class Choice:
    """`where` is a value of --controller. Only a dry run, which asks no cloud, leaves it `auto`."""

    where: str = LOCAL
    why_not: str = ""  # Why `auto` has come to `local` on a cloud that could have a controller.

    @property
    def host(self) -> str:
        return "" if self.where in (AUTO, CLOUD, LOCAL) else self.where

    @property
    def has_controller(self) -> bool:
        return self.where not in (AUTO, LOCAL)

    @property
    def lines(self) -> list[str]:
        """What the question before a run, and a dry run, say of it."""
        if self.where == AUTO:
            return [
                "If `gpulaunch init` has made its role, a controller supervises the run: a small "
                "machine that is rented with the job. Otherwise this computer does, which is "
                "what a dry run assumes."
            ]
        if self.has_controller:
            return [
                f"{self.host or 'A rented controller'} takes over the supervision. Keep this "
                "computer on until it says that it is safe to shut."
            ]
        return [self.why_not] if self.why_not else []


def choose(spec: RunSpec, *, online: bool) -> Choice:
    """Settle --controller. Raises UsageError if the one that it names cannot be had."""
    where, can = spec.controller, registry.capabilities(spec.cloud)
    if where == LOCAL or (where == AUTO and not can.provisions):
        return Choice()
    if not can.is_remote:
        return Choice(why_not="Local machines stop with this computer, so they get no controller.")
    if where == CLOUD and not can.provisions:
        raise UsageError(
            f"--controller cloud: the {spec.cloud} cloud rents nothing",
            "Name one of your own hosts, as in --controller USER@HOST, or pass --controller local.",
        )
    if where not in (AUTO, CLOUD) or not online:
        return Choice(where)
    roles, rental = registry.roles(spec.cloud), rental_of(spec)
    try:
        if roles.controller_role(rental):
            return Choice(CLOUD)
        reason = roles.why_no_role(rental)
    except CloudError as error:
        # With no credentials nothing can be rented, and the next call would ask for them again.
        if where == CLOUD or error.code == NO_CREDENTIALS:
            raise
        reason = f"the controller's role could not be looked up: {str(error).splitlines()[0]}"
    if where == CLOUD:
        raise UsageError(f"--controller cloud: {reason}")
    return Choice(why_not=f"This computer supervises the run, and must stay on, as {reason}")


def rental_of(spec: RunSpec) -> Rental:
    """Return the settings that the run's job has, or will be rented with."""
    job = registry.rented_job(spec.cloud, spec.name)
    return job.rental if job and job.rental and job.has_machines else spec.rental
