"""The requests that make things, as plain data. A dry run prints what a launch sends."""

import base64
import hashlib
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from decimal import ROUND_DOWN, Decimal

from ...spec.rental import Rental
from ..rented import tags
from ..rented.service import Image, LaunchRequest
from .api import Item, tag_list, time_text

# Not Alibaba's default, 172.16.0.0/12, which overlaps Docker's bridge.
VPC_BLOCK = "10.128.0.0/16"
ESSD = "cloud_essd"
LARGEST_DISK = 2048

_DISK_SIZE = 200
# The service takes 30 minutes to 3 years. The margin is for retries and a clock that is behind.
_SOONEST_RELEASE, _LATEST_RELEASE = 33 * 60, (3 * 365 - 1) * 86400


@dataclass(frozen=True)
class Placement:
    """What `RunInstances` needs that is found or made first."""

    switch: str
    groups: Sequence[str]
    disk_category: str = ESSD
    hardened_metadata: bool = False
    jumbo_frames: bool = False
    queue_pairs: int = 0  # The type's, for all of its eRDMA interfaces together.


def vpc(order: LaunchRequest, token: str) -> Item:
    return {
        "VpcName": "gpulaunch",
        "CidrBlock": VPC_BLOCK,
        "Tag": network_tags(order.rental.tags | tags.of_owner(order.owner)),
        "ClientToken": token,
    }


def switch(order: LaunchRequest, vpc_id: str, block: str, token: str) -> Item:
    return {
        "VSwitchName": f"gpulaunch-{order.offer.zone}",
        "VpcId": vpc_id,
        "ZoneId": order.offer.zone,
        "CidrBlock": block,
        "Tag": network_tags(order.rental.tags | tags.of_owner(order.owner)),
        "ClientToken": token,
    }


def group(order: LaunchRequest, vpc_id: str, token: str) -> Item:
    return {
        "SecurityGroupName": _name(order),
        "SecurityGroupType": "normal",  # Its members reach each other with no rule.
        "VpcId": vpc_id,
        "Tag": tag_list(order.rental.tags | job_tags(order)),
        "ClientToken": token,
    }


def ssh_rules(order: LaunchRequest, group_id: str) -> Item:
    rule = {"Policy": "accept", "IpProtocol": "TCP", "PortRange": "22/22"}
    blocks = [*order.rental.ssh_range, *order.allowed_ranges]
    rules = [{**rule, "SourceCidrIp": block} for block in blocks]
    return {"SecurityGroupId": group_id, "Permissions": rules}


def key_pair(order: LaunchRequest) -> Item:
    return {
        "KeyPairName": key_name(order),
        "PublicKeyBody": order.public_key,
        "Tag": tag_list(order.rental.tags | job_tags(order)),
    }


def instances(order: LaunchRequest, placement: Placement, now: float) -> Item:
    """Return RunInstances. With no MinAmount, it makes all of them or none."""
    rental = order.rental
    return {
        "Amount": order.count,
        "ClientToken": order.token,
        "InstanceType": order.offer.type.name,
        "ImageId": order.image.id,
        "ZoneId": order.offer.zone,
        "InstanceChargeType": "PostPaid",
        **_market(order),
        # The suffix, from 001, is all that tells the instances of one request apart.
        "InstanceName": f"{_name(order)}-n",
        "HostName": f"gpu-{_digest(order.token)}-n",
        "UniqueSuffix": True,
        **_interfaces(order, placement),
        "NetworkOptions.EnableJumboFrame": placement.jumbo_frames or None,
        "InternetChargeType": "PayByTraffic",
        "InternetMaxBandwidthOut": 0 if rental.is_private else rental.bandwidth,
        "SystemDisk": _disk(order, placement.disk_category),
        "KeyPairName": rental.key_pair or key_name(order),
        "ImageOptions": {"LoginAsNonRoot": True} if order.image.user == "ecs-user" else None,
        "RamRoleName": rental.role.rpartition("/")[2] or None,  # Its ARN will do too.
        "HttpTokens": "required" if placement.hardened_metadata else None,
        "AutoReleaseTime": release_time(order.expiry, now),
        "UserData": base64.b64encode(order.user_data.encode()).decode(),
        "Tag": tag_list(order.tags),
    }


