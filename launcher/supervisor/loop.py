"""The supervisor's main loop, which takes a run from no machines to collected results.

The supervisor is a detached process, so a run does not depend on a terminal. It feeds events to the
policy, records the policy's state, and only then acts, so a new one can carry on from any point.
"""

import os
import queue
import time
from contextlib import suppress
from dataclasses import replace
from functools import partial

from ..clouds import registry
from ..clouds.base import STOPPED, Machine
from ..cluster.connection import Connection
from ..common.threads import in_background
from ..errors import CloudError, GpulaunchError, MachineError, RunCancelled, UnreadableRecord
from ..report import page
from ..runs import cancelling, deferred, limits
from ..runs.policy_state import AWAY, READY, RELEASING, WIPING, Failure, Member
from ..runs.record import (
    BOOT,
    CANCELLED,
    FAILED,
    FINISHING,
    RUNNING,
    SET_UP,
    SUCCEEDED,
    RunRecord,
)
from ..runs.snapshot import Snapshot
from .checkpoints.backup import Backup
from .context import RunContext, show_awake
from .controller import replication
from .controller.preparing import Preparer
from .executor import ActionExecutor
from .folders import FolderKeeper
from .machines.liveness import LivenessMonitor
from .machines.provision import CLOUD_RISK, Provisioner
from .notifications.notifier import Notifier, send_the_rest
from .policy import events
from .policy.decide import decide
from .restarts import HANDING_OVER
from .results.finish import Finisher

_POLL_SECONDS, _TICK_SECONDS = 0.05, 0.25
_DEADLINE_RISK, _DEADLINE_RETRY_SECONDS = "deadline_", 5


