"""One attempt's workers: all start together, and all end together."""

import shlex
import threading
import time
from collections.abc import Sequence
from functools import partial

from ...cluster.connection import Connection
from ...common.protocol.run import AttemptConfig, AttemptResult, SaveTimes
from ...common.protocol.standby import StandbyConfig
from ...common.threads import in_background
from ...diagnosis import cause as causes
from ...diagnosis.cause import Cause
from ...errors import GpulaunchError
from ...formatting import count_text
from ...parallel import combine, on_all, on_live
from ...plan.build import MachinePlan
from ...runs import deferred
from ...runs.record import RUN, RUNNING, TRAINING
from ...spec.run import RunSpec
from ...timeouts import silence_seconds
from ..checkpoints import torn
from ..checkpoints.restore import RestoredCheckpoint
from ..checkpoints.unprotected import UnprotectedCheckpointMonitor
from ..context import RunContext
from ..logs import FollowerThreads, LogFollower, WorkerExit, all_exits, check_commands
from ..machines.liveness import LivenessMonitor
from ..policy.events import Ended
from . import deepspeed, mpi, postmortem, unshared_files, worker_risks
from .hangs import HangMonitor
from .standby import Standby, machine_plans, script_of

# After one rank fails the others get this long, so that one report can cover them all.
_LINGER_SECONDS = 0.5
_SHUTDOWN_SECONDS = 10  # A machine that shuts down signals its workers first, and still answers.


