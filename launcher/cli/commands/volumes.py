"""gpulaunch volumes"""

from collections.abc import Iterator, Mapping
from typing import Any

import click

from ...clouds import registry
from ...clouds.account import ALL_REGIONS, Recipe, Volume, Volumes, volumes_command
from ...errors import UsageError
from ...formatting import count_text, size_text
from ...runs.record import latest_run
from ...spec import kinds, settings
from ...spec.document import Value
from ...spec.limits import MOST_MACHINES
from ...spec.rental import Rental
from ...spec.run import check_name
from .. import accounts, console, options

_region = click.option(
    "--region", metavar="NAME,...|all", help="Where to look. [default: the configured one]"
)


@click.group(invoke_without_command=True)
@accounts.cloud_option
@_region
@options.as_json
@click.pass_context
def volumes(context: click.Context, /, as_json: bool, **flags: Any) -> None:
    """List your data disks and shared file systems, or make and delete them."""
    if not context.invoked_subcommand:
        context.invoke(_list, as_json=as_json, **flags)
    elif as_json or any(flags.values()):
        raise UsageError(f"options go after `{context.invoked_subcommand}`")


@volumes.command("list")
@accounts.cloud_option
@_region
@options.as_json
def _list(as_json: bool, **flags: Any) -> None:
    """List your data disks and shared file systems. All of them bill."""
    _show([row for storage, _ in _regions(flags) for row in _rows(storage)], as_json)


@volumes.command("create")
@click.argument("name")
@click.option("--snapshot", metavar="ID", required=True, help="What each disk is a copy of.")
@click.option("--zone", metavar="NAME", help="Where the machines will have to be.")
@click.option(
    "--count",
    type=click.IntRange(1, MOST_MACHINES),
    default=1,
    metavar="N",
    help="How many the zone should have in all. [default: 1]",
)
@click.option("--size", metavar="SIZE", help="Of each disk. [default: the snapshot's]")
@click.option("--fast", is_flag=True, help="Pay for faster disks.")
@options.settings_flags("tag")
@accounts.cloud_option
@options.as_json
@options.yes
def _create(
    name: str,
    snapshot: str,
    count: int,
    size: str | None,
    fast: bool,
    as_json: bool,
    yes: bool,
    **flags: Any,
) -> None:
    """Make one disk for each machine. Those that the set has in the zone count."""
    gib = kinds.DISK_SIZE.parse(Value.of(size, "--size")) if size else None
    (storage, zones), *others = _regions(flags)
    if others or len(zones) != 1:
        raise UsageError("a disk lives in one zone of one cloud", "Name both: --cloud, --zone.")
    zone, rental = zones[0], accounts.rental(flags, storage.cloud)
    registry.account(storage.cloud).check_tags(rental)
    in_zone = [disk for disk in storage.disks(check_name(name)) if disk.zone == zone]
    if other := next((disk for disk in in_zone if disk.snapshot != snapshot), None):
        raise UsageError(
            f"the disks of {name} in {zone} are copies of {other.snapshot}, not of {snapshot}",
            "Choose another name, or delete those first.",
        )
    if (missing := count - len(in_zone)) > 0:
        what = f"this makes {count_text(missing, 'disk')} from {snapshot} in {zone}"
        delete = volumes_command(storage.cloud, storage.region, "delete", name)
        cost = f"They bill by the hour, attached or not, until: {delete}"
        console.confirm(what, [cost], "Go ahead?", yes)
        storage.create(
            Recipe(name, zone, snapshot, gib, fast, rental.encrypt_disk, rental.tags), missing
        )
    _show(list(_disk_rows(storage, storage.disks(name))), as_json)


