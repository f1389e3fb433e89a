"""Giving each of a sweep's trials to a free job, as an ordinary run.

A trial's job and run number are in the journal before the run is submitted. So a new dispatcher
finds the run if it exists, and no trial is lost or run twice.
"""

import re
import threading
import time
import traceback
from collections import deque
from concurrent.futures import wait
from contextlib import suppress
from dataclasses import replace

from ...clouds import registry
from ...clouds.base import SWEEP_MARK
from ...cluster import machines
from ...cluster.connection import new_name
from ...common.file_tree import remove_tree
from ...common.threads import in_background
from ...diagnosis.explain import explain
from ...errors import (
    CloudError,
    CommandError,
    GpulaunchError,
    LimitReached,
    MachineError,
    RunCancelled,
    exit_status,
)
from ...formatting import count_text
from ...plan import build
from ...runs import cancelling, handle, planning
from ...runs.controller.location import Controller
from ...runs.cost import receipt
from ...runs.policy_state import Failure
from ...runs.record import CANCELLED, FAILED, RUNNING, SUCCEEDED, RunFiles, RunRecord, latest_run
from ...runs.snapshot import Snapshot
from ...runs.submit import submit
from ...spec.run import RunSpec
from ...spec.sweep import filled, parameters_text
from ...sweeps import results, scores
from ...sweeps.record import NOW, WAITING, Ending, Entry, SweepJournal, Trial
from ..notifications.events import unsent
from .budget import Budget

FIRST_FEW = 3  # If this many trials fail alike before any succeeds, no more are started.

_POLL_SECONDS = 0.02
_EVENT_SECONDS = 2  # Between two looks at a run's events, and at the money.
_OUT_OF_TOUCH_SECONDS = 10
_RELEASE_PAUSES = (1, 2, 5, 15, 30, 60, 120)
_PASSED_ON = ("machine_lost", "recovered", "hang", "at_risk", "limit_near")