class Attempt:
    """One start of the workers, on those active machines that still exist, by node rank."""

    def __init__(
        self,
        ctx: RunContext,
        liveness: LivenessMonitor,
        conns: Sequence[Connection],
        standby: Standby,
    ) -> None:
        self.conns = conns
        self.monitor = HangMonitor(ctx, conns)
        self.faulty: dict[int, str] = {}  # Machines whose hardware ended the attempt, and how.
        self._ctx = ctx
        self._liveness = liveness
        self._standby = standby
        self._followers: list[LogFollower] = []
        self._threads = FollowerThreads()
        self._halting = threading.Event()
        self._is_asked = False

    def ask_to_stop(self) -> None:
        """Write the stop file on every machine, now or as soon as the attempt has its number."""
        self._is_asked = True
        for follower in self._followers:
            in_background(follower.conn.agent.write, follower.paths.stop_file)

    def halt(self) -> None:
        """Have `follow` end the workers."""
        self._halting.set()
        self._threads.wake()

    def start(self, restored: RestoredCheckpoint, spec: RunSpec, is_resumed: bool) -> None:
        """Check the machines, record the attempt, and start the workers.

        Unlike the record's, `spec` has the secrets that the user typed out. With `is_resumed`
        the workers have a checkpoint, and get --resume-args.
        """
        ctx, record, conns = self._ctx, self._ctx.record, self.conns
        self._standby.ready_machines(conns)
        spec, shown = (each.resumed() if is_resumed else each for each in (spec, ctx.spec))
        number, waiting = record.attempts, self._standby.take(conns, spec)
        port = waiting.port if waiting else str(conns[0].agent.free_port())
        plans, redacted = (machine_plans(ctx, conns, each, port, number) for each in (spec, shown))
        standbys = waiting.configs if waiting else {}
        workers = [len(plan.ranks) for plan in plans]
        record.begin_attempt([c.machine for c in conns], workers, restored.name, restored.taken)
        self.adopt()
        ctx.await_recorded()
        on_all(
            self._followers,
            lambda f: self._configure_daemon(f, workers[f.index], restored, standbys.get(f.conn)),
        )
        for plan in plans:
            script, copy = redacted[plan.index].script, record.outputs.command(plan.index)
            deferred.write(copy, partial(copy.write_text, script, "utf-8", "surrogateescape"))
            for path, text in plan.files.items():
                conns[plan.index].agent.write(path, text.encode())
        if spec.launcher == "mpirun" and len(conns) > 1:
            mpi.prepare({follower.conn: follower.paths.mpi for follower in self._followers})
        how = "" if spec.launcher == "none" else f" with {spec.launcher}"
        again = f", as attempt {number}" if number else ""
        if is_resumed and shown.resume_args:
            ctx.journal.say(f"Adding to the command: {shlex.join(shown.resume_args)}")
        ctx.journal.say(f"Starting {count_text(record.workers, 'worker')}{how}{again}.")
        if self._is_asked:
            self.ask_to_stop()
        on_all(self._followers, lambda f: self._run(f, plans[f.index], standbys.get(f.conn)))
        record.enter(RUNNING)

    def adopt(self) -> None:
        """Take up the record's last attempt."""
        self._followers = [LogFollower(self._ctx, conn, RUN) for conn in self.conns]
        if self._is_asked:
            self.ask_to_stop()

    def follow(self) -> Ended:
        """Fetch logs until the attempt is over, then close it and find out why it ended."""
        record, followers = self._ctx.record, self._followers
        self._threads.start(followers, self.monitor.note_output)
        risks = worker_risks.watching(self._ctx, self.conns)
        unprotected = UnprotectedCheckpointMonitor(self._ctx, self.conns)
        with unprotected, self._liveness.training_on(self.conns), self.monitor, risks:
            error = self._wait()
        is_halted = self._halting.is_set() and not self._has_ended()
        was_asked = self._is_asked or any(end.was_asked for end in all_exits(followers))
        has_failed = bool(error or self.monitor.hang) or any(f.has_failed for f in followers)
        policy = self._ctx.policy
        may_go_on = not policy.is_cancelled and (was_asked or (has_failed and policy.may_restart))
        # After a clean stop the next attempt is waiting, so the cloud is asked meanwhile.
        is_clean = was_asked and not (has_failed or is_halted)
        asking = in_background(self._liveness.all_alive, self.conns) if is_clean else None
        # A store takes only generations, so the last save has to become one.
        if may_go_on or self._ctx.spec.checkpoint_store:
            self._flush_checkpoint()
        is_signalled = not was_asked and self._was_signalled()
        results = self.close()
        if is_signalled and has_failed and self._ctx.spec.max_recoveries:
            self._await_shutdown()
        cause = None if error else self._root_cause()
        error = self._failure(cause.error() if cause else error)
        if asking:
            asking.result()
        if error or (was_asked and not asking):
            self._liveness.all_alive(self.conns)  # A failure may be only the echo of a loss.
        ended = self._outcome(results, error, is_halted)
        unprotected.conclude(ended)
        if cause and ended.is_own_end:
            causes.keep(record, cause)
            if cause.is_machine_fault and cause.machine is not None:
                self.faulty[cause.machine] = cause.text()
        elif ended.is_own_end:  # It was not stuck after all.
            causes.drop(record, record.attempts - 1)
        return ended

    def close(self) -> list[AttemptResult]:
        """End what still runs on the machines that answer, and complete the logs."""
        record = self._ctx.record
        followers = {follower.conn: follower for follower in self._followers}
        unfinished = [follower for follower in self._followers if not follower.exit_status]
        self._threads.stop()

        def close(conn: Connection) -> AttemptResult:
            follower, paths = followers[conn], followers[conn].paths
            result = conn.agent.close_attempt(paths.root, paths.attempt, follower.command)
            self._threads.join(follower)
            follower.drain()
            return result

        results = on_live(list(followers), close)
        for follower in unfinished:
            follower.exit_status = None  # We ended it, so its status says nothing.
        if any(result["was_saving"] for result in results.values()):
            if self._ctx.policy.is_cancelled:
                self._ctx.journal.warn("the workers were ended in the middle of a save")
            record.mark_torn()
        if torn.keep_apart(self._ctx, results):
            record.mark_torn()
        record.end_span(TRAINING, training_end(all_exits(self._followers), record.workers))
        return list(results.values())

    def _run(self, follower: LogFollower, plan: MachinePlan, standby: StandbyConfig | None) -> None:
        if not (standby and follower.conn.agent.release_standby(follower.paths.root, standby)):
            follower.start(script_of(self._ctx, plan))

    def _configure_daemon(
        self,
        follower: LogFollower,
        workers: int,
        restored: RestoredCheckpoint,
        standby: StandbyConfig | None,
    ) -> None:
        spec = self._ctx.spec
        config = AttemptConfig(
            attempt=follower.paths.attempt,
            machine=follower.index,
            peers=[self._liveness.daemon_address(conn) for conn in self.conns],
            workers=workers,
            command=follower.command,
            only_serves=follower.only_serves,
            directory=self._ctx.record.directories[follower.index],
            borrowed=restored.files.borrowed(follower.index),
            takes_generations=spec.takes_generations,
            is_committed=restored.is_committed,
            save_times=SaveTimes(stated=spec.save_time or 0, longest=self._ctx.policy.longest_save),
        )
        follower.conn.agent.begin_attempt(follower.paths.root, config, time.time(), standby)

    def _has_ended(self) -> bool:
        exits = all_exits(self._followers)
        # Workers that were asked to stop are done when they are; torchrun takes a while longer.
        if len(exits) == self._ctx.record.workers and any(end.was_asked for end in exits):
            return True
        return all(follower.exit_status for follower in self._followers if not follower.only_serves)

    def _wait(self) -> Exception | None:
        """Wait until all workers have ended, one has failed or hangs, or the policy halts them."""
        followers, clock = self._followers, self._ctx.clock
        began, mpi_timeout = clock.now(), 3 * silence_seconds() + len(followers)
        failed_at = None
        while not self._has_ended():
            now = clock.now()
            # A supervisor that comes late must first see how things stand.
            if self._halting.is_set() and all(f.has_fetched or f.conn.given_up for f in followers):
                break
            if any(follower.error or follower.conn.given_up for follower in followers):
                break
            if any(follower.has_failed for follower in followers):
                failed_at = failed_at or now
                if now > failed_at + _LINGER_SECONDS:
                    break
            elif self._ctx.journal.is_backlogged or not all(c.is_connected for c in self.conns):
                self.monitor.note_progress()  # What cannot be seen is not counted.
            elif self.monitor.hang:
                break
            elif now > began + mpi_timeout and (error := mpi.blame_idle(followers, mpi_timeout)):
                return error
            self._threads.wait(0.01 if failed_at else 0.05)
        return None

    def _flush_checkpoint(self) -> None:
        """Have the run daemons take the last save before anything is ended or released."""

        def is_pointless() -> bool:
            is_unwanted = self._ctx.is_cancel_requested() and not self._ctx.spec.checkpoint_store
            return is_unwanted or self._has_lost_machines()

        def flush(conn: Connection) -> None:
            paths = self._followers[0].paths
            conn.agent.flush_checkpoint(paths.root, paths.attempt)

        try:
            if not is_pointless():
                on_live(self.conns[:1], flush, unless=is_pointless)
        except GpulaunchError as error:
            if self._liveness.all_alive(self.conns):
                self._ctx.journal.warn(f"the last save could not be copied: {error}")

    def _was_signalled(self) -> bool:
        """Return whether the first worker to end was told to, and not by us or its launcher."""
        exits = all_exits(self._followers)
        return bool(exits) and min(exits, key=lambda end: end.time).was_stopped

    def _await_shutdown(self) -> None:
        message = "The workers were sent a signal. Checking if a machine is shutting down."
        self._ctx.journal.say(message)
        until = time.monotonic() + _SHUTDOWN_SECONDS
        while time.monotonic() < until and self._liveness.all_alive(self.conns):
            if self._halting.wait(1):
                break

    def _has_lost_machines(self) -> bool:
        return sum(not conn.given_up for conn in self.conns) < len(self._ctx.record.active_ids)

    def _root_cause(self) -> Cause | None:
        followers, cause = self._followers, self.monitor.hang
        has_failed = any(f.has_failed or any(end.code for end in f.exits) for f in followers)
        if (cause or has_failed) and not self._has_lost_machines():
            cause = postmortem.find_cause(self._ctx.record, followers, cause)
        if cause:
            cause = unshared_files.explain(self._ctx.record, self.conns, cause)
        return cause.for_job(self._ctx.record.name) if cause else None

    def _failure(self, known: Exception | None) -> Exception | None:
        """Return the error to report: a follower's own, else the `known` one, else a command's."""
        followers, launcher = self._followers, self._ctx.spec.launcher
        if errors := {f.index: f.error for f in followers if f.error and not f.conn.given_up}:
            return combine(errors)
        if known:
            return known
        try:
            label = "the command" if launcher == "none" else launcher
            check_commands([follower for follower in followers if follower.has_failed], label)
            if launcher == "mpirun" and not self._has_lost_machines():
                mpi.check_ranks_ended(followers, self._ctx.record.workers)
            if launcher == "deepspeed" and (span := self._ctx.record.last_attempt()):
                deepspeed.check_workers_finished(followers, span["workers"])
        except GpulaunchError as error:
            return error
        return None

    def _outcome(
        self, results: list[AttemptResult], error: Exception | None, is_halted: bool
    ) -> Ended:
        if self._has_lost_machines():
            self._ctx.record.mark_torn()
            # Machines that had nothing to fetch may go once the run is done.
            here = {conn.index for conn in self.conns if not conn.given_up}
            completions = [result["finale"] for result in results if result["finale"]]
            is_done = any(c["is_done"] and here.issuperset(c["needed"]) for c in completions)
            return Ended(is_cut_off=not is_done)
        exits = all_exits(self._followers)
        is_early = len(exits) == self._ctx.record.workers and not any(e.was_asked for e in exits)
        was_asked = any(result["is_asked"] for result in results) and not is_early
        is_complete = any(result["is_complete"] for result in results)
        is_cut_off = is_halted or (was_asked and any(end.was_stopped for end in exits))
        failure = self._ctx.failure_for(error) if error else None
        return Ended(failure, is_cut_off, was_asked, is_complete)


def training_end(exits: Sequence[WorkerExit], workers: int) -> float | None:
    """Return when the last worker stopped training, if the known exits tell."""
    # Workers that were asked stop together, so a machine that has gone since did no more.
    if len(exits) == workers or (exits and all(end.was_asked for end in exits)):
        return max(end.time for end in exits)
    return None