def release_time(wanted: float | None, now: float) -> str | None:
    """Return the first time, not before `wanted`, that the service takes. It drops seconds."""
    if wanted is None:
        return None
    allowed = min(max(wanted, now + _SOONEST_RELEASE), now + _LATEST_RELEASE)
    return time_text(math.ceil(allowed / 60) * 60)


def protected_hours(rental: Rental) -> int:
    """Return for how long a new spot instance cannot be taken back."""
    return 1 if rental.protected_hour else 0


def least_disk(is_fast: bool) -> int:
    """Return the least GiB of an ESSD of the level PL2, or PL1."""
    return 461 if is_fast else 20


def network_tags(own: Mapping[str, str]) -> list[Item]:
    """Return tags for a VPC or vSwitch, whose service refuses values that start with "aliyun"."""
    return tag_list({key: re.sub("^aliyun", "is:aliyun", value) for key, value in own.items()})


def job_tags(order: LaunchRequest) -> dict[str, str]:
    of_holder = tags.of_controller if tags.CONTROLLER in order.tags else tags.of_job
    return of_holder(order.owner, order.job, order.job_id)


def key_name(order: LaunchRequest) -> str:
    """Return a name made from the key, so that a name that is taken holds this very key."""
    return f"{_name(order)}-{_digest(order.job_id + order.public_key)}"


def position(instance: Item) -> int:
    """Return its position among those of its request. The console can change either name."""
    for name in ("HostName", "InstanceName"):
        if match := re.search(r"-n(\d{3})$", instance.get(name) or ""):
            return int(match[1]) - 1
    return 0


def _market(order: LaunchRequest) -> Item:
    if not order.offer.spot:
        pool = {"MatchCriteria": "Target", "Id": order.rental.reservation}
        return {"SpotStrategy": "NoSpot", "PrivatePoolOptions": pool if pool["Id"] else None}
    spot = {"SpotDuration": protected_hours(order.rental), "SpotInterruptionBehavior": "Terminate"}
    if order.rental.max_price is None:
        return {"SpotStrategy": "SpotAsPriceGo", **spot}
    limit = Decimal(str(order.rental.max_price)).quantize(Decimal("0.001"), ROUND_DOWN)
    return {"SpotStrategy": "SpotWithPriceLimit", "SpotPriceLimit": str(limit), **spot}


def _interfaces(order: LaunchRequest, placement: Placement) -> Item:
    where = {"VSwitchId": placement.switch, "SecurityGroupIds": list(placement.groups)}
    if not order.fabric:
        return where
    count = interface_count(order)
    fast: Item = {**where, "NetworkInterfaceTrafficMode": "HighPerformance"}
    if count > 1:  # Or the first interface would take them all.
        fast["QueuePairNumber"] = placement.queue_pairs // count or None
    others = [
        {"InstanceType": "Secondary", "NetworkCardIndex": card, "DeleteOnRelease": True, **fast}
        for card in range(1, count)
    ]
    return {"NetworkInterface": [{"InstanceType": "Primary", **fast}, *others]}


def interface_count(order: LaunchRequest) -> int:
    """Return how many interfaces each instance has: with eRDMA, one for each network card."""
    kind = order.offer.type
    most = min(kind.fabric, kind.cards, order.rental.efa_cards or kind.cards)
    return max(most, 1) if order.fabric else 1


def disk_size(rental: Rental, image: Image) -> int:
    return max(rental.disk_size or _DISK_SIZE, image.disk_size, least_disk(rental.fast_disk))


def _disk(order: LaunchRequest, category: str) -> Item:
    is_fast = order.rental.fast_disk
    return {
        "Category": category,
        "Size": disk_size(order.rental, order.image),
        "PerformanceLevel": ("PL2" if is_fast else "PL1") if category == ESSD else None,
        "Encrypted": order.rental.encrypt_disk or None,
    }


def _name(order: LaunchRequest) -> str:
    return "gpulaunch-" + re.sub(r"[^A-Za-z0-9_.-]", "-", order.job)[:90]


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:10]
