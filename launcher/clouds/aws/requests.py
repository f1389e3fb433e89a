"""The requests that change something, as plain data. A dry run prints these very ones."""

import copy
import hashlib
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ...spec.rental import Rental
from ..rented import tags
from ..rented.service import Image, LaunchRequest
from .api import tag_list
from .capacity_blocks import is_block

_USUAL_DISK = 200  # GiB
_FAST_IOPS, _FAST_THROUGHPUT = 16_000, 1_000
# MiB/s from a snapshot. Without a rate, each block of a disk is loaded when it is first read.
FASTEST_LOADING, _SLOWEST_LOADING = 300, 100
_LOADING_OF_A_REQUEST = 2500  # A region limits the sum of the rates, so one launch takes a part.
PRIVATE_SUBNET = "<the job's private subnet>"  # In a dry run.


@dataclass(frozen=True)
class Placement:
    """What `RunInstances` needs that is found or made first."""

    subnet: str
    groups: Sequence[str]
    placement_group: str | None
    reservation: Mapping[str, Any] = field(default_factory=dict)  # As EC2 describes it.


def disk_size(rental: Rental, image: Image) -> int:
    return rental.disk_size or max(_USUAL_DISK, image.disk_size)


def interfaces(order: LaunchRequest) -> list[tuple[int, int, str]]:
    """Return the card, device and type of each network interface."""
    kind = order.offer.type
    wanted = min(kind.fabric, order.rental.efa_cards or kind.fabric) if order.fabric else 0
    if not wanted:
        return [(0, 0, "interface")]
    first = max(0, kind.cards - kind.fabric)  # Where there are more cards, the first has no EFA.
    if wanted == 1 and not first:
        return [(0, 0, "efa")]
    cards = range(first, first + wanted)
    return [(0, 0, "interface"), *((card, int(card == 0), "efa-only") for card in cards)]


def needs_addresses(order: LaunchRequest) -> bool:
    """Return whether it takes elastic ones: EC2 gives a machine with several interfaces none."""
    return len(interfaces(order)) > 1 and not order.rental.is_private


def placement_group_name(order: LaunchRequest) -> str | None:
    """Return the name of the job's own group, if it needs one. A reservation has its own."""
    is_wanted = order.rental.placement_group and not order.rental.reservation
    if is_wanted and order.is_cluster and order.offer.type.fabric:
        return f"gpulaunch-{order.job}-{order.job_id}-{order.offer.zone}"
    return None


def has_own_group(request: Mapping[str, Any]) -> bool:
    """Return whether a `run_instances` request is for the job's own placement group."""
    return "GroupName" in request["Placement"] and "CapacityReservationSpecification" not in request


def without_loading_rate(request: Mapping[str, Any]) -> dict[str, Any]:
    """Return a `run_instances` request whose disks load each block when it is first read."""
    plain = copy.deepcopy(dict(request))
    for mapping in plain["BlockDeviceMappings"]:
        mapping.get("Ebs", {}).pop("VolumeInitializationRate", None)
    return plain


def security_group_name(order: LaunchRequest) -> str:
    """Return a name for each SSH range, so that opening a job to the world opens no other."""
    ranges = hashlib.sha256(" ".join(sorted(order.rental.ssh_range)).encode()).hexdigest()[:8]
    return f"gpulaunch-{order.owner}-{ranges}"


def create_security_group(order: LaunchRequest, vpc: str) -> dict[str, Any]:
    return {
        "GroupName": security_group_name(order),
        "Description": "gpulaunch: SSH, and all traffic between members",
        "VpcId": vpc,
        "TagSpecifications": _tagged(
            ["security-group"], order.rental.tags | tags.of_owner(order.owner)
        ),
    }


