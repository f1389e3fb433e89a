"""The user's account at a cloud that rents machines, as the commands see it."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from .. import state_dir
from ..errors import CloudError, GpulaunchError, UnreadableRecord, UsageError
from ..formatting import count_text
from ..parallel import in_parallel
from ..spec.images import ImageEntry
from ..spec.rental import Rental
from ..spec.run import is_name
from .base import STOPPED
from .billing import NAT_GATEWAY, Bill, Span
from .rented import controller_tags, limits, offers, release_marker, requirements, ssh_ranges, tags
from .rented.ledger import ControllerLedger, Ledger
from .rented.offers import ALL_REGIONS, Market
from .rented.service import (
    GONE,
    Finding,
    Image,
    Instance,
    Offer,
    Recipe,
    Resource,
    Service,
    Volume,
)
from .rented.volumes import Volumes, volumes_command
from .roles import OwnerRoles

__all__ = [
    "ALL_REGIONS",
    "Account",
    "Offer",
    "Recipe",
    "Resource",
    "Search",
    "Volume",
    "Volumes",
    "volumes_command",
]


@dataclass(frozen=True)
class Search:
    """What a search for a user's instances found."""

    account: str
    owner: str
    instances: dict[str, list[Instance]]  # The living, for each region that answered.
    failures: dict[str, CloudError]
    controllers: list[Instance]  # The living. They are not among the `instances`.
    gateways: list[Resource]  # The address of each NAT gateway, which may outlast its machines.

    @property
    def holdings(self) -> list[Instance | Resource]:
        """All that shows a job to be there: its instances, and its NAT gateway."""
        return [*(each for there in self.instances.values() for each in there), *self.gateways]

    @property
    def jobs(self) -> Counter[str]:
        """How many living instances each job has."""
        living = (instance for there in self.instances.values() for instance in there)
        return Counter(instance.tags.get(tags.JOB, "") for instance in living)

    @property
    def namesakes(self) -> Counter[str]:
        """How many jobs have each name."""
        jobs = {_place(each)[:2] for each in self.holdings}
        for found in (instance.tags for instance in self.controllers):
            jobs.add((found[tags.CONTROLLER], found.get(tags.SUPERVISES, "")))
        return Counter(name for name, _ in jobs)

    def of_sweep(self, name: str) -> list[Instance | Resource]:
        """Return the holdings of the jobs that sweeps of this name have rented."""
        return [e for e in self.holdings if (its := tags.sweep_of(e.tags)) and its[0] == name]

    @property
    def supervised(self) -> set[str]:
        """The jobs whose controller is on. They may get machines at any moment."""
        return {i.tags[tags.CONTROLLER] for i in self.controllers if i.state != STOPPED}


