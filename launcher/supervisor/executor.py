"""Carrying out the policy's actions."""

import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from ..cluster.connection import Connection
from ..common.threads import in_background
from ..errors import (
    CloudError,
    GpulaunchError,
    LimitReached,
    MachineError,
    NoCapacity,
    ReleasedElsewhere,
    RunCancelled,
    UsageError,
)
from ..parallel import on_live
from ..runs.record import FINISHING, RUNNING
from .attempt.last_save import await_last_save
from .attempt.preflight import PreflightFailed
from .attempt.standby import Standby
from .attempt.workers import Attempt
from .checkpoints.backup import Backup
from .checkpoints.census import count_replicas
from .checkpoints.restore import Restorer
from .checkpoints.working_folders import WorkingFolders
from .context import RunContext
from .machines.liveness import LivenessMonitor
from .machines.provision import Provisioner, ended_by
from .policy import actions, events, next_attempt
from .results.evacuate import OutputEvacuator
from .results.finish import Finisher
from .results.rescue import OutputRescue
from .setup.machine_setup import MachineSetup


class ActionExecutor:
    """Runs each action that takes time in a thread, and posts its outcome as an event."""

    def __init__(
        self,
        ctx: RunContext,
        provisioner: Provisioner,
        liveness: LivenessMonitor,
        backup: Backup,
        finisher: Finisher,
    ) -> None:
        self._ctx = ctx
        self._provisioner = provisioner
        self._liveness = liveness
        self._backup = backup
        self._finisher = finisher
        self._setup = MachineSetup(ctx, liveness)
        self.secrets = self._setup.secrets
        self._evacuator = OutputEvacuator(ctx, liveness)
        self._restorer = Restorer(ctx, liveness)
        self._standby = Standby(ctx, liveness)
        self._attempt: Attempt | None = None
        self._has_started = threading.Event()  # That attempt's workers have, or never will.
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Start the work that no action asks for."""
        in_background(self._backup.keep_up, lambda: self._liveness.with_daemon)
        in_background(count_replicas, self._ctx, lambda: self._liveness.with_daemon)
        in_background(self._setup.secrets)  # While there are machines to take them from.
        self._backup.want()

    def observe(self, event: events.Event) -> None:
        """Keep backups, evacuations and hang detection up with an event that has been recorded."""
        if isinstance(event, events.Saved):
            self._backup.want()
            if self._attempt:
                self._attempt.monitor.note_progress()
        elif isinstance(event, events.Lost):
            self._evacuator.abandon(event.machine)
        self._evacuator.begin(self._ctx.policy)

    def perform(self, action: actions.Action) -> None:
        liveness = self._liveness
        match action:
            case actions.Say(text, is_warning=True):
                self._ctx.journal.warn(text)
            case actions.Say(text):
                self._ctx.journal.say(text)
            case actions.Rent():
                self._spawn(self._rent, action)
            case actions.Prepare(keys) if conns := liveness.of(keys):
                self._spawn(self._prepare, conns, self._indexes())
            case actions.PrepareAttempt(keys):
                self._spawn(self._prepare_attempt, keys, self._has_started)
            case actions.Launch(keys, is_started):
                self._has_started = threading.Event()
                self._attempt = Attempt(self._ctx, liveness, liveness.of(keys), self._standby)
                self._spawn(self._train, self._attempt, is_started)
            case actions.AskToStop() if self._attempt:
                self._attempt.ask_to_stop()
            case actions.CheckStopAwareness() if self._attempt:
                self._spawn(self._check_stop_awareness, self._attempt)
            case actions.AwaitSave() if self._attempt:
                self._spawn(self._await_save, self._attempt)
            case actions.Halt() if self._attempt:
                self._attempt.halt()
            case actions.Drain(keys):
                self._spawn(self._drain, keys)
            case actions.Release(keys):
                self._spawn(self._release, keys, liveness.dismiss(keys))
            case actions.SetAside(key):
                self._spawn(self._set_aside, liveness.statuses[key].conn)
            case actions.Wipe(key) if key in liveness.statuses:
                self._spawn(self._wipe, liveness.statuses[key].conn)

    def join(self) -> None:
        """Wait for all actions that are under way."""
        for thread in self._threads:
            thread.join()

    def _rent(self, action: actions.Rent) -> events.Event | None:
        record, policy = self._ctx.record, self._ctx.policy
        statuses = list(self._liveness.statuses.items())
        if self._liveness.is_shut_out and not policy.wants_probe:
            self._ctx.post(events.Woke())  # As after a sleep, --recovery-timeout begins again.
            return events.Refused("this computer could not log in to it", no_capacity=False)
        try:
            self._setup.secrets()  # Fail before renting machines that could not be used.
            leaving = [status.conn.machine for key, status in statuses if key in action.leaving]
            conns = self._provisioner.rent(action.indexes, action.elsewhere, leaving)
        except ReleasedElsewhere as error:
            return ended_by(error)
        except RunCancelled as error:
            return events.Refused(str(error), no_capacity=False)
        except (CloudError, MachineError, OSError, LimitReached, UsageError) as error:
            may_wait = action.indexes or isinstance(error, OSError)  # A launch fails at once.
            if may_wait and self._provisioner.is_client_trouble(error):
                self._ctx.post(events.Woke())  # As after a sleep, --recovery-timeout begins again.
                return events.Refused(str(error).split("\n")[0], no_capacity=False)
            is_needed = policy.expected < policy.rules.min_machines
            if not action.indexes or (isinstance(error, LimitReached | UsageError) and is_needed):
                raise
            no_capacity = isinstance(error, NoCapacity | LimitReached)
            return events.Refused(str(error).split("\n")[0], no_capacity)
        listed = self._ctx.cloud.machines(record.name, online=False)
        rented = events.Rented(
            {conn.machine.id: conn.index for conn in conns},
            spare_index=max((machine.index for machine in listed), default=0) + 1,
            are_preexisting=not (action.indexes or record.is_own_job),
        )
        self._liveness.announce(conns, rented)
        return None

    def _prepare(self, conns: list[Connection], wanted: dict[str, int]) -> events.Event:
        indexes = tuple(wanted[conn.machine.id] for conn in conns)
        try:
            self._retry(lambda: self._provisioner.renumber(conns, lambda: wanted))
            self._setup.prepare(conns)
        except Exception as error:
            if self._was_interrupted(conns):
                return events.Prepared(indexes, was_interrupted=True)
            return events.Prepared(indexes, self._ctx.failure_for(error))
        return events.Prepared(indexes)

    def _prepare_attempt(
        self, keys: tuple[str, ...], has_started: threading.Event
    ) -> events.Event | None:
        """Do what can be done for the next attempt while this one trains."""
        ctx = self._ctx
        while not (has_started.wait(0.1) or ctx.is_ending()):
            pass
        if list(keys) != ctx.policy.next_machines or has_started is not self._has_started:
            return None
        conns = self._liveness.of(keys)
        newcomers = [conn for conn in conns if conn.machine.id not in ctx.record.active_ids]
        fetching = in_background(self._restorer.prefetch, newcomers)
        with suppress(GpulaunchError):  # If a secret cannot be read, the launch says so.
            self._standby.prepare(conns, self._setup.unredacted_spec())
        fetching.result()
        return events.AttemptPrepared(keys)

    def _train(self, attempt: Attempt, is_started: bool) -> events.Event:
        """Take one attempt from its restore to its end, and collect if the run has succeeded."""
        ctx, record = self._ctx, self._ctx.record
        ended = None
        if not is_started:
            with self._backup.paused():
                ended = self._start_attempt(attempt)
        elif record.attempts:
            attempt.adopt()
        self._has_started.set()
        if ended or record.state not in (RUNNING, FINISHING):
            attempt.close()
            ended = ended or events.Ended(is_cut_off=True)
        else:
            with OutputRescue(ctx, attempt.conns):
                ended = attempt.follow()
        if attempt.faulty and ctx.policy.rules.may_destroy:
            for conn in attempt.conns:
                if conn.index in attempt.faulty:
                    ctx.post(events.Faulty(conn.machine.id, attempt.faulty[conn.index]))
            ended = events.Ended(is_cut_off=True)
        if ended.is_own_end and not ended.failure and not ctx.policy.is_cancelled:
            ended = self._collect(attempt, ended)
        goes_on = not ended.is_own_end or (ended.failure and ctx.policy.may_restart)
        if goes_on and record.attempts and not ctx.is_ending():
            record.begin_recovery()
        self._backup.want(is_urgent=not any(m.is_staying for m in ctx.policy.members.values()))
        return ended

    def _start_attempt(self, attempt: Attempt) -> events.Ended | None:
        """Renumber, restore and start the workers. Returns the attempt's end if that fails."""
        liveness = self._liveness
        involved = [*liveness.conns, *attempt.conns]
        try:
            self._ctx.await_recorded()
            # A machine may have been lost in the moment since the policy chose it.
            if len(set(attempt.conns) & set(liveness.with_daemon)) < len(self._ctx.policy.active):
                return events.Ended(is_cut_off=True)
            statuses = list(liveness.statuses.values())
            conns = [status.conn for status in statuses]
            going = {status.conn for status in statuses if status.is_gone}
            self._retry(lambda: self._provisioner.renumber(conns, self._indexes, going))
            # A supervisor that has just taken over has yet to hear where the run daemons listen.
            if not all(map(liveness.daemon_address, attempt.conns)):
                liveness.all_alive(attempt.conns)
            folders = WorkingFolders(self._ctx, attempt.conns)
            folders.clear()
            restored = self._restorer.restore(attempt.conns, self._ctx.policy.has_saved)
            attempt.start(restored, self._setup.unredacted_spec(), is_resumed=folders.prepare())
        except Exception as error:
            if self._was_interrupted(involved):
                return events.Ended(is_cut_off=True)
            if isinstance(error, PreflightFailed):
                attempt.faulty = error.faulty
            return events.Ended(self._ctx.failure_for(error))
        return None

    def _check_stop_awareness(self, attempt: Attempt) -> events.Event | None:
        ctx, number = self._ctx, self._ctx.record.attempts - 1

        def heeds(conn: Connection) -> bool:
            return conn.agent.save_activity(ctx.paths(conn).root, number)["heeds"]

        with suppress(GpulaunchError, OSError):  # An early save is no reason to end a run.
            if ctx.record.state == RUNNING:
                is_aware = ctx.spec.stop_signal or any(on_live(attempt.conns, heeds).values())
                return events.StopAwareness(bool(is_aware)) if attempt is self._attempt else None
        return None

    def _await_save(self, attempt: Attempt) -> events.Event:
        await_last_save(self._ctx, attempt.conns)
        return events.NoSaveComing()

    def _collect(self, attempt: Attempt, ended: events.Ended) -> events.Ended:
        """Collect while the policy still runs, so that results lost now can be made again."""
        record = self._ctx.record
        alive = [conn for conn in attempt.conns if not conn.given_up]
        record.enter(FINISHING)
        self._finisher.collect(self._liveness.conns, has_succeeded=True)
        if record.may_fetch_more and not self._liveness.all_alive(alive):
            record.note_left_behind([], may_fetch_more=False)
            self._backup.resume()
            return replace(ended, is_cut_off=True)
        record.mark_collected()
        return ended

    def _drain(self, keys: tuple[str, ...]) -> events.Event:
        before, policy = self._liveness.conns, self._ctx.policy
        chosen = next_attempt.by_node_rank(policy)
        spares = policy.members.keys() - chosen if len(chosen) == policy.rules.max_machines else ()
        try:
            if self._ctx.record.attempts and not policy.is_training:
                self._restorer.drain(self._liveness.of(keys), self._liveness.of(spares))
        except (GpulaunchError, OSError):
            if not self._was_interrupted([*before, *self._liveness.conns]):
                raise
            return events.Drained(())
        return events.Drained(keys)

    def _release(self, keys: tuple[str, ...], conns: list[Connection]) -> events.Event:
        for key in keys:
            self._evacuator.finish(key)
        if conns:
            self._retry(lambda: self._provisioner.release([conn.machine for conn in conns]))
        return events.Released(keys)

    def _set_aside(self, conn: Connection) -> None:
        conn.give_up(MachineError(f"{conn.machine.label} does not answer"))
        self._provisioner.set_aside(conn.machine)
        if not self._ctx.cloud.capabilities.can_replace:
            self._liveness.await_return(conn)

    def _wipe(self, conn: Connection) -> None:
        self._evacuator.finish(conn.machine.id)
        with suppress(MachineError):
            conn.agent.wipe_run(self._ctx.paths(conn).root, self._ctx.record.token)
        self._liveness.declare_lost(conn, events.WIPED, "its run state was wiped")

    def _was_interrupted(self, conns: list[Connection]) -> bool:
        """Return whether an error is explained by the run's end, or the loss of one of these.

        The client's disk may explain it too, and is then waited for.
        """
        ctx, disk = self._ctx, self._ctx.disk
        if disk.is_failing(disk.home, disk.output):
            disk.wait(disk.home, disk.output, should_stop=ctx.is_ending)
            return True
        return ctx.is_ending() or not self._liveness.all_alive(conns)

    def _retry(self, request: Callable[[], None]) -> None:
        # A run that is ending does not wait, as its end releases what is left.
        self._provisioner.retry_cloud(request, should_stop=self._ctx.is_ending)

    def _indexes(self) -> dict[str, int]:
        return {key: member.index for key, member in self._ctx.policy.members.items()}

    def _spawn(self, work: Callable[..., events.Event | None], *arguments: object) -> None:
        def run() -> None:
            try:
                event = work(*arguments)
            except Exception as error:
                self._ctx.post(events.Broke(self._ctx.failure_for(error)))
                event = events.Ended(is_cut_off=True) if work == self._train else None
            if event:
                self._ctx.post(event)

        self._threads = [thread for thread in self._threads if thread.is_alive()]
        self._threads.append(threading.Thread(target=run, daemon=True))
        self._threads[-1].start()