def rules(order: LaunchRequest, group: str) -> list[tuple[str, dict[str, Any]]]:
    """Return one request for each rule, since one that exists fails all that are sent with it."""
    members = {"IpProtocol": "-1", "UserIdGroupPairs": [{"GroupId": group}]}
    ssh = {"IpProtocol": "tcp", "FromPort": 22, "ToPort": 22}
    inward = [members, *({**ssh, "IpRanges": [{"CidrIp": r}]} for r in order.rental.ssh_range)]
    return [
        (f"AuthorizeSecurityGroup{way}", {"GroupId": group, "IpPermissions": [rule]})
        # EFA traffic has no IP address, so the usual rule for 0.0.0.0/0 does not let it out.
        for way, rule in [("Egress", members), *(("Ingress", rule) for rule in inward)]
    ]


def create_placement_group(order: LaunchRequest, name: str) -> dict[str, Any]:
    own = order.rental.tags | tags.of_job(order.owner, order.job, order.job_id)
    specifications = _tagged(["placement-group"], own)
    return {"GroupName": name, "Strategy": "cluster", "TagSpecifications": specifications}


def run_instances(order: LaunchRequest, placement: Placement) -> dict[str, Any]:
    offer, rental = order.offer, order.rental
    cards: list[dict[str, Any]] = [
        {
            "NetworkCardIndex": card,
            "DeviceIndex": device,
            "InterfaceType": kind,
            "SubnetId": placement.subnet,
            "Groups": list(placement.groups),
            "DeleteOnTermination": True,
        }
        for card, device, kind in interfaces(order)
    ]
    if len(cards) == 1:
        cards[0]["AssociatePublicIpAddress"] = not rental.is_private
    size = disk_size(rental, order.image)
    disk = {
        "VolumeType": "gp3",
        "VolumeSize": size,
        "DeleteOnTermination": True,
        # Never false: that cannot undo the encryption of an image or an account.
        **({"Encrypted": True} if rental.encrypt_disk else {}),
        **(fast_disk(size) if rental.fast_disk else {}),
    }
    rate = min(FASTEST_LOADING, _LOADING_OF_A_REQUEST // order.count)
    if rental.fast_disk and rate >= _SLOWEST_LOADING:
        disk["VolumeInitializationRate"] = rate
    kinds = ["instance", "volume", "network-interface"]
    if offer.spot:
        kinds.append("spot-instances-request")
    request = {
        "ImageId": order.image.id,
        "InstanceType": offer.type.name,
        "MinCount": order.count,
        "MaxCount": order.count,
        "ClientToken": order.token,
        "Placement": _placement(offer.zone, placement),
        "NetworkInterfaces": cards,
        "BlockDeviceMappings": [{"DeviceName": order.image.root_device, "Ebs": disk}],
        # With one hop, containers could not use the machine's role.
        "MetadataOptions": {"HttpTokens": "required", "HttpPutResponseHopLimit": 2},
        "InstanceInitiatedShutdownBehavior": "terminate" if offer.spot else "stop",
        "TagSpecifications": _tagged(kinds, {"Name": order.job, **order.tags}),
        "UserData": order.user_data,
    }
    if rental.key_pair:
        request["KeyName"] = rental.key_pair
    if rental.role:
        key = "Arn" if rental.role.startswith("arn:") else "Name"
        request["IamInstanceProfile"] = {key: rental.role}
    if rental.reservation:
        target = {"CapacityReservationId": rental.reservation}
        request["CapacityReservationSpecification"] = {"CapacityReservationTarget": target}
    if is_block(placement.reservation):
        request["InstanceMarketOptions"] = {"MarketType": "capacity-block"}
    elif placement.reservation.get("Interruptible"):
        request["InstanceMarketOptions"] = {"MarketType": "interruptible-capacity-reservation"}
    elif offer.spot:
        # A persistent request would rent a new machine for each that is terminated.
        options = {"SpotInstanceType": "one-time", "InstanceInterruptionBehavior": "terminate"}
        if rental.max_price:
            options["MaxPrice"] = f"{rental.max_price:.6f}"
        request["InstanceMarketOptions"] = {"MarketType": "spot", "SpotOptions": options}
    return request


def fast_disk(size: int | None) -> dict[str, int]:
    """Return the most that a disk can do: gp3 allows 500 IOPS a GiB, and 1 MiB/s for 4 IOPS."""
    iops = max(3000, min(_FAST_IOPS, 500 * size)) if size else _FAST_IOPS
    return {"Iops": iops, "Throughput": min(_FAST_THROUGHPUT, iops // 4)}


def allocate_address(own: Mapping[str, str], instance: str, zone: str) -> dict[str, Any]:
    labels = {key: own[key] for key in tags.of_job("", "", "")} | {tags.HOLDER: instance}
    return _address(tags.of_user(own) | labels, zone)


def associate_address(allocation: str, interface: str) -> dict[str, Any]:
    return {"AllocationId": allocation, "NetworkInterfaceId": interface, "AllowReassociation": True}


def create_route_table(order: LaunchRequest, vpc: str) -> dict[str, Any]:
    specifications = _tagged(["route-table"], _of_nat(order))
    return {"VpcId": vpc, "ClientToken": order.token, "TagSpecifications": specifications}


def create_subnet(order: LaunchRequest, vpc: str, block: str, public: str) -> dict[str, Any]:
    return {
        "VpcId": vpc,
        "AvailabilityZone": order.offer.zone,
        "CidrBlock": block,
        "TagSpecifications": _tagged(["subnet"], _of_nat(order) | {tags.PUBLIC_SUBNET: public}),
    }


def create_s3_endpoint(order: LaunchRequest, vpc: str, table: str) -> dict[str, Any]:
    """A gateway endpoint is free, and what passes through it is not the NAT gateway's traffic."""
    return {
        "VpcId": vpc,
        "VpcEndpointType": "Gateway",
        "ServiceName": f"com.amazonaws.{order.offer.region}.s3",
        "RouteTableIds": [table],
        "ClientToken": order.token,
        "TagSpecifications": _tagged(["vpc-endpoint"], _of_nat(order)),
    }


def allocate_nat_address(order: LaunchRequest) -> dict[str, Any]:
    return _address(_of_nat(order), order.offer.zone)


def create_nat_gateway(order: LaunchRequest, public: str, allocation: str) -> dict[str, Any]:
    return {
        "SubnetId": public,
        "AllocationId": allocation,
        "ClientToken": order.token,
        "TagSpecifications": _tagged(["natgateway"], _of_nat(order)),
    }


def route_to_nat(table: str, gateway: str) -> dict[str, Any]:
    return {"RouteTableId": table, "DestinationCidrBlock": "0.0.0.0/0", "NatGatewayId": gateway}


def _of_nat(order: LaunchRequest) -> dict[str, str]:
    own = tags.of_job(order.owner, order.job, order.job_id)
    return {"Name": order.job, **order.rental.tags, **own, **tags.OF_NAT}


def _address(labels: Mapping[str, str], zone: str) -> dict[str, Any]:
    request = {"Domain": "vpc", "TagSpecifications": _tagged(["elastic-ip"], labels)}
    # A Local Zone, such as us-west-2-lax-1a, cannot use an address of its region.
    local = re.fullmatch(r"(.+-\d+-[a-z]+-\d+)[a-z]", zone)
    return {**request, "NetworkBorderGroup": local[1]} if local else request


def _placement(zone: str, placement: Placement) -> dict[str, str]:
    """A launch has to match its reservation's tenancy and placement group."""
    held = placement.reservation
    group = placement.placement_group or held.get("PlacementGroupArn", "").partition("/")[2]
    tenancy = {"Tenancy": "dedicated"} if held.get("Tenancy") == "dedicated" else {}
    return {"AvailabilityZone": zone, **({"GroupName": group} if group else {}), **tenancy}


def _tagged(kinds: Sequence[str], labels: Mapping[str, str]) -> list[dict[str, Any]]:
    return [{"ResourceType": kind, "Tags": tag_list(labels)} for kind in kinds]