class Account:
    """Offers, images, volumes, leftovers and limits at one cloud. Making one loads no SDK."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.name = service.name
        self.title = service.title
        self.fabric_name = service.fabric_name
        self.imagenet_type = service.imagenet_type

    def is_configured(self) -> bool:
        """Return whether this computer seems to have credentials."""
        return self._service.is_configured()

    def check_tags(self, rental: Rental) -> None:
        """Raise UsageError for tags that the cloud would refuse."""
        self._service.check_tags(rental)

    def regions(self, rental: Rental) -> list[str]:
        """Return the regions that `rental` names, or the default. Only "all" asks the cloud."""
        return offers.real_regions(self._service, rental)

    def offers(self, rental: Rental) -> Market:
        """Return what is on offer. With no type or GPUs named, that is all types with GPUs."""
        return offers.survey(self._service, rental, self.regions(rental), every=True)

    def images(self) -> list[ImageEntry]:
        """Return the images that have names: the built-in ones and the user's own."""
        return list(offers.image_table(self._service).values())

    def image(self, name: str) -> ImageEntry:
        """Return what `--image NAME` means, without asking the cloud."""
        return offers.image_entry(self._service, name)

    def find_image(self, entry: ImageEntry, region: str) -> Image | None:
        return offers.find_image(self._service, entry, region)

    def check(self, rental: Rental, count: int) -> Iterator[Finding]:
        """Check credentials, offers, image, permissions and quota for such a job.

        It changes nothing, and ends at the first failure on which the rest depends.
        """
        subject = "region"
        try:
            regions = self.regions(rental)
            yield Finding(subject, True, ", ".join(regions))
            subject = "credentials"
            identity = self._service.identity(regions[0])
            owner = requirements.owner(self._service, rental, identity)
            yield Finding(subject, True, f"{owner}, in account {identity.account}")
            subject = "offers and image"
            found = requirements.candidates(self._service, rental, count)
            offer = found.offers[0]
            template = found.template(offer)
            yield Finding("offer", True, f"{count} x {offer.label}")
            image = template.image
            yield Finding("image", True, f"{template.image_name}: {image.id} {image.name}")
            if offer.price is None:
                yield Finding(
                    "prices", None, "they cannot be read, so --max-cost needs --max-price"
                )
            subject = "permissions"
            order = requirements.sample_order(self._service, found, count)
            yield from self._service.diagnose(order)
            subject = "controller's role"
            yield OwnerRoles(self._service).check(owner)
        except GpulaunchError as error:
            yield Finding(subject, False, str(error))

    def search(self, rental: Rental, regions: Sequence[str] = ()) -> Search:
        """Find the user's living instances by their tags, in these regions or in all."""
        if not regions or ALL_REGIONS in regions:
            regions = self._service.regions()
        identity = self._service.identity(None)
        owner = requirements.owner(self._service, rental, identity)
        failures = {}
        gateways: list[Resource] = []

        def look(region: str) -> list[Instance]:
            try:
                listed = self._service.instances(region, {tags.OWNER: owner})
            except CloudError as error:
                failures[region] = error
                raise
            try:
                if nat := self._service.nat_gateways:
                    gateways.extend(nat.addresses(region, {tags.OWNER: owner}))
            except CloudError as error:  # It must not hide the machines.
                failures[region] = error
            return [instance for instance in listed if instance.state != GONE]

        found = in_parallel(regions, look, tolerant=True)
        if not found:
            raise next(iter(failures.values()))
        controllers = [i for there in found.values() for i in there if tags.CONTROLLER in i.tags]
        workers = {r: [i for i in there if i not in controllers] for r, there in found.items()}
        return Search(identity.account, owner, workers, failures, controllers, gateways)

    def adopt(self, found: Search, job: str | None = None) -> list[str]:
        """Give each job that has no ledger here one without keys, so that every command finds it.

        Returns a warning for each that cannot have one, and so would go unseen.
        """
        sizes = Counter(_place(each) for there in found.instances.values() for each in there)
        with_gateway = set(map(_place, found.gateways))
        warnings = [
            warning
            for instance in found.controllers
            if job in (None, instance.tags[tags.CONTROLLER])
            and (warning := controller_tags.adopt(self.name, found.account, found.owner, instance))
        ]
        for place in sorted({*sizes, *with_gateway}):
            name, job_id, region = place
            if job not in (None, name):
                continue
            what = count_text(sizes[place], "machine") if sizes[place] else f"a {NAT_GATEWAY}"
            where = f"{what} in {region}"
            # Whoever can edit tags chooses these, and they become the names of files here.
            if not (is_name(name) and is_name(job_id)):
                warnings.append(f"your owner tag is on {where} whose other tags are damaged")
                continue
            ledger = Ledger(
                self.name, name, job_id, found.owner, Bill(name, job_id, self.name), found.account
            )
            ledger.regions = [region]
            if place in with_gateway:  # Since when, and at what price, only its maker knows.
                ledger.bill.extras.append(Span(NAT_GATEWAY, None, 0))
            down = f"gpulaunch down {name} --cloud {self.name}"
            try:
                with state_dir.lock(f"ledger-{self.name}-{name}"):
                    if not (known := Ledger.load(self.name, name)):
                        ledger.save()
                    elif known.job_id != job_id:
                        warnings.append(
                            f"a second job of yours is called {name}, and has {where}, which "
                            "may bill at an unknown rate\n"
                            f"  Once the first is released, this releases it: {down}"
                        )
            except (UnreadableRecord, OSError) as error:
                if job:
                    raise
                warnings.append(
                    f"{name} has {where}, and cannot be recorded here: {error}\n"
                    f"  It may bill, at an unknown rate. To end that, run: {down}"
                )
        return warnings

    def leftovers(self, found: Search, busy: Collection[str]) -> list[Resource]:
        """Return what no living machine needs. The jobs in `busy` may be about to get some."""

        def look(region: str) -> list[Resource]:
            living = [
                *found.instances[region],
                *(i for i in found.controllers if i.region == region),
            ]
            ids = {i.id for i in living}
            holders = {_holder_id(i.tags) for i in living}

            def is_left(resource: Resource) -> bool:
                if self.job_of(resource) in busy or resource.in_use:
                    return False
                if release_marker.is_needed(resource):
                    return False
                if resource.holder:
                    return resource.holder not in ids
                if holder := _holder_id(resource.tags):
                    return holder not in holders
                return not living and not busy

            return list(filter(is_left, self._service.resources(region, {tags.OWNER: found.owner})))

        return [r for left in in_parallel(list(found.instances), look).values() for r in left]

    def job_of(self, resource: Resource) -> str | None:
        return resource.tags.get(tags.JOB) or resource.tags.get(tags.CONTROLLER)

    def delete(self, resource: Resource) -> bool:
        """Delete a leftover. Returns False if it is still in use."""
        return self._service.delete(resource)

    def volumes(self, rental: Rental) -> list[Volumes]:
        """Return the user's data disks and shared file systems in each region of `rental`."""
        regions = self.regions(rental)
        owner = requirements.owner(self._service, rental, self._service.identity(regions[0]))
        return [self.volumes_in(region, owner) for region in regions]

    def volumes_in(self, region: str, owner: str) -> Volumes:
        return Volumes(self._service, region, owner)

    def allow_ssh(self, job: str, ranges: Sequence[str]) -> list[str]:
        """Add to who may reach port 22 of a job's controller and machines; return all who may."""
        controllers = ControllerLedger.of_job(self.name, job)
        own = [each for each in controllers if each.template]
        ledgers = [*own, *filter(None, [Ledger.load(self.name, job)])] or controllers
        if not ledgers:
            raise UsageError(f"the job {job} has been released")
        return [ssh_ranges.allow(self._service, ledger, ranges) for ledger in ledgers][-1]

    def extend(self, job: str, seconds: float, cost: float, idle_timeout: float | None) -> None:
        """Move those limits that the job has, tell its machines, and renew their lease.

        An `idle_timeout` of None keeps the idle limit, and one of 0 turns it off. Raises JobError
        if not all machines could be told.
        """
        if not (ledger := Ledger.load(self.name, job)):
            return
        if not ledger.template:
            raise UsageError(f"the keys to {job} are not on this computer, so its limits stay")
        prepaid_until = limits.prepaid_until(self._service, ledger)
        with ledger.edit():
            if idle_timeout is not None:
                ledger.idle_timeout = idle_timeout or None
            if seconds or cost or ledger.prepaid_until:
                ledger.prepaid_until = prepaid_until
                unknown = ledger.template.rental.max_price
                extended = ledger.limits.extended(seconds, cost)
                ledger.limits = extended.tightened(ledger.bill, unknown=unknown)
        limits.publish(self._service, ledger)


def _place(found: Instance | Resource) -> tuple[str, str, str]:
    """Return the name and the id of its job, and its region."""
    return found.tags.get(tags.JOB, ""), found.tags.get(tags.JOB_ID, ""), found.region


def _holder_id(found: Mapping[str, str]) -> str | None:
    """Return the id of the job or the controller to which something with these tags belongs."""
    return found.get(tags.JOB_ID) or found.get(tags.CONTROLLER_ID)
