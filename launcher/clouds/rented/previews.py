"""What renting would do and cost, for a dry run and for the question before a real one."""

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from ...common.containers import ARCHITECTURES
from ...formatting import count_text, duration_text, money_text
from ...plan.facts import Facts
from ...plan.shell import Placeholder
from ...spec.rental import Rental
from ..base import ClientLine, Preview
from ..billing import HOLD_SECONDS, Bill
from . import limits, nat, offers, requirements, volumes
from .ledger import Ledger, MachineTemplate
from .requirements import Candidates
from .service import Image, InstanceType, Offer, Service

SOONEST_RELEASE_SECONDS = 33 * 60  # By a cloud that has to end the billing itself.
_SHORT_JOB_SECONDS = 3600  # A sign-in lasts for hours, so it seldom ends within such a job.


def offline(
    service: Service,
    job: str,
    rental: Rental,
    indexes: Sequence[int],
    ledger: Ledger | None,
    has_controller: bool = False,
) -> Preview:
    """Preview with no credentials or network. With a `ledger`, for more machines of that job."""
    notes: list[str] = []
    if ledger and ledger.template and ledger.seen:
        zone = next(iter(ledger.seen.values())).zone
        template = ledger.template
        region = ledger.regions[-1]
    else:
        ledger = Ledger(service.name, job, "<job id>", rental.owner or "<owner>", Bill("", "", ""))
        ledger.idle_timeout = rental.idle_timeout
        zone = next(iter(rental.zone), "<zone>")
        template, region, notes = _guess(service, rental, len(indexes))
    offer = Offer(region, zone, template.type, template.rental.spot)
    ends = round(time.time() + rental.max_time) if rental.max_time else None
    deadline = ledger.deadline or ends
    order = requirements.order(service, ledger, template, offer, indexes, deadline, None)
    first, nat_notes = ([], []) if ledger.seen else nat.dry_run(service, order, has_controller)
    requests = [{"region": region, **step} for step in [*first, *service.preview_requests(order)]]
    requests += volumes.preview_requests(service, region, ledger.owner, rental)
    what = f"{len(indexes)} x {offer.label}{_extras(service, template)}"
    notes = [f"{what}. A real run shows the price, and asks.", *nat_notes, *notes]
    if template.activate:
        notes.append(f"Each shell starts with: {template.activate}")
    notes += _limits(service, rental, None, "")
    notes += _worst_case(service, rental, len(indexes), rental.max_price, "")
    return _preview(service, template, indexes, requests, notes)


def online(
    service: Service,
    rental: Rental,
    indexes: Sequence[int],
    found: Candidates,
    ledger: Ledger | None = None,
) -> Preview:
    """Preview the offers that were found. With a `ledger`, for more machines of that job."""
    affordable = [o for o in found.offers if (o.price or 0) <= (rental.max_price or o.price or 0)]
    first = (affordable or found.offers)[0]
    count = len(indexes)
    template = found.template(first)
    disk = _largest_disk(service, list(found.templates.values()))
    kinds = sorted({ARCHITECTURES.get(o.type.arch, o.type.arch) for o in affordable or [first]})
    preview = _preview(service, template, indexes, [], found.notes)
    preview = replace(preview, disk=disk, architectures=kinds)
    if first.prepaid_until:
        return replace(preview, cost=_prepaid(service, template, first, count))
    rate = (first.price or 0) * count
    cost = [
        f"{count} x {first.label}{_extras(service, template)}: "
        + (f"{money_text(rate, first.currency)} an hour." if rate else "the price is unknown.")
    ]
    if not affordable:
        cost.append(f"That is above --max-price {rental.max_price:g}, so it will not be taken.")
    if others := affordable[1:]:
        prices = [offer.price for offer in others if offer.price]
        most = money_text(
            max(prices) * count if len(prices) == len(others) else None, first.currency
        )
        on_demand = ", on-demand ones among them" if first.spot and not others[-1].spot else ""
        cost.append(
            f"Failing that, {count_text(len(others), 'other offer')}{on_demand}: "
            + ("some at an unknown price." if most == "unknown" else f"up to {most} an hour.")
        )
    cost.append("Disks, public addresses and traffic are billed besides.")
    rate = rate or (rental.max_price or 0) * count
    if not ledger:
        cost += _limits(service, rental, rate, first.currency)
        possible = [offer.price or rental.max_price for offer in affordable]
        dearest = max(filter(None, possible)) if possible and all(possible) else rental.max_price
        cost += _worst_case(service, rental, count, dearest, first.currency)
    elif deadline := limits.deadline_with(ledger, rental.max_price, rate):
        left = duration_text(max(0, deadline - time.time()))
        cost.append(f"With them, the whole job's deadline is in {left}.")
    cost += _key_warning(service, _latest_end(rental, rate, ledger))
    return replace(preview, cost=cost)


