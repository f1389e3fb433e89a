"""gpulaunch cost and extend"""

import time
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import click

from ...clouds import registry
from ...clouds.base import RentedJob
from ...clouds.billing import Bill, Limits, archived
from ...cluster import machines
from ...cluster.connection import Connection
from ...errors import JobError, MachineError, UsageError
from ...formatting import money_text
from ...parallel import on_all
from ...runs import handle, limits, tolerant
from ...runs.cost import receipt
from ...runs.record import RunRecord, live_run, run_names
from ...spec import kinds, units
from ...spec.run import check_name
from .. import console, listing, mirrors, options
from ..views import summary


@click.command()
@click.argument("name", required=False, shell_complete=options.job_names)
@options.as_json
def cost(name: str | None, as_json: bool) -> None:
    """Show what each job has cost; with NAME, also a receipt for each of its runs.

    It is compute alone, at the prices at which the machines were rented: an estimate, not a bill.
    """
    mirrors.refresh_all([name] if name else run_names())
    listing.every_job(name and check_name(name))  # To learn which have ended or are damaged.
    bills = [*archived(name or "*", console.warn), *(job.bill for job in registry.rented_jobs())]
    found = [bill for bill in bills if bill.started and name in (None, bill.job)]
    jobs = [_bill_json(bill) for bill in sorted(found, key=lambda bill: bill.started)]
    runs = list(filter(None, map(tolerant.readable, tolerant.every_run(name)))) if name else []
    if name and registry.damage(name):
        runs = []  # Their receipts need the job's record.
    if name and not (jobs or tolerant.every_run(name) or registry.damage(name)):
        machines.require(name)
    if as_json:
        receipts = [{"run": run.number, **asdict(receipt(run))} for run in runs]
        console.as_json({"jobs": jobs, "runs": receipts})
        return
    if jobs:
        console.table(("NAME", "CLOUD", "STARTED", "MACHINE HOURS", "COST", "NOW"), map(_row, jobs))
    else:
        console.result("Nothing has been rented.")
    if len(jobs) > 1:
        for currency in dict.fromkeys(job["currency"] for job in jobs):
            costs = [job["cost"] for job in jobs if job["currency"] == currency]
            more = ", and some at an unknown price" if None in costs else ""
            console.result(f"In all: {money_text(sum(filter(None, costs)), currency)}{more}")
    for run in runs:
        console.result("\n".join([f"Run {run.number}: {run.state}", *summary.receipt_lines(run)]))


@click.command()
@options.job
@click.option("--time", "more_time", metavar="TIME", help="Add this to --max-time.")
@click.option("--cost", "more_cost", metavar="AMOUNT", help="Add this to --max-cost.")
@click.option("--idle-timeout", metavar="TIME|off", help="Set the job's idle limit.")
@options.as_json
@options.yes
def extend(name: str, as_json: bool, yes: bool, **flags: Any) -> None:
    """Move the limits of a job and of its run. With no option, show them and renew the lease."""
    given = options.given({key.removeprefix("more_"): value for key, value in flags.items()})
    seconds = given["time"].parse(units.duration) if "time" in given else 0
    more = given["cost"].parse(units.money) if "cost" in given else 0
    idle = None  # 0 turns the limit off.
    if "idle_timeout" in given:
        idle = kinds.TIME_LIMIT.parse(given["idle_timeout"]) or 0
    mirror = mirrors.in_charge(name)
    run = live_run(check_name(name))
    conns = machines.find(name, online=not mirror) if run else machines.require(name)
    cloud = run.spec.cloud if run else conns[0].cloud.name
    job = registry.rented_job(cloud, name)
    of_run = limits.own_limits(run) if run else Limits()
    of_job = job.limits if job else Limits()
    missing = {
        "--max-time": seconds and not (of_run.ends or of_job.ends),
        "--max-cost": more and not (of_run.max_cost or of_job.max_cost),
        "idle limit that can be set from here": idle is not None
        and not (job and (job.rental or mirror)),
    }
    for what, is_missing in missing.items():
        if is_missing:
            raise UsageError(f"{name} has no {what}, so there is nothing to extend")
    if job and given:
        rate = money_text(job.bill.rate(), job.bill.currency)
        warning = f"{name} costs {rate} an hour, and may then go on for longer."
        console.confirm_cost(cloud, [warning], yes)
    with handle.settled(run):
        if mirror := mirror or mirrors.in_charge(name):
            words = {key.removeprefix("more_"): value for key, value in flags.items()}
            mirror.command("extend", name, *mirrors.flags(**words, yes=True))
            mirror.update()
        else:
            _extend_here(name, run, job, conns, (seconds, more, idle))
    job = registry.rented_job(cloud, name)
    shown = {
        "name": name,
        "run_deadline": limits.deadline(run) if run else None,
        "deadline": job.limits.deadline if job else None,
        "max_cost": job.limits.max_cost if job else None,
        "idle_timeout": job.idle_timeout if job else None,
    }
    text = "\n".join(summary.limit_lines(job, run)) or f"{name} has no limits."
    console.report(as_json, shown, text)


def _extend_here(
    name: str,
    run: RunRecord | None,
    job: RentedJob | None,
    conns: Sequence[Connection],
    changes: tuple[float, float, float | None],
) -> None:
    seconds, more, idle = changes
    if run:
        limits.extend(run, seconds, more)
    try:
        if job:
            registry.account(job.cloud).extend(name, seconds, more, idle)
        if run and run.launched and not run.files.is_supervised:
            on_all(conns, lambda conn: limits.send_deadline(run, conn))
    except JobError as error:
        raise MachineError(
            f"not all machines have the new limits: {error}",
            f"They keep the old ones until this works: gpulaunch extend {name}",
        ) from None


def _bill_json(bill: Bill) -> dict[str, Any]:
    now = time.time()
    return {
        "name": bill.job,
        "cloud": bill.cloud,
        "started": bill.started,
        "machine_hours": sum((span.end or now) - span.start for span in bill.spans) / 3600,
        "cost": bill.cost(0, now),
        "rate": bill.rate(),
        "currency": bill.currency,
    }


def _row(job: dict[str, Any]) -> list[object]:
    started = time.strftime("%Y-%m-%d %H:%M", time.localtime(job["started"]))
    rate = "" if job["rate"] == 0 else f"{money_text(job['rate'], job['currency'])} an hour"
    total = money_text(job["cost"], job["currency"])
    return [job["name"], job["cloud"], started, f"{job['machine_hours']:.2f}", total, rate]
