"""gpulaunch up, stop, start and down"""

from typing import Any

import click

from ..clouds import registry
from ..clouds.base import Request
from ..cluster import machines
from ..cluster.link import Link
from ..plan.shell import readable
from ..runs import planning
from ..runs import record as records
from ..runs import run as runs
from ..spec import settings
from ..spec.run import check_name
from ..spec.units import count_text
from . import console, options
from .launching import choose_cloud
from .status import job_json


@click.command()
@options.job
@options.where
@options.dry_run
@options.as_json
@options.yes
def up(name: str, dry_run: bool, as_json: bool, yes: bool, **flags: Any) -> None:
    """Make machines, and keep them until `down`. A job that exists is reused."""
    chosen = settings.resolve(options.given(flags))
    opening = choose_cloud(name, chosen)
    cloud, wanted = chosen["cloud"], Request(chosen.get("machines"), hosts=chosen.get("hosts", ()))
    seen, is_new = planning.preview(cloud, name, wanted, not dry_run)
    for note in [*opening, *seen.notes]:
        console.say(note)
    if not dry_run:
        machines.bring_up(registry.get(cloud), name, wanted)
        _report(name, "is up", as_json)
    elif as_json:
        plan = {"name": name, "cloud": cloud, "new_job": is_new, "requests": list(seen.requests)}
        addresses = [{"index": m.index, "address": readable(m.address)} for m in seen.machines]
        console.as_json({**plan, "machines": addresses})
    else:
        what = f"{count_text(len(seen.machines), 'machine')} on the {cloud} cloud"
        console.result(f"Dry run of {name}: {'make' if is_new else 'use'} {what}.")


@click.command()
@options.job
@options.as_json
def stop(name: str, as_json: bool) -> None:
    """Stop a job's machines, and keep their files. A run that is going is cancelled."""
    machines.require(name)
    if links := _after_cancelling(name):
        machines.stop(links)
    _report(name, "is stopped" if links else "was released by its run", as_json)


@click.command()
@options.job
@options.as_json
def start(name: str, as_json: bool) -> None:
    """Start a job's stopped machines."""
    machines.start(machines.require(name))
    _report(name, "is up", as_json)


@click.command()
@options.job
@options.as_json
@options.yes
@click.option("--forget", is_flag=True, help="Also drop hosts that cannot be reached.")
def down(name: str, as_json: bool, yes: bool, forget: bool) -> None:
    """Release a job's machines for good. A run that is going is cancelled and collected first."""
    if not records.latest(check_name(name)):
        machines.require(name)
    if links := _after_cancelling(name):
        if left := runs.left_behind(name, links[0].machine.job_id):
            problem = f"the machines of {name} hold results that no run collected:"
            console.confirm(problem, console.some(left), "Delete them?", yes)
        for link in machines.release(links, forget):
            console.warn(
                f"{link.machine.label} was not cleaned. It may keep the job's processes, "
                f"its files and secrets in {link.facts.folder}, and a key in authorized_keys."
            )
    _report(name, "has been released", as_json)


def _after_cancelling(name: str) -> list[Link]:
    if cancelled := runs.cancel_live(name):
        console.say(f"Run {cancelled.number} {cancelled.state}; results are in {cancelled.output}.")
    return machines.find(name)


def _report(name: str, what: str, as_json: bool) -> None:
    links = machines.find(name)
    if as_json:
        console.as_json(job_json(name, links))
    else:
        size = f", with {count_text(len(links), 'machine')}" if links else ""
        console.result(f"{name} {what}{size}.")
