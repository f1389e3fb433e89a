"""An owner's roles: one for controllers, and one for the machines' buckets.

A role is found by its name alone, so one that an administrator made serves as well as ours.
"""

import hashlib
import re
import shlex
from collections.abc import Sequence
from dataclasses import dataclass

from ..errors import NO_CREDENTIALS, CloudError, UsageError
from ..spec.rental import Rental
from ..timeouts import settle_seconds
from .rented import requirements, tags
from .rented.roles import Document, Policy, Request, Role
from .rented.service import Finding, Service
from .rented.timing import tries

__all__ = ["Grants", "OwnerRoles", "Role"]

_CONTROLLER, _MACHINES = "gpulaunch-controller-", "gpulaunch-machines-"
_LONGEST_OWNER = 64 - len(_CONTROLLER)  # In a role's name, on both clouds.


@dataclass(frozen=True)
class Grants:
    """What an owner's roles may do, besides supervising that owner's jobs."""

    data: Sequence[str] = ()  # Addresses in buckets, to read.
    stores: Sequence[str] = ()  # To read and write.
    roles: Sequence[str] = ()  # The user's own, which a controller may give to machines.
    shared_fs: bool = False


class OwnerRoles:
    """Finds, makes and tries out the roles at one cloud. Making one loads no SDK."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._roles = service.roles()

    def owner(self, rental: Rental) -> str:
        """Return whose roles are meant. The cloud is asked only if the settings do not say."""
        service = self._service
        return rental.owner or requirements.owner(service, rental, service.identity(None))

    def controller_role(self, rental: Rental) -> str | None:
        """Return the role to launch a controller with; None if there is none that we may see."""
        name = _controller_name(self.owner(rental))
        return name if self._look_up(name) else None

    def why_no_role(self, rental: Rental) -> str:
        """Return why `controller_role` gave none, and the remedy."""
        name = _controller_name(self.owner(rental))
        return self._absence(name, self._look_up(name))

    def check(self, owner: str) -> Finding:
        """Return the line for `gpulaunch doctor`. Runs work without the role, so it never fails."""
        name, subject = _controller_name(owner), "controller's role"
        if exists := self._look_up(name):
            return Finding(subject, True, name)
        text = f"runs are supervised from this computer, as {self._absence(name, exists)}"
        return Finding(subject, True, text)

    def prove(self, rental: Rental, count: int, instance: str = "") -> None:
        """Raise CloudError unless our keys may rent such machines, and release the `instance`.

        It changes nothing, and needs no capacity. The instance is one of the owner's, in the
        region of the first offer or of another.
        """
        for _ in tries(settle_seconds()):  # A new policy takes a while to hold everywhere.
            try:
                return self._try_out(rental, count, instance)
            except CloudError as error:
                if not error.is_denial:
                    raise
                denial = error
        options = ["--role", rental.role] if rental.role else []
        if rental.shared_fs:
            options.append("--shared-fs")
        raise CloudError(
            "the controller's role does not allow this job",
            *str(denial).split("\n")[:2],
            f"To bring the role up to date, run: {self._init_command(*options)}",
            code=denial.code,
            is_denial=True,
        )

    def plan(self, owner: str, grants: Grants) -> list[Role]:
        """Return the roles to make. The controller's is last, so it never exists half ready."""
        roles = self._roles
        for name in grants.roles:
            if name.rpartition("/")[2].lower().startswith(_CONTROLLER):
                raise UsageError(
                    f"{name} is a controller's role, and so cannot be for a job's machines",
                    "With it, any code that runs on them could rent machines.",
                )

        def policy(purpose: str, document: Document) -> Policy:
            return Policy(f"gpulaunch-{_in_a_name(owner)}-{_digest(purpose)}", purpose, document)

        def bucket(verb: str, url: str, may_write: bool) -> Policy:
            name, _, folder = url.partition("://")[2].partition("/")
            return policy(f"{verb} {url}", roles.bucket_policy(name, folder, may_write))

        buckets = [bucket("read", url, False) for url in grants.data]
        buckets += [bucket("read and write", url, True) for url in grants.stores]
        own = [policy(f"rent, stop and release the machines of {owner}", roles.jobs_policy(owner))]
        for name in dict.fromkeys([_machines_name(owner), *grants.roles]):
            own.append(policy(f"give machines the role {name}", roles.pass_policy(name)))
        if grants.shared_fs:
            own.append(policy("make and connect file systems", roles.shared_fs_policy(owner)))
        controller = Role(_controller_name(owner), "controllers", [*own, *buckets])
        if not buckets:
            return [controller]
        return [Role(_machines_name(owner), "machines", buckets), controller]

    def requests(self, plan: Sequence[Role]) -> list[Request]:
        return [request for role in plan for request in self._roles.requests(role)]

    def make(self, plan: Sequence[Role]) -> None:
        """Make the roles, or bring them up to date. After a failure, it can be repeated."""
        try:
            for request in self.requests(plan):
                if not self._roles.create(request) and request.update:
                    self._roles.create(request.update)
        except CloudError as error:
            if error.is_denial:
                remedy = "If you may not make roles, give an administrator the output of --print."
            elif error.code.startswith("LimitExceeded"):
                remedy = (
                    "A role holds only so many policies. Delete those that you no longer need in "
                    "the cloud's console, and name one folder that holds the others."
                )
            else:
                raise
            problem = str(error).split("\n")[0]
            raise CloudError(problem, remedy, code=error.code, is_denial=error.is_denial) from None

    def shell_command(self, request: Request) -> str:
        """Return the request for the cloud's own CLI, followed by its update in case it fails."""
        text = shlex.join(self._roles.command(request))
        return f"{text} ||\n{self.shell_command(request.update)}" if request.update else text

    def user_policy(self, plan: Sequence[Role]) -> Document:
        """Return what the owner's own user needs in order to use the roles."""
        documents = [self._roles.lookup_policy(plan[-1].name)]
        documents += [self._roles.pass_policy(role.name) for role in plan]
        return {**documents[0], "Statement": [s for each in documents for s in each["Statement"]]}

    def _try_out(self, rental: Rental, count: int, instance: str) -> None:
        service = self._service
        found = requirements.candidates(service, rental, count)
        self._roles.try_renting(requirements.sample_order(service, found, count))
        own = tags.of_owner(found.owner)
        service.resources(found.offers[0].region, own)
        if rental.shared_fs:
            service.storage(found.offers[0].region).file_systems(found.owner)
        for region in dict.fromkeys(offer.region for offer in found.offers):
            if instance in {each.id for each in service.instances(region, own)}:
                self._roles.try_releasing(region, instance)

    def _look_up(self, name: str) -> bool | None:
        """Return whether the role exists; None if we may not ask, as under earlier policies."""
        try:
            return self._roles.exists(name)
        except CloudError as error:
            if not error.is_denial or error.code == NO_CREDENTIALS:
                raise
        return None

    def _absence(self, name: str, exists: bool | None) -> str:
        if exists is None:
            remedy = f"Give an administrator the output of: {self._init_command('--print')}"
            return f"you may not look up the role {name}\n  {remedy}"
        return f"there is no role {name}\n  To make it, run: {self._init_command()}"

    def _init_command(self, *options: str) -> str:
        return shlex.join(["gpulaunch", "init", "--cloud", self._service.name, *options])


def _controller_name(owner: str) -> str:
    return _CONTROLLER + _in_a_name(owner)


def _machines_name(owner: str) -> str:
    return _MACHINES + _in_a_name(owner)


def _in_a_name(owner: str) -> str:
    """Names take fewer characters than an owner does, and ignore case. No two owners share one."""
    plain = re.sub("[^a-z0-9-]", "-", owner.lower())
    if plain == owner and len(owner) <= _LONGEST_OWNER:
        return owner
    digest = _digest(owner)
    return f"{plain[: _LONGEST_OWNER - len(digest) - 1]}-{digest}"


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