class Supervisor:
    """Runs the recovery policy until the run is over, then collects and releases."""

    def __init__(self, record: RunRecord) -> None:
        self._ctx = ctx = RunContext(record)
        self._provisioner = Provisioner(ctx)
        self._liveness = LivenessMonitor(ctx, self._provisioner)
        backup = Backup(ctx)
        self._finisher = Finisher(ctx, self._provisioner, backup)
        self._executor = ActionExecutor(
            ctx, self._provisioner, self._liveness, backup, self._finisher
        )
        self._folders = FolderKeeper(ctx, on_new_output=backup.want)
        self._notifier = Notifier(ctx)
        self._preparer = Preparer(ctx, self._executor.secrets)
        self._deadline: limits.Times | None = None

    def supervise(self, is_first: bool, is_restart: bool = False) -> None:
        """Take the run to its end, or leave it to itself if its machines are out of reach.

        A restart has no terminal to tell that the cloud cannot be asked, and so waits for it.
        """
        disk = self._ctx.disk
        self._folders.start()
        self._notifier.start()
        self._supervise(is_first, is_restart)
        self._notifier.stop()
        disk.wait(disk.home, should_stop=lambda: self._ctx.record.is_saved)
        disk.catch_up()
        send_the_rest(self._ctx.record)
        if self._ctx.record.is_over:
            cancelling.tidy_output(self._ctx.record)

    def _supervise(self, is_first: bool, is_restart: bool) -> None:
        ctx, record, liveness = self._ctx, self._ctx.record, self._liveness
        record.clear_out_of_touch()
        for kind in record.risks:  # These were of an earlier supervisor's requests.
            if kind.startswith((CLOUD_RISK, _DEADLINE_RISK)):
                record.clear_risk(kind)
        in_background(show_awake, record)
        try:
            registry.keep_keys_renewed(ctx.cloud.name, record.name, ctx.journal.warn)
            if is_restart:
                self._provisioner.retry_cloud(self._ask_cloud, ctx.is_cancel_requested)
            if not is_first:
                self._take_over()
            if not ctx.policy.is_over:
                self._run_policy()
        except CloudError as error:
            liveness.out_of_touch = str(error)
        except Exception as error:
            record.note_failure(ctx.failure_for(error))
            ctx.policy = replace(ctx.policy, is_over=True)
        if not ctx.policy.is_over or (liveness.out_of_touch and not liveness.statuses):
            # More likely the client has lost its network than all machines their power.
            record.note_out_of_touch(liveness.out_of_touch)
            return
        try:
            if not self._has_only_release_left():
                self._finish()
            self._preparer.abandon()
            self._release()
        except Exception as error:
            record.note_failure(ctx.failure_for(error))
        record.mark_ended()
        ctx.disk.wait(ctx.disk.output, should_stop=ctx.is_cancel_requested)  # For the logs.
        states = {0: SUCCEEDED, RunCancelled.exit_status: CANCELLED}
        state = states.get(record.exit_status or 0, FAILED)
        try:
            page.write(record, state)
        except Exception as error:  # The run's outcome does not depend on its report.
            ctx.journal.warn(f"report.html was not written: {error}")
        record.enter(state)

    def _ask_cloud(self) -> None:
        self._provisioner.job_machines()

    def _take_over(self) -> None:
        """Connect to the machines that an earlier supervisor had."""
        ctx, record = self._ctx, self._ctx.record
        listed = {machine.id: machine for machine in self._provisioner.job_machines()}
        if not (record.policy_state or record.files.snapshot.exists()):
            self._adopt_earlier_release([m for m in listed.values() if m.index < record.machines])
        policy = ctx.policy
        has_daemons = record.files.snapshot.exists() and not policy.is_over
        has_results = policy.is_over and not self._has_only_release_left()
        record.end_span(BOOT)
        record.end_span(SET_UP)
        for key, member in policy.members.items():
            if key not in listed:
                ctx.post(events.Lost(key, events.GONE, f"machine {member.index}: it is gone"))
                continue
            conn = Connection(ctx.cloud, listed[key])
            if has_results and ctx.cloud.capabilities.has_api and conn.machine.state == STOPPED:
                with suppress(GpulaunchError):
                    self._provisioner.start_stopped(conn)
            self._liveness.add(conn, has_daemon=has_daemons and member.stage in (READY, WIPING))
            if member.stage == AWAY and not policy.is_over:
                conn.give_up(MachineError(f"{conn.machine.label} does not answer"))
                self._liveness.await_return(conn)

    def _adopt_earlier_release(self, active: list[Machine]) -> None:
        """Follow a run from before there were run daemons to its end. It cannot recover."""
        record, state = self._ctx.record, self._ctx.policy
        state.members = {m.id: Member(m.index, READY, is_active=True) for m in active}
        state.rules = replace(state.rules, max_recoveries=0, may_destroy=False)
        state.has_machines = state.has_launched = True
        state.is_training = record.state == RUNNING and len(active) == record.machines
        state.is_over = not state.is_training
        record.adopt_attempt(active)
        if state.is_over and record.state != FINISHING:
            message = "the run's supervisor was killed, and it cannot be picked up"
            record.note_failure(Failure(MachineError.exit_status, message))

    def _run_policy(self) -> None:
        ctx = self._ctx
        self._liveness.start()
        self._executor.start()
        self._preparer.start()
        if ctx.controller_paths:
            in_background(replication.keep_up, ctx, lambda: self._liveness.with_daemon)
        heard = self._cancel_request()
        self._handle(events.Opened(self._tick(), bool(heard), bool(heard and heard.may_save)))
        ticked = time.monotonic()
        while not ctx.policy.is_over:
            if (request := self._cancel_request()) and request != heard:
                heard = request
                self._handle(request)
            if ctx.clock.has_slept():
                self._handle(events.Woke())
            if time.monotonic() > ticked + _TICK_SECONDS:
                ticked = time.monotonic()
                self._handle(self._tick())
                registry.offer_keys(ctx.record.name)  # The limit enforcer may have older ones.
                if self._preparer.is_due() and self._preparer.begin_copying():
                    self._notifier.stop()
                    os._exit(HANDING_OVER)  # The one sure way to stop all of its threads.
            if self._liveness.out_of_touch and not ctx.cloud.capabilities.bills:
                return
            with suppress(queue.Empty):
                self._handle(ctx.events.get(timeout=_POLL_SECONDS))

    def _cancel_request(self) -> events.Cancelled | None:
        if not self._ctx.is_cancel_requested():
            return None
        return events.Cancelled(may_save=cancelling.may_save(self._ctx.record))

    def _tick(self) -> events.Tick:
        """Return a tick with the deadline as it is now. The machines are told if it has moved."""
        try:
            deadline = limits.times(self._ctx.record)
        except (UnreadableRecord, OSError):
            if self._deadline is None:
                raise
            deadline = self._deadline  # A file on the client is no reason to end the training.
        if deadline != self._deadline:
            self._deadline = deadline
            for conn in self._liveness.with_daemon:
                in_background(self._send_deadline, conn)
        return events.Tick(*deadline)

    def _send_deadline(self, conn: Connection) -> None:
        ctx, kind = self._ctx, _DEADLINE_RISK + conn.machine.id
        while not (conn.given_up or ctx.policy.is_over):
            try:
                limits.send_deadline(ctx.record, conn)
                break
            except (GpulaunchError, OSError) as error:
                if not conn.given_up:
                    text = f"{conn.machine.label} still has the run's old deadline: {error}"
                    ctx.warn_of_risk(kind, text, "It is tried again.")
                time.sleep(_DEADLINE_RETRY_SECONDS)
        ctx.record.clear_risk(kind)

    def _handle(self, event: events.Event) -> None:
        """Decide, record, and then act."""
        ctx = self._ctx
        state, actions = decide(ctx.policy, event, time.time())
        if isinstance(event, events.Saved):
            ctx.record.save()
        if isinstance(event, events.Lost | events.Noticed | events.Faulty):
            self._note_incident(event)
        if state != ctx.policy:
            ctx.record.note_policy(state)
        ctx.policy = state
        self._executor.observe(event)
        for action in actions:
            self._executor.perform(action)

    def _note_incident(self, event: events.Lost | events.Noticed | events.Faulty) -> None:
        member = self._ctx.policy.members.get(event.machine)
        if not (member and member.is_staying):
            return
        if isinstance(event, events.Noticed):
            kind, text = "notice", f"machine {member.index} was taken back"
        elif isinstance(event, events.Lost):
            kind, text = "lost", f"lost {event.reason}"
        else:
            kind, text = "fault", event.reason.split("\n")[0]
        is_training = member.is_active and self._ctx.policy.is_training
        self._ctx.record.note_incident(kind, event.machine, member.index, text, is_training)

    def _has_only_release_left(self) -> bool:
        return bool(self._ctx.record.unreleased and self._ctx.record.collected)

    def _finish(self) -> None:
        """End the run's processes, collect its results, and remove its files from the machines."""
        record = self._ctx.record
        record.begin_finishing(self._ctx.policy)
        for conn in self._liveness.conns:
            conn.waits_for_reconnect = False
        self._executor.join()
        conns = self._remaining()
        self._finisher.stop_work(conns)
        if not record.collected:
            if record.launched:
                self._finisher.collect(conns, has_succeeded=not record.exit_status)
            record.mark_collected()
            record.save()
        self._liveness.stop()
        self._note_missing_results(conns)
        self._finisher.clean(conns)
        deferred.write(record.files.snapshot, Snapshot(record).remove)
        for path in (record.files.key, record.files.secrets):
            deferred.write(path, partial(path.unlink, missing_ok=True))

    def _note_missing_results(self, conns: list[Connection]) -> None:
        record, status = self._ctx.record, MachineError.exit_status
        if record.may_fetch_more and not record.exit_status:
            record.note_failure(
                Failure(status, "the run ended well, but not all results came back")
            )
        if record.incomplete and not record.exit_status:
            lost = f"{', '.join(record.incomplete)}: the rest went with the machine"
            message = f"the run ended well, but only a part came back of {lost}"
            record.note_failure(Failure(status, message))
        if record.exit_status and (advice := self._finisher.advice(conns)):
            record.add_advice(advice)

    def _release(self) -> None:
        record, policy = self._ctx.record, self._ctx.policy
        self._liveness.stop()
        gone, pending = policy.having(RELEASING), policy.pending_indexes or ()
        leaving = [key for key, member in policy.members.items() if member.is_preempted]
        # A download that has to be repeated may need the checkpoint that a spare has taken.
        (leaving if record.may_fetch_more else gone).extend(policy.rented_spares)
        release = partial(self._finisher.release, self._remaining(), gone, leaving, pending)
        try:
            self._provisioner.retry_cloud(release, should_stop=self._ctx.is_cancel_requested)
        except CloudError as error:
            record.note_release_failed(True)
            advice = f"Machines may be billing. Try again with: gpulaunch attach {record.name}"
            raise CloudError(str(error), advice) from None
        record.note_release_failed(False)

    def _remaining(self) -> list[Connection]:
        ids = self._liveness.statuses.keys() - self._ctx.policy.having(RELEASING)
        return sorted(self._liveness.of(ids), key=lambda conn: conn.index)