def _prepaid(service: Service, template: MachineTemplate, offer: Offer, count: int) -> list[str]:
    """Return the cost and the limits of machines whose reservation is paid for."""
    assert offer.prepaid_until
    rental, left = template.rental, max(0, offer.prepaid_until - time.time())
    lines = [
        f"{count} x {offer.label}{_extras(service, template)}: compute costs nothing more.",
        "Disks, public addresses and traffic are billed besides.",
        f"The reservation sets a deadline in {duration_text(left)}. Minutes later, "
        f"{service.title} deletes the machines, with their disks.",
    ]
    if rental.max_time and rental.max_time < left:
        left = rental.max_time
        lines.append(f"Before that, they are stopped after {duration_text(left)}.")
    if rental.idle_timeout:
        lines.append(f"Idle machines are stopped after {duration_text(rental.idle_timeout)}.")
    return lines + _key_warning(service, time.time() + left)


def _guess(service: Service, rental: Rental, count: int) -> tuple[MachineTemplate, str, list[str]]:
    requirements.check(service, rental)
    names = offers.type_names(service, rental)
    regions = offers.named_regions(service, rental)
    known = {kind.name: kind for kind in service.catalog}
    listed = [known.get(name, InstanceType(name, fabric=bool(rental.efa))) for name in names]
    kinds = offers.matching(listed or service.catalog, rental)
    if not kinds:
        raise offers.nothing_matches(service, rental, service.catalog, "the built-in table")
    entry = offers.image_entry(service, rental.image)
    if not rental.instance_type:
        kinds = [kind for kind in kinds if entry.supports(kind.name)] or kinds
    regions = [region for region in regions if region != offers.ALL_REGIONS]
    region = next((region for region in regions if entry.source(region)), "<region>")
    if regions and region not in regions:
        raise offers.missing_image(service, entry, regions, online=False)
    source = entry.source(region) or f"{entry.name} in the region"
    image = Image(f"<id of {source}>", user=entry.user or "<user>", arch=kinds[0].arch)
    notes = requirements.image_warnings(entry, kinds)
    if kinds[0].name not in known:
        notes.append(f"{kinds[0].name} is shown with no GPU; a real run asks what it has.")
    if entry.name not in (named := offers.image_table(service)):
        notes.append(
            f'"{entry.name}" is not a named image ({", ".join(named)}), so a real run looks for '
            "it as an id, a name pattern or a parameter."
        )
    if kinds[1:] or regions[1:] or not rental.zone:
        types = ", ".join(kind.name for kind in kinds)
        notes.append(f"A real run tries each zone with {types}, cheapest first.")
    return requirements.make_template(service, rental, count, kinds[0], image), region, notes


def _largest_disk(service: Service, templates: Sequence[MachineTemplate]) -> int | None:
    if any(template.type.local_bytes is None for template in templates):
        return None
    roots = [service.root_disk(template.rental, template.image) << 30 for template in templates]
    return max(*roots, *(template.type.local_bytes or 0 for template in templates))


def _extras(service: Service, template: MachineTemplate) -> str:
    kind = template.type
    parts = [f"{kind.gpus} {kind.gpu}"] if kind.gpus else []
    if template.fabric:
        parts.append(service.fabric_name)
    return f", with {' and '.join(parts)}" if parts else ""


def _limits(service: Service, rental: Rental, rate: float | None, currency: str) -> list[str]:
    ends = [duration_text(rental.max_time)] if rental.max_time else []
    if rental.max_cost:
        lasts = f" (about {duration_text(rental.max_cost / rate * 3600)})" if rate else ""
        ends.append(f"a cost of {money_text(rental.max_cost, currency)}{lasts}")
    fate = "terminated" if rental.spot else "stopped"
    lines = ["There is no --max-time or --max-cost."]
    if ends:
        last = fate if service.power_off_ends_billing else "released, with their disks,"
        lines = [f"The machines are {last} after {', or '.join(ends)}."]
    if rental.idle_timeout:
        lines.append(f"Idle machines are {fate} after {duration_text(rental.idle_timeout)}.")
    if not service.power_off_ends_billing:
        need = "The idle limit, and a deadline under 33 min, need"
        lines.append(ClientLine(f"{need} this computer awake.", f"{need} the controller."))
        if rental.lease and not ends:
            lapse = (
                f"is out of touch for {duration_text(rental.lease)} (the lease), "
                f"{service.title} releases the machines, with their disks."
            )
            lines.append(ClientLine(f"If this computer {lapse}", f"If the controller {lapse}"))
    return lines


