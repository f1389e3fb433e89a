"""The handle through which any process follows or cancels a run."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from itertools import product
from pathlib import Path, PurePosixPath

from .. import state_dir
from ..clouds import registry
from ..clouds.base import Observer
from ..cluster import machines
from ..cluster.progress import Show
from ..cluster.task import echo, log
from ..detached import spawn_detached
from ..errors import (
    CommandError,
    GpulaunchError,
    LimitReached,
    MachineError,
    RunCancelled,
    SupervisorStuck,
    UnreadableRecord,
    UsageError,
)
from ..formatting import machines_text
from ..records import is_from_later_release
from ..state_dir import run_numbers
from . import cancelling
from .controller import results
from .controller.following import Follower
from .controller.location import Controller
from .controller.mirror import Mirror, in_charge, is_own, lacks_keys
from .journal import WORKER, Event, Message, Output, Reader, Source
from .recent import recent_reader
from .record import RunFiles, RunRecord, all_runs, latest_run

_HEALTHY_SECONDS = 3
_RESTORE_SECONDS = 10
_ERRORS = {
    kind.exit_status: kind for kind in (CommandError, UsageError, LimitReached, RunCancelled)
}


class Run:
    """A supervised run. It goes on, and is collected, whether or not anything waits for it."""

    def __init__(self, record: RunRecord, on_end: Callable[[], None] = lambda: None) -> None:
        """`on_end` is called whenever this handle finds the run over."""
        self.name = record.name
        self.number = record.number
        self.output = Path(record.output)
        self._record = record  # As it was at first.
        self._files = record.files
        self._on_end = on_end
        self._restarts = 0  # In a row, of supervisors that died soon after their start.
        self._restarted_at = 0.0
        self._has_retried = False  # A supervisor has been started since the run was cancelled.
        self._saw_supervisor = False
        # For a run on a controller:
        self._observer = Observer()
        self._show: Show | None = None  # The progress of fetching its results.
        self._follower: Follower | None = None

    def __repr__(self) -> str:
        return f"<Run {self.number} of {self.name}>"

    @property
    def state(self) -> str:
        if follower := self._follow():
            follower.catch_up(self._show)
        record = self._files.load()
        if record.is_over:
            self._on_end()
        return record.state

    def wait(self, *, stream_output: bool = False) -> "Run":
        """Return when the results are in `output`. Raises if the run failed or was cancelled.

        The run's warnings go to the logger `gpulaunch`.
        """
        for event in self._events(lambda source: stream_output and source.kind == WORKER):
            if isinstance(event, Output):
                echo(event.source.label, event.lines)
            elif isinstance(event, Message) and event.is_warning:
                log.warning("%s", event.text)
        raise_for(self._files.load())
        return self

    def cancel(self, *, now: bool = False) -> None:
        """Stop the run, and return when its results have been collected. Does nothing if over.

        The workers may finish a save first, unless `now` is set or this is the second request.
        """
        self._ask_to_cancel(now)
        while self._is_live():
            time.sleep(0.02)

    def _ask_to_cancel(self, now: bool = False) -> None:
        try:  # The keys go first, as a supervisor that is cancelled does not wait for them.
            registry.offer_keys(self.name, at_once=True)
        finally:  # Finding them may ask for an MFA code, and be interrupted.
            cancelling.ask(self._record, now)
        while (follower := self._follow()) and not follower.mirror.record.is_over:
            if follower.poll():  # That passes the request on.
                break
            time.sleep(0.02)

    def _follow(self) -> Follower | None:
        """Return what follows the run, while a controller is in charge of it."""
        controller = in_charge(self._files)
        if self._follower and not (controller and controller.id == self._follower.controller_id):
            self._follower.mirror.close()
            self._follower = None
        if controller and not self._follower:
            self._follower = Follower(Mirror(self._files.load(), controller, self._observer))
        return self._follower

    def _events(
        self,
        wanted: Callable[[Source], bool],
        attend: Callable[[], None] = lambda: None,
        *,
        recent: bool = False,
    ) -> Iterator[Event]:
        """Yield the run's events: all, or if `recent` only the last part of a long past.

        `attend` is called after each, and often in between.
        """

        def is_live() -> bool:
            attend()
            return self._is_live()

        reader = (recent_reader if recent else Reader)(self._files.load(), wanted)
        for event in reader.read(is_live):
            yield event
            attend()

    def _is_live(self) -> bool:
        """Return whether the run is going. Once it is not, its results are here."""
        if self._is_going():
            return True
        if follower := self._follow():
            results.collect(follower.mirror, self._show)
        self._on_end()
        return False

    def _is_going(self) -> bool:
        """Return whether the run is going. If its supervisor was killed, a new one takes over."""
        if follower := self._follow():
            is_going = not follower.mirror.record.is_over  # So its last lines show before a fetch.
            if is_going:
                follower.poll()
            return is_going
        registry.offer_keys(self.name)
        if self._files.is_supervised:
            self._saw_supervisor = True
            if time.monotonic() > self._restarted_at + _HEALTHY_SECONDS:
                self._restarts = 0
            return True
        if not self._files.record.exists() and self._await_folder():
            return True
        record = self._files.load()
        if record.is_over:
            return False
        if in_charge(self._files):  # It was handed over just now.
            return True
        is_cancelled = bool(cancelling.asked_at(record))
        _check_may_supervise(record, is_cancelled)
        if record.out_of_touch and self._saw_supervisor and (self._has_retried or not is_cancelled):
            self._saw_supervisor = self._has_retried = False
            raise MachineError(
                f"lost touch with all machines of {self.name}; the run may well be going on",
                record.out_of_touch,
                f"Pick it up later with `gpulaunch attach {self.name}`, or end it with `cancel`.",
            )
        if self._restarts == 3:
            raise SupervisorStuck(
                f"the supervisor of {self.name} keeps failing", f"See {self._files.supervisor_log}"
            )
        self._restarted_at = time.monotonic()
        if spawn_supervisor(record, is_first=False) and not record.out_of_touch:
            self._restarts += 1
        self._saw_supervisor = True
        self._has_retried = is_cancelled
        return True

    def _await_folder(self) -> bool:
        """Return whether a supervisor puts the run's deleted folder back."""
        end = time.monotonic() + _RESTORE_SECONDS
        while not self._files.record.exists() and time.monotonic() < end:
            time.sleep(0.1)
        return self._files.is_supervised


