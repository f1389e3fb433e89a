"""Checking a sweep before anything is made, and starting it."""

import os
import shlex
import time
from dataclasses import dataclass, replace
from pathlib import Path

from .. import records, state_dir
from ..clouds import registry
from ..cluster import machines
from ..cluster.connection import new_name
from ..common.masking import SHORTEST_SECRET
from ..common.state_files import save_json
from ..errors import UsageError
from ..formatting import count_text
from ..remote.selection import NO_SYNC_MARK, RUNS_FOLDER
from ..runs import planning, provenance
from ..runs.controller import preparation
from ..runs.controller.choice import Choice
from ..runs.controller.location import Controller
from ..runs.handle import refuse_if_live
from ..runs.record import FAILED, SUCCEEDED
from ..runs.redaction import redacted
from ..runs.snapshot import Snapshot
from ..spec import storage
from ..spec import sweep as sweep_spec
from ..spec.run import RunSpec, check_name
from ..spec.sweep import Parameters, SweepSpec
from ..state_dir import run_numbers
from ..timeouts import hang_warning_seconds
from . import handle, lookup, scores
from .record import SweepJournal, SweepRecord, Trial, job_names, latest_sweep, sweep_numbers


@dataclass(frozen=True)
class SweepPlan:
    """A sweep as it would start now."""

    record: SweepRecord
    first: planning.Plan  # Of one job, with the placeholders still in its command.


def plan(
    spec: RunSpec, asked: SweepSpec, output: Path | None, *, resume: bool, online: bool
) -> SweepPlan:
    """Plan a sweep, and change nothing. Raises UsageError for what is sure to fail."""
    name, parameters = spec.name, asked.parameters()
    sweep_spec.check_command(spec, parameters)
    _check_secrets_are_not_values(spec, parameters)
    if spec.spares:
        raise UsageError("--spares: a sweep keeps no spare machines", "Leave it out.")
    goal = asked.minimize or asked.maximize
    done, failed = _earlier(spec, parameters, goal) if resume else ([], [])
    parallel = max(1, min(_parallel(spec, asked.parallel), len(parameters) - len(done)))
    jobs = job_names(name, parallel)
    _check_names(name, jobs)
    number = max(sweep_numbers(name), default=0) + 1
    while output is None and Path(RUNS_FOLDER, name, str(number)).exists():
        number += 1

    max_cost = spec.rental.max_cost
    share = replace(spec.rental, max_cost=max_cost / parallel if max_cost else None)
    if share.nat_gateway is None:
        share = replace(share, nat_gateway=False)
    if share.jumps_through_controller:
        raise UsageError(
            "--nat-gateway: a sweep's machines cannot be reached through its controller",
            "Also pass --jump-host or --private-ip.",
        )
    first = planning.plan(
        replace(spec, name=jobs[0], rental=share),
        output or Path(RUNS_FOLDER, name, str(number)),
        online=online,
    )
    shown = first.shown
    record = SweepRecord(
        name=name,
        number=number,
        spec=replace(shown, name=name, rental=replace(shown.rental, max_cost=max_cost)),
        parameters=parameters,
        goal=goal,
        is_maximized=bool(asked.maximize),
        parallel=parallel,
        first_run=max((n for job in jobs for n in run_numbers(job)), default=0) + 1,
        output=str(first.output),
        token=new_name(),
        started=time.time(),
        resumed=[trial for trial, _ in done],
        resumed_outputs={str(trial.number): str(folder) for trial, folder in done},
        failed_earlier=failed,
    )
    return SweepPlan(record, first)


def check_ready(planned: SweepPlan) -> None:
    """Check what a real sweep needs beyond a sound plan."""
    planning.check_ready(replace(planned.first, controller=Choice()))
    if host := planned.first.controller.host:
        preparation.check_host(planned.record.name, host)
    hang_warning_seconds()