def _worst_case(
    service: Service, rental: Rental, count: int, price: float | None, currency: str
) -> list[str]:
    """Return the most that the machines can cost, and what bills past the idle limit.

    `price` is the most for one machine and hour, if that is known.
    """

    def cost_of(machines: int, seconds: float) -> str:
        hours = machines * seconds / 3600
        return money_text(price * hours, currency) if price else f"{hours:,.4g} machine-hours"

    soonest = 0 if service.power_off_ends_billing else SOONEST_RELEASE_SECONDS
    seconds = max(rental.max_time, soonest) if rental.max_time else math.inf
    if rental.max_cost and price:
        seconds = min(seconds, max(rental.max_cost / price / count * 3600, soonest))
    if rental.max_cost and not price:
        most = f"At worst, compute costs {money_text(rental.max_cost, currency)}."
    elif seconds < math.inf:
        most = f"At worst, compute costs {cost_of(count, seconds)}."
    else:
        most = f"At worst, there is no end: {cost_of(count, 86400)} a day while they are busy."
    if rental.spot and (rental.max_cost or rental.max_time):
        overlap = "" if rental.max_cost else ", as does a machine that bills beside its replacement"
        most += f" A rise in the spot price adds to that{overlap}."
    lines, idle = [most], rental.idle_timeout
    hold = min(HOLD_SECONDS, rental.max_time or math.inf)
    if rental.spot and idle and idle < hold:
        lines.append(
            "An idle machine with the only copy of a checkpoint or of outputs waits up to "
            f"{duration_text(hold)} to be downloaded, for {cost_of(1, hold)} each."
            + (" The worst case includes that." if rental.max_cost or rental.max_time else "")
        )
    if not rental.spot or rental.on_demand_fallback:
        lines.append("The disks of stopped machines bill until `gpulaunch down`.")
    return lines


def _latest_end(rental: Rental, rate: float, ledger: Ledger | None) -> float:
    """Return the time by which the limits end the job, at this price for an hour."""
    if ledger:
        return limits.deadline_with(ledger, rental.max_price, rate) or math.inf
    affordable = rental.max_cost / rate * 3600 if rental.max_cost and rate else math.inf
    return time.time() + min(rental.max_time or math.inf, affordable)


def _key_warning(service: Service, end: float) -> list[str]:
    """Return a warning if the credentials may expire before then, and do not renew themselves."""
    expiry = service.key_expiry()
    if not expiry or (expiry.time and expiry.time >= end):
        return []
    if expiry.is_sign_in and end < time.time() + _SHORT_JOB_SECONDS:
        return []
    when = "does not say when it expires, which may be before the job ends"
    if expiry.time:
        left = duration_text(max(0, expiry.time - time.time()))
        when = f"expires in {left}, and the job can last longer"
    stops = "no machine is replaced or released"
    if not service.power_off_ends_billing:
        stops += ", the idle limit does not hold, and the lease is not renewed"
    renew = "sign in again" if expiry.is_sign_in else "renew it in its file"
    return [
        ClientLine(
            f"Warning: {expiry.what} {when}. From then on {stops}, until you {renew} or "
            "run `gpulaunch attach` with a good one."
        )
    ]


def _preview(
    service: Service,
    template: MachineTemplate,
    indexes: Sequence[int],
    requests: Sequence[dict[str, object]],
    notes: Sequence[str],
) -> Preview:
    interface = Placeholder("interface", "ens5", "the interface that holds the machine's address")
    network = Placeholder("network", "10.0.0.0/16", "the subnet of that address")
    addresses = [
        Placeholder(
            f"address_{i}", f"10.0.{i // 250}.{i % 250 + 4}", f"machine {i}'s private address"
        )
        for i in indexes
    ]
    user = template.image.user
    home = "/root" if user == "root" else f"/home/{user}"
    machines = [
        Facts(
            index=index,
            address=address.word,
            interface=interface.word,
            network=network.word,
            home=home,
            folder=home,
            user=user,
            gpus=template.type.gpus,
            billed_gpus=template.type.cuda_gpus,
            cpus=template.type.cpus or 1,
            efa=template.fabric and service.fabric_name == "EFA",
            metadata=service.name,
            activate=template.activate,
        )
        for index, address in zip(indexes, addresses, strict=True)
    ]
    return Preview(machines, requests, notes, [interface, network, *addresses])