def _check_may_supervise(record: RunRecord, is_cancelled: bool) -> None:
    """Raise if a run that has lost its controller needs the computer that started it."""
    if Controller.load(record.files) and (
        lacks_keys(record) if is_cancelled else not is_own(record)
    ):
        raise SupervisorStuck(
            f"{record.name} has lost its controller, and this computer cannot make another",
            f"On the computer that started it, run: gpulaunch attach {record.name}",
            f"Then connect again. Or end it from here: gpulaunch down {record.name}",
        )


def catch_up(name: str) -> None:
    """Learn how the name's run on a controller stands, and fetch its results if it is over."""
    for number in run_numbers(name)[-1:]:
        if mirror := Mirror.of(RunFiles(name, number)):
            with closing(mirror):
                Follower(mirror).catch_up(None)


@contextmanager
def settled(record: RunRecord | None) -> Iterator[None]:
    """Wait for the end of a hand-over, and let none begin in the block: it would lose a change."""
    if not (record and Controller.load(record.files)):
        yield
        return
    run = Run(record)
    while True:
        with state_dir.lock(f"run-{record.name}"):
            controller = Controller.load(record.files)
            if not (controller and controller.is_taking_over and not record.files.load().is_over):
                yield
                return
        run._is_going()
        time.sleep(0.1)


