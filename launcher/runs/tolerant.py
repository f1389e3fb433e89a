"""Reading and cancelling a job's runs when their records are damaged or their supervisor hangs."""

import time
from contextlib import suppress
from pathlib import Path

from .. import records, state_dir
from ..common.state_files import is_held
from ..errors import SupervisorStuck, UnreadableRecord
from ..formatting import duration_text
from ..timeouts import stuck_seconds
from . import cancelling, handle
from .record import FINISHING, RUNNING, SUCCEEDED, OutputFolder, RunFiles, RunRecord, home_risk

_BUSY_FACTOR = 30  # A supervisor that is ending the run may be silent for this much longer.


def every_run(name: str) -> list[RunFiles]:
    """Return the files of all runs that began, oldest first, even if their record is missing."""
    folders = (state_dir.home() / "runs" / name).glob("*")
    numbers = sorted(int(folder.name) for folder in folders if folder.name.isdecimal())
    runs = (RunFiles(name, number) for number in numbers)
    return [files for files in runs if files.record.exists() or files.supervisor_log.exists()]


def readable(files: RunFiles) -> RunRecord | None:
    with suppress(UnreadableRecord, OSError):
        return files.load()
    return None


def last_run(name: str) -> RunRecord | None:
    """Return the name's last run, if it has one and that can be read."""
    runs = every_run(name)
    return readable(runs[-1]) if runs else None


def may_be_live(name: str) -> bool:
    """Return whether the name's last run is going, or cannot be seen to have ended."""
    last = last_run(name)
    return not last.is_over if last else bool(every_run(name))


def is_first_cancel(name: str) -> bool:
    """Return whether the name's last run is training, and has not been cancelled yet."""
    last = last_run(name)
    return bool(last and last.state == RUNNING and not cancelling.asked_at(last))


def damage(files: RunFiles) -> str:
    """Return why a run's record cannot be read, or ""."""
    if not files.record.exists():
        return f"the record {files.record} is missing"
    return records.why_unreadable(files.record, RunRecord)


def restore(name: str) -> list[str]:
    """Replace damaged records with the copies in their output folders. Returns what was done."""
    done = []
    for files in every_run(name):
        is_being_written = is_held(str(files.supervisor_lock))
        if readable(files) or is_being_written or records.is_from_later_release(files.record):
            continue
        if output := records.salvage(files.record, "output"):
            path = OutputFolder(Path(output)).record
            with suppress(UnreadableRecord, OSError):  # The caller goes on to report the damage.
                copy = records.read_record(path, RunRecord)
                if copy.token == records.salvage(files.record, "token"):
                    records.write_record(files.record, copy)
                    done.append(
                        f"the record {files.record} was damaged; it is now a copy of {path}"
                    )
    return done


def cancel_live(name: str, now: bool = True) -> RunRecord | None:
    """Do as `handle.cancel_live`, but raise SupervisorStuck in place of waiting for good."""
    if not (runs := every_run(name)):
        return None
    files = runs[-1]
    if not readable(files):
        files.cancel.touch()
        # A live supervisor writes its record anew as soon as it sees the request.
        end = time.monotonic() + stuck_seconds()
        while files.is_supervised and not readable(files) and time.monotonic() < end:
            time.sleep(0.1)
        if problem := damage(files):
            raise UnreadableRecord(problem)
        was_live = True
    else:
        was_live = False
    last = files.load()
    if last.is_over and not was_live and not handle.reopen(last):
        return None
    _WatchedRun(last).cancel(now=now)
    return _newest(files)


def _newest(files: RunFiles) -> RunRecord:
    """Return a run's record, or its copy in the output folder while only that can be written."""
    record = files.load()
    if not record.is_over and home_risk(files.folder):
        with suppress(UnreadableRecord, OSError):
            copy = records.read_record(record.outputs.record, RunRecord)
            if copy.token == record.token:
                return copy
    return record


def uncollected(name: str, job_id: str | None, is_job_damaged: bool) -> list[str]:
    """Return the results that are only on this job's machines, and why there may be more."""
    lines = []
    runs = every_run(name)
    for files in runs:
        run = _newest(files) if readable(files) else None
        its_job = run.job_id if run else records.salvage(files.record, "job_id")
        if job_id and its_job and its_job != job_id:
            continue
        if not run:
            lines.append(f"any of run {files.folder.name}: {damage(files)}")
            continue
        lines += run.left_behind
        if run.launched and not run.is_over:
            lines.append(f"any of run {run.number}, which could not be ended")
        elif run.launched and is_job_damaged and files is runs[-1] and run.state != SUCCEEDED:
            lines.append(f"any that run {run.number} missed, as the job's records are damaged")
    return lines


class _WatchedRun(handle.Run):
    """A run that is being cancelled, and whose supervisor has to show that it is at work."""

    def __init__(self, record: RunRecord) -> None:
        super().__init__(record)
        self._asked = time.monotonic()
        self._next_look = self._asked + 1
        # Silence is counted on a clock that stands still while the computer sleeps.
        self._written, self._silent_since = self._last_write(), time.monotonic()

    def _ask_to_cancel(self, now: bool = False) -> None:
        super()._ask_to_cancel(now)
        self._asked = time.monotonic()  # Reaching a controller may have taken long.

    def _is_live(self) -> bool:
        is_live = super()._is_live()
        if is_live and time.monotonic() > self._next_look:
            self._next_look = time.monotonic() + 1
            record = _newest(self._files)
            if record.is_over:  # Its supervisor may only be waiting for the disk.
                return bool(self._follower)
            self._check_supervisor(record)
        return is_live

    def _check_supervisor(self, record: RunRecord) -> None:
        limit, policy = stuck_seconds(), record.policy_state
        if time.monotonic() < self._asked + limit:
            return
        if record.state == FINISHING or (policy and (policy.is_cancelled or policy.is_over)):
            limit *= _BUSY_FACTOR
            if (written := self._last_write()) != self._written:
                self._written, self._silent_since = written, time.monotonic()
            if time.monotonic() < self._silent_since + limit:
                return
        risk = home_risk(self._files.folder)
        raise SupervisorStuck(
            f"the supervisor of {self.name} has not responded for {duration_text(limit)}",
            f"It may be at work, but {risk['text']}"
            if risk
            else f"See {self._files.supervisor_log}",
        )

    def _last_write(self) -> float:
        times = [0.0]
        paths = {*self._files.folder.iterdir(), self._record.outputs.record}
        for path in paths - {self._files.cancel, self._files.awake}:
            with suppress(FileNotFoundError):
                times.append(path.stat().st_mtime)
        return max(times)