def start(planned: SweepPlan) -> SweepRecord:
    """Take the snapshot, store the sweep, and hand it to a new dispatcher."""
    sweep, first = replace(planned.record, started=time.time()), planned.first
    files, spec = sweep.files, first.spec
    with state_dir.lock(f"sweep-{sweep.name}"):
        if max(sweep_numbers(sweep.name), default=0) >= sweep.number:
            raise UsageError(f"another sweep called {sweep.name} was started at the same time")
        first.output.mkdir(parents=True, exist_ok=True)
        (first.output / NO_SYNC_MARK).touch()
        files.folder.mkdir(parents=True, exist_ok=True)
        files.journal.touch()
        for path in (files.controller, files.notify_urls):
            path.unlink(missing_ok=True)  # Of a start that was killed.
        if spec.notify:
            save_json(str(files.notify_urls), spec.notify)
        Snapshot(sweep).take(first.selection)
        if first.checkout and first.checkout.is_dirty:
            secrets = [*(os.environ[name] for name in spec.secret), *spec.notify]
            provenance.write_patch(first.checkout, secrets, first.output / "changes.patch")
        if first.controller.has_controller and len(sweep.resumed) < len(sweep.parameters):
            Controller(sweep.name, spec.cloud, new_name(), first.controller.host).save(files)
        records.write_record(files.record, sweep)
        handle.spawn_dispatcher(sweep)
    return sweep


def _parallel(spec: RunSpec, asked: int | None) -> int:
    if not spec.hosts:
        return asked or 1
    size = spec.machines or len(spec.hosts)
    most = len(spec.hosts) // size
    if asked and asked > most:
        raise UsageError(
            f"--parallel {asked} needs {asked * size} hosts, as a trial has "
            f"{count_text(size, 'machine')}, and the hosts file names {len(spec.hosts)}",
            "Lower --parallel or --machines.",
        )
    return asked or most


def _check_names(name: str, jobs: list[str]) -> None:
    """A sweep erases files on its jobs and releases them, so it takes none that exists."""
    other = "Or choose another --name."
    if (last := latest_sweep(name)) and lookup.is_open(last):
        raise UsageError(
            f"the sweep {name} has not ended, or its results are still on its controller",
            f"Follow it with `gpulaunch attach {name}`, or end it with `gpulaunch down {name}`.",
            other,
        )
    if run_numbers(name) or _is_job(name):
        raise UsageError(f"{name} is the name of a job", "Choose another --name for the sweep.")
    for job in jobs:
        refuse_if_live(check_name(job))
        if _is_job(job):
            raise UsageError(
                f"the sweep needs the name {job}, and a job has it",
                f"Release that with `gpulaunch down {job}`.",
                other,
            )


def _is_job(name: str) -> bool:
    return bool(machines.find(name, online=False) or registry.begun(name))


def _check_secrets_are_not_values(spec: RunSpec, trials: list[Parameters]) -> None:
    values = {value for parameters in trials for value in parameters.values()}
    for name in spec.secret:
        secret = os.environ.get(name, "")
        if len(secret) >= SHORTEST_SECRET and any(secret in value for value in values):
            raise UsageError(
                f"a trial's value holds the secret {name}, and the table would show it"
            )


def _check_alike(last: RunSpec, spec: RunSpec) -> None:
    """Raise UsageError if the trials of the two could not be ranked together."""
    changed = sorted({name for name, _ in last.env.items() ^ spec.env.items()})
    if (last.command.stem, last.command.arguments) != (spec.command.stem, spec.command.arguments):
        what, detail = "command", f"That was: {shlex.join(last.command.words)}"
    elif changed:
        what, detail = "--env", f"These differ: {', '.join(changed)}"
    elif (data := storage.label(last.data or "")) != storage.label(spec.data or ""):
        what, detail = "--data", f"That was: {data or 'none'}"
    else:
        return
    problem = f"cannot resume {spec.name}: it had another {what}"
    raise UsageError(problem, detail, "Leave out --resume to run all trials.")


def _earlier(
    spec: RunSpec, trials: list[Parameters], goal: str
) -> tuple[list[tuple[Trial, Path]], list[int]]:
    """Return how these trials have fared so far, by their new numbers.

    First those that need not run again, with their folders, and then those that have failed.
    """
    last = latest_sweep(spec.name)
    if not last:
        raise UsageError(f"cannot resume {spec.name}: there has been no such sweep")
    _check_alike(last.spec, redacted(spec))
    earlier = {
        frozenset(last.parameters[trial.number - 1].items()): trial
        for trial in SweepJournal(last).trials.values()
    }
    found, failed, failed_before = [], [], set(last.failed_earlier)
    for number, parameters in enumerate(trials, 1):
        trial = earlier.get(frozenset(parameters.items()))
        if not trial:
            continue
        if trial.state == SUCCEEDED and (folder := last.output_of(trial)).is_dir():
            found.append((replace(trial, number=number, score=scores.score(folder, goal)), folder))
        elif trial.state == FAILED or trial.number in failed_before:
            failed.append(number)
    return found, failed
