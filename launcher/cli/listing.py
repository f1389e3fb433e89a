"""Finding all jobs for `ls`. Trouble with one job is a warning, and hides no other."""

from collections import Counter
from collections.abc import Collection, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from .. import state_dir
from ..clouds import registry
from ..clouds.base import Cloud, Machine
from ..cluster import machines
from ..cluster.connection import Connection
from ..errors import CloudError, GpulaunchError, UnreadableRecord
from ..runs import tolerant
from ..spec.run import is_name
from ..timeouts import stuck_seconds
from . import accounts, console, still_billing


def search(
    cloud: str | None, flags: Mapping[str, Any], must: bool = False
) -> tuple[Counter[str], list[str]]:
    """Search by tags if the flags ask for it. Returns each name's jobs, and where that failed.

    With `must`, a cloud that cannot be searched at all is an error.
    """
    names: Counter[str] = Counter()
    unsearched: list[str] = []
    if cloud not in registry.ACCOUNTS and not flags["region"]:
        return names, unsearched
    for account, chosen in accounts.each(flags):
        try:
            with state_dir.impatient(stuck_seconds()):
                found = accounts.search(account, chosen, flags)
        except CloudError as error:
            known = [
                n for name in registry.job_names(account.name) for n in still_billing.lines(name)
            ]
            if must:
                raise CloudError(str(error), *known) from None
            console.warn(f"{account.title} was not searched: {error}")
            unsearched.append(account.title)
        else:
            names.update(filter(is_name, found.namesakes.elements()))
            unsearched += sorted(found.failures)
    return names, unsearched


def every_job(only: str | None = None) -> dict[str, list[Connection]]:
    """Return the machines of each job as well as they can be told, and name damaged records."""
    for folder in sorted(state_dir.home().glob(f"runs/{only or '*'}")):
        for files in tolerant.every_run(folder.name):
            if problem := tolerant.damage(files):
                console.warn(f"{problem}\n  Once the run has ended, you can delete {files.folder}")
    clouds = registry.every(only or "")
    with state_dir.impatient(stuck_seconds()):
        return machines.by_job((cloud, _machines_on(cloud, only)) for cloud in clouds)


def controllers_on(cloud: str, only: str | None = None) -> list[Machine]:
    """Return the controllers that are known here, of one job or of all, as the cloud lists them."""
    found = []
    for name in (name for each, name in registry.with_controllers(only) if each == cloud):
        for problem in registry.controllers(cloud).damage(name):
            advice = f"The controller of {name} may bill. To find it: gpulaunch ls --cloud {cloud}"
            console.warn(f"{problem}\n  {advice}")
        try:
            with state_dir.impatient(stuck_seconds()):
                found += registry.controllers(cloud).known(name)
        except (GpulaunchError, OSError) as error:
            console.warn(f"{error}\n  The controller of {name} is taken to be as it was last seen.")
            found += registry.controllers(cloud).known(name, online=False)
    return found


def warn_of_empty_jobs(listed: Collection[str]) -> None:
    """Name the rented jobs that show no machines, and yet were never released."""
    for cloud in registry.ACCOUNTS:
        for name in registry.job_names(cloud):
            if registry.with_controllers(name):  # The job has a row of its own.
                continue
            if name in listed or machines.is_changing(name) or tolerant.may_be_live(name):
                continue
            with suppress(UnreadableRecord, OSError):  # `every_job` has told of these.
                if gateway := still_billing.nat_gateway(name):
                    console.warn(
                        f"{name} has no machines on {cloud}, but still has {gateway}. "
                        f"Run: gpulaunch down {name}"
                    )
                elif registry.rented_job(cloud, name):
                    console.warn(
                        f"{name} shows no machines on {cloud}, but was not released, so something "
                        f"of it may still bill, at an unknown rate. Run: gpulaunch down {name}"
                    )


def _machines_on(cloud: Cloud, only: str | None) -> list[Machine]:
    found = []
    unasked: dict[str, list[str]] = {}  # The jobs that each of the cloud's errors is about.
    for name in registry.job_names(cloud.name):
        if only not in (None, name):
            continue
        trouble = registry.damage(name)
        try:
            if not trouble:
                found += cloud.machines(name)
        except CloudError as error:
            unasked.setdefault(str(error), []).append(name)
            found += cloud.machines(name, online=False)
        except (UnreadableRecord, OSError) as error:
            trouble = [f"the records of {name} cannot be kept up to date: {error}"]
        if trouble:
            found += _without_records(cloud, name, trouble)
    for problem, names in unasked.items():
        bills = [line for name in names for line in still_billing.lines(name)]
        console.warn(
            "\n  ".join([problem, "Its machines are shown as they were last seen.", *bills])
        )
    return found


def _without_records(cloud: Cloud, name: str, trouble: list[str]) -> list[Machine]:
    found = []
    if cloud.capabilities.bills:
        job = registry.by_tags(cloud.name, name)
        try:
            if job.find(partial(accounts.rental, {}, cloud.name)):
                found = job.machines()
        except GpulaunchError as error:
            trouble = [*trouble, f"Its machines are not shown: {error}"]
    else:
        found = [
            m for c in registry.unrented(name) if c.name == cloud.name for m in c.readable(name)
        ]
    advice = still_billing.lines(name) or [f"To release the job, run: gpulaunch down {name}"]
    console.warn("\n  ".join([*trouble, *advice]))
    return found
