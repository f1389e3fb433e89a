"""Deciding whether each of a run's machines is still there.

A thread for each machine waits for its heartbeats, and `_check` looks at all of them ten times a
second. A loss goes through `declare_lost`, and from there to the policy:

- SILENT: it does not answer, and machines that do cannot reach it either. While the workers train,
  that is found within seconds (`_check_suspect`), and otherwise by `_probe_indirectly`.
  After a cancel, a few seconds without an answer are enough (`_note_failed_try`).
- GONE: its cloud no longer lists it (`_ask_cloud`).
- STOPPED: it has shut down, and cannot be started again (`_start_stopped`).
- WIPED: it answers, but the run's files are gone (`_heartbeat`).

If no machine answers, none is declared lost here, since the fault is more likely the client's. That
sets `out_of_touch`, and may have the `PartitionDetector` ask the policy for a probe machine. If the
cloud has none to give, the policy itself gives up a lone machine in the end (`policy/decide.py`).
Where --ssh-range explains the silence, a probe machine would be shut out too (`contact.py`).
"""

import math
import re
import threading
import time
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, wait
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial

from ...clouds.base import RUNNING, STOPPED
from ...cluster.connection import LONG_POLL_SECONDS, Connection
from ...common.protocol.run import DaemonAddress, DaemonStatus
from ...common.threads import in_background
from ...errors import GpulaunchError, MachineError, Unreachable
from ...parallel import combine, on_live
from ...runs import record
from ...runs.policy_state import READY
from ...timeouts import reconnect_seconds, silence_seconds
from ..context import RunContext
from ..policy import events
from . import suspects
from .contact import ContactRisks
from .daemon_status import DaemonStatusReader
from .provision import Provisioner

_TICK_SECONDS = 0.1
_CLOUD_SECONDS = 3  # Between two questions to the cloud about machines that are quiet.
_KEYS_SECONDS = 10  # Between two tries of keys that are refused, to see whether they are renewed.
_CANCEL_SECONDS = 3
# A machine is probed once it has been both unheard and disconnected for these multiples of
# GPULAUNCH_NETWORK_TIMEOUT: 25 s and 2.5 s by default.
_UNHEARD, _DISCONNECTED = 1.25, 0.125
_PROBERS = 2  # How many other machines try a silent one.
_MOST_STARTS = 3
_TRUST_SECONDS = 1800  # After a probe machine has reached the others, no second one is rented.


@dataclass(eq=False)
class MachineStatus:
    """What is known of a machine until it is lost. One that comes back gets a new status."""

    conn: Connection
    last_heard: float  # This and all other times here are those of the run's `AwakeClock`.
    has_daemon: threading.Event = field(default_factory=threading.Event)
    daemon_port: int | None = None
    daemon_status: DaemonStatus | None = None
    disconnected_since: float | None = None
    error: MachineError | None = None  # Of the last try to reach it.
    has_warned: bool = False
    is_being_checked: bool = False  # It is being probed indirectly, or started.
    is_suspect: bool = False  # It has just fallen silent, and other machines are trying it.
    last_listed: float = -math.inf  # When its cloud was last asked, and said that it runs.
    is_gone: bool = False
    starts: int = 0

    @property
    def reason(self) -> str:
        """Why it does not answer."""
        text = _first_line(self.error) if self.error else "it is silent"
        # A connection knows the machine by the index that it had when that was made.
        return re.sub(r"machine \d+ of ", f"machine {self.conn.index} of ", text)


