"""What the account may rent: its quotas, and its real-name registration.

GPU types are limited by their number of GPUs, for each region, family and market. The permission
to read those quotas is optional.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ...errors import CloudError
from ...formatting import count_text
from ..rented.service import QUOTA, Finding, InstanceType, LaunchRequest, Refusal
from .api import Api, ApiError, items, remedy
from .catalog import family
from .offers import instance_types

# The name that each family has in the id of its quota.
_QUOTA_NAMES = {
    "gn5": "gn5",
    "gn5i": "gn5",
    "gn6e": "gn6e",
    "gn6i": "gn6i",
    "gn6v": "gn6v",
    "gn7": "gn7v",
    "gn7e": "gn7e",
    "gn7ex": "gn7e",
    "gn7i": "gn7i",
    "gn7ix": "gn7i",
    "gn7s": "gn7i",
    "gn8is": "gn8i",
    "gn8v": "gn8v",
}


class _GpuQuota(NamedTuple):
    """One quota beside one order. `limit` is None if it cannot be read."""

    needed: int
    limit: int | None
    used: int
    text: str


def check(api: Api, order: LaunchRequest) -> None:
    """Raise Refusal if the whole quota is too small for the order.

    What is in use is left to the launch: that figure may still count a machine that was lost.
    """
    if not order.offer.type.gpus or order.rental.reservation:
        return
    quota = _gpu_quota(api, order.offer.type, order.count, order.offer.spot)
    if quota.limit is not None and quota.limit < quota.needed:
        raise Refusal(QUOTA, quota.text, remedy("QuotaExceed"))


def explained(api: Api, refusal: Refusal, request: Mapping[str, Any]) -> Refusal:
    """Return the refusal of a RunInstances request, with the GPU quota that it may have met."""
    if not refusal.code.startswith(("QuotaExceed.ElasticQuota", "QuotaExceed.AfterpayInstance")):
        return refusal
    with suppress(CloudError):
        for kind in instance_types(api, [request["InstanceType"]]):
            if kind.gpus:
                is_spot = request["SpotStrategy"] != "NoSpot"
                quota = _gpu_quota(api, kind, int(request["Amount"]), is_spot)
                lines = [line.strip() for line in str(refusal).splitlines()]
                return Refusal(refusal.kind, *lines, f"{quota.text}.", code=refusal.code)
    return refusal


def findings(api: Api, order: LaunchRequest) -> list[Finding]:
    """Return what `doctor` says of the quota and, in a mainland region, of the registration."""
    found = [_gpu_finding(api, order) if order.offer.type.gpus else _cpu_finding(api, order)]
    if api.region.startswith("cn-") and api.region != "cn-hongkong":
        found.append(_registration_finding(api))
    return found


def _gpu_quota(api: Api, kind: InstanceType, count: int, is_spot: bool) -> _GpuQuota:
    needed = count * kind.gpus
    need = f"{count} x {kind.name} need {count_text(needed, 'GPU')}"
    if not (name := _QUOTA_NAMES.get(family(kind.name))):
        text = f"{need} of the {_market(is_spot)} quota for {family(kind.name)} in {api.region}"
        return _GpuQuota(needed, None, 0, text)
    id = f"q_ecs_{name}_{'spot' if is_spot else 'postpay'}_g"
    where = [{"Key": "regionId", "Value": api.region}]
    query = {"ProductCode": "ecs-spec", "QuotaActionCode": id, "Dimensions": where}
    try:
        listed = items(api.call_once("quotas:ListProductQuotas", query), "Quotas")
        [item] = [each for each in listed if each["QuotaActionCode"] == id]
        limit, used = int(item["TotalQuota"]), int(item.get("TotalUsage") or 0)
    except (ApiError, LookupError, TypeError, ValueError):
        return _GpuQuota(needed, None, 0, f"{need} of the quota {id} in {api.region}")
    text = f"{need}, and the quota {id} in {api.region} allows {limit}, with {used} in use"
    return _GpuQuota(needed, limit, used, text)


def _gpu_finding(api: Api, order: LaunchRequest) -> Finding:
    subject = f"{_market(order.offer.spot)} quota"
    quota = _gpu_quota(api, order.offer.type, order.count, order.offer.spot)
    if quota.limit is None:
        return Finding(subject, None, f"{quota.text}. Look it up in the console's Quota Center.")
    return _quota_finding(subject, quota.used + quota.needed <= quota.limit, quota.text)


def _cpu_finding(api: Api, order: LaunchRequest) -> Finding:
    subject = f"{_market(order.offer.spot)} quota"
    market = "spot" if order.offer.spot else "postpaid"
    names = [f"{part}-{market}-instance-vcpu-count" for part in ("max", "used")]
    try:
        most, used = map(int, _attributes(api, *names))
    except ValueError:
        return Finding(subject, None, "the account does not say")
    free, needed = max(most - used, 0), order.count * order.offer.type.cpus
    text = f"{free} vCPUs left in {api.region}, {needed} needed"
    return _quota_finding(subject, free >= needed, text)


def _quota_finding(subject: str, is_enough: bool, text: str) -> Finding:
    return Finding(subject, is_enough, text if is_enough else f"{text}. {remedy('QuotaExceed')}")


def _registration_finding(api: Api) -> Finding:
    subject = "registration"
    match _attributes(api, "real-name-authentication"):
        case ["none"]:
            return Finding(subject, False, remedy("RealNameAuthenticationError"))
        case ["yes" | "unnecessary"]:
            return Finding(subject, True, "the account may rent in mainland regions")
    return Finding(subject, None, "the account does not say")


def _attributes(api: Api, *names: str) -> list[str]:
    """Return the values of these attributes of the account, or nothing if any is unknown."""
    try:
        reply = api.call("ecs:DescribeAccountAttributes", {"AttributeName": names})
        values = {
            item["AttributeName"]: items(item, "AttributeValues", "ValueItem")
            for item in items(reply, "AccountAttributeItems", "AccountAttributeItem")
        }
        return [str(values[name][0]["Value"]) for name in names]
    except (CloudError, LookupError):
        return []


def _market(is_spot: bool) -> str:
    return "spot" if is_spot else "pay-as-you-go"
