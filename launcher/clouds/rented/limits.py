"""A job's deadline and idle limit: working them out, and telling those who enforce them."""

import json
import time
from collections.abc import Collection, Sequence
from contextlib import closing
from typing import Any

from ...agent import watchdog
from ...parallel import on_all
from ..base import RUNNING, Machine
from . import access, listing
from .ledger import Ledger
from .service import Service


def deadline_with(
    ledger: Ledger, unknown: float | None, adding: float = 0, leaving: Collection[str] = ()
) -> float | None:
    """Return the job's deadline once it spends `adding` more an hour. It never gets later."""
    limits = ledger.limits.tightened(ledger.bill, unknown=unknown, adding=adding, leaving=leaving)
    return limits.deadline


def prepaid_until(service: Service, ledger: Ledger) -> float | None:
    """Ask how long the job's prepaid reservation lasts, as the user may have extended it."""
    if not (ledger.prepaid_until and (template := ledger.template)):
        return None
    found = service.offers(ledger.regions[-1], [template.type], False, template.rental)
    return found[0].prepaid_until if found else ledger.prepaid_until


def expiry(deadline: float | None, lease: float | None) -> float | None:
    """Return when a cloud that has to do so should end the machines by itself."""
    return deadline or (time.time() + lease if lease else None)


def for_watchdog(ledger: Ledger) -> dict[str, Any]:
    """Return what a machine's limits file holds."""
    peers = [instance.private_address for instance in ledger.seen.values()]
    times = {"deadline": ledger.deadline, "idle": ledger.idle_timeout}
    return {"job_id": ledger.job_id, **times, "peers": peers}


def publish(service: Service, ledger: Ledger, but: Collection[str] = ()) -> None:
    """Give the running machines the ledger's limits. Raises if any may not have them."""
    running = [m for m in listing.machines(ledger) if m.state == RUNNING and m.id not in but]
    renew(service, ledger, running)
    on_all(running, lambda machine: tell(ledger, machine))


def tell(ledger: Ledger, machine: Machine) -> None:
    """Log in to a machine, and give its watchdog the ledger's limits."""
    text = json.dumps(for_watchdog(ledger)).encode()
    with closing(access.channel(ledger.cloud, machine)) as channel:
        channel.agent.write(f"{machine.facts.home}/{watchdog.LIMITS_FILE}", text)


def renew(service: Service, ledger: Ledger, machines: Sequence[Machine]) -> None:
    """Set the time at which the cloud releases them, if they cannot end their own billing."""
    if machines and ledger.template and not service.power_off_ends_billing:
        when = expiry(ledger.deadline, ledger.template.rental.lease)
        service.set_expiry(machines[0].region, [machine.id for machine in machines], when)