class LivenessMonitor:
    """Holds the connections to a run's machines, and declares machines lost."""

    def __init__(self, ctx: RunContext, provisioner: Provisioner) -> None:
        self.statuses: dict[str, MachineStatus] = {}  # By machine id.
        self.out_of_touch: str | None = None  # Why, if no machine has answered for too long.
        self.is_shut_out = False  # The client's address seems to have left --ssh-range.
        self.partition = PartitionDetector(ctx)
        self._risks = ContactRisks(ctx)
        self._ctx = ctx
        self._provisioner = provisioner
        self._reader = DaemonStatusReader(ctx)
        self._training: Sequence[Connection] = ()
        self._last_contact = self._contact_regained = ctx.clock.now()
        self._cloud_asked = -math.inf
        self._has_cloud_answered = True  # When it was last asked.
        self._cloud_question: Future[None] | None = None
        self._reporting = threading.RLock()
        self._over = threading.Event()

    def start(self) -> None:
        in_background(self._keep_checking)

    def stop(self) -> None:
        self._over.set()

    # The machines

    @property
    def conns(self) -> list[Connection]:
        """The connections to the machines that are not lost, by index."""
        return sorted((status.conn for status in self._not_lost()), key=lambda conn: conn.index)

    @property
    def with_daemon(self) -> list[Connection]:
        """Those of `conns` whose run daemon has been started."""
        return [conn for conn in self.conns if self.statuses[conn.machine.id].has_daemon.is_set()]

    def of(self, keys: Iterable[str]) -> list[Connection]:
        """Return the connections to those of these machines that exist, answering or not."""
        statuses = (self.statuses.get(key) for key in keys)
        return [status.conn for status in statuses if status and not status.is_gone]

    def answering(self, keys: Iterable[str]) -> list[Connection]:
        """Return the connections to those of these machines that are neither lost nor suspected."""
        suspected = [key for key, member in self._ctx.policy.members.items() if member.is_suspected]
        return [
            conn for conn in self.of(k for k in keys if k not in suspected) if not conn.given_up
        ]

    def daemon_address(self, conn: Connection) -> DaemonAddress | None:
        """Return where the machine's run daemon listens, once that is known."""
        port = self.statuses[conn.machine.id].daemon_port
        return None if port is None else (conn.facts.address, port)

    def add(self, conn: Connection, has_daemon: bool = False) -> None:
        """Watch a machine. From now on its requests wait until it answers or is declared lost."""
        status = self.statuses[conn.machine.id] = MachineStatus(conn, self._ctx.clock.now())
        conn.on_loss = partial(self._note_failed_try, status)
        conn.waits_for_reconnect = True
        if has_daemon:
            status.has_daemon.set()
        threading.Thread(target=self._listen, args=[status], daemon=True).start()

    def announce(self, conns: Sequence[Connection], arrival: events.Event) -> None:
        """Add machines, and tell the policy of them before it can hear that one is lost."""
        with self._reporting:
            for conn in conns:
                self.add(conn)
            self._ctx.post(arrival)

    def dismiss(self, keys: Iterable[str]) -> list[Connection]:
        """Stop watching machines that are about to be released. Returns their connections."""
        statuses = [self.statuses[key] for key in keys if key in self.statuses]
        for status in statuses:
            status.is_gone = True
            status.conn.give_up(MachineError(f"{status.conn.machine.label} has been released"))
        return [status.conn for status in statuses]

    def note_daemon(self, conn: Connection, port: int) -> None:
        status = self.statuses[conn.machine.id]
        if status.conn is conn:
            status.daemon_port = status.daemon_port or port
            status.has_daemon.set()

    @contextmanager
    def training_on(self, conns: Sequence[Connection]) -> Iterator[None]:
        """Within the block these machines are kept while others reach them, even if we cannot."""
        self._training = conns
        try:
            yield
        finally:
            self._training = ()

    def await_return(self, lost: Connection) -> None:
        """Keep trying a lost machine in the background, and tell the policy if it answers."""

        def keep_trying(conn: Connection) -> None:
            while not self._over.wait(1):
                with suppress(GpulaunchError, OSError):
                    conn.agent.clock()
                    conn.rebind(lost.machine)
                    self.announce([conn], events.Returned(conn.machine.id))
                    return

        in_background(keep_trying, Connection(lost.cloud, lost.machine))

    def all_alive(self, conns: Sequence[Connection]) -> bool:
        """Return whether all these machines answer. Asks the cloud first, and may declare losses.

        It takes as long as telling a dead machine from a slow one.
        """
        self._ask_cloud()
        statuses = [self.statuses[conn.machine.id] for conn in conns]
        current = {status.conn: status for status in statuses if status.conn in conns}
        with suppress(GpulaunchError):
            on_live(list(current), lambda conn: self._heartbeat(current[conn], timeout=0))
        return not any(conn.given_up for conn in conns)

    # Declaring a machine lost

    def declare_lost(self, conn: Connection, how: str, reason: str) -> None:
        """Tell the policy that a machine is lost, and fail all requests to it."""
        with self._reporting:
            if conn.given_up or self._over.is_set():
                return
            self.statuses[conn.machine.id].is_gone = how == events.GONE
            if how == events.WIPED:
                self.add(Connection(conn.cloud, conn.machine))
            # The policy hears first, and only then of all that fails because of it.
            self._ctx.post(events.Lost(conn.machine.id, how, f"{conn.machine.label}: {reason}"))
            conn.give_up(Unreachable(f"lost {conn.machine.label}: {reason}"))

    def _listen(self, status: MachineStatus) -> None:
        while not (self._over.is_set() or status.conn.given_up):
            try:
                if not self._heartbeat(status, LONG_POLL_SECONDS):
                    status.has_daemon.wait(2)
            except (GpulaunchError, OSError):
                self._over.wait(1)

    def _heartbeat(self, status: MachineStatus, timeout: float) -> bool:
        """Hear from a machine once. Returns whether that was from its run daemon."""
        conn = status.conn
        if not status.has_daemon.is_set():
            conn.agent.clock()
            self._note_answer(status)
            return False
        reply = conn.agent.daemon_status(self._ctx.paths(conn).root, status.daemon_status, timeout)
        self._note_answer(status)
        if not reply:
            self._ask_cloud()
            self.declare_lost(conn, events.WIPED, "it has restarted, or lost the run's files")
        elif reply["status"] != status.daemon_status and not conn.given_up:
            self._reader.read(conn, reply["status"], skew=time.time() - reply["time"])
            status.daemon_port = reply["status"]["port"]
            status.daemon_status = reply["status"]
        return True

    def _note_answer(self, status: MachineStatus) -> None:
        status.last_heard = self._ctx.clock.now()
        status.disconnected_since = status.error = None
        status.has_warned = False

    def _note_failed_try(self, status: MachineStatus, error: MachineError, tries: int) -> None:
        now = self._ctx.clock.now()
        if not status.error:
            self._cloud_asked = -math.inf  # So that it is asked at once.
        status.error = error
        since = status.disconnected_since = status.disconnected_since or now
        # Whoever cancels does not want to wait long for a machine that does not answer.
        is_overdue = tries > 1 and now > since + _CANCEL_SECONDS
        if is_overdue and not status.is_being_checked and self._ctx.is_cancel_requested():
            self._ask_cloud()
            self.declare_lost(status.conn, events.SILENT, status.reason)

    def _keep_checking(self) -> None:
        while not self._over.wait(_TICK_SECONDS):
            self._check(self._ctx.clock.now())

    def _check(self, now: float) -> None:
        statuses = self._not_lost()
        connected = [status for status in statuses if status.conn.is_connected]
        self._check_contact(statuses, connected, now)
        is_quiet = any(
            s.error or suspects.is_silent(s.conn) or now > s.last_heard + LONG_POLL_SECONDS + 2
            for s in statuses
        )
        is_quiet |= self._risks.check_keys() and now > self._cloud_asked + _KEYS_SECONDS
        is_asking = self._cloud_question and not self._cloud_question.done()
        if is_quiet and now > self._cloud_asked + _CLOUD_SECONDS and not is_asking:
            # A slow cloud must not hold up the decision on a silent machine.
            self._cloud_question = in_background(self._ask_cloud)
        for status in statuses:
            if not status.is_suspect and self._is_suspect(status):
                status.is_suspect = True
                in_background(self._check_suspect, status)
            if status not in connected:
                self._check_silent(status, connected, now)

    def _check_contact(
        self, statuses: list[MachineStatus], connected: list[MachineStatus], now: float
    ) -> None:
        """Notice when no machine at all answers."""
        if connected or not statuses:
            if now > self._last_contact + 1:
                # Machines come back one by one when the client's network does.
                self._contact_regained = now
            self._last_contact = now
            self.out_of_touch = None
        elif now > self._last_contact + reconnect_seconds():
            errors = {status.conn.index: status.error for status in statuses if status.error}
            self.out_of_touch = str(combine(errors)) if errors else None
        self._name_silence(statuses, connected, now)
        is_checking = any(status.is_being_checked for status in statuses)
        # A lone machine that hangs looks just the same, and would bill for good.
        is_overdue = now > self._last_contact + self._ctx.policy.rules.recovery_timeout
        may_hang = not self.is_shut_out or (len(statuses) == 1 and is_overdue)
        if len(connected) == len(statuses):
            self.partition.resolve()
        elif self._ctx.cloud.capabilities.can_replace and may_hang and not is_checking:
            self.partition.note_silence(self._last_contact, now)

    def _name_silence(
        self, statuses: list[MachineStatus], connected: list[MachineStatus], now: float
    ) -> None:
        """Keep on show why no machine answers, if the client may be the cause."""
        if connected:
            self._risks.note_contact()
        if connected or not statuses:
            self.is_shut_out = False
        elif now > self._last_contact + silence_seconds() and all(s.error for s in statuses):
            self.is_shut_out = self._risks.note_silence(
                does_cloud_answer=self._ctx.cloud.capabilities.has_api and self._has_cloud_answered,
                are_packets_dropped=all(s.reason.endswith("timed out") for s in statuses),
            )

    def _is_suspect(self, status: MachineStatus) -> bool:
        """Return whether it has fallen silent during training. A set-up may well restart it."""
        if not self._ctx.spec.max_recoveries:  # Haste could only end a run that would go on.
            return False
        member = self._ctx.policy.members.get(status.conn.machine.id)
        is_training = self._ctx.policy.is_training and self._ctx.record.state == record.RUNNING
        is_ready = member is not None and member.stage == READY and not status.is_being_checked
        return is_training and is_ready and suspects.is_silent(status.conn)

    def _check_suspect(self, status: MachineStatus) -> None:
        """Declare a machine lost if neither the client nor its peers hear it for a few seconds."""
        conn, since = status.conn, self._ctx.clock.now() - suspects.SILENT_SECONDS
        address = self.daemon_address(conn)
        probers = [each for each in self.with_daemon if suspects.is_heard(each)][:_PROBERS]
        if address and probers and not suspects.may_be_isolated(self._ctx):
            probe = in_background(suspects.is_unreachable, self._ctx, conn, address, probers)
            if not wait([probe], suspects.REACHED_SECONDS).done:
                self._ctx.post(events.Suspected(conn.machine.id, True))
                # One that is stopping has a disk to keep, so the cloud must have said otherwise.
                if probe.result() and status.last_listed > since and self._is_suspect(status):
                    self.declare_lost(conn, events.SILENT, status.reason)
                self._ctx.post(events.Suspected(conn.machine.id, False))
        self._over.wait(suspects.REACHED_SECONDS)
        status.is_suspect = False

    def _check_silent(
        self, status: MachineStatus, connected: list[MachineStatus], now: float
    ) -> None:
        """Have other machines probe one that has been silent for too long."""
        disconnected = status.disconnected_since = status.disconnected_since or now
        if status.error and not status.has_warned and now > disconnected + 1:
            status.has_warned = True
            self._ctx.journal.warn(f"{status.reason}; trying again")
        silence, heard = silence_seconds(), max(status.last_heard, self._contact_regained)
        is_overdue = now > max(heard + _UNHEARD * silence, disconnected + _DISCONNECTED * silence)
        # Without the run's key, a machine would find every run daemon silent.
        needs_key = self.daemon_address(status.conn) is not None
        probers = [other.conn for other in connected if other.has_daemon.is_set() or not needs_key]
        if probers and is_overdue and not status.is_being_checked:
            status.is_being_checked = True
            in_background(self._probe_indirectly, status, probers[:_PROBERS])

    def _probe_indirectly(self, status: MachineStatus, probers: list[Connection]) -> None:
        """Declare a silent machine lost, unless it is training and another machine reaches it.

        If no prober answers either, the fault may be the client's, and nothing is decided.
        """
        address, seconds = self.daemon_address(status.conn), min(2, silence_seconds() / 2)

        def reaches(prober: Connection) -> bool:
            if address:
                root = self._ctx.paths(prober).root
                return prober.channel.agent.can_reach(root, address, seconds)
            prober.channel.agent.clock()  # With no daemon to try, this tests our own network.
            return False

        done = wait([in_background(reaches, prober) for prober in probers], 2 * seconds + 1).done
        answers = [future.result() for future in done if not future.exception()]
        is_training = status.conn in self._training
        # A supervisor that has taken over may never have heard where a run daemon listens.
        may_be_training_well = is_training and not address
        if any(answers) and is_training:
            self.partition.note_reached(self._ctx.clock.now())
        elif answers and not (status.conn.is_connected or may_be_training_well):
            self.declare_lost(status.conn, events.SILENT, status.reason)
        self._over.wait(1)
        status.is_being_checked = False

    def _ask_cloud(self) -> None:
        """Declare the machines lost that the cloud no longer has, and start those that stopped."""
        asked = self._cloud_asked = self._ctx.clock.now()
        conns = self.conns  # Before the listing, which may not have one that joins meanwhile.
        try:
            listed = self._provisioner.job_machines()
        except (GpulaunchError, OSError):  # The client may be off the network.
            self._has_cloud_answered = False
            self.partition.note_cloud(False, self._ctx.clock.now())
            return
        self._has_cloud_answered = True
        self.partition.note_cloud(True, self._ctx.clock.now())
        # One that is stopping is judged once it has stopped, or has gone.
        states = {m.id: RUNNING if m.is_stopping else m.state for m in listed}
        running = {m.id for m in listed if m.state == RUNNING and not m.is_stopping}
        if any(conn.machine.id not in states and not conn.given_up for conn in conns):
            self._provisioner.end_if_released()
        for conn in conns:
            state, status = states.get(conn.machine.id), self.statuses[conn.machine.id]
            status.last_listed = asked if conn.machine.id in running else -math.inf
            if not state or (state == STOPPED and not self._ctx.cloud.capabilities.has_api):
                self.declare_lost(conn, events.GONE, "it is gone")
            elif state == STOPPED and not status.is_being_checked:
                status.is_being_checked = True
                in_background(self._start_stopped, status)

    def _start_stopped(self, status: MachineStatus) -> None:
        status.starts += 1
        try:
            if status.starts > _MOST_STARTS:
                raise MachineError("it keeps stopping")
            self._provisioner.start_stopped(status.conn)
        except (GpulaunchError, OSError) as error:
            self.declare_lost(status.conn, events.STOPPED, f"it has stopped: {_first_line(error)}")
        status.last_heard = self._ctx.clock.now()
        status.is_being_checked = False

    def _not_lost(self) -> list[MachineStatus]:
        return [status for status in list(self.statuses.values()) if not status.conn.given_up]


