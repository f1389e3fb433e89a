"""What a job has to do for its controller: pay for it, and let it reach port 22."""

from collections.abc import Collection
from dataclasses import replace

from ...spec.rental import Rental
from . import ssh_ranges
from .ledger import ControllerLedger, Ledger
from .service import Service


def join(service: Service, job: Ledger, rental: Rental, regions: Collection[str]) -> None:
    """Link a new job, which will be in one of these regions, to the controller that it has."""
    own = ControllerLedger.own()
    for controller in [own] if own else ControllerLedger.of_job(job.cloud, job.job):
        if controller.job == job.job:
            charge(job, controller)
        with job.edit():
            job.allowed_ranges += missing_ranges(service, job, controller, rental, regions)


def charge(job: Ledger, controller: ControllerLedger) -> None:
    """Put the time for which the controller bills on the job's bill, or bring that up to date."""
    with job.edit():
        extras = {(span.instance, span.start): span for span in job.bill.extras}
        for span in controller.bill.spans:
            key = (span.instance, span.start)
            if key in extras:
                extras[key].end = extras[key].end or span.end
            elif span.end is None:  # Else it was for an earlier job of that name.
                job.bill.extras.append(replace(span))
                job.bill.currency = job.bill.currency or controller.bill.currency


def missing_ranges(
    service: Service,
    job: Ledger,
    controller: ControllerLedger,
    rental: Rental,
    regions: Collection[str],
) -> list[str]:
    """Return the controller's addresses that the job's --ssh-range would shut out."""
    is_in_group = service.has_shared_group and set(regions) <= set(controller.regions[-1:])
    if is_in_group or rental.security_group:  # The user's own groups are never changed.
        return []
    addresses = [a for i in controller.seen.values() for a in (i.private_address, i.public_address)]
    wanted = [f"{address}/32" for address in addresses if address]
    return ssh_ranges.not_covered(wanted, [*rental.ssh_range, *job.allowed_ranges])