def refuse_if_live(name: str) -> RunRecord | None:
    """Return the name's last run, which must be over. None too if it is over and unreadable."""
    try:
        last = latest_run(name)
    except UnreadableRecord as error:
        files = RunFiles(name, run_numbers(name)[-1])
        if is_from_later_release(files.record):
            raise
        if files.is_supervised or machines.find(name):
            advice = f"That run may be going. Choose another --name, or: gpulaunch down {name}"
            raise UnreadableRecord(str(error), advice) from None
        return None
    if last and not last.is_over:
        raise UsageError(
            f"run {last.number} of {name} has not ended, and a job has one run at a time",
            f"Follow it with `gpulaunch attach {name}`, end it with `gpulaunch cancel {name}`,",
            "or choose another --name.",
        )
    if last and in_charge(last.files):
        raise UsageError(
            f"run {last.number} of {name} has ended, but still has its controller",
            f"Release that with `gpulaunch down {name}`, or choose another --name.",
        )
    return last


def refuse_sync(name: str, targets: Sequence[str] | None = None) -> RunRecord | None:
    """Return the name's last run. While it is live, refuse `targets` that overlap its folder."""
    last = latest_run(name)
    if not last or last.is_over:
        return last
    pairs = product(map(PurePosixPath, targets or ()), map(PurePosixPath, last.directories))
    if targets is None or any(a.is_relative_to(b) or b.is_relative_to(a) for a, b in pairs):
        raise UsageError(
            f"run {last.number} of {name} is going, and its code must not change under it",
            f"Wait for it, or end it with: gpulaunch cancel {name}",
        )
    return last


def cancel_live(name: str) -> RunRecord | None:
    """Cancel the name's run, if it is going or has results to fetch. Returns its last record."""
    last = latest_run(name)
    if not last or (last.is_over and not reopen(last)):
        return None
    Run(last).cancel(now=True)
    return last.files.load()


def reopen(record: RunRecord) -> bool:
    """Have a run that could not fetch or release all try again. Returns whether it will."""
    if in_charge(record.files):  # Its results are still to be fetched from there.
        return True
    with state_dir.lock(f"run-{record.name}"):
        record = record.files.load()
        is_last = record.number == run_numbers(record.name)[-1]
        has_work = record.may_fetch_more or record.unreleased
        conns = machines.find(record.name) if has_work and record.is_over else []
        if not (is_last and conns and conns[0].machine.job_id == record.job_id):
            return False
        record.reopen()
        return True


def left_behind(name: str, job_id: str) -> list[str]:
    """Return the results of any run that are still only on this job's machines."""
    return [line for run in all_runs(name) if run.job_id == job_id for line in run.left_behind]


def unreached_text(record: RunRecord) -> str:
    """Say which workers of a run that has ended may go on all the same, or return ""."""
    if record.released or not record.unreached:
        return ""
    name, where = record.name, machines_text(record.unreached)
    lines = [f"the workers on {where} could not be reached, and may go on"]
    if risk := record.risks.get("address"):
        lines += [f"The cause: {risk['text']}.", f"To get in: gpulaunch allow {name} ADDRESS"]
    again = f"Once they answer, this ends them and downloads the results: gpulaunch cancel {name}"
    return "\n  ".join([*lines, again])


def raise_for(record: RunRecord) -> None:
    """Raise the error that the run ended with, if any."""
    if record.exit_status:
        raise _ERRORS.get(record.exit_status, GpulaunchError)(record.error or "the run failed")


def spawn_supervisor(
    record: RunRecord, is_first: bool, env: Mapping[str, str] | None = None
) -> bool:
    """Start a supervisor, unless the run has one. It inherits the lock that proves it alive."""
    return spawn_detached(
        "gpulaunch.supervisor",
        [record.name, str(record.number), "first" if is_first else "again"],
        lock=record.files.supervisor_lock,
        log=record.files.supervisor_log,
        wait_for_lock=is_first,
        once_locked=record.save if is_first else None,
        env=env,
    )
