"""gpulaunch preempt"""

import time

import click

from ...cluster import machines
from ...errors import UsageError
from ...formatting import duration_text
from ...runs import handle
from ...runs.controller.mirror import in_charge
from ...runs.preempt import preempt
from ...runs.record import SET_UP, STARTING, RunRecord, latest_run
from ...spec import units
from ...spec.document import Value
from ...spec.run import check_name
from .. import console, mirrors, options

_NOTICE = "2m"


@click.command("preempt")
@options.job
@click.option("--machine", type=int, metavar="I", required=True, help="The one to take, from 0.")
@click.option("--notice", metavar="TIME", help=f"How long it has to save. [default: {_NOTICE}]")
@click.option("--no-notice", is_flag=True, help="Take it at once, with no warning.")
@options.as_json
@options.yes
def rehearse(
    name: str, machine: int, notice: str | None, no_notice: bool, as_json: bool, yes: bool
) -> None:
    """Rehearse the loss of a machine, to prove that a script resumes.

    A local or rented machine is destroyed, and a fresh one takes its place. One of your own hosts
    only loses the run's processes and files. It waits for a run that is starting, and returns when
    the machine has gone.
    """
    if notice and no_notice:
        raise UsageError("--notice and --no-notice exclude each other")
    seconds = None if no_notice else Value.of(notice or _NOTICE, "--notice").parse(units.duration)
    mirrors.refresh(name)
    record = _once_started(latest_run(check_name(name)))
    if not record or record.is_over:
        machines.require(name)
        raise UsageError(f"{name} has no run that is going")
    with handle.settled(record):
        mirror = mirrors.in_charge(name)
    [conn] = options.pick(machines.find(name, online=not mirror) or machines.require(name), machine)
    label = conn.machine.label
    if conn.cloud.capabilities.may_destroy:
        fate = "be destroyed, with all of its files"
    else:
        fate = "lose this run's processes, checkpoints and outputs"
    console.confirm(f"{label} will {fate}", [], "Go ahead?", yes)
    if not record.files.is_supervised:
        console.warn(f"the run is unsupervised, and recovers only on: gpulaunch attach {name}")
    if seconds:
        console.say(f"Giving it {duration_text(seconds)} of notice.")
    if mirror:
        flags = mirrors.flags(machine=machine, notice=notice, no_notice=no_notice, yes=True)
        mirror.command("preempt", name, *flags)
    else:
        preempt(record, conn, seconds)
    text = f"Preempted {label}. Watch the run recover with: gpulaunch attach {name}"
    console.report(as_json, {"name": name, "machine": machine, "notice": seconds}, text)


def _once_started(record: RunRecord | None) -> RunRecord | None:
    """Wait for the workers, or for a set-up: `run --detach` returns before there is a machine."""
    if record and _is_starting(record) and not _is_in_set_up(record):
        console.say("Waiting for the workers to start.")
        refresh = mirrors.keeping_up(record)
        while _is_starting(record := record.files.load()):
            time.sleep(0.2)
            refresh()
    return record


def _is_in_set_up(record: RunRecord) -> bool:
    return bool(record.spec.setup) and any(s["phase"] == SET_UP for s in record.timeline)


def _is_starting(record: RunRecord) -> bool:
    is_watched = record.files.is_supervised or in_charge(record.files)
    return record.state == STARTING and bool(is_watched)
