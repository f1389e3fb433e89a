"""A job's machines: finding them by name, bringing them up, and giving them back."""

from collections.abc import Sequence

from .. import store
from ..clouds import registry
from ..clouds.base import STOPPED, Cloud, Machine, Request
from ..errors import MachineError, UsageError, machines_text
from ..parallel import on_all
from ..spec.run import check_name
from ..spec.units import count_text
from .link import Link, new_name

_ANOTHER_NAME = "Choose another name, or release the job first: gpulaunch down {}"


def find(name: str, cloud: str | None = None) -> list[Link]:
    """All machines of the job with this name; none if there is no such job."""
    check_name(name)
    for provider in [registry.get(cloud)] if cloud else registry.every():
        if machines := provider.machines(name):
            return [Link(provider, machine) for machine in machines]
    return []


def every_job() -> dict[str, list[Link]]:
    jobs: dict[str, list[Link]] = {}
    for provider in registry.every():
        for machine in provider.machines():
            jobs.setdefault(machine.job, []).append(Link(provider, machine))
    return jobs


def require(name: str, cloud: str | None = None) -> list[Link]:
    links = find(name, cloud)
    if not links:
        raise UsageError(f"there is no job called {name}", "See what there is: gpulaunch ls")
    return links


def cloud_of(name: str, chosen: str | None) -> str:
    """The cloud for a job: its own if it exists, else the chosen one, else local."""
    links = find(name)
    if links and chosen not in (None, links[0].cloud.name):
        raise UsageError(
            f"the job {name} exists on the {links[0].cloud.name} cloud, not on {chosen}",
            _ANOTHER_NAME.format(name),
        )
    return links[0].cloud.name if links else chosen or "local"


def reusable(cloud: Cloud, name: str, request: Request) -> list[Machine]:
    """The existing machines that meet a request; none if the job has to be made."""
    machines = cloud.machines(check_name(name))
    if not machines:
        return []
    remedy = _ANOTHER_NAME.format(name)
    count = request.count or len(request.hosts) or machines[-1].facts.index + 1
    if missing := set(range(count)) - {machine.facts.index for machine in machines}:
        raise UsageError(
            f"the job {name} exists with {count_text(len(machines), 'machine')}, "
            f"and lacks {machines_text(missing)}",
            remedy,
        )
    for what in ("instance_type", "image"):
        wanted, found = getattr(request, what), getattr(machines[0], what)
        if wanted and wanted != found:
            raise UsageError(f"the job {name} exists with {what} {found!r}, not {wanted!r}", remedy)
    for machine, line in zip(machines[:count], request.hosts, strict=False):
        if machine.host != line:
            raise UsageError(f"the hosts file has {line} in place of {machine.host}", remedy)
    return machines[:count]


def bring_up(cloud: Cloud, name: str, request: Request, job_id: str | None = None) -> list[Link]:
    """Running machines for a request: the job's own, or new ones that carry `job_id`."""
    with store.lock(f"job-{check_name(name)}"):
        machines = reusable(cloud, name, request)
        machines = machines or cloud.create(name, job_id or new_name(), request)
        links = [Link(cloud, machine) for machine in machines]
    start(links)
    return links


def start(links: Sequence[Link]) -> None:
    """Start those that are stopped, and return when all accept commands."""

    def start_one(link: Link) -> None:
        if link.machine.state == STOPPED:
            link.cloud.start(link.machine)
        link.call("clock")

    on_all(links, start_one)


def stop(links: Sequence[Link]) -> None:
    with store.lock(f"job-{links[0].machine.job}"):
        on_all(links, lambda link: link.cloud.stop(link.machine))
    for link in links:
        link.close()


def release(links: Sequence[Link], forget: bool = False) -> list[Link]:
    """With `forget`, a machine that cannot be reached is dropped from the job all the same.

    Returns those.
    """
    forgotten = []

    def release_one(link: Link) -> None:
        try:
            link.cloud.release(link.machine)
        except (MachineError, OSError) as error:
            if not forget:
                advice = f"To give up on it: gpulaunch down {link.machine.job} --forget"
                raise MachineError(str(error), advice) from None
            link.cloud.forget(link.machine)
            forgotten.append(link)

    with store.lock(f"job-{links[0].machine.job}"):
        on_all(links, release_one)
    for link in links:
        link.close()
    return forgotten
