"""How long a rented controller stays on, as decided on the controller itself.

Its watchdog has a deadline, which moves on only while the job has machines that bill. Those end by
their own limits, so a controller whose supervisor is stuck or dead follows them.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from ...agent import watchdog
from ...common.state_files import write_private
from ...errors import GpulaunchError
from ...timeouts import controller_grace_seconds
from ..base import STOPPED
from . import enforcer, listing, timing
from .ledger import Closed, ControllerLedger, Ledger
from .service import Service

# A cloud that has to end the billing itself deletes the disk too. So it waits this much longer.
RELEASE_DELAY_SECONDS = 24 * 3600

_LONGEST_PAUSE = 60
_LAST_SECONDS = 300  # For a controller to end itself, before its watchdog steps in.


def limits_text(controller_id: str, deadline: float) -> bytes:
    """Return a limits file for a controller's watchdog. It has no idle limit."""
    limits = {"job_id": controller_id, "deadline": deadline, "idle": None, "peers": []}
    return json.dumps(limits).encode()


class Lifetime:
    """Renews the deadline of the controller on which this process runs, and ends it."""

    def __init__(
        self, service: Service, own: ControllerLedger, warn: Callable[[str], None]
    ) -> None:
        self._service = service
        self._own = own
        self._warn = warn
        self._ids, self._region = list(own.seen), own.regions[-1]
        self._limits_file = Path.home() / watchdog.LIMITS_FILE
        self._pause = min(_LONGEST_PAUSE, controller_grace_seconds() / 4)
        self._problem = ""

    def keep_alive(self) -> None:
        """Renew the deadline for as long as the job has machines. It never returns."""
        while True:
            try:
                if self._billing_jobs():
                    self._renew(time.time() + self._own.patience)
                elif os.path.exists(watchdog.DUE_FILE):  # Powering off would go on billing.
                    self._stop()
            except (GpulaunchError, OSError) as error:
                self._report(f"the controller's deadline was not renewed: {error}")
            time.sleep(self._pause)

    def retire(self, keep_disk: bool) -> None:
        """Stop or terminate the controller, once no machine depends on its limit enforcer."""
        for pause in timing.back_off():
            try:
                self._await_machines()
                self._write_deadline(min(self._deadline(), time.time() + _LAST_SECONDS))
                self._close_bills()
                if keep_disk:
                    self._stop()
                else:
                    self._service.terminate(self._region, self._ids)
                return
            except (GpulaunchError, OSError) as error:
                self._report(f"the controller could not end itself, and tries again: {error}")
            time.sleep(pause)

    def _billing_jobs(self) -> list[Ledger]:
        """Ask the cloud, since a supervisor that is stuck keeps no ledger up to date."""
        found = []
        for ledger in Ledger.every(self._own.cloud):
            with suppress(Closed):
                listing.refresh(self._service, ledger)
                if any(each.state != STOPPED or each.bills for each in ledger.seen.values()):
                    found.append(ledger)
        return found

    def _await_machines(self) -> None:
        while not self._service.power_off_ends_billing and (jobs := self._billing_jobs()):
            for ledger in jobs:
                enforcer.ensure(self._service, ledger)
            time.sleep(self._pause / 4)

    def _renew(self, deadline: float) -> None:
        deadline = max(deadline, self._deadline())
        self._write_deadline(deadline)
        self._service.set_expiry(self._region, self._ids, deadline + RELEASE_DELAY_SECONDS)

    def _deadline(self) -> float:
        with suppress(OSError, ValueError, KeyError, TypeError):
            return float(json.loads(self._limits_file.read_bytes())["deadline"])
        return self._own.deadline or 0

    def _write_deadline(self, deadline: float) -> None:
        # On a full disk, the deadline that the watchdog has is the one that holds.
        with suppress(OSError):
            write_private(str(self._limits_file), limits_text(self._own.job_id, deadline))

    def _close_bills(self) -> None:
        for ledger in Ledger.every(self._own.cloud):
            with suppress(Closed), ledger.edit(must_save=False):
                ledger.bill.close(self._ids, time.time())

    def _stop(self) -> None:
        os.sync()
        self._service.set_expiry(self._region, self._ids, None)  # It would take the disk with it.
        try:
            self._service.stop(self._region, self._ids)
        except BaseException:
            self._service.set_expiry(self._region, self._ids, time.time() + RELEASE_DELAY_SECONDS)
            raise

    def _report(self, problem: str) -> None:
        if problem != self._problem:
            self._problem = problem
            self._warn(problem)
