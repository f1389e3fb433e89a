"""EC2's quotas of vCPUs and elastic addresses: whether they allow a launch, and what to ask for.

The advice is for twice the job: a replacement is rented while the machine that it replaces still
counts, and a move to another zone rents a whole second set.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ...errors import CloudError
from ..rented.service import (
    QUOTA,
    QUOTA_HELD,
    QUOTA_HELD_SECONDS,
    Finding,
    LaunchRequest,
    Refusal,
)
from . import instances, offers, requests
from .api import Api, filters

VCPU_REFUSALS = ("VcpuLimitExceeded", "MaxSpotInstanceCountExceeded")

_ADDRESS_QUOTA = "L-0263D0A3"
_P4_SPOT, _P5_SPOT = "L-7212CCBC", "L-C4BD4855"
# By the start of a type's name: its on-demand quota, and those that may hold for spot.
_VCPU_QUOTAS = {
    r"p[2-4]": ("L-417A185B", [_P4_SPOT]),
    r"p\d": ("L-417A185B", [_P5_SPOT, _P4_SPOT]),
    r"(gr?|vt)\d": ("L-DB2E81BA", ["L-3819A6DF"]),
    r"[acdhimrtz]\d": ("L-1216C47A", ["L-34B43A08"]),
}
_NO_SPARE = (
    "That leaves no room for a spare: a replacement has to wait until the lost machine has ended, "
    "which can take over five minutes, and the job cannot move to another zone."
)
_NO_MOVE = "That leaves no room for a second set, so the job cannot move to another zone."


@dataclass(frozen=True)
class AddressQuota:
    """How many elastic addresses the account may have in a region, and how many it has."""

    limit: int
    used: int

    @property
    def free(self) -> int:
        return max(0, self.limit - self.used)


def check(api: Api, order: LaunchRequest) -> str:
    """Raise Refusal if a quota is too low. Returns a warning if it is too low for a recovery.

    A quota that cannot be read, or that is in doubt, stops nothing: EC2 refuses for itself.
    """
    offer = order.offer
    found = []
    if not order.rental.reservation:
        limits = _vcpu_limits(api, offer.region, offer.type.name, offer.spot)
        vcpus = _vcpu_finding(order, limits)
        if vcpus.ok or max(limits.values(), default=0) < order.count * offer.type.cpus:
            found.append(vcpus)
    if requests.needs_addresses(order):
        found.append(_address_finding(api, order))
    for finding in found:
        if finding.ok is False:
            raise Refusal(QUOTA, *finding.text.split("\n"))
    tight = (finding.text for finding in found if finding.ok and "\n" in finding.text)
    return "\n".join(tight).replace("\n", "\n  ")


def findings(api: Api, order: LaunchRequest) -> list[Finding]:
    offer = order.offer
    found = []
    if not order.rental.reservation:
        limits = _vcpu_limits(api, offer.region, offer.type.name, offer.spot)
        found.append(_vcpu_finding(order, limits))
    if requests.needs_addresses(order):
        found.append(_address_finding(api, order))
    return found


def address_quota(api: Api, region: str) -> AddressQuota | None:
    """Return None if it cannot be read."""
    limit = _quota(api, region, _ADDRESS_QUOTA)
    if limit is None:
        with suppress(CloudError, IndexError):
            wanted = {"AttributeNames": ["vpc-max-elastic-ips"]}
            found = api.call(region, "ec2:DescribeAccountAttributes", wanted)["AccountAttributes"]
            limit = int(found[0]["AttributeValues"][0]["AttributeValue"])
    if limit is None:
        return None
    addresses = api.call(region, "ec2:DescribeAddresses")["Addresses"]
    used = sum(address.get("PublicIpv4Pool", "amazon") == "amazon" for address in addresses)
    return AddressQuota(limit, used)


def explain(api: Api, region: str, request: Mapping[str, Any], refusal: Refusal) -> Refusal:
    """Return EC2's refusal of vCPUs, with what uses them and whether they are about to be free."""
    name = request["InstanceType"]
    spot = request.get("InstanceMarketOptions", {}).get("MarketType") == "spot"
    try:
        running, ending = _holders(api, region, name, spot)
        names = sorted({name, *running})
        cpus = {kind.name: kind.cpus for kind in offers.instance_types(api, region, names)}
    except CloudError:
        return refusal
    needed = request["MinCount"] * cpus.get(name, 0)
    used = sum(cpus.get(each, 0) for each in running)
    limits = _vcpu_limits(api, region, name, spot)
    codes = _governing(name, limits) or _codes(name, spot)[:1]
    limit = max((limits[code] for code in codes if code in limits), default=None)
    advice = [
        _raise_it(region, code, max(used + 2 * needed, (limit or 0) + needed)) for code in codes
    ]
    if ending and (limit is None or used + needed <= limit):
        problem = f"{refusal.code}: machines that are ending still count against the quota"
        return Refusal(QUOTA_HELD, problem, *advice, code=refusal.code)
    quota = "cannot be read" if limit is None else f"is {limit}"
    use = f"{needed} vCPUs are needed, {used} are in use, and the quota in {region} {quota}."
    return Refusal(QUOTA, str(refusal), use, *advice, code=refusal.code)


