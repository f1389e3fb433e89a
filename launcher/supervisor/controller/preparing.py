"""The first half of the hand-over: the client prepares the controller while it supervises."""

import threading
import time
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from contextlib import closing, suppress

from ... import state_dir
from ...clouds import registry
from ...clouds.base import Observer
from ...cluster.connection import Connection
from ...common.threads import in_background
from ...errors import GpulaunchError, RunCancelled, Unreachable
from ...runs import limits
from ...runs.controller import access, at_boot, login_key, preparation, team_keys
from ...runs.controller.choice import rental_of
from ...runs.controller.location import COPYING, PREPARING, RELEASED, RISK, Controller
from ...runs.journal import Journal
from ...runs.policy_state import Failure
from ...runs.record import BILLING, RUNNING, RunRecord
from ..context import RunContext
from ..policy import events
from . import state

_TRIES = 3  # For a connection that is lost.
_POLL_SECONDS = 0.1
# A hand-over would delay workers that are about to start, so it waits this long for them.
_START_SECONDS = 30


class Preparer:
    """Prepares the run's controller in a thread, and says when the supervisor should leave."""

    def __init__(self, ctx: RunContext, secrets: Callable[[], Mapping[str, str]]) -> None:
        self._ctx = ctx
        self._files = ctx.record.files
        self._secrets = secrets
        self._work: Future[None] | None = None
        self._conn: Connection | None = None
        self._is_abandoned = threading.Event()
        self._ready_at: float | None = None

    def start(self) -> None:
        controller = Controller.load(self._files)
        if controller and controller.stage == PREPARING:
            self._work = in_background(self._prepare_or_give_up)

    def is_due(self) -> bool:
        """Return whether the controller is ready, and a take-over now would cost no work."""
        policy, record = self._ctx.policy, self._ctx.record
        if self._ready_at is None or self._ctx.is_ending() or not record.is_saved:
            return False
        is_changing = policy.is_asked or policy.is_halting or policy.is_draining
        is_changing |= not self._ctx.events.empty()
        if is_changing or any(member.is_leaving for member in policy.members.values()):
            return False
        if policy.is_training or record.launched:  # Between attempts, the save may be only here.
            return policy.is_training and record.state == RUNNING
        return self._awaits_capacity() or time.monotonic() > self._ready_at + _START_SECONDS

    def begin_copying(self) -> bool:
        """Save that this supervisor stops, and return whether that worked. It must then end."""
        with suppress(GpulaunchError, OSError), state_dir.lock(f"run-{self._ctx.record.name}"):
            if controller := Controller.load(self._files):
                controller.save(self._files, stage=COPYING)
                return True
        return False

    def abandon(self) -> None:
        """Release a controller that has not taken over by the run's end."""
        self._is_abandoned.set()
        if self._conn:
            self._conn.give_up(Unreachable("the run has ended"))
        if self._work:
            wait([self._work])
        controller = Controller.load(self._files)
        if controller and controller.stage == PREPARING:
            release(self._ctx.record, controller, self._ctx.journal)

    def _prepare_or_give_up(self) -> None:
        ctx = self._ctx
        for tries in range(1, _TRIES + 1):
            try:
                self._prepare()
                self._ready_at = time.monotonic()
                return
            except Exception as error:
                if self._is_abandoned.is_set() or ctx.is_ending():
                    return
                if tries == _TRIES or not isinstance(error, Unreachable):
                    self._give_up(ctx.failure_for(error))
                    return

    def _give_up(self, failure: Failure) -> None:
        """Go on without the controller. A run that needs it as its jump host ends instead."""
        ctx = self._ctx
        if not rental_of(ctx.spec).jumps_through_controller:
            give_up(ctx.record, ctx.journal, failure.message)
            return
        why = "It is the only way in to the machines behind the NAT gateway, so the run ends."
        text = f"the controller cannot take over: {failure.message}\n  {why}"
        ctx.post(events.Broke(Failure(failure.status, text)))

    def _prepare(self) -> None:
        ctx, record = self._ctx, self._ctx.record
        controller = Controller.load(self._files)
        assert controller
        ctx.journal.say(f"Preparing {controller.label}. Keep this computer on until it takes over.")
        observer = Observer(ctx.journal.say, self._check)
        job_id = record.job_id or record.token
        machine = preparation.get_machine(controller, ctx.spec, job_id, observer)
        controller = controller.save(self._files, machine=machine)
        if self._conn:
            conn = access.connect_again(controller, self._check)
        else:
            conn = access.connect(controller)
        with closing(conn):
            self._conn = conn
            self._check()
            preparation.install(controller, conn, ctx.spec, ctx.journal.say)
            team_keys.admit(conn, ctx.spec.team_keys)
            self._add_start_script(controller, conn)
            state.send_inputs(record, controller, conn, self._secrets(), self._show)
            while not (ctx.policy.has_machines or self._awaits_capacity()):
                self._check()
                time.sleep(_POLL_SECONDS)
            controller = self._let_in(controller, conn)
            self._prove(controller, conn)

    def _add_start_script(self, controller: Controller, conn: Connection) -> None:
        record = self._ctx.record
        arguments = [record.name, str(record.number)]
        if not at_boot.add_start_script(controller, conn, str(__package__), arguments):
            self._ctx.journal.warn(
                f"{controller.label} cannot start anything at boot, as with crontab\n  If it "
                f"restarts, nothing supervises the run until: gpulaunch attach {record.name}"
            )

    def _let_in(self, controller: Controller, conn: Connection) -> Controller:
        """Give the controller its way to the job's machines, and to any spare hosts."""
        ctx = self._ctx
        assert controller.machine
        if not controller.host:
            registry.controllers(controller.cloud).admit(controller.machine)
            limits.tighten(ctx.record)
        used = [m.host for m in ctx.cloud.machines(controller.job, online=False) if m.host]
        if lines := list(dict.fromkeys([*used, *ctx.spec.hosts] if used else ())):
            controller = controller.save(self._files, authorized=lines)
            for line, problem in login_key.authorize(controller, conn, lines).items():
                if line in used:
                    raise GpulaunchError(problem)
                ctx.journal.warn(f"the controller cannot use {line} as a spare: {problem}")
        return controller

    def _prove(self, controller: Controller, conn: Connection) -> None:
        """Have the controller show that it can rent, and log in to the job's machines."""
        record = self._ctx.record
        state.send_progress(record, controller, conn)
        module = f"{__package__}.proof"
        access.run(conn, controller.paths.python, "-m", module, record.name, str(record.number))

    def _awaits_capacity(self) -> bool:
        """Return whether the first machines have been asked for, and are being waited for."""
        if self._ctx.policy.has_machines or not self._ctx.spec.rental.wait_for_capacity:
            return False
        job = limits.job_of(self._ctx.record)
        return bool(job and job.rental and not job.has_machines)

    def _show(self, text: str) -> None:
        if text:
            self._check()
        self._ctx.journal.progress(text and f"controller: {text}")

    def _check(self) -> None:
        if self._is_abandoned.is_set():
            raise RunCancelled("the run has ended")


def give_up(record: RunRecord, journal: Journal, reason: str) -> None:
    """Leave the run with the client, say what that risks, and release the controller."""
    controller = Controller.load(record.files)
    assert controller
    text = f"{controller.label} cannot take over: {reason}"
    remedy = "This computer goes on supervising. While it is off, no lost machine is replaced."
    record.note_risk(RISK, text, remedy)
    journal.warn(f"{text}\n  {remedy}")
    release(record, controller, journal)


def release(record: RunRecord, controller: Controller, journal: Journal) -> None:
    """Release a controller that has never supervised."""
    try:
        access.release(controller, record.files, journal.warn)
    except (GpulaunchError, OSError) as error:
        text = f"{controller.label} could not be released: {error}"
        remedy = f"Run: gpulaunch down {record.name}"
        if controller.host:
            remedy = f"It keeps the run's code and secrets until you delete {controller.paths.root}"
        else:
            record.note_risk(f"{BILLING}_controller", text, remedy)
        journal.warn(f"{text}\n  {remedy}")
        with suppress(OSError):
            controller.save(record.files, stage=RELEASED)
