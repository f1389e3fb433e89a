"""A NAT gateway, for a job whose machines cannot each have a public address.

The machines are then in a private subnet. The client reaches them through the job's controller,
unless the user has a way in of their own.

A gateway belongs to one job, so that the job's tags, bill and release cover it. It is ready before
any machine bills, and its address shows that the job exists even when no machine does.
"""

import os
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from typing import TypeVar

from ...errors import MachineError, UsageError
from ...formatting import count_text, duration_text, money_text
from ...timeouts import boot_seconds
from ..base import Observer, Preview, Request
from ..billing import NAT_GATEWAY, Bill, Span
from . import access, requirements
from .ledger import ControllerLedger, Ledger, MachineTemplate
from .requirements import Candidates
from .service import UNSUPPORTED, LaunchRequest, Offer, Refusal, Service
from .timing import tries

_PARTS = "a private subnet, with a NAT gateway and an S3 endpoint"
_IF_TOO_FEW = "if the account has too few elastic addresses"
_QUIET_TRIES = 5

_T = TypeVar("_T")


def check(service: Service, request: Request) -> None:
    """Raise UsageError if the machines of a new job with --nat-gateway could not be reached."""
    rental = request.rental
    if rental.nat_gateway and not service.nat_gateways:
        raise UsageError(
            f"--nat-gateway is not for {service.title}, where each machine gets a public address"
        )
    if rental.jumps_through_controller and not request.has_controller:
        raise UsageError(
            "--nat-gateway gives the machines no public address, and there is no way in to them",
            "Start a run with --controller cloud, whose controller is their jump host.",
            "Or add --jump-host, --proxy-command, or --private-ip for a VPN.",
        )


def with_prices(service: Service, request: Request, found: Candidates, seen: Preview) -> Preview:
    """Add the gateway to the preview of a new job, if it is asked for or addresses are too few."""
    gateways, rental, count = service.nat_gateways, request.rental, len(seen.machines)
    if not gateways:
        return seen
    first = found.offers[0]
    why = "The machines are in"
    if not rental.nat_gateway:
        ledger = Ledger(service.name, "", "", found.owner, Bill("", "", ""))
        # Offers of one type and region have the same needs, in any zone and market.
        here = {offer.type.name: offer for offer in found.offers if offer.region == first.region}
        orders = (
            requirements.order(service, ledger, found.template(o), o, range(count), None, None)
            for o in here.values()
        )
        if not (_may_choose(request) and any(map(gateways.needs_addresses, orders))):
            return seen
        free = gateways.free_addresses(first.region)
        if not free or free >= count:  # The gateway needs one too.
            return seen
        why = (
            f"{count_text(count, 'machine')} need as many elastic addresses, and {first.region} "
            f"has {free} free. So they go in"
        )
    prices = gateways.prices(first.region)
    hourly = "its price is unknown, and is left out of the cost"
    if prices.hour is not None:
        hourly = f"{money_text(prices.hour, first.currency)} an hour, as part of the cost"
    traffic = "Its traffic is billed besides"
    if prices.gigabyte is not None:
        traffic += f", at {money_text(prices.gigabyte, first.currency)} a GB"
    way_in = "" if rental.has_own_way_in else ", and are reached through the controller"
    lines = [
        f"{why} {_PARTS}{way_in}.",
        f"The NAT gateway: {hourly}. {traffic}, except to S3 in {first.region}.",
        "No limit ends the gateway: it bills until the job is released, or `gpulaunch gc`.",
    ]
    return replace(seen, cost=[seen.cost[0], *lines, *seen.cost[1:]], has_nat_gateway=True)


def dry_run(
    service: Service, order: LaunchRequest, has_controller: bool
) -> tuple[list[dict[str, object]], list[str]]:
    """Return the requests and the notes that a dry run of a new job has for the gateway."""
    gateways = service.nat_gateways
    if gateways and order.rental.nat_gateway:
        return gateways.preview_requests(order), [f"The machines are in {_PARTS}."]
    request = Request(rental=order.rental, has_controller=has_controller)
    if gateways and _may_choose(request) and order.count > 1 and gateways.needs_addresses(order):
        steps = [{**step, "when": _IF_TOO_FEW} for step in gateways.preview_requests(order)]
        note = f"With too few elastic addresses, a run with a controller is offered {_PARTS}."
        return steps, [note]
    return [], []


def ensure(
    service: Service,
    ledger: Ledger,
    template: MachineTemplate,
    offer: Offer,
    indexes: Sequence[int],
    observer: Observer,
) -> None:
    """Have the network for an offer ready, and its jump host, before any machine bills.

    Raises Refusal if the offer cannot use them.
    """
    gateways = service.nat_gateways
    assert gateways
    is_jumping = template.rental.jumps_through_controller
    if ledger.bill.nat_gateway and offer.region != ledger.regions[-1]:
        raise Refusal(UNSUPPORTED, f"the job's NAT gateway is in {ledger.regions[-1]}")
    if is_jumping and offer.region != (region := _await(_controller_region, ledger, observer)):
        raise Refusal(UNSUPPORTED, f"the controller, which is the jump host, is in {region}")
    order = requirements.order(service, ledger, template, offer, indexes, None, None)
    order = replace(order, token=os.urandom(16).hex())
    service.check(order)
    with ledger.edit():
        ledger.regions = [*(r for r in ledger.regions if r != offer.region), offer.region]

    def before_billing() -> None:
        if not ledger.bill.nat_gateway:
            price = gateways.prices(offer.region).hour
            with ledger.edit():
                ledger.bill.currency = offer.currency or ledger.bill.currency
                ledger.bill.extras.append(Span(NAT_GATEWAY, price, time.time()))

    announce = cache(lambda: observer.say("Waiting for the NAT gateway, which takes minutes."))

    def waiting() -> None:
        announce()
        observer.check()

    gateways.make(order, before_billing, waiting)
    if is_jumping and not ControllerLedger.own():
        _await(access.jump_host, ledger, observer)


def _may_choose(request: Request) -> bool:
    """Return whether a gateway is made unasked. In a network of the user's own, it never is."""
    rental = request.rental
    has_own_network = rental.subnet or rental.security_group
    return rental.nat_gateway is None and request.has_controller and not has_own_network


def _controller_region(job: Ledger) -> str | None:
    own = ControllerLedger.own()
    controllers = [own] if own else ControllerLedger.of_job(job.cloud, job.job)
    return next((each.regions[-1] for each in controllers if each.regions), None)


def _await(look: Callable[[Ledger], _T | None], job: Ledger, observer: Observer) -> _T:
    """Wait for something of the job's controller, which is being rented at the same time."""
    for count, _ in enumerate(tries(boot_seconds())):
        observer.check()
        if found := look(job):
            return found
        if count == _QUIET_TRIES:
            observer.say("Waiting for the controller, which is the machines' jump host.")
    limit = duration_text(boot_seconds())
    raise MachineError(f"the controller of {job.job} did not accept a login within {limit}")
