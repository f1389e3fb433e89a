"""gpulaunch ls and status"""

import time
from collections.abc import Sequence
from typing import Any

import click

from ...clouds import registry
from ...clouds.base import RUNNING, STARTING, STOPPED, Machine
from ...cluster import machines
from ...cluster.connection import Connection
from ...errors import CloudError, UnreadableRecord
from ...formatting import count_text, duration_text, money_text
from ...runs import risks, tolerant
from ...runs.record import RunRecord, run_names
from ...spec.run import CLOUDS, check_name
from ...sweeps import lookup
from .. import console, listing, mirrors, options, still_billing
from ..views import safety, summary


@click.command()
@click.option("--all", "everything", is_flag=True, help="Also jobs whose machines are gone.")
@click.option("--cloud", metavar="|".join(CLOUDS), help="Only these; it is searched by tags too.")
@click.option("--region", metavar="NAME,...", help="Where to search. [default: all]")
@options.as_json
def ls(everything: bool, as_json: bool, **flags: Any) -> None:
    """List the jobs."""
    cloud = options.given(flags)["cloud"].choice(CLOUDS) if flags["cloud"] else None
    listing.search(cloud, flags, must=True)
    mirrors.refresh_all(run_names())
    found = listing.every_job()
    supervised = {m.job for each in registry.ACCOUNTS for m in listing.controllers_on(each)}
    rented = (name for each in registry.ACCOUNTS for name in registry.job_names(each))
    names = {*found, *run_names(), *supervised, *filter(still_billing.nat_gateway, rented)}
    jobs = [job_json(name, found.get(name, [])) for name in sorted(names)]
    known = [job for job in jobs if cloud in (None, job["cloud"])]
    jobs = [job for job in known if everything or job["state"] != "released"]
    if as_json:
        console.as_json(jobs)
    elif not jobs:
        ended = " For those that have ended: gpulaunch ls --all" if known else ""
        console.say(f"There are no jobs.{ended}")
    else:
        heads = ("NAME", "CLOUD", "STATE", "MACHINES", "GPUS", "AGE", "LAST RUN", "BILLING")
        width = len(heads) if any(job["billing"] for job in jobs) else len(heads) - 1
        console.table(heads[:width], (_row(job)[:width] for job in jobs))
        for job in jobs:
            if job["risks"]:
                found_risks = {risk["kind"]: risk for risk in job["risks"]}
                console.result("\n".join([f"{job['name']}:", *safety.risk_lines(found_risks)]))
    for job in known:
        if job["state"] == "released" and job["run"] and (where := job["run"]["controller"]):
            name, where = job["name"], "its controller" if where == "cloud" else where
            console.say(f"The results of {name} are on {where}. Run: gpulaunch attach {name}")
    listing.warn_of_empty_jobs(found)


@click.command()
@options.job
@click.option("--watch", is_flag=True, help="Keep a table of the machines up to date during a run.")
@options.as_json
def status(name: str, watch: bool, as_json: bool) -> None:
    """Show a job's machines and its last run."""
    if watch and as_json:
        raise click.UsageError("--watch and --json exclude each other")
    if sweep := lookup.find(name):
        from .. import sweeps

        return sweeps.status(sweeps.opened(sweep), watch, as_json)
    mirror = mirrors.refresh(name, logs=watch)
    last = tolerant.last_run(check_name(name))
    if registry.damage(name) or (tolerant.every_run(name) and not last):
        # As `ls` does it, which names the damaged file.
        job = job_json(name, listing.every_job(name).get(name, []))
        size = count_text(job["machines"], "machine")
        console.report(as_json, {**job, "tasks": []}, f"{name}: {job['state']}, {size}")
        return
    if watch and last and not last.is_over:
        from ..views import live

        live.watch(last.files, mirrors.keeping_up(last))
        last = last.files.load()
    if not last or last.is_over:
        for cloud in registry.ACCOUNTS:
            listing.controllers_on(cloud, name)
    try:
        # A controller's supervisor has just said which machines there are.
        is_told = bool(mirror and last and not last.is_over and not last.files.unwatched_since)
        is_known = last or registry.with_controllers(name) or still_billing.nat_gateway(name)
        conns = machines.find(name, online=not is_told) if is_known else machines.require(name)
    except CloudError as error:
        _as_last_seen(error)
        conns = machines.find(name, online=False)
    job = job_json(name, conns)
    tasks = [
        {
            "index": conn.index,
            "state": conn.machine.state,
            "host": conn.machine.public_address,
            "address": conn.facts.address,
            "gpus": conn.facts.gpus,
            "workdir": conn.facts.workdir,
            "id": conn.machine.id or None,
            "note": conn.machine.note or None,
        }
        for conn in conns
    ]
    if as_json:
        console.as_json({**job, "tasks": tasks})
        return
    size = count_text(len(conns), "machine")
    where = f" on the {job['cloud']} cloud" if job["cloud"] else ""
    console.result(f"{name}: {job['state']}, {size}{where}")
    if tasks:
        keys = ("index", "state", "host", "address", "gpus", "workdir")
        heads = ("MACHINE", "STATE", "HOST", "ADDRESS", "GPUS", "WORKDIR")
        console.table(heads, ([task[key] for key in keys] for task in tasks))
    if job["region"]:
        market = "spot" if job["spot"] else "on-demand"
        console.result(f"{market} {job['instance_type']} in {job['zone']}: {job['billing']}")
    elif job["billing"]:
        console.result(f"Still billing: {job['billing']}")
    rented = registry.rented_job(job["cloud"], name) if job["cloud"] else None
    for line in summary.limit_lines(rented, last):
        console.result(line)
    if last:
        lines = summary.summary(last, safety.existing(conns))
        left = [f"  left behind  {line}" for line in console.abridged(last.left_behind) if conns]
        console.result("\n".join([*lines, *left, *filter(None, [last.error])]))
    else:
        for line in safety.risk_lines(risks.of_job(job["cloud"], name, None)):
            console.result(line)


