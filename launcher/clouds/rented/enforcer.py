"""The limit enforcer: keeps a job's limits from the client, where its machines cannot.

On a cloud that bills a machine that has powered itself off, each machine's watchdog only says that
it is due. The enforcer is a detached process that acts on that, and meanwhile renews the lease.
Once the job has been handed over to a controller, it runs there instead.
"""

import os
import time
from contextlib import closing, suppress

from ... import state_dir
from ...agent import watchdog
from ...common.state_files import is_held
from ...detached import spawn_detached
from ...errors import GpulaunchError, JobError
from ...parallel import on_all
from .. import keys
from ..base import RUNNING, STOPPED, Machine
from . import access, cleanup, lapses, limits, listing, power
from .controller_links import is_handed_over
from .ledger import Ledger
from .service import Service

_LONGEST_PAUSE = 60
_RENEWAL_SECONDS = 600


def ensure(service: Service, ledger: Ledger) -> None:
    """Start the job's enforcer, unless it needs none or has one. One that asks gets our keys."""
    if not (service.power_off_ends_billing or is_handed_over(ledger.cloud, ledger.job)):
        keys.offer(ledger.job, lambda _: service.current_key())
        if is_held(str(ledger.folder / lapses.LOCK)):  # Asking needs no disk that can be written.
            return
        spawn_detached(
            "gpulaunch.clouds.enforcer_main",
            [ledger.cloud, ledger.job],
            lock=ledger.folder / lapses.LOCK,
            log=ledger.folder / "overseer.log",
            cwd="/",
            env={**os.environ, "GPULAUNCH_HOME": str(state_dir.home())},
        )


class LimitEnforcer:
    """Stops or releases one job's machines when they are idle or past their deadline."""

    def __init__(self, service: Service, ledger: Ledger) -> None:
        self._service = service
        self._ledger = ledger
        self._renewed = time.time()

    def run(self) -> None:
        """Keep watch until the job has no machines."""
        keys.keep_renewed(self._ledger.cloud, self._ledger.job, self._ledger.account, _log)
        while self._sleep():
            try:
                self._look()
            except (GpulaunchError, OSError) as error:
                _log(str(error))
                lapses.note(self._ledger, str(error))
                time.sleep(5)
            if not (self._ledger.seen or self._ledger.pending):
                return

    def _sleep(self) -> bool:
        """Sleep until it is time to look. Returns whether the job is still ours to watch."""
        began = time.time()
        while (ledger := Ledger.load(self._ledger.cloud, self._ledger.job)) and ledger.template:
            # A copy may lack what `extend` has changed on the controller.
            if ledger.job_id != self._ledger.job_id or is_handed_over(ledger.cloud, ledger.job):
                break
            self._ledger = ledger
            now = time.time()
            spans = [ledger.idle_timeout, ledger.template.rental.lease, 4 * _LONGEST_PAUSE]
            is_due = began < (ledger.deadline or 0) <= now
            if is_due or now > began + min(filter(None, spans)) / 4:
                return True
            time.sleep(1)
        return False

    def _look(self) -> None:
        service, ledger = self._service, self._ledger
        assert ledger.template
        idle, unasked = self._idle(
            [machine for machine in self._billing() if machine.state == RUNNING]
        )
        lease = ledger.template.rental.lease or _RENEWAL_SECONDS * 8
        # Under the lock, so that no release time is put on a machine that is being stopped.
        with state_dir.lock(f"job-{ledger.job}"):
            billing = self._billing()
            is_over = bool(ledger.deadline and ledger.deadline <= time.time())
            idle_ids = {machine.id for machine in idle}
            going = [m for m in billing if is_over or (m.spot and m.id in idle_ids)]
            resting = [m for m in billing if m not in going and (m.bills or m.id in idle_ids)]
            if going or resting:
                _log(f"ending {' '.join(m.id for m in [*going, *resting])}")
            if going:
                cleanup.release(service, ledger, [machine.id for machine in going], _log)
            if resting:
                power.stop(service, ledger, resting)
            if time.time() > self._renewed + min(lease / 8, _RENEWAL_SECONDS):
                limits.renew(service, ledger, [m for m in billing if m not in [*going, *resting]])
                self._renewed = time.time()
        lapses.note(ledger, unasked, is_lease_renewed=True)

    def _billing(self) -> list[Machine]:
        """Return the machines that bill, those that were shut down from inside included."""
        listing.refresh(self._service, self._ledger)
        return [m for m in listing.machines(self._ledger) if m.state != STOPPED or m.bills]

    def _idle(self, machines: list[Machine]) -> tuple[list[Machine], str]:
        """Return the machines that are idle, and why any of them could not be asked."""
        due = []

        def ask(machine: Machine) -> None:
            with closing(access.channel(self._ledger.cloud, machine)) as channel:
                if channel.agent.file_kinds([watchdog.DUE_FILE])[0]:
                    due.append(machine)

        try:
            if self._ledger.idle_timeout:
                on_all(machines, ask)
        except JobError as error:
            return due, str(error)
        return due, ""


def _log(text: str) -> None:
    with suppress(OSError):  # A full disk must not end the enforcer.
        print(time.ctime(), text, flush=True)
