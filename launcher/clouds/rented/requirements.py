"""From what the user asked for to the orders that could meet it. Nothing here changes anything."""

import os
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass, replace

from ...errors import UsageError
from ...formatting import count_text
from ...parallel import in_parallel
from ...spec.images import ImageEntry
from ...spec.rental import Rental
from ..billing import Bill, no_price
from . import limits, offers, user_data
from .access import Pair, Secrets
from .ledger import Ledger, MachineTemplate
from .service import Identity, Image, InstanceType, LaunchRequest, Offer, Service
from .volumes import Volumes


@dataclass(frozen=True)
class Candidates:
    """The offers that would do for a job, in the order of trying, and the template of each."""

    account: str
    owner: str
    offers: list[Offer]
    templates: dict[tuple[str, str], MachineTemplate]  # By region and type.
    notes: list[str]

    def template(self, offer: Offer) -> MachineTemplate:
        return self.templates[offer.region, offer.type.name]


def candidates(service: Service, rental: Rental, count: int) -> Candidates:
    """Find them for a new job. Raises UsageError for all that is sure to fail."""
    check(service, rental)
    regions = offers.real_regions(service, rental)
    entry = offers.image_entry(service, rental.image)
    identity = service.identity(regions[0])
    who = owner(service, rental, identity)
    if rental.volumes or rental.shared_fs:
        rental = _narrow_to_volumes(service, rental, count, who)
        regions = offers.real_regions(service, rental) if rental.volumes else regions
    found = offers.survey(service, rental, regions)
    if any(offer.prepaid_until and offer.prepaid_until <= time.time() for offer in found.offers):
        raise UsageError(f"--reservation: {rental.reservation} is over, or about to be")
    offered = list(dict.fromkeys(offer.region for offer in found.offers))
    there = in_parallel(offered, lambda region: offers.find_image(service, entry, region))
    if not any(there.values()):
        raise offers.missing_image(service, entry, offered, online=True)
    notes = [f"Leaving out {r}, which lacks the image." for r, image in there.items() if not image]
    templates = {}
    problems = []
    for offer in found.offers:
        if image := there[offer.region]:
            try:
                made = make_template(service, rental, count, offer.type, image)
                templates[offer.region, offer.type.name] = made
            except UsageError as error:
                problems.append(error)
    if not templates:
        raise problems[0]
    usable = [offer for offer in found.offers if (offer.region, offer.type.name) in templates]
    notes += image_warnings(entry, [offer.type for offer in usable])
    return Candidates(
        identity.account, who, _priced(usable, rental), templates, [*found.notes, *notes]
    )


def more_like(service: Service, ledger: Ledger, zone: str, elsewhere: bool) -> Candidates:
    """Find the candidates for more machines of a job that has some in this zone."""
    assert ledger.template
    template = ledger.template
    region = ledger.regions[-1]
    rental = replace(template.rental, instance_type=(template.type.name,), gpus="")
    found = offers.survey(service, rental, [region])
    usable = [offer for offer in found.offers if (offer.zone != zone) == elsewhere]
    return Candidates(
        ledger.account,
        ledger.owner,
        _priced(usable, rental),
        {(region, template.type.name): template},
        [],
    )


def check(service: Service, rental: Rental) -> None:
    """Raise UsageError for settings that are wrong on any account."""
    offers.type_names(service, rental)
    service.check_tags(rental)
    for region in rental.region:
        if region != offers.ALL_REGIONS and not re.fullmatch(service.region_form, region):
            raise UsageError(
                f"{region!r} is not a region of {service.title}",
                f"Regions have names like {service.region_example}. A zone goes after --zone.",
            )
    if rental.jump_host and rental.proxy_command:
        raise UsageError("--jump-host and --proxy-command exclude each other")
    if rental.reservation and rental.spot:
        raise UsageError("--reservation and --spot exclude each other")
    if rental.efa is False and rental.efa_cards:
        raise UsageError("--no-efa and --efa-cards exclude each other")


def _priced(found: list[Offer], rental: Rental) -> list[Offer]:
    """Return those under which a budget can be kept."""
    usable = [o for o in found if o.price is not None or rental.max_price or not rental.max_cost]
    if found and not usable:
        raise no_price()
    return usable


def owner(service: Service, rental: Rental, identity: Identity) -> str:
    """Return the name that marks the user's machines and volumes."""
    # A controller has the variable, and a run whose settings name no owner.
    if name := rental.owner or os.environ.get("GPULAUNCH_OWNER") or identity.user:
        return name
    raise UsageError(
        f"your {service.title} credentials have no user name, so gpulaunch cannot tell your "
        "machines from other people's",
        "Choose a name: set GPULAUNCH_OWNER, or owner in gpulaunch's config.",
    )


