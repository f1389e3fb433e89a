"""What is on offer for a job's settings: regions, instance types, zones, prices and images."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from ... import state_dir
from ...errors import CloudError, UsageError
from ...parallel import in_parallel
from ...spec import settings
from ...spec.images import ANY_REGION, ImageEntry
from ...spec.rental import Rental
from .service import Image, InstanceType, Offer, Service

ALL_REGIONS = "all"


@dataclass(frozen=True)
class Market:
    """The offers that a survey found, and what it had to leave out."""

    offers: list[Offer]  # In the order in which they are tried.
    notes: list[str]


def named_regions(service: Service, rental: Rental) -> list[str]:
    """Return the regions that were named, or the default, or none. "all" stays a word."""
    of_zones = list(dict.fromkeys(map(service.region_of, rental.zone)))
    for region in of_zones:
        if rental.region and {region, ALL_REGIONS}.isdisjoint(rental.region):
            raise UsageError(f"--zone names a zone of {region}, which --region does not name")
    return of_zones or list(rental.region or filter(None, [service.default_region()]))


def real_regions(service: Service, rental: Rental) -> list[str]:
    """Return at least one region. For "all", the cloud is asked."""
    named = named_regions(service, rental)
    if not named:
        raise UsageError(
            f"no region is set for {service.title}",
            f"Pass --region, or set region under {service.name} in gpulaunch's config.",
        )
    return service.regions() if ALL_REGIONS in named else named


def type_names(service: Service, rental: Rental) -> Sequence[str]:
    """Return the types to ask the cloud about; none for all that have GPUs."""
    for name in rental.instance_type:
        for start, successor in service.retired.items():
            if name.startswith(start):
                raise UsageError(
                    f"{service.title} has retired the instance type {name}",
                    f"Its nearest successor is {successor}: pass --instance-type {successor},",
                    "or see `gpulaunch offers`.",
                )
    return rental.instance_type or ([] if rental.gpus else [service.default_type])


def matching(types: Iterable[InstanceType], rental: Rental) -> list[InstanceType]:
    """Return those with the GPUs that were asked for. With no count, the fewest will do."""
    name, count = rental.wanted_gpus
    found = [kind for kind in types if not name or _plain(kind.gpu) == _plain(name)]
    if not rental.instance_type:
        found = [kind for kind in found if kind.arch == "x86_64"]  # As the built-in images are.
        count = count or (min(kind.gpus for kind in found) if name and found else None)
    return [kind for kind in found if count in (None, kind.gpus)]


def survey(service: Service, rental: Rental, regions: Sequence[str], every: bool = False) -> Market:
    """Return the offers: spot first, then cheapest first. With `every`, of all types by default."""
    names = [] if every and not rental.instance_type else type_names(service, rental)
    markets = [rental.spot, *([False] if rental.spot and rental.on_demand_fallback else [])]
    known: list[InstanceType] = []
    notes = []
    failures: list[CloudError] = []

    def look(region: str) -> list[Offer]:
        try:
            there = service.instance_types(region, names)
            known.extend(there)
            if not (types := matching(there, rental)):
                return []
            return [o for spot in markets for o in service.offers(region, types, spot, rental)]
        except CloudError as error:
            if len(regions) == 1:
                raise
            failures.append(error)
            notes.append(f"Leaving out {region}: {str(error).splitlines()[0]}")
            return []

    offers = [offer for found in in_parallel(regions, look).values() for offer in found]
    if len(failures) == len(regions):
        raise failures[0]
    offers = [offer for offer in offers if offer.zone in (rental.zone or [offer.zone])]
    if not offers:
        raise nothing_matches(service, rental, known, ", ".join(rental.zone or regions))
    if unknown := set(rental.instance_type) - {kind.name for kind in known}:
        notes.append(f"There is no {', '.join(sorted(unknown))} in {', '.join(regions)}.")
    offers.sort(key=lambda offer: (not offer.spot, offer.price is None, offer.price or 0))
    return Market(offers, notes)


def nothing_matches(
    service: Service, rental: Rental, known: Sequence[InstanceType], where: str
) -> UsageError:
    wanted = ", ".join(type_names(service, rental)) or f"type with the GPUs {rental.gpus}"
    kinds = sorted({(kind.gpu, kind.gpus) for kind in known if kind.gpus})
    narrowed = rental.subnet or rental.reservation or rental.security_group
    market = "spot " if rental.spot else ""
    there = ", ".join(f"{gpu}:{count}" for gpu, count in kinds)
    return UsageError(
        f"{service.title} offers no {market}{wanted} in {where}"
        + (" that goes with the subnet, group or reservation" if narrowed else ""),
        f"There are: {there}." if rental.gpus and kinds else "",
        f"See what there is: gpulaunch offers --cloud {service.name} --region all",
    )


def image_table(service: Service) -> dict[str, ImageEntry]:
    """Return the built-in images and the user's own, which win."""
    return {entry.name: entry for entry in service.images} | settings.own_images(service.name)


def image_entry(service: Service, name: str) -> ImageEntry:
    """Look up a name. One that is not in the table is itself an id, a pattern or a parameter."""
    name = name or service.images[0].name
    known = image_table(service)
    return known.get(name) or known.get(name.lower()) or ImageEntry(name, {ANY_REGION: name})


def find_image(service: Service, wanted: ImageEntry, region: str) -> Image | None:
    source = wanted.source(region)
    image = service.find_image(region, source, wanted.owner) if source else None
    return replace(image, user=wanted.user or image.user) if image else None


def missing_image(
    service: Service, wanted: ImageEntry, regions: list[str], online: bool
) -> UsageError:
    """Return the error for an image that none of these regions has. It names those that do."""
    problem = f'image "{wanted.name}" is not available in {_and(regions)}'
    config = state_dir.home() / "config.yaml"
    known = image_table(service)
    if ANY_REGION not in wanted.sources:
        others = sorted(set(wanted.sources) - set(regions))
        if gone := [f"{wanted.sources[r]} in {r}" for r in regions if r in wanted.sources]:
            problem += f": {service.title} shows no {_and(gone)} to this account"
        return UsageError(
            problem,
            f"It is configured for {_and(others)}." if others else "",
            f"Pass --region, or set {regions[0]} under images.{wanted.name}.{service.name} "
            f"in {config}.",
        )
    others = sorted(set(service.regions()) - set(regions)) if online else []
    found = in_parallel(others, lambda region: find_image(service, wanted, region), tolerant=True)
    if having := [region for region, image in found.items() if image]:
        return UsageError(problem, f"It is available in {_and(having)}.", "Pass --region.")
    return UsageError(
        problem,
        f"The images with names are: {', '.join(known)}.",
        f"A name pattern matches only the account's own images, unless {config} gives an owner.",
    )


def _and(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def _plain(gpu: str) -> str:
    return re.sub(r"^(nvidia|tesla)+|\W|_", "", re.sub(r"\s", "", gpu.lower()))
