"""What a trial asks of the cloud itself: its price, a near deadline, and what is left."""

import time
from contextlib import suppress
from dataclasses import dataclass, replace

from ..errors import CloudError, GpulaunchError, MachineError
from ..spec.rental import Rental
from .account import Account
from .base import RUNNING, Machine
from .rented import limits, listing, requirements, tags
from .rented.ledger import Ledger
from .rented.previews import SOONEST_RELEASE_SECONDS
from .rented.service import GONE, Instance, Offer, Resource, Service
from .rented.user_data import SERVICE as WATCHDOG_SERVICE

_MOST_TYPES = 3  # More than one, as the cheapest may have no capacity.
_DEAREST = 1.5  # Times the lowest price.


@dataclass(frozen=True)
class Remains:
    """What the cloud lists with a job's tags."""

    instances: list[Instance]
    resources: list[Resource]


class TrialCloud:
    """One trial's job at a cloud that rents machines."""

    watchdog_service = WATCHDOG_SERVICE  # Its name on a machine.

    def __init__(self, service: Service, job: str) -> None:
        self._service = service
        self._job = job
        self._owner = ""
        self._regions: list[str] = []
        self.has_own_deadline = self._service.power_off_ends_billing
        # For how long past the deadline a machine may bill, with no client.
        self.overrun = 0 if self.has_own_deadline else SOONEST_RELEASE_SECONDS

    def identity(self, rental: Rental) -> list[str]:
        """Return the account's number and the user's name. Nothing if the cloud does not say."""
        with suppress(GpulaunchError):
            named = Account(self._service).regions(rental)
            found = self._service.identity(named[0])
            return [found.account, found.user or ""]
        return []

    def offers(self, rental: Rental, count: int) -> list[Offer]:
        """Return the offers that may be taken, in the order of trying."""
        found = requirements.candidates(self._service, rental, count)
        self._owner = found.owner
        self._regions = list(dict.fromkeys(offer.region for offer in found.offers))
        return found.offers

    def cheapest_types(self, rental: Rental, count: int) -> tuple[str, ...]:
        """Return the cheapest few of the types that `rental` allows. Nothing with no prices."""
        offers = self.offers(rental, count)
        priced = sorted((offer.price, offer.type.name) for offer in offers if offer.price)
        cheap = (name for price, name in priced if price <= _DEAREST * priced[0][0])
        return tuple(dict.fromkeys(cheap))[:_MOST_TYPES]

    def release_times(self) -> list[tuple[float | None, float]]:
        """Return for each machine when the cloud is to release it, and the latest that will do."""
        ledger = self._ledger()
        listing.refresh(self._service, ledger)
        latest = max(ledger.deadline or 0, time.time() + self.overrun) + 60  # In whole minutes.
        return [(instance.expires, latest) for instance in ledger.seen.values()]

    def set_deadline(self, machine: Machine, when: float) -> None:
        """Tell one machine of an earlier deadline. The ledger keeps the job's own."""
        ledger = replace(self._ledger(), deadline=when)
        limits.publish(self._service, ledger, but=ledger.seen.keys() - {machine.id})

    def bills(self, machine: Machine) -> bool:
        """Return whether the cloud lists the machine's compute as billing."""
        listed = listing.refresh(self._service, self._ledger())
        return any(i.id == machine.id and (i.state == RUNNING or i.bills) for i in listed)

    def remains(self) -> Remains:
        """Ask by the tags alone, in every region of the `offers`."""
        if not self._regions:
            raise CloudError("no region is known to look in")
        wanted = {tags.OWNER: self._owner, tags.JOB: self._job}
        instances = [
            instance for r in self._regions for instance in self._service.instances(r, wanted)
        ]
        return Remains(
            [instance for instance in instances if instance.state != GONE],
            [found for r in self._regions for found in self._service.resources(r, wanted)],
        )

    def _ledger(self) -> Ledger:
        if not (ledger := Ledger.load(self._service.name, self._job)):
            raise MachineError(f"the job {self._job} has been released")
        return ledger
