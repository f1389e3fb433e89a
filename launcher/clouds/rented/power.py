"""Stopping a job's machines, and starting them again."""

import time
from collections.abc import Sequence
from dataclasses import replace

from ...errors import CloudError, GpulaunchError, LimitReached, NoCapacity, UsageError
from ...formatting import money_text
from ...timeouts import boot_seconds, settle_seconds
from ..base import STARTING, STOPPED, Machine, Observer
from ..billing import price_or
from . import limits, listing
from .boot import BootWaiter
from .ledger import Ledger
from .service import STOPPING, Refusal, Service
from .timing import tries

_LEAST_SECONDS = 10


def check_stop(service: Service, machines: Sequence[Machine]) -> None:
    if not service.can_stop_spot and any(machine.spot for machine in machines):
        job = machines[0].job
        raise UsageError(
            f"{job} has spot machines, which cannot be stopped and started again",
            f"Download what you need with `gpulaunch cp`, and release them: gpulaunch down {job}",
            "Machines from --no-spot can be stopped.",
        )


def stop(service: Service, ledger: Ledger, machines: Sequence[Machine]) -> None:
    """Stop them so that only their disks bill."""
    check_stop(service, machines)
    region = machines[0].region
    ids = [machine.id for machine in machines]
    service.set_expiry(region, ids, None)  # First, since it would take the files with it.
    try:
        service.stop(region, ids)
    except BaseException as error:
        try:
            listing.refresh(service, ledger)
            billing = [m for m in listing.machines(ledger) if m.state != STOPPED or m.bills]
            limits.renew(service, ledger, [machine for machine in billing if machine.id in ids])
        except CloudError:
            if isinstance(error, CloudError) and not service.power_off_ends_billing:
                raise _still_billing(error, ledger, "they may have no release time") from None
        raise
    for _ in tries(settle_seconds()):
        listed = listing.refresh(service, ledger)
        if all(i.state in (STOPPED, STOPPING) for i in listed if i.id in ids):
            break
    with ledger.edit():
        ledger.bill.close(ids, time.time())
        ledger.seen |= {i: replace(ledger.seen[i], state=STOPPED) for i in ids if i in ledger.seen}


def start(
    service: Service, ledger: Ledger, machines: Sequence[Machine], observer: Observer
) -> None:
    """Start them, all or none. Those that are on their way up are waited for."""
    if not ledger.template:
        raise UsageError(f"the keys to {ledger.job} are not on this computer, so it stays as it is")
    stopped = [machine for machine in machines if machine.state == STOPPED]
    deadline = _deadline_after(ledger, stopped) if stopped else None
    try:
        if stopped:
            _switch_on(service, ledger, stopped, deadline, observer)
        BootWaiter(service, ledger, [machine.id for machine in machines], observer).wait()
        limits.publish(service, ledger)
    except BaseException as error:
        if stopped:
            try:
                stop(service, ledger, stopped)
            except CloudError:
                if isinstance(error, GpulaunchError):
                    raise _still_billing(error, ledger, "they could not be stopped again") from None
        if isinstance(error, Refusal):
            raise NoCapacity(f"could not start {ledger.job}: {error}", "Try again later.") from None
        raise


def _still_billing(error: GpulaunchError, ledger: Ledger, why: str) -> CloudError:
    rate = money_text(ledger.bill.rate(), ledger.bill.currency)
    return CloudError(
        str(error),
        f"The machines may be billing {rate} an hour, and {why}.",
        f"Run `gpulaunch stop {ledger.job}`, or `gpulaunch down {ledger.job}`.",
    )


def _deadline_after(ledger: Ledger, stopped: Sequence[Machine]) -> float | None:
    """Time that a job spent stopped has used up its --max-time, but not its --max-cost."""
    assert ledger.template
    unknown = ledger.template.rental.max_price
    adding = sum(price_or(machine.price, unknown) for machine in stopped if not machine.bills)
    afresh = replace(ledger, deadline=None) if len(stopped) == len(ledger.seen) else ledger
    deadline = limits.deadline_with(afresh, unknown, adding)
    if ledger.prepaid_until and ledger.prepaid_until <= time.time() + _LEAST_SECONDS:
        raise LimitReached(
            f"the reservation of {ledger.job} is over, or about to be",
            f"If you have extended it, run: gpulaunch extend {ledger.job}",
        )
    if deadline and deadline <= time.time() + _LEAST_SECONDS:
        raise LimitReached(
            f"the job {ledger.job} has reached its --max-time or --max-cost",
            f"Give it more first: gpulaunch extend {ledger.job}",
        )
    return deadline


def _switch_on(
    service: Service,
    ledger: Ledger,
    stopped: Sequence[Machine],
    deadline: float | None,
    observer: Observer,
) -> None:
    region = stopped[0].region
    ids = [machine.id for machine in stopped]
    for _ in tries(boot_seconds()):
        observer.check()
        if all(i.state != STOPPING for i in listing.refresh(service, ledger) if i.id in ids):
            break
    with ledger.edit():
        ledger.deadline = deadline
        for machine in stopped:
            ledger.bill.open([machine.id], machine.price, time.time())
    limits.renew(service, ledger, stopped)
    service.start(region, ids)
    with ledger.edit():
        ledger.seen |= {i: replace(ledger.seen[i], state=STARTING) for i in ids if i in ledger.seen}
