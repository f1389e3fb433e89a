"""Which addresses may reach port 22 of a job's machines, and letting more of them in."""

from collections.abc import Sequence
from ipaddress import IPv4Network

from ...errors import UsageError
from . import listing, requirements
from .ledger import Ledger
from .service import Offer, Service


def allow(service: Service, ledger: Ledger, ranges: Sequence[str]) -> list[str]:
    """Let these ranges in too, on the job's machines and on later ones. Return all that are."""
    if not (template := ledger.template):
        raise UsageError(
            f"the keys to {ledger.job} are not on this computer, so its network is left as it is"
        )
    if groups := template.rental.security_group:
        raise UsageError(
            f"{ledger.job} has your own security group, which gpulaunch never changes",
            f"Open TCP port 22 to {', '.join(ranges)} in {', '.join(groups)}.",
        )
    with ledger.edit():  # First, so that a machine that is rented meanwhile has them.
        before = ledger.allowed_ranges
        ledger.allowed_ranges = [*before, *not_covered(ranges, ledger.ssh_ranges)]
    try:
        listing.refresh(service, ledger)
        if ledger.allowed_ranges and (instances := list(ledger.seen.values())):
            first = instances[0]
            offer = Offer(first.region, first.zone, template.type, first.spot)
            order = requirements.order(service, ledger, template, offer, [0], None, None)
            service.allow_ssh(order, instances)
    except BaseException:
        with ledger.edit():
            ledger.allowed_ranges = before
        raise
    return ledger.ssh_ranges


def not_covered(wanted: Sequence[str], admitted: Sequence[str]) -> list[str]:
    """Return those of the `wanted` ranges that lie within none of the `admitted`."""
    known = [IPv4Network(each) for each in admitted]
    return [each for each in wanted if not any(map(IPv4Network(each).subnet_of, known))]