def job_json(name: str, conns: Sequence[Connection]) -> dict[str, Any]:
    name = conns[0].machine.job if conns else name
    last = tolerant.last_run(name)
    controllers = [machine for _, machine in registry.known_controllers(name)]
    states = {machine.state for machine in [conn.machine for conn in conns] or controllers}
    if (last and not last.is_over) or (
        not last and (_is_supervised(name) or lookup.is_going(name))
    ):
        state = "running"
    else:
        names = {STARTING: "starting", RUNNING: "idle", STOPPED: "stopped"}
        state = next((word for key, word in names.items() if key in states), "released")
    cloud = conns[0].cloud.name if conns else last.spec.cloud if last else _cloud_of(name)
    rented = _rented_json([conn.machine for conn in conns if conn.machine.region], controllers)
    if gateway := still_billing.nat_gateway(name):
        rented["billing"] = "; ".join(filter(None, [rented["billing"], gateway]))
        state = "idle" if state == "released" else state
    return {
        "name": name,
        "cloud": cloud,
        "state": state,
        "machines": len(conns),
        "gpus": sum(conn.facts.gpus for conn in conns),
        "created": conns[0].machine.created if conns else None,
        "run": _run_json(last, conns) if last else None,
        "risks": safety.risks_json(risks.of_job(cloud, name, last)),
        **rented,
    }


def _cloud_of(name: str) -> str | None:
    """Return the cloud of a job that has a record, though it shows no machines."""
    clouds = [cloud for cloud in registry.ACCOUNTS if name in registry.job_names(cloud)]
    return next(iter(clouds or dict(registry.with_controllers(name))), None)


def _is_supervised(name: str) -> bool:
    return any(files.is_supervised for files in tolerant.every_run(name)[-1:])


def _run_json(record: RunRecord, conns: Sequence[Connection]) -> dict[str, Any] | None:
    try:
        return summary.run_json(record, safety.existing(conns))
    except (UnreadableRecord, OSError) as error:  # Its receipt comes from the job's records.
        console.warn(f"run {record.number} of {record.name} cannot be shown in full: {error}")
        return None


def _rented_json(rented: Sequence[Machine], controllers: Sequence[Machine]) -> dict[str, Any]:
    first = rented[0] if rented else None
    prices = [machine.price for machine in rented if machine.state != STOPPED or machine.bills]
    rate = None if None in prices or not first else round(sum(filter(None, prices)), 6)
    billing = [f"{money_text(rate, first.currency)} an hour"] if first and prices else []
    if set(prices) == {0}:
        billing = ["prepaid"]
    if stopped := [machine for machine in rented if machine.state == STOPPED and not machine.bills]:
        billing.append(f"{count_text(len(stopped), 'disk')} of stopped machines")
    billing += dict.fromkeys(machine.note for machine in rented if machine.bills)
    billing += map(still_billing.controller_text, controllers)
    keys = ("region", "zone", "instance_type", "spot", "currency")
    return {
        **{key: getattr(first, key) if first else None for key in keys},
        "price": rate,
        "billing": "; ".join(billing) or None,
        "controllers": [_controller_json(machine) for machine in controllers],
    }


def _controller_json(machine: Machine) -> dict[str, Any]:
    keys = ("id", "state", "region", "instance_type", "price", "currency")
    return {key: getattr(machine, key) for key in keys}


def _as_last_seen(error: CloudError) -> None:
    console.warn(f"{error}\n  Its machines are shown as they were last seen.")


def _row(job: dict[str, Any]) -> list[object]:
    age = duration_text(time.time() - job["created"]) if job["created"] else ""
    last = tolerant.last_run(job["name"])
    run = f"{last.number}: {summary.state_text(last)}" if last else ""
    checkpoint = job["run"]["checkpoint"] if job["run"] else None
    if checkpoint and last and last.launched and not checkpoint["is_protected"]:
        run += ", unprotected"
    facts = [job[key] for key in ("name", "cloud", "state", "machines", "gpus")]
    return [*facts, age, run, job["billing"] or ""]
