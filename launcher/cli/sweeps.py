"""What `attach`, `status`, `logs`, `cancel` and `down` do with the name of a sweep."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from ..clouds import registry
from ..clouds.base import Observer
from ..common.state_files import is_held
from ..errors import (
    CloudError,
    GpulaunchError,
    MachineError,
    NoSuchJob,
    RunCancelled,
    SupervisorStuck,
    UsageError,
    exit_status,
)
from ..formatting import duration_text
from ..runs.controller.location import RELEASED, Controller
from ..runs.record import RUNNING, RunFiles, RunRecord, latest_run
from ..sweeps import lookup, results
from ..sweeps.handle import Sweep
from ..sweeps.record import WAITING, Ending, Entry, SweepJournal, SweepRecord
from ..timeouts import stuck_seconds
from . import console
from .attach import Detached, detach_or_cancel, interrupts
from .views import sweep as views
from .views.output import View

_CONTROLLER_WAITS = 10  # Times the stuck time-out: giving up on a controller may lose results.


def opened(record: SweepRecord) -> Sweep:
    return Sweep(record, Observer(say=console.say))


def attach(sweep: Sweep, as_json: bool, *, from_start: bool = False) -> None:
    """Follow a sweep to its end, and end as it did. Ctrl-C offers to detach or to cancel."""

    def on_interrupt() -> bool:
        view.leave()
        return detach_or_cancel(sweep.ask_to_cancel)

    view = views.LiveTable(sweep.journal, is_shown=not as_json)
    try:
        with interrupts(on_interrupt) as heed_interrupt:
            view.show(sweep.journal.past() if from_start else [])
            while not sweep.journal.ending:
                view.show(sweep.poll())
                heed_interrupt()
    except Detached:
        return report_detached(sweep, as_json, "The sweep goes on.")
    finally:
        view.leave()
    _report_end(sweep, as_json)
    ending = sweep.journal.ending
    if ending and ending.exit_status:
        raise _with_status(ending.error or "the sweep failed", ending.exit_status)


def await_start(sweep: Sweep) -> None:
    """Return when it is safe to shut this computer, or known that it will not be."""
    view = views.LiveTable(sweep.journal, is_shown=False)
    view.show(sweep.journal.past())
    while not sweep.journal.events:
        view.show(sweep.poll())


def report_detached(sweep: Sweep, as_json: bool, opening: str) -> None:
    text = f"{opening} Follow it with: gpulaunch attach {sweep.name}"
    console.report(as_json, results.as_json(sweep.journal) if as_json else None, text)


def status(sweep: Sweep, watch: bool, as_json: bool) -> None:
    journal = sweep.journal
    try:
        sweep.look()
    except (MachineError, CloudError) as error:
        console.warn(f"{error}\n  The sweep is shown as it was last seen.")
    view = views.LiveTable(journal, is_shown=True)
    try:
        while watch and not journal.ending:
            view.show(sweep.poll())
    finally:
        view.leave()
    views.summary(journal, as_json, is_here=not sweep.mirror)
    advice = f"Run: gpulaunch attach {sweep.name}"
    if journal.ending and journal.ending.error and not as_json:
        console.result(journal.ending.error)
    if journal.ending and sweep.mirror:
        console.warn(f"the results are still on the controller. {advice}")
    elif not (sweep.is_dispatched or journal.ending or journal.read()):
        console.warn(f"the sweep has no dispatcher, so no more trials start. {advice}")


def runs_of(sweep: Sweep, only: int | None, follow: bool) -> Iterator[tuple[int, RunRecord]]:
    """Yield the number and the run of each trial that has one. With `follow`, wait for each."""
    journal = sweep.journal
    if only is not None and only not in journal.trials:
        raise UsageError(f"there is no trial {only}: the sweep has {len(journal.trials)}, from 1")
    for number in [only] if only else list(journal.trials):
        while True:
            trial = journal.trials[number]
            files = RunFiles(trial.job, trial.run) if trial.job and trial.run else None
            if files and files.record.exists() and not (follow and trial.state == WAITING):
                yield number, files.load()
                break
            if not (follow and trial.state in (WAITING, RUNNING)):
                break
            sweep.poll()


def logs_from_controller(sweep: Sweep, follow: bool) -> None:
    """Run this very `logs` command where the logs are."""
    assert sweep.mirror
    if follow:
        raise UsageError(
            f"--follow: the logs of {sweep.name} are on its controller, and cannot be followed",
            f"Use --tail, or watch the trials with: gpulaunch attach {sweep.name}",
        )
    if text := sweep.mirror.run(*sys.argv[1:]).removesuffix("\n"):
        console.result(text)


def cancel(sweep: Sweep, now: bool, as_json: bool) -> None:
    if not sweep.journal.ending:
        sweep.ask_to_cancel(now)
        console.say("Cancelling." if now else "Cancelling. Saves may finish first.")
    while not sweep.journal.ending:
        sweep.poll(stuck_seconds())
    _report_end(sweep, as_json)
    if sweep.journal.ending.kept:
        raise MachineError(sweep.journal.ending.error or "")


def down(sweep: Sweep, flags: Mapping[str, Any], yes: bool, forget: bool) -> dict[str, Any]:
    """Cancel the sweep and fetch its results. Then release all, whether or not that worked."""
    from .releasing import Release

    name, cloud, journal = sweep.name, sweep.record.spec.cloud, sweep.journal
    is_clean = True
    elsewhere = None  # A cloud on which another computer may have used the name since.
    if journal.ending and not lookup.is_open(sweep.record):
        elsewhere = flags["cloud"] if flags["cloud"] in registry.ACCOUNTS else None
    try:
        if not journal.ending:
            sweep.ask_to_cancel(now=True)
        if _await_end(sweep):
            sweep.collect(View(sys.stderr).transfer)
    except (GpulaunchError, OSError) as error:
        is_clean = False
        if sweep.mirror:
            doubt = f"the controller of {name} may hold results that were not downloaded:"
            console.confirm(doubt, str(error).splitlines()[:1], "Delete them?", yes)
        else:
            console.warn(str(error))
    problems: list[GpulaunchError] = []
    if mirror := sweep.mirror:  # First, or it might rent more.
        if is_clean and (left := _left_behind(sweep)):  # Only the controller can log in to those.
            doubt = f"the machines of {name} hold results that no run downloaded:"
            console.confirm(doubt, console.abridged(left), "Delete them?", yes)
            yes = True
        try:
            mirror.release(forget=forget)
        except (GpulaunchError, OSError) as error:
            advice = f"To give up on it: gpulaunch down {name} --forget"
            problems.append(MachineError(str(error), advice if mirror.controller.host else ""))
        if not is_clean and (hosts := sweep.record.spec.hosts):
            console.warn(
                f"only the controller knew where the trials ran, so these hosts may keep their "
                f"processes, files and secrets: {', '.join(dict.fromkeys(hosts))}"
            )

    def release(job: str, where: str | None) -> bool:
        try:
            with suppress(NoSuchJob):
                Release(job, where, flags, yes, forget).run()
            return True
        except (GpulaunchError, OSError) as error:
            problems.append(_with_status(f"{job}: {error}", exit_status(error)))
            return False

    released = [release(job, None) for job in lookup.known_jobs(sweep.record)]
    # Jobs that a controller has rented may be known only by their tags, which name the sweep.
    where = cloud if not is_clean and registry.capabilities(cloud).has_api else elsewhere
    if not all(released):
        where = None  # The tags would also lead to a job whose results the user wants to keep.
    if where or registry.with_controllers(name):
        release(name, where)
    if problems:
        raise _with_status("\n".join(map(str, problems)), max(map(exit_status, problems)))
    files = sweep.record.files
    if is_held(str(files.supervisor_lock)):
        _await_end(sweep)
    elif not SweepJournal(sweep.record).ending:
        if controller := Controller.load(files):
            controller.save(files, stage=RELEASED)
        ending = Ending(RunCancelled.exit_status, "the sweep was ended by `gpulaunch down`", None)
        journal.add(Entry(ending=ending))
    journal.read()
    return results.as_json(journal)


def _left_behind(sweep: Sweep) -> list[str]:
    kept = sweep.journal.ending.kept if sweep.journal.ending else ()
    return [path for run in map(latest_run, kept) if run for path in run.left_behind]


def _await_end(sweep: Sweep) -> bool:
    """Return whether it has ended. It gets only a while, as it may be stuck.

    If it is stuck on a controller, this fetches the results so far, and raises SupervisorStuck.
    """
    began = time.monotonic()
    while not sweep.journal.ending:
        mirror = sweep.mirror
        seconds = stuck_seconds() * (_CONTROLLER_WAITS if mirror else 1)
        if time.monotonic() < began + seconds:
            sweep.poll(stuck_seconds())
        elif mirror:
            mirror.fetch_outputs(View(sys.stderr).transfer)
            raise SupervisorStuck(
                f"the dispatcher of {sweep.name} has not ended within {duration_text(seconds)}; "
                f"the results so far are in {sweep.record.output}"
            )
        else:
            return False
    return True


def _with_status(message: str, status: int) -> GpulaunchError:
    error = GpulaunchError(message)
    error.exit_status = status
    return error


def _report_end(sweep: Sweep, as_json: bool) -> None:
    view = View(sys.stderr)
    try:
        sweep.collect(view.transfer)
    finally:
        view.clear()
    views.summary(sweep.journal, as_json, is_here=True)