def make_template(
    service: Service, rental: Rental, count: int, kind: InstanceType, image: Image
) -> MachineTemplate:
    entry = offers.image_entry(service, rental.image)
    if image.arch != kind.arch:
        fitting = [
            each.name for each in service.images if each.families and each.supports(kind.name)
        ]
        raise UsageError(
            f'image "{entry.name}" is for {image.arch}, and {kind.name} is {kind.arch}',
            f"Pass --image {fitting[0]}." if fitting else "",
        )
    if not rental.instance_type and kind.gpus and not entry.supports(kind.name):
        raise UsageError(
            f'image "{entry.name}" is not known to support {kind.name}',
            f"Choose another --image, or try it anyway with --instance-type {kind.name}.",
        )
    if rental.disk_size and rental.disk_size < image.disk_size:
        raise UsageError(f'--disk-size: image "{entry.name}" needs at least {image.disk_size}GB')
    is_wanted = bool(rental.efa or rental.efa_cards)
    if is_wanted and not kind.fabric:
        raise UsageError(f"{kind.name} has no {service.fabric_name}", "Leave out --efa.")
    fabric = is_wanted or (rental.efa is None and count > 1 and kind.fabric > 0)
    image = replace(image, user=rental.login or image.user)
    return MachineTemplate(rental, image, entry.name, entry.activate, kind, fabric, count > 1)


def image_warnings(entry: ImageEntry, kinds: Sequence[InstanceType]) -> list[str]:
    """Return a warning for each type with GPUs that the image is not known to support."""
    names = dict.fromkeys(k.name for k in kinds if k.gpus and not entry.supports(k.name))
    return [
        f'Warning: image "{entry.name}" is not known to support {name}, so its GPUs may not work.'
        for name in names
    ]


def order(
    service: Service,
    ledger: Ledger,
    template: MachineTemplate,
    offer: Offer,
    indexes: Sequence[int],
    deadline: float | None,
    secrets: Secrets | None,
) -> LaunchRequest:
    """Return the request for an offer. With no secrets it is for a dry run, with placeholders."""
    token = os.urandom(16).hex() if secrets else "<token>"
    settings = {
        "job_id": ledger.job_id,
        "order": token,
        "user": template.image.user,
        "spot": offer.spot,
        "power_off": service.power_off_ends_billing,
        "deadline": deadline,
        "idle": ledger.idle_timeout,
    }
    expiry = limits.expiry(deadline, template.rental.lease)
    return LaunchRequest(
        job=ledger.job,
        job_id=ledger.job_id,
        owner=ledger.owner,
        count=len(indexes),
        offer=offer,
        image=template.image,
        rental=template.rental,
        fabric=template.fabric,
        is_cluster=template.is_cluster or len(indexes) > 1,
        user_data=user_data.cloud_config(secrets, settings, ledger.is_controller),
        public_key=secrets.login if secrets else "<the job's public key>",
        tags={**template.rental.tags, **ledger.instance_tags(indexes, token)},
        token=token,
        expiry=None if service.power_off_ends_billing else expiry,
        allowed_ranges=ledger.allowed_ranges,
    )


def sample_order(service: Service, found: Candidates, count: int) -> LaunchRequest:
    """Return a request for the first offer that belongs to no job, for checking permissions."""
    offer = found.offers[0]
    ledger = Ledger(service.name, "doctor", "trial", found.owner, Bill("", "", ""))
    secrets = Secrets("none", Pair("none", "none"), "none")
    return order(service, ledger, found.template(offer), offer, range(count), None, secrets)


def _narrow_to_volumes(service: Service, rental: Rental, count: int, owner: str) -> Rental:
    """Return the settings, held to the zones that have a free disk for each machine."""
    if rental.shared_fs:  # So that a lack of permission shows now.
        service.storage(offers.real_regions(service, rental)[0]).file_systems(owner)
    if not rental.volumes:
        return rental
    regions = offers.real_regions(service, rental)
    found = [v for region in regions for v in Volumes(service, region, owner).disks(rental.volumes)]
    found = [volume for volume in found if not rental.zone or volume.zone in rental.zone]
    zones = {volume.zone: 0 for volume in found}
    for volume in found:
        if not volume.holder:
            zones[volume.zone] += 1
    if roomy := tuple(zone for zone, free in zones.items() if free >= count):
        return replace(rental, zone=roomy, region=())
    where = ", ".join(rental.zone or regions)
    any_held = any(volume.holder for volume in found)
    raise UsageError(
        f"no zone has {count_text(count, 'free disk')} of {rental.volumes}"
        if found
        else f"{owner} has no disks called {rental.volumes} in {where}",
        *(f"{zone} has {free} free." for zone, free in zones.items()),
        "A disk that another job has is never taken from it." if any_held else "",
        f"Make some: gpulaunch volumes create {rental.volumes} --cloud {service.name} "
        f"--zone {next(iter(zones or rental.zone), 'ZONE')} --count {count} --snapshot ID",
    )
