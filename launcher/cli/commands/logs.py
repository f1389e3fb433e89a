"""gpulaunch logs, attach and cancel"""

import json
import re
import sys
from collections.abc import Iterable

import click

from ... import state_dir
from ...cluster import machines
from ...errors import GpulaunchError, MachineError, SupervisorStuck, UnreadableRecord, UsageError
from ...runs import handle, recent, tolerant
from ...runs.handle import Run
from ...runs.journal import WORKER, Source
from ...runs.record import RunFiles, RunRecord
from ...spec.run import check_name
from ...state_dir import run_numbers
from ...sweeps import lookup
from ...timeouts import stuck_seconds
from .. import console, mirrors, options, still_billing
from ..attach import follow_run
from ..views import summary
from ..views.output import View


@click.command()
@options.job
@click.option("--follow", "-f", is_flag=True, help="Go on until the run ends.")
@options.machine
@click.option("--rank", type=click.IntRange(0), metavar="R", help="Only this rank.")
@click.option("--run", "number", type=int, metavar="N", help="An earlier run.")
@click.option("--trial", type=int, metavar="T", help="Only this trial of a sweep, from 1.")
@click.option("--attempt", type=click.IntRange(0), metavar="A", help="Only this attempt, from 0.")
@click.option("--tail", type=click.IntRange(0, 10**9), metavar="N", help="Only the last N lines.")
@click.option("--grep", metavar="PATTERN", help="Only lines that match this regular expression.")
@click.option("--all", "everything", is_flag=True, help="Also the set-up's and launcher's output.")
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object a line.")
def logs(
    name: str,
    follow: bool,
    machine: int | None,
    rank: int | None,
    number: int | None,
    trial: int | None,
    attempt: int | None,
    tail: int | None,
    grep: str | None,
    everything: bool,
    as_json: bool,
) -> None:
    """Show a run's output, also after its machines are gone."""

    def wanted(source: Source) -> bool:
        is_chosen = machine in (None, source.machine) and rank in (None, source.rank)
        is_shown = everything or source.kind == WORKER
        return is_chosen and is_shown and attempt in (None, source.attempt)

    try:
        pattern = None if grep is None else re.compile(grep)
    except (re.error, OverflowError) as error:
        raise UsageError(f"--grep: {grep!r} is not a regular expression: {error}") from None
    if found := lookup.find(name):
        from .. import sweeps

        sweep = sweeps.opened(found)
        if number is not None:
            raise UsageError(f"--run: {name} is a sweep", "Choose one of its runs with --trial.")
        if sweep.mirror:
            return sweeps.logs_from_controller(sweep, follow)
        runs: Iterable[tuple[int, RunRecord]] = sweeps.runs_of(sweep, trial, follow)
    elif trial is not None:
        raise UsageError(f"--trial: there is no sweep called {name}")
    else:
        mirrors.refresh(name, logs=True)
        runs = [(0, find_record(name, number))]
    view = View(sys.stdout, show_progress=follow)
    for label, record in runs:
        if not found or (trial and record.launched):
            _check_choice(record, machine, rank, attempt)
        if not record.outputs.root.is_dir():
            raise UsageError(f"the logs were in {record.output}, which has been moved or deleted")
        if not follow and summary.state_text(record).endswith(summary.UNSUPERVISED):
            console.warn(f"the run is unsupervised, so its logs lag. Run: gpulaunch attach {name}")
        is_live = Run(record)._is_going if follow else None
        of_trial, prefix = ({"trial": label}, f"t{label} ") if found else ({}, "")
        for event in recent.log_lines(record, wanted, is_live, pattern, tail):
            if as_json:
                for line in event.lines:
                    fields = {k: v for k, v in vars(event.source).items() if v or k != "attempt"}
                    print(json.dumps({**of_trial, **fields, "line": line}), flush=True)
            else:
                view.write(prefix + event.source.label, event.lines, event.progress)
    view.clear()


def _check_choice(
    record: RunRecord, machine: int | None, rank: int | None, attempt: int | None
) -> None:
    policy = record.policy_state
    # A run that has shrunk had more, and a replacement is set up under a spare number.
    machines_had = policy.spare_index if record.attempts > 1 and policy else 0
    if machine is not None and not 0 <= machine < max(record.machines, machines_had):
        raise UsageError(f"there is no machine {machine}: the run has {record.machines}, from 0")
    if rank is not None and rank >= record.workers and record.attempts < 2:
        raise UsageError(f"there is no rank {rank}: the run has {record.workers}, from 0")
    if attempt and attempt >= record.attempts:
        raise UsageError(
            f"there is no attempt {attempt}: the run has had {record.attempts}, from 0"
        )


@click.command()
@options.job
@options.as_json
def attach(name: str, as_json: bool) -> None:
    """Follow a run to its end, and exit as `run` would. Ctrl-C offers to detach or cancel."""
    if sweep := lookup.find(name):
        from .. import sweeps

        return sweeps.attach(sweeps.opened(sweep), as_json)
    mirrors.refresh(name, logs=True)
    record = find_record(name)
    handle.reopen(record)
    follow_run(Run(record), as_json, recent=True)


@click.command()
@options.job
@click.option("--now", is_flag=True, help="Do not wait for a save.")
@options.as_json
def cancel(name: str, now: bool, as_json: bool) -> None:
    """End a job's run, and download its results. A save may finish; a second cancel ends it."""
    if sweep := lookup.find(name):
        from .. import sweeps

        return sweeps.cancel(sweeps.opened(sweep), now, as_json)
    with still_billing.on_failure(check_name(name)), state_dir.impatient(stuck_seconds()):
        for note in tolerant.restore(name):
            console.warn(note)
        try:
            if not now:  # Another computer may have asked first.
                mirrors.refresh(name)
            if not now and tolerant.is_first_cancel(name):
                console.say("Cancelling. A save may finish first; cancel again to end it at once.")
            cancelled = tolerant.cancel_live(name, now)
        except (UnreadableRecord, SupervisorStuck, OSError) as error:
            raise GpulaunchError(
                f"the run of {name} could not be ended, so its workers may go on: {error}",
                f"This ends them, but downloads nothing: gpulaunch down {name}",
            ) from None
        last = cancelled or find_record(name)
        _report_cancel(last, bool(cancelled), as_json)
    if last.unreleased or last.left_behind:
        for line in still_billing.lines(name):
            console.warn(line)
    if cancelled and (last.unreleased or handle.unreached_text(last)):
        raise MachineError(f"some machines of {name} could not be reached or released")


def _report_cancel(last: RunRecord, was_live: bool, as_json: bool) -> None:
    if was_live:
        summary.ending(last, as_json)
    else:
        text = f"Run {last.number} of {last.name} had already ended: {last.state}."
        console.report(as_json, summary.run_json(last), text)


def find_record(name: str, number: int | None = None) -> RunRecord:
    """Return a job's run with this number, or its last."""
    numbers = run_numbers(check_name(name))
    if not numbers:
        machines.require(name)
        raise UsageError(f"{name} has had no runs")
    if number not in (None, *numbers):
        raise UsageError(f"{name} has no run {number}; its last is {numbers[-1]}")
    return RunFiles(name, number or numbers[-1]).load()
