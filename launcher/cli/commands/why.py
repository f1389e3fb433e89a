"""gpulaunch why and stacks"""

import click

from ...cluster import machines
from ...diagnosis import stacks
from ...diagnosis.cause import ranks_text
from ...diagnosis.explain import explain, history
from ...errors import CloudError, UsageError
from ...runs.record import RUNNING, RunRecord
from .. import console, mirrors, options
from ..views import safety, summary
from .logs import find_record

_MOST_EARLIER = 3


@click.command()
@options.job
@click.option("--run", "number", type=int, metavar="N", help="An earlier run.")
@click.option("--attempt", type=click.IntRange(0), metavar="A", help="Why this attempt ended.")
@options.as_json
def why(name: str, number: int | None, attempt: int | None, as_json: bool) -> None:
    """Say why a run failed or is stuck: the machine, the rank and the cause."""
    mirrors.refresh(name)
    record = find_record(name, number)
    cause = explain(record)
    known = history(record)
    if chosen := [other for other in known if attempt is not None and other.attempt == attempt]:
        cause = chosen[0]
    elif attempt is not None and attempt != max(0, record.attempts - 1):
        if attempt >= record.attempts:
            raise UsageError(f"there is no attempt {attempt}: the run has had {record.attempts}")
        raise UsageError(f"attempt {attempt} did not fail: it was asked to stop")
    earlier = [other for other in known if other.attempt != cause.attempt and attempt is None]
    existing = _existing(record)
    if as_json:
        others = [other.as_json() for other in earlier]
        console.as_json({**cause.as_json(), "earlier": others, **safety.as_json(record, existing)})
        return
    state = summary.state_text(record)
    lines = [f"Run {record.number} of {name}: {state}", cause.text()]
    if state.endswith(summary.UNSUPERVISED):
        lines.append(f"Nothing has watched it for a while. Run: gpulaunch attach {name}")
    lines += safety.lines(record, existing)
    lines += [f"Attempt {other.attempt}: {other.headline}" for other in earlier[-_MOST_EARLIER:]]
    console.result("\n".join(lines))


def _existing(record: RunRecord) -> set[str] | None:
    """Ask the cloud which machines are left, if no supervisor has been awake to notice a loss."""
    if record.is_over or not record.files.unwatched_since:
        return None
    try:
        return safety.existing(machines.find(record.name))
    except CloudError as error:
        console.warn(f"{error}\n  Its machines are taken to be as they were last seen.")
        return None


@click.command("stacks")
@options.job
@options.machine
@click.option("--rank", type=click.IntRange(0), metavar="R", help="Only this rank.")
@options.as_json
def show_stacks(name: str, machine: int | None, rank: int | None, as_json: bool) -> None:
    """Show where each rank's Python is. The run is not disturbed."""
    if mirror := mirrors.way_in(name):
        flags = mirrors.flags(machine=machine, rank=rank, json=as_json)
        console.result(mirror.command("stacks", name, *flags).removesuffix("\n"))
        return
    found = _take(find_record(name), machine, rank)
    odd, certain = stacks.odd_ones(found)
    if as_json:
        groups = list(map(_group_json, stacks.groups(found)))
        console.as_json({"groups": groups, "odd": [s.rank for s in odd], "certain": certain})
        return
    console.result("\n".join(stacks.lines(found)))
    if odd:
        doubt = "" if certain else " Ranks that are at work differ too, so look again."
        who = f"{ranks_text(s.rank for s in odd)}, on machine {odd[0].machine}"
        console.result(f"The odd one out is {who}: it {odd[0].where}.{doubt}")


def _take(record: RunRecord, machine: int | None, rank: int | None) -> list[stacks.Stack]:
    if record.state != RUNNING:
        raise UsageError(
            f"run {record.number} of {record.name} has no workers now: its state is {record.state}",
            f"See `gpulaunch why {record.name}`.",
        )
    chosen = {
        index
        for index, ranks in record.ranks().items()
        if machine in (None, index) and rank in (None, *ranks)
    }
    conns = [conn for conn in machines.find(record.name) if conn.index in chosen]
    if not conns:
        raise UsageError(
            f"there is no such worker: the run has {record.workers} on {record.machines} machines"
        )
    return [stack for stack in stacks.take(record, conns) if rank in (None, stack.rank)]


def _group_json(group: list[stacks.Stack]) -> dict[str, object]:
    return {
        "ranks": [stack.rank for stack in group],
        "machines": sorted({stack.machine for stack in group}),
        "frames": [frame._asdict() for frame in group[0].frames],
        "state": group[0].state,
    }