class PartitionDetector:
    """Tells the policy when no machine has answered for long, though their cloud does."""

    def __init__(self, ctx: RunContext) -> None:
        self.is_suspected = False
        self._ctx = ctx
        self._cloud_since: float | None = None  # It has answered every question since then.
        self._trusted_until = 0.0
        self._is_resolved = False  # At first the policy may have an earlier supervisor's suspicion.

    def note_cloud(self, has_answered: bool, now: float) -> None:
        self._cloud_since = (self._cloud_since or now) if has_answered else None

    def note_silence(self, since: float, now: float) -> None:
        """Note that no machine has answered since then."""
        began = max(since, self._cloud_since or now, self._trusted_until)
        if now > began + reconnect_seconds() + 3 * silence_seconds() and not self.is_suspected:
            self.is_suspected = True
            self._is_resolved = False
            self._ctx.post(events.PartitionSuspected())

    def note_reached(self, now: float) -> None:
        """Note that an indirect probe has reached a silent machine."""
        if self.is_suspected:
            self._trusted_until = now + _TRUST_SECONDS
        self.resolve()

    def resolve(self) -> None:
        if not self._is_resolved:
            self.is_suspected = False
            self._is_resolved = True
            self._ctx.post(events.PartitionResolved())


def _first_line(error: Exception) -> str:
    return str(error).split("\n")[0]
