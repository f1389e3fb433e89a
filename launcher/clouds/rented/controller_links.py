"""What a job does for its controller: pays for it, lets it in, and leaves the limits to it."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from ... import state_dir
from ...spec.rental import Rental
from .. import billing
from . import ssh_ranges
from .ledger import CONTROLLERS, ControllerLedger, Ledger
from .service import Service


def join(service: Service, job: Ledger, rental: Rental, regions: Collection[str]) -> None:
    """Link a new job, which will be in one of these regions, to the controller that it has."""
    own = ControllerLedger.own()
    for controller in [own] if own else ControllerLedger.of_job(job.cloud, job.job):
        charge(controller)
        with job.edit():
            job.allowed_ranges += missing_ranges(service, job, controller, rental, regions)


def charge(controller: ControllerLedger) -> None:
    """Put the time for which the controller bills on its job's bill, or bring that up to date."""
    job = Ledger.load(controller.cloud, controller.job)
    if job and job.job_id == controller.supervises:
        with job.edit():
            _add_spans(job.bill, controller.bill)
        return
    for bill in billing.archived(controller.job):
        # It may have been started again, to give up the results.
        if bill.job_id == controller.supervises and _add_spans(bill, controller.bill, ended=True):
            bill.archive()


def set_handed_over(cloud: str, job: str, is_handed_over: bool) -> None:
    """Note whether the job's ledger here is only a copy of the one on a controller."""
    path = _handed_over_file(cloud, job)
    if is_handed_over:
        state_dir.folder(*path.parent.relative_to(state_dir.home()).parts)
        path.touch()
    elif path.exists():
        path.unlink(missing_ok=True)
        with suppress(OSError):
            path.parent.rmdir()


def is_handed_over(cloud: str, job: str) -> bool:
    return _handed_over_file(cloud, job).exists()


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


def _add_spans(bill: billing.Bill, own: billing.Bill, ended: bool = False) -> bool:
    """Add the controller's spans, or those that have `ended`. Returns whether any is new."""
    extras = {(span.instance, span.start): span for span in bill.extras}
    for span in own.spans:
        if known := extras.get((span.instance, span.start)):
            known.end = known.end or span.end
        elif span.end or not ended:
            bill.extras.append(replace(span, kind="controller"))
            bill.currency = bill.currency or own.currency
    return len(bill.extras) > len(extras)


def _handed_over_file(cloud: str, job: str) -> Path:
    return state_dir.home() / CONTROLLERS / cloud / job / "handed-over"