@volumes.command("delete")
@click.argument("name")
@accounts.cloud_option
@_region
@options.as_json
@options.yes
def _delete(name: str, as_json: bool, yes: bool, **flags: Any) -> None:
    """Delete a set of disks by its name, or one disk or file system by its id."""
    storages = [storage for storage, _ in _regions(flags)]
    disks = [(s, disk) for s in storages for disk in s.disks() if name in (disk.name, disk.id)]
    systems = []
    if not disks:
        systems = [(s, fs) for s in storages for fs in s.file_systems() if fs.id == name]
    if not disks and not systems:
        regions = ", ".join(storage.region for storage in storages)
        see = f"See: {volumes_command(storages[0].cloud, ALL_REGIONS)}"
        raise UsageError(f"you have nothing called {name} in {regions}", see)
    users = {s.jobs().get(disk.holder) or disk.holder for s, disk in disks if disk.holder}
    users.update(job for storage, _ in systems for job in _sharers(storage))
    if users:
        raise UsageError(f"{name} is in use by {', '.join(sorted(users))}", "Release that first.")
    lines = [f"{disk.id} ({disk.size} GiB, {disk.zone})" for _, disk in disks]
    lines += [f"{system.id} ({size_text(system.size)} of files)" for _, system in systems]
    problem = "this deletes, with all that they hold:"
    console.confirm(problem, console.abridged(lines), "Go ahead?", yes)
    for storage, disk in disks:
        storage.delete_disk(disk)
    for storage, system in systems:
        storage.delete_file_system(system)
    deleted = [disk.id for _, disk in disks] + [system.id for _, system in systems]
    console.report(as_json, {"deleted": deleted}, f"Deleted {', '.join(deleted)}.")


def _regions(flags: Mapping[str, Any]) -> list[tuple[Volumes, tuple[str, ...]]]:
    """Return each region's volumes, with the zones that were asked for.

    They are of the cloud that is named or configured, or else of all that have credentials.
    """
    named = settings.resolve(options.given(flags)).get("cloud")
    if named in registry.ACCOUNTS:
        flags = {**flags, "cloud": named}
    found = []
    for account, chosen in accounts.each(flags):
        rental = Rental.of(chosen)
        found += [(storage, rental.zone) for storage in account.volumes(rental)]
    return found


def _sharers(storage: Volumes) -> Iterator[str]:
    """Yield the jobs that may have the file system mounted. Only their own client knows."""
    for name in set(storage.jobs().values()):
        job = registry.rented_job(storage.cloud, name)
        last = latest_run(name)
        is_unshared = job and job.rental and not job.rental.shared_fs
        if not is_unshared or (last and last.spec.rental.shared_fs):
            yield name


def _rows(storage: Volumes) -> Iterator[dict[str, Any]]:
    yield from _disk_rows(storage, storage.disks())
    for system in storage.file_systems():
        yield _row(storage, "shared-fs", system.id, system.state, system.size)


def _disk_rows(storage: Volumes, disks: list[Volume]) -> Iterator[dict[str, Any]]:
    jobs = storage.jobs() if any(disk.holder for disk in disks) else {}
    for disk in disks:
        row = _row(storage, "disk", disk.id, disk.state, disk.size << 30)
        row |= {"name": disk.name, "zone": disk.zone, "snapshot": disk.snapshot}
        yield row | {"instance": disk.holder or None, "job": jobs.get(disk.holder)}


def _row(storage: Volumes, kind: str, id: str, state: str, size: int) -> dict[str, Any]:
    where = {"cloud": storage.cloud, "region": storage.region}
    unset = dict.fromkeys(("name", "zone", "snapshot", "instance", "job"))
    return {"kind": kind, "id": id, "state": state, "bytes": size, **where, **unset}


def _show(rows: list[dict[str, Any]], as_json: bool) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        size = f"{row['bytes'] >> 30} GiB" if row["kind"] == "disk" else size_text(row["bytes"])
        where = row["zone"] or row["region"]
        user = row["job"] or row["instance"] or ""
        return [row["name"] or "(shared)", row["id"], row["cloud"], where, size, row["state"], user]

    if as_json:
        console.as_json(rows)
    elif rows:
        console.table(["NAME", "ID", "CLOUD", "WHERE", "SIZE", "STATE", "JOB"], map(cells, rows))
    else:
        console.result("You have no data disks or shared file systems there.")
