"""gpulaunch gc"""

from collections.abc import Collection, Sequence
from typing import Any

import click

from ...clouds import registry
from ...clouds.account import Account, Resource
from ...clouds.base import Machine, RentedJob
from ...cluster import machines
from ...errors import CloudError
from ...formatting import count_text
from ...runs import tolerant
from ...runs.controller import leftovers
from ...spec.sweep import MOST_PARALLEL
from ...sweeps.record import job_names
from .. import accounts, console, listing, options


@click.command()
@accounts.cloud_option
@click.option("--region", metavar="NAME,...", help="Where to look. [default: all]")
@click.option("--dry-run", is_flag=True, help="Only list what would be deleted.")
@options.as_json
@options.yes
def gc(dry_run: bool, as_json: bool, yes: bool, **flags: Any) -> None:
    """Find what your jobs have left in the clouds, and delete it.

    That is addresses, disks, groups and NAT gateways that no machine needs. Machines are only
    listed: `down` releases them. Nothing is touched that lacks your gpulaunch tags.
    """
    found: list[tuple[Account, Resource]] = []
    unused: list[tuple[str, Machine]] = []
    ended = []
    for account, chosen in accounts.each(flags):
        known = registry.rented_jobs((account.name,))
        busy = set(filter(_may_be_busy, registry.job_names(account.name)))
        search = accounts.search(account, chosen, flags)
        busy |= search.supervised
        # A controller's tags do not say whether it has a sweep, which rents jobs of its own.
        busy.update(job for name in search.supervised for job in job_names(name, MOST_PARALLEL))
        known += _only_found_now(account, known, busy)
        found += [(account, left) for left in account.leftovers(search, busy)]
        unused += _unused_controllers(account)
        for name, count in sorted(search.jobs.items()):
            size = f"{count_text(count, 'machine')} on {account.name}"
            console.say(f"{name} has {size}; `gpulaunch down {name}` releases them.")
        for job in known:
            is_ours = job.account == search.account
            was_searched = is_ours and search.instances.keys() >= set(job.regions)
            if was_searched and job.job not in {*busy, *search.jobs}:
                ended.append(job)
    rows = [_json(account, resource) for account, resource in found]
    of_controllers = [_controller_json(cloud, machine) for cloud, machine in unused]
    rows = [*of_controllers, *rows]
    if not dry_run:
        if rows:
            lines = [f"{_text(row)} on {row['cloud']}" for row in rows]
            console.confirm("these are left over:", lines, "Delete them?", yes)
        for row, (name, machine) in zip(of_controllers, unused, strict=True):
            registry.controllers(name).release(machine)
            row["deleted"] = True
        for row, (account, resource) in zip(rows[len(unused) :], found, strict=True):
            row["deleted"] = account.delete(resource)
        for job in ended:
            cloud = registry.get(job.cloud)
            if not cloud.machines(job.job):
                machines.close(cloud, job.job, job.job_id)
    undeleted = "would be deleted" if dry_run else "still in use"
    lines = [f"{_text(row)}: {'deleted' if row['deleted'] else undeleted}" for row in rows]
    console.report(as_json, rows, "\n".join(lines) or "Nothing is left over.")
    if not dry_run and any(row["bills"] and not row["deleted"] for row in rows):
        raise CloudError("some leftovers still bill", "Run `gpulaunch gc` again in a few minutes.")


def _unused_controllers(account: Account) -> list[tuple[str, Machine]]:
    """Return the controllers that no run needs, with their cloud, and name the others."""
    unused = []
    for machine in listing.controllers_on(account.name):
        name = machine.job
        if not (leftovers.may_hold_results(machine) or tolerant.may_be_live(name)):
            unused.append((account.name, machine))
        else:
            what = f"a {machine.state} controller on {account.name}, which may hold results"
            console.say(f"{name} has {what}; `gpulaunch down {name}` releases it.")
    return unused


def _only_found_now(
    account: Account, known: Sequence[RentedJob], busy: Collection[str]
) -> list[RentedJob]:
    """Return the jobs that the search has adopted. Some have nothing left but a NAT gateway."""
    names = {*busy, *(job.job for job in known)}
    jobs = registry.rented_jobs((account.name,))
    return [job for job in jobs if job.job not in names and not _may_be_busy(job.job)]


def _may_be_busy(name: str) -> bool:
    """Return whether a job may be about to get machines. With a damaged record, nobody knows."""
    runs = tolerant.every_run(name)[-1:]
    if damage := [*registry.damage(name), *filter(None, map(tolerant.damage, runs))]:
        advice = f"What {name} has is left alone. To release it, run: gpulaunch down {name}"
        console.warn("\n  ".join([*damage, advice]))
    return bool(damage) or machines.is_changing(name) or tolerant.may_be_live(name)


def _text(row: dict[str, Any]) -> str:
    job = "" if row["job"] is None else f" of {row['job']}"
    return f"{row['kind']} {row['id']}{job} in {row['region']}{' (billed)' if row['bills'] else ''}"


def _controller_json(cloud: str, machine: Machine) -> dict[str, Any]:
    where = {"cloud": cloud, "region": machine.region, "kind": "controller", "id": machine.id}
    return {**where, "job": machine.job, "bills": True, "deleted": False}


def _json(account: Account, resource: Resource) -> dict[str, Any]:
    return {
        "cloud": account.name,
        "region": resource.region,
        "kind": resource.kind,
        "id": resource.id,
        "job": account.job_of(resource),
        "bills": resource.bills,
        "deleted": False,
    }
