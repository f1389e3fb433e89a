"""Giving back machines and all that was made for them, and saying what is left if that fails."""

import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, suppress

from ...errors import CloudError, GpulaunchError
from ...formatting import count_text, money_text
from ...timeouts import settle_seconds
from . import listing, tags
from .ledger import Ledger, Pending
from .service import GONE, Instance, Resource, Service
from .timing import tries

Say = Callable[[str], None]

_WORST_LAG = 30  # Times the usual. Until then, a machine that was never listed is not gone.
_FREE_THINGS_SECONDS = 15  # What costs nothing is not worth a longer wait; `gc` removes it later.


def release(service: Service, ledger: Ledger, instances: Collection[str], say: Say) -> None:
    """Terminate these, see them go, and release the addresses that they held."""
    with _telling_what_is_left(ledger, say):
        _terminate(service, ledger, set(instances))
        _delete(service, ledger, lambda resource: resource.holder in instances)


def undo(service: Service, ledger: Ledger, say: Say) -> None:
    """Take back the pending request, whatever has become of it."""
    if pending := ledger.pending:
        with _telling_what_is_left(ledger, say):
            ids = trace(service, ledger, pending, say)
            is_young = time.time() < pending.sent + _WORST_LAG * settle_seconds()
            is_unlisted = ids and is_young and ledger.pending and not ledger.pending.listed
            if is_unlisted and set(ids) - set(service.terminate(pending.offer.region, ids)):
                raise CloudError(f"{service.title} does not yet list the machines that it made")
        release(service, ledger, ids, say)
        with ledger.edit():
            ledger.pending = None


def close(service: Service, ledger: Ledger, say: Say, *, keep_ledger: bool = False) -> None:
    """Remove all that the job has in the cloud, and then its ledger and keys.

    A job that keeps its ledger goes on, and so also keeps its NAT gateway, which is slow to make.
    """
    undo(service, ledger, say)
    with _telling_what_is_left(ledger, say):
        listing.refresh(service, ledger)
        _terminate(service, ledger, set(ledger.seen))
        _await_gateway(service, ledger)
        _delete(service, ledger, lambda resource: not (keep_ledger and tags.NAT in resource.tags))
    if not keep_ledger:
        ledger.remove()


def trace(service: Service, ledger: Ledger, pending: Pending, say: Say) -> list[str]:
    """Return the instances that a request made. With no answer it is looked for, not resent."""
    ids = set(pending.ids)
    seconds = pending.sent + settle_seconds() - time.time()
    for count, _ in enumerate(tries(seconds)):
        listed = listing.refresh(service, ledger)
        found = {i.id for i in listed if i.tags.get(tags.ORDER) == pending.token}
        ids |= found
        if len(found) == len(pending.indexes):
            break
        if not count and seconds > 5:
            say(f"Looking for up to {seconds:.0f} s for what the last request may have rented.")
    with ledger.edit():
        unbilled = ids - {span.instance for span in ledger.bill.spans}
        ledger.bill.open(sorted(unbilled), pending.offer.price, pending.sent)
    return sorted(ids)


def _terminate(service: Service, ledger: Ledger, ids: set[str]) -> None:
    living = ids
    failure = None
    attempts = tries(2 * settle_seconds()) if ids else ()
    for _ in attempts:
        try:
            # A job's machines share a region, which is the last that it tried.
            service.terminate(ledger.regions[-1], sorted(living))
            living = _living(listing.refresh(service, ledger), ids)
            failure = None
        except CloudError as error:
            if failure and failure.is_denial and error.is_denial:  # One alone may be a blip.
                raise
            failure = error
        if not living:
            break
    with ledger.edit():
        ledger.released += sorted(ids - living)
        ledger.bill.close(ids - living, time.time())
        ledger.seen = {key: seen for key, seen in ledger.seen.items() if key not in ids - living}
    if living:
        raise failure or CloudError(f"{service.title} still lists machines that were terminated")


def _await_gateway(service: Service, ledger: Ledger) -> None:
    """Wait for the listing of a NAT gateway's address that was asked for just now."""
    if (span := ledger.bill.nat_gateway) and service.nat_gateways:
        for _ in tries(span.start + settle_seconds() - time.time()):
            if service.nat_gateways.addresses(ledger.regions[-1], ledger.tags):
                break


def _living(listed: Sequence[Instance], ids: set[str]) -> set[str]:
    return {instance.id for instance in listed if instance.state != GONE} & ids


def _delete(service: Service, ledger: Ledger, wanted: Callable[[Resource], bool]) -> None:
    left = [
        r for region in ledger.regions for r in service.resources(region, ledger.tags) if wanted(r)
    ]
    began = time.monotonic()
    refused: dict[str, CloudError] = {}

    def is_gone(resource: Resource) -> bool:
        try:
            return service.delete(resource)
        except CloudError as error:
            if error.is_denial and _has_vanished(service, resource):
                return True
            refused[resource.id] = error
            return False

    for _ in tries(2 * settle_seconds()):
        left = [r for r in left if r.id in refused or not is_gone(r)]
        awaited = [resource for resource in left if resource.id not in refused]
        is_long = time.monotonic() > began + _FREE_THINGS_SECONDS
        if not any(resource.bills or not is_long for resource in awaited):
            break
    if billing := [resource for resource in left if resource.bills]:
        names = ", ".join(f"{resource.kind} {resource.id}" for resource in billing)
        causes = [str(refused[r.id]) for r in billing if r.id in refused] or ["They are in use."]
        raise CloudError(f"these are still billing: {names}", causes[0])


def _has_vanished(service: Service, resource: Resource) -> bool:
    """What is gone has no tags, so a policy that tests them denies its deletion."""
    own = {key: value for key, value in resource.tags.items() if key in (tags.OWNER, tags.JOB_ID)}
    with suppress(CloudError):  # The denial is then reported.
        return all(other.id != resource.id for other in service.resources(resource.region, own))
    return False


@contextmanager
def _telling_what_is_left(ledger: Ledger, say: Say) -> Iterator[None]:
    try:
        yield
    except GpulaunchError as error:
        code = error.code if isinstance(error, CloudError) else ""
        left = _what_is_left(ledger)
        raise CloudError(f"could not clean up: {error}", *left, code=code) from None
    except KeyboardInterrupt:
        say("\n  ".join(["The clean-up was interrupted.", *_what_is_left(ledger)]))
        raise


def _what_is_left(ledger: Ledger) -> list[str]:
    pending, bill = ledger.pending, ledger.bill
    billing = {span.instance for span in bill.spans if span.end is None}
    lines = []
    if ids := sorted({*ledger.seen, *billing}):
        rate = money_text(bill.rate() if bill.spans else None, bill.currency)
        lines.append(f"Still there in {ledger.regions[-1]}, for {rate} an hour: {', '.join(ids)}")
    if gateway := bill.nat_gateway:
        rate = money_text(gateway.price, bill.currency)
        lines.append(f"Its NAT gateway may still be there, for {rate} an hour.")
    if pending and not pending.ids:
        offer = pending.offer
        count = len(pending.indexes)
        rate = money_text(None if offer.price is None else offer.price * count, offer.currency)
        lines.append(
            f"A request for {count_text(count, 'machine')} in {offer.zone}, for {rate} an hour, "
            "had no answer, and may have been carried out."
        )
    return [*lines, f"To release all that is left, run: gpulaunch down {ledger.job}"]
