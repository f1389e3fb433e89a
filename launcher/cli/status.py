"""gpulaunch ls and status"""

import time
from collections.abc import Sequence
from typing import Any

import click

from ..clouds.base import RUNNING, STOPPED
from ..cluster import machines
from ..cluster.link import Link
from ..runs import record as records
from ..spec.run import check_name
from ..spec.units import count_text, duration_text
from . import console, options, report


@click.command()
@click.option("--all", "everything", is_flag=True, help="Also jobs whose machines are gone.")
@options.as_json
def ls(everything: bool, as_json: bool) -> None:
    """List the jobs."""
    found = machines.every_job()
    jobs = [job_json(name, found.get(name, [])) for name in sorted({*found, *records.names()})]
    jobs = [job for job in jobs if everything or job["state"] != "released"]
    if as_json:
        console.as_json(jobs)
    elif not jobs:
        console.say("There are no jobs.")
    else:
        heads = ("NAME", "CLOUD", "STATE", "MACHINES", "GPUS", "AGE", "LAST RUN")
        console.table(heads, map(_row, jobs))


@click.command()
@options.job
@options.as_json
def status(name: str, as_json: bool) -> None:
    """Show a job's machines and its last run."""
    last = records.latest(check_name(name))
    links = machines.find(name) if last else machines.require(name)
    job = job_json(name, links)
    tasks = [
        {
            "index": link.index,
            "state": link.machine.state,
            "host": link.machine.public_address,
            "address": link.facts.address,
            "gpus": link.facts.gpus,
            "workdir": link.facts.workdir,
        }
        for link in links
    ]
    if as_json:
        console.as_json({**job, "tasks": tasks})
        return
    size = count_text(len(links), "machine")
    console.result(f"{name}: {job['state']}, {size} on the {job['cloud']} cloud")
    if tasks:
        console.table(
            ("MACHINE", "STATE", "HOST", "ADDRESS", "GPUS", "WORKDIR"), map(_values, tasks)
        )
    if last:
        left = [f"  left behind  {line}" for line in console.some(last.left_behind) if links]
        console.result("\n".join([*report.summary(last), *left, *filter(None, [last.error])]))


def job_json(name: str, links: Sequence[Link]) -> dict[str, Any]:
    last = records.latest(name)
    states = {link.machine.state for link in links}
    if last and not last.is_over:
        state = "running"
    else:
        state = "idle" if RUNNING in states else "stopped" if STOPPED in states else "released"
    return {
        "name": name,
        "cloud": links[0].cloud.name if links else last.spec.cloud if last else None,
        "state": state,
        "machines": len(links),
        "gpus": sum(link.facts.gpus for link in links),
        "created": links[0].machine.created if links else None,
        "run": report.run_json(last) if last else None,
    }


def _row(job: dict[str, Any]) -> list[object]:
    age = duration_text(time.time() - job["created"]) if job["created"] else ""
    last = records.latest(job["name"])
    run = f"{last.number}: {report.state_text(last)}" if last else ""
    return [*(job[key] for key in ("name", "cloud", "state", "machines", "gpus")), age, run]


def _values(task: dict[str, Any]) -> list[object]:
    return list(task.values())
