"""What all parts of the supervisor share."""

import queue
import threading
import time
import traceback
from contextlib import suppress

from ..clouds import registry
from ..cluster.connection import Connection
from ..errors import GpulaunchError, RunCancelled, exit_status
from ..plan.facts import RunPaths
from ..runs import cancelling
from ..runs.controller.location import Controller
from ..runs.journal import Journal
from ..runs.policy_state import Failure, PolicyState, Rules
from ..runs.record import AWAKE_SECONDS, RunRecord
from ..timeouts import reconnect_seconds
from .disk import ClientDisk
from .policy.events import Event, Woke

_REPLACEMENT_SECONDS = 1800  # The default --recovery-timeout where machines are replaced.
_LONGEST_CLOCK_STEP = 3.0
_SLEEP_SECONDS = 20  # A longer gap between two readings of the clock counts as a sleep.


class RunContext:
    """The supervised run: its record, settings, journal, cloud, clock, policy state and events."""

    def __init__(self, record: RunRecord) -> None:
        self.record = record
        self.spec = record.spec
        self.journal = Journal(record)
        self.disk = ClientDisk(record, self.journal)
        self.cloud = registry.get(record.spec.cloud)
        self.clock = AwakeClock()
        found = Controller.load(record.files)
        # Set if this supervisor runs on a controller, which has its own copies of the run's inputs.
        self.controller_paths = found.paths if found and found.is_this_computer else None
        # Only the loop replaces it, and only after it has recorded the new state.
        self.policy = record.policy_state or PolicyState(self._rules())
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def post(self, event: Event) -> None:
        """Queue an event for the policy, from any thread."""
        self.events.put(event)

    def paths(self, conn: Connection, attempt: int = 0) -> RunPaths:
        """Return the run's paths on this machine."""
        return RunPaths(conn.facts, self.record.number, attempt)

    def warn_of_risk(self, kind: str, text: str, remedy: str) -> None:
        """Warn once, and keep the risk on show until `record.clear_risk(kind)`."""
        if self.record.note_risk(kind, text, remedy):
            self.journal.warn(f"{text}\n  {remedy}")

    def is_cancel_requested(self) -> bool:
        """Return whether the user has cancelled the run. The policy may not have heard yet."""
        return bool(cancelling.asked_at(self.record))

    def is_ending(self) -> bool:
        """Return whether the run is over, has failed, is at its deadline, or was cancelled."""
        policy = self.policy
        return policy.is_over or policy.is_closing(time.time()) or self.is_cancel_requested()

    def raise_if_ending(self) -> None:
        """Raise RunCancelled once the run is to end, so that nothing more is rented or started."""
        if self.is_ending():
            raise RunCancelled("the run is ending")

    def await_recorded(self) -> None:
        """Return once the record is on the disk, so that a successor would know what comes next."""
        while not self.record.is_saved:
            self.disk.wait(self.disk.home, should_stop=self.is_ending)
            self.raise_if_ending()
            self.post(Woke())  # As after a sleep, --recovery-timeout begins again.

    def progress(self, text: str) -> None:
        """Show a transfer's progress, and interrupt the transfer if the run is ending.

        A transfer that has to finish all the same uses `journal.progress`.
        """
        if text:
            self.raise_if_ending()
        self.journal.progress(text)

    def failure_for(self, error: Exception) -> Failure:
        """Return an error as the run reports it. An unexpected one is logged with its traceback."""
        message, status = str(error), exit_status(error)
        if status == RunCancelled.exit_status:
            message = "the run was cancelled"
        elif not isinstance(error, GpulaunchError | OSError):
            with suppress(OSError):  # The log's disk may be full.
                traceback.print_exception(error)
            message = f"gpulaunch failed: {error!r}\n  See {self.record.files.supervisor_log}"
        return Failure(status, message)

    def _rules(self) -> Rules:
        spec, machines, can = self.spec, self.record.machines, self.cloud.capabilities
        default_timeout = _REPLACEMENT_SECONDS if can.can_replace else reconnect_seconds()
        return Rules(
            min_machines=min(spec.min_machines or machines, machines),
            max_machines=machines,
            max_restarts=spec.max_restarts,
            max_recoveries=spec.max_recoveries,
            recovery_timeout=spec.recovery_timeout or default_timeout,
            can_move=can.can_move,
            may_destroy=can.may_destroy,
            spares=spec.spares,
            prepares_ahead=True,
        )


def show_awake(record: RunRecord) -> None:
    """Keep touching the file by which terminals know that the run is attended to."""
    while True:
        if record.is_saved:  # Else what the record says may be out of date.
            with suppress(OSError):
                record.files.awake.touch()
        time.sleep(AWAKE_SECONDS)


class AwakeClock:
    """A clock that stands still while the client sleeps or the supervisor is frozen.

    Someone must read it at least every second.
    """

    def __init__(self) -> None:
        self._last = time.time()
        self._total = 0.0
        self._has_slept = False
        self._lock = threading.Lock()

    def now(self) -> float:
        with self._lock:
            wall_time = time.time()
            step = wall_time - self._last
            self._last = wall_time
            self._has_slept |= step > _SLEEP_SECONDS
            self._total += min(max(step, 0), _LONGEST_CLOCK_STEP)
            return self._total

    def has_slept(self) -> bool:
        """Return whether the client has slept since this was last asked."""
        self.now()
        with self._lock:
            has_slept, self._has_slept = self._has_slept, False
            return has_slept