def _holders(api: Api, region: str, name: str, spot: bool) -> tuple[list[str], bool]:
    """Return the types of the account's machines under the same quota, and whether some are ending.

    A spot machine counts for some minutes even after it has ended, until its request is closed.
    """
    wanted = filters({"instance-type": f"{name[0]}*"}) if name[0] in "gp" else []
    found = api.pages(region, "ec2:DescribeInstances", "Reservations", Filters=wanted)
    running, ending = [], False
    for fields in (fields for group in found for fields in group["Instances"]):
        kind, state = fields["InstanceType"], fields["State"]["Name"]
        is_same_market = fields.get("InstanceLifecycle") == ("spot" if spot else None)
        if not is_same_market or _codes(kind, spot) != _codes(name, spot):
            continue
        if state in ("pending", "running"):
            running.append(kind)
        elif state == "shutting-down":
            ending = True
        elif state == "terminated" and spot:
            ending |= (instances.ended(fields) or 0) > time.time() - QUOTA_HELD_SECONDS
    return running, ending


def _codes(name: str, spot: bool) -> list[str]:
    for start, (on_demand, for_spot) in _VCPU_QUOTAS.items():
        if re.match(start, name):
            return for_spot if spot else [on_demand]
    return []


def _vcpu_limits(api: Api, region: str, name: str, spot: bool) -> dict[str, int]:
    """Return those that may hold for a type and can be read, by their codes."""
    limits = {code: _quota(api, region, code) for code in _codes(name, spot)}
    return {code: value for code, value in limits.items() if value is not None}


def _governing(name: str, limits: Mapping[str, int]) -> list[str]:
    """P5 has its own spot quota, if the account shows one. For later types either may hold."""
    return [_P5_SPOT] if name.startswith("p5") and _P5_SPOT in limits else list(limits)


def _vcpu_finding(order: LaunchRequest, limits: Mapping[str, int]) -> Finding:
    offer = order.offer
    subject = "vCPU quota"
    if not (codes := _governing(offer.type.name, limits)):
        return Finding(subject, None, "it cannot be read")
    limit = max(limits[code] for code in codes)
    needed = order.count * offer.type.cpus
    market = "spot" if offer.spot else "on-demand"
    text = f"{needed} {market} vCPUs are needed, and the quota in {offer.region} is {limit}"
    advice = [_raise_it(offer.region, code, 2 * needed) for code in codes]
    if needed > limit:
        return Finding(subject, False, "\n".join([text, *advice]))
    if offer.spot and limit < 2 * needed:
        lack = _NO_SPARE if limit < needed + offer.type.cpus else _NO_MOVE
        text = "\n".join([text, lack, *advice])
    return Finding(subject, True, text)


def _address_finding(api: Api, order: LaunchRequest) -> Finding:
    region = order.offer.region
    subject = "address quota"
    if not (quota := address_quota(api, region)):
        return Finding(subject, None, "it cannot be read")
    limit, used, free = quota.limit, quota.used, quota.free
    text = (
        f"with several network cards each machine needs an elastic address: {order.count} in all, "
        f"and {free} of the {limit} in {region} are free"
    )
    advice = _raise_it(region, _ADDRESS_QUOTA, used + 2 * order.count)
    if order.count <= free:
        if order.offer.spot and free < 2 * order.count:
            text = "\n".join([text, _NO_MOVE, advice])
        return Finding(subject, True, text)
    kind = order.offer.type
    one_card = "--efa-cards 1" if kind.cards <= kind.fabric else "--no-efa"
    remedies = [
        advice,
        "Or share one address: a run with a controller is offered --nat-gateway. "
        "For a controller, first run: gpulaunch init --cloud aws",
        f"Or use one network card, with less bandwidth: {one_card}",
        "Or use private addresses: --subnet ID with --jump-host HOST, or --private-ip over a VPN",
    ]
    return Finding(subject, False, "\n".join([text, *remedies]))


def _quota(api: Api, region: str, code: str) -> int | None:
    with suppress(CloudError, KeyError):
        wanted = {"ServiceCode": "ec2", "QuotaCode": code}
        return int(api.call(region, "servicequotas:GetServiceQuota", wanted)["Quota"]["Value"])
    return None


def _raise_it(region: str, code: str, value: int) -> str:
    return (
        "Ask for more, with room for a recovery: aws service-quotas request-service-quota-increase "
        f"--region {region} --service-code ec2 --quota-code {code} --desired-value {value}"
    )