class Dispatcher:
    """Runs a sweep's trials, from one thread for each job."""

    def __init__(self, journal: SweepJournal, controller: Controller | None) -> None:
        self._journal = journal
        self._sweep = journal.sweep
        self._is_on_controller = bool(controller)
        self._budget = Budget(self._sweep, controller)
        own = [trial for trial in journal.trials.values() if not self._sweep.is_resumed(trial)]
        # Or a resumed sweep would stop at the same few failures, and never get to the rest.
        failed = set(self._sweep.failed_earlier)
        own.sort(key=lambda trial: trial.number in failed)
        self._first_few = [trial.number for trial in own[:FIRST_FEW]]
        self._waiting = deque(trial.number for trial in own if trial.state == WAITING)
        self._adopted = {trial.job: trial for trial in own if trial.state == RUNNING}
        self._lock = threading.Lock()
        self._image = self._sweep.spec.pinned_image
        self._is_spent = False
        self._stops: list[Failure] = []  # Why each job that stopped early took no more trials.
        self._kept: dict[str, str] = {}  # Why each job that has not been released stays.

    def run(self) -> None:
        """Return when all trials are over, the jobs released, and the end is in the journal."""
        sweep, journal = self._sweep, self._journal
        trials = count_text(len(sweep.parameters) - len(sweep.resumed), "trial")
        journal.add(
            Entry(f"Running {trials}, {sweep.parallel} at a time.", event="started", key="0")
        )
        work = [in_background(self._serve, job) for job in sweep.jobs]
        while wait(work, _EVENT_SECONDS).not_done:
            self._is_spent = self._is_spent or self._budget.is_spent()
        for each in work:
            each.result()
        self._end()

    def _serve(self, job: str) -> None:
        """Run trials on one job until none is left for it, and release it."""
        try:
            stop = self._run_trials(job)
        except Exception as error:
            if not isinstance(error, GpulaunchError | OSError):
                traceback.print_exc()
            stop = Failure(exit_status(error), str(error) or repr(error))
        try:
            if stop:
                self._stops.append(stop)
                if self._waiting and self._cancel_request() is None:
                    self._journal.warn(f"{job} takes no more trials: {stop.message}")
        finally:
            self._release(job)

    def _run_trials(self, job: str) -> Failure | None:
        """Return why the job can take no more trials, or None if there is none for it."""
        if trial := self._adopted.get(job):
            if trial.run and RunFiles(job, trial.run).record.exists():
                self._follow(trial, RunFiles(job, trial.run))
            else:
                self._put_back(Trial(trial.number))
        while True:
            last = self._last_run(job)
            if last and (failure := _why_unfit(last)):
                return failure
            if (number := self._next_trial()) is None:
                return None
            run = last.number + 1 if last else self._sweep.first_run
            trial, files = Trial(number, RUNNING, job, run, time.time()), RunFiles(job, run)
            try:
                self._submit(trial, job, run)
            except Exception:
                if not files.record.exists():
                    self._put_back(Trial(number))
                raise
            self._follow(trial, files)

    def _last_run(self, job: str) -> RunRecord | None:
        last = latest_run(job)
        if last and last.number >= self._sweep.first_run and last.spec.sweep != self._sweep.name:
            raise GpulaunchError(f"run {last.number} of {job} is not the sweep's")
        return last if last and last.number >= self._sweep.first_run else None

    def _next_trial(self) -> int | None:
        with self._lock:
            is_ending = self._cancel_request() is not None or self._common_error()
            return self._waiting.popleft() if self._waiting and not is_ending else None

    def _put_back(self, trial: Trial) -> None:
        self._journal.add(Entry(trial=trial))
        self._waiting.appendleft(trial.number)

    def _cancel_request(self) -> str | None:
        return NOW if self._is_spent else self._sweep.files.cancel_request()

    def _common_error(self) -> str | None:
        """Return the error with which the first few trials have all failed, numbers aside."""
        first = [self._journal.trials[number] for number in self._first_few]
        if len(first) < FIRST_FEW or any(trial.state != FAILED for trial in first):
            return None
        if len({re.sub(r"\d+(\.\d+)?", "", trial.error or "") for trial in first}) > 1:
            return None
        trials = (t for t in list(self._journal.trials.values()) if not self._sweep.is_resumed(t))
        return None if any(trial.state == SUCCEEDED for trial in trials) else first[0].error

    def _submit(self, trial: Trial, job: str, run: int) -> None:
        spec = self._budget.limited(self._spec_of(trial, job))
        parameters = parameters_text(self._sweep.parameters[trial.number - 1])
        self._journal.add(Entry(f"Trial {trial.number} starts on {job}: {parameters}", trial=trial))
        output = self._sweep.output_of(trial)
        with suppress(FileNotFoundError):  # Of a start whose workers never ran.
            remove_tree(str(output))
        is_short = len(machines.find(job, online=False)) < (spec.machines or 1)
        seen, is_new_job = planning.preview_run(spec, online=is_short)
        folders = [machine.workdir for machine in seen.machines]
        scripts = build.machine_plans(spec, seen.machines, folders, run)
        plan = planning.Plan(spec, run, output, is_new_job, seen, None, scripts)
        token = new_name() + SWEEP_MARK + self._sweep.token
        submit(plan, resume=False, keep=True, code=Snapshot(self._sweep), token=token)

    def _spec_of(self, trial: Trial, job: str) -> RunSpec:
        sweep = self._sweep
        return replace(
            filled(sweep.spec, sweep.parameters[trial.number - 1]),
            name=job,
            sweep=sweep.name,
            hosts=sweep.spec.hosts[sweep.jobs.index(job) :: sweep.parallel],  # With its own spares.
            pinned_image=self._image,
            controller="local",
            notify=(),
        )

    def _follow(self, trial: Trial, files: RunFiles) -> None:
        """Wait for the end of a trial's run, and note how it went."""
        record = files.load()
        run, passed_on, looked = handle.Run(record), None, time.monotonic()
        while self._is_going(trial, run):
            if (request := self._cancel_request()) != passed_on:
                passed_on = request
                cancelling.ask(record, now=request == NOW)
            if time.monotonic() > looked + _EVENT_SECONDS:
                looked = time.monotonic()
                self._pass_on_events(trial, files.load())
            time.sleep(_POLL_SECONDS)
        record = files.load()
        self._pass_on_events(trial, record)
        self._image = self._image or record.spec.pinned_image
        self._note_end(trial, record)

    def _is_going(self, trial: Trial, run: handle.Run) -> bool:
        """Wait out a time in which the machines cannot be reached, unless the sweep is to end."""
        try:
            return run._is_going()
        except MachineError as error:
            if self._cancel_request() is not None:
                raise
            text = f"trial {trial.number}: {str(error).splitlines()[0]}"
            self._journal.add(Entry(text, True, key=f"{trial.job}-{trial.run}-out-of-touch"))
            time.sleep(_OUT_OF_TOUCH_SECONDS)
            return True

    def _pass_on_events(self, trial: Trial, record: RunRecord) -> None:
        for each in unsent(record, 0):
            if each.event in _PASSED_ON:
                text = f"trial {trial.number}: {each.message}"
                is_warning = each.event != "recovered"
                self._journal.add(Entry(text, is_warning, event=each.event, key=each.id))

    def _note_end(self, trial: Trial, record: RunRecord) -> None:
        error = explain(record).headline if record.state == FAILED else None
        if not record.launched and record.state == FAILED:  # No fault of the trial's values.
            return self._put_back(Trial(trial.number, WAITING, trial.job, trial.run, error=error))
        goal, paid = self._sweep.goal, receipt(record)
        score = scores.score(record.outputs.root, goal)
        trial = replace(trial, state=record.state, ended=record.ended, score=score, error=error)
        trial = replace(trial, cost=paid.cost, currency=paid.currency)
        if error:
            text = f"trial {trial.number} failed: {error}"
        elif goal and record.state == SUCCEEDED and score is None:
            text = f"trial {trial.number} succeeded, but has no finite value of {goal}"
        else:
            how = "was cancelled" if record.state == CANCELLED else "succeeded"
            scored = "" if score is None else f", with {goal} {score:.6g}"
            return self._journal.add(Entry(f"Trial {trial.number} {how}{scored}.", trial=trial))
        self._journal.add(Entry(text, is_warning=True, trial=trial))

    def _release(self, job: str) -> None:
        """Release a job, unless it has results that are nowhere else."""
        for pause in (*_RELEASE_PAUSES, None):
            try:
                return self._try_release(job)
            except (GpulaunchError, OSError) as error:
                is_waited_for = isinstance(error, CloudError) and self._cancel_request() is None
                if pause is None or not is_waited_for:
                    self._kept[job] = f"{job} could not be released: {error}"
                    return
                time.sleep(pause)

    def _try_release(self, job: str) -> None:
        if not self._last_run(job):
            return
        handle.cancel_live(job)  # It also tries once more to fetch what is missing.
        last, conns = self._last_run(job), machines.find(job)
        if last and last.left_behind and conns:
            self._kept[job] = f"{job} stays, as it has results that are nowhere else"
        elif conns:
            machines.release(conns)
        else:
            for cloud in registry.begun(job):
                machines.close(cloud, job)

    def _end(self) -> None:
        journal, failures = self._journal, [*filter(None, [self._outcome()])]
        for job, why in sorted(self._kept.items()):
            advice = (
                f"See `gpulaunch status {job}`. To release it: gpulaunch down {self._sweep.name}"
            )
            failures.append(Failure(MachineError.exit_status, f"{why}\n  {advice}"))
        error = "\n".join(failure.message for failure in failures) or None
        status = failures[0].status if failures else 0
        ending = Ending(status, error, *self._budget.total(), kept=sorted(self._kept))
        final = SweepJournal(self._sweep)  # The files come first: whoever sees the end reads them.
        final.end(ending)
        if not self._is_on_controller:  # The client then writes them, with its own paths.
            try:
                results.write(final)
            except Exception as problem:  # The sweep's outcome does not depend on them.
                journal.warn(f"the table's files were not written: {problem}")
        text = "\n".join(
            filter(None, [f"{results.totals(final)}.", results.best_text(final), error])
        )
        journal.add(Entry(text, ending=ending, event=ending.state, key="end"))

    def _outcome(self) -> Failure | None:
        """Return why the sweep has not succeeded."""
        states = [trial.state for trial in self._journal.trials.values()]
        if set(states) == {SUCCEEDED}:
            return None
        again = "To run what has not succeeded, repeat the command with --resume."
        limits = [stop for stop in self._stops if stop.status == LimitReached.exit_status]
        if self._is_spent:
            failure = Failure(LimitReached.exit_status, "--max-cost has been reached")
        elif self._cancel_request() is not None:
            failure = Failure(RunCancelled.exit_status, "the sweep was cancelled")
        elif limits:
            failure = limits[0]
        elif WAITING in states and (error := self._common_error()):
            text = f"the first {FIRST_FEW} trials failed alike, so no more were started: {error}"
            failure = Failure(CommandError.exit_status, text)
        elif self._stops and {WAITING, RUNNING} & set(states):
            failure = self._stops[0]
        else:
            count = len(states) - states.count(SUCCEEDED)
            text = f"{count:,} of {count_text(len(states), 'trial')} did not succeed"
            failure = Failure(CommandError.exit_status, text)
        return Failure(failure.status, f"{failure.message}\n  {again}")


def _why_unfit(last: RunRecord) -> Failure | None:
    """Return why the job whose last trial this was should get no other."""
    job, status = last.name, last.exit_status or MachineError.exit_status
    if last.state == CANCELLED:
        return Failure(status, f"run {last.number} of {job} was cancelled")
    if last.exit_status == LimitReached.exit_status or not last.launched:
        return Failure(status, last.error or f"{job} could not start its workers")
    if last.left_behind:  # The next trial would erase them.
        return Failure(status, f"results are left on its machines, such as {last.left_behind[0]}")
    if not (machines.find(job, online=False) or registry.begun(job)):
        return Failure(MachineError.exit_status, f"{job} has been released")
    return None
