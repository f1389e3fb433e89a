"""Where machines are put: subnets, reservations, and the security and placement groups.

An owner's jobs share one security group. A group cannot be deleted until its machines have gone,
which takes the largest types minutes. A shared one costs nothing, and lets `down` return at once.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import UTC
from typing import Any

from ...errors import CloudError, UsageError
from ...spec.rental import Rental
from ...timeouts import settle_seconds
from ..rented import tags
from ..rented.service import CAPACITY, UNSUPPORTED, Instance, LaunchRequest, Refusal
from ..rented.timing import tries
from . import requests
from .api import Api, filters, tag_filters, tags_of
from .requests import Placement

_NOT_YET = ("pending", "scheduled", "payment-pending", "assessing", "delayed")


def subnets(api: Api, region: str, rental: Rental) -> list[Any]:
    """Return the user's subnets, or else the default VPC's; the emptiest first."""
    wanted = {"subnet-id": rental.subnet} if rental.subnet else {"default-for-az": "true"}
    found = api.pages(region, "ec2:DescribeSubnets", "Subnets", Filters=filters(wanted))
    is_only_region = len(rental.region) <= 1 and "all" not in rental.region
    if is_only_region and (unknown := set(rental.subnet) - {s["SubnetId"] for s in found}):
        raise UsageError(f"--subnet: there is no {min(unknown)} in {region}")
    if is_only_region and not found:
        raise UsageError(
            f"the account has no default VPC in {region}",
            "Name a subnet with --subnet, or make the default VPC with:",
            f"aws ec2 create-default-vpc --region {region}",
        )
    return sorted(found, key=lambda subnet: -subnet["AvailableIpAddressCount"])


def reservation(api: Api, region: str, name: str) -> Any:
    try:
        action, key = "ec2:DescribeCapacityReservations", "CapacityReservations"
        found = api.pages(region, action, key, CapacityReservationIds=[name])
    except CloudError as error:
        if not error.code.startswith("InvalidCapacityReservationId"):
            raise
        found = []
    if not found:
        raise UsageError(f"--reservation: there is no {name} in {region}")
    return found[0]


def check(api: Api, order: LaunchRequest) -> None:
    """Raise if the user's reservation, subnet or security groups will not do."""
    region, rental = order.offer.region, order.rental
    if rental.reservation:
        held = reservation(api, region, rental.reservation)
        if held["State"] != "active":
            kind = CAPACITY if held["State"] in _NOT_YET else UNSUPPORTED
            state = held["State"]
            if state == "scheduled" and held.get("StartDate"):
                state += f", and starts at {held['StartDate'].astimezone(UTC):%Y-%m-%d %H:%M} UTC"
            raise Refusal(kind, f"{rental.reservation} is {state}")
        if (free := held["AvailableInstanceCount"]) < order.count:
            raise Refusal(CAPACITY, f"{rental.reservation} has room for {free} more")
    if rental.security_group:
        _check_groups(api, order)
    if rental.nat_gateway and len({s["VpcId"] for s in subnets(api, region, rental)}) > 1:
        raise UsageError("--nat-gateway serves one VPC, and --subnet names subnets of several")
    if rental.nat_gateway or not rental.is_private:  # The gateway is in the public subnet.
        _check_route(api, order)


def placement(api: Api, order: LaunchRequest, make: bool = True) -> Placement:
    """Return the subnet and the groups for an order. Unless it may `make` groups, what exists."""
    region, rental = order.offer.region, order.rental
    subnet = zone_subnet(api, order)
    held = reservation(api, region, rental.reservation) if rental.reservation else {}
    if not make:
        own = _own_group(api, order, subnet["VpcId"])
        groups = rental.security_group or [group["GroupId"] for group in own]
        return Placement(subnet["SubnetId"], groups, None, held)
    groups = rental.security_group or _security_groups(api, order, subnet["VpcId"])
    if name := requests.placement_group_name(order):
        request = requests.create_placement_group(order, name)
        _unless_there(api, region, "CreatePlacementGroup", request)
    if not rental.nat_gateway:
        return Placement(subnet["SubnetId"], groups, name, held)
    for _ in tries(settle_seconds()):
        if private := private_subnet(api, order):
            return Placement(private, groups, name, held)
    raise CloudError(f"the private subnet of {order.job} in {order.offer.zone} is gone")


def regroup(api: Api, order: LaunchRequest, instances: Sequence[Instance]) -> None:
    """Put machines that exist in the security groups that this order's would get."""
    groups = _security_groups(api, order, instances[0].details["vpc"])
    for instance in instances:
        request = {"NetworkInterfaceId": instance.details["interface"], "Groups": groups}
        action = "ec2:ModifyNetworkInterfaceAttribute"
        api.call(instance.region, action, request, lag=["InvalidGroup.NotFound"])


def private_subnet(api: Api, order: LaunchRequest) -> str | None:
    """Return the subnet that a job with a NAT gateway has in the order's zone."""
    wanted = tag_filters({tags.JOB_ID: order.job_id, **tags.OF_NAT})
    wanted += filters({"availability-zone": order.offer.zone})
    found = api.pages(order.offer.region, "ec2:DescribeSubnets", "Subnets", Filters=wanted)
    return min((subnet["SubnetId"] for subnet in found), default=None)


def lasting_subnet(api: Api, region: str, subnet: str) -> str:
    """Return the subnet itself, or for one that goes with its job the public one of its zone."""
    [found] = api.pages(region, "ec2:DescribeSubnets", "Subnets", SubnetIds=[subnet])
    return tags_of(found).get(tags.PUBLIC_SUBNET, subnet)


def zone_subnet(api: Api, order: LaunchRequest) -> Any:
    """Return the user's subnet in the order's zone, or else the default one."""
    for subnet in subnets(api, order.offer.region, order.rental):
        if subnet["AvailabilityZone"] == order.offer.zone:
            return subnet
    raise Refusal(UNSUPPORTED, "there is no subnet in the zone")


def _security_groups(api: Api, order: LaunchRequest, vpc: str) -> list[str]:
    """Ranges that were added get a second group, since other jobs may share the first."""
    orders = [order]
    if added := tuple(order.allowed_ranges):
        orders.append(replace(order, rental=replace(order.rental, ssh_range=added)))
    return [_security_group(api, each, vpc) for each in orders]


def _security_group(api: Api, order: LaunchRequest, vpc: str) -> str:
    region = order.offer.region
    for _ in tries(settle_seconds()):  # Another launcher may be making it at this moment.
        if found := _own_group(api, order, vpc):
            group = found[0]
            break
        request = requests.create_security_group(order, vpc)
        if group := _unless_there(api, region, "CreateSecurityGroup", request):
            break
    else:
        raise CloudError(
            f"the security group {requests.security_group_name(order)} exists in {region}, "
            "but lacks gpulaunch's tags",
            "Delete it, or name a group with --security-group.",
        )
    for action, request in requests.rules(order, group["GroupId"]):
        if not _has_rule(group, action.endswith("Egress"), request["IpPermissions"][0]):
            _unless_there(api, region, action, request)
    return str(group["GroupId"])


def _own_group(api: Api, order: LaunchRequest, vpc: str) -> list[Any]:
    wanted = filters({"group-name": requests.security_group_name(order), "vpc-id": vpc})
    found = _groups(api, order.offer.region, wanted)
    return [group for group in found if tags_of(group).get(tags.OWNER) == order.owner]


def _groups(api: Api, region: str, wanted: list[dict[str, Any]]) -> list[Any]:
    return api.pages(region, "ec2:DescribeSecurityGroups", "SecurityGroups", Filters=wanted)


def _unless_there(api: Api, region: str, action: str, request: dict[str, Any]) -> Any:
    try:
        return api.call(region, f"ec2:{action}", request, lag=["InvalidGroup.NotFound"])
    except CloudError as error:
        if not error.code.endswith(".Duplicate"):
            raise
    return None


def _has_rule(group: Any, is_egress: bool, wanted: dict[str, Any]) -> bool:
    def ends(rule: Any) -> set[str]:
        groups = {pair["GroupId"] for pair in rule.get("UserIdGroupPairs", [])}
        return groups | {item["CidrIp"] for item in rule.get("IpRanges", [])}

    return any(
        all(rule.get(key) == wanted[key] for key in wanted.keys() & {"IpProtocol", "FromPort"})
        and ends(wanted) <= ends(rule)
        for rule in group.get("IpPermissionsEgress" if is_egress else "IpPermissions", [])
    )


def _check_route(api: Api, order: LaunchRequest) -> None:
    """Refuse a subnet in which no public address works, if its routes can be read."""
    subnet = zone_subnet(api, order)
    wanted = filters({"vpc-id": subnet["VpcId"]})
    try:
        action, key = "ec2:DescribeRouteTables", "RouteTables"
        tables = api.pages(order.offer.region, action, key, Filters=wanted)
    except CloudError:  # The permission is optional.
        return
    links = [(link, table) for table in tables for link in table.get("Associations", [])]
    own = [table for link, table in links if link.get("SubnetId") == subnet["SubnetId"]]
    own = own or [table for link, table in links if link.get("Main")]
    if own and not any(map(_may_be_public, own[0]["Routes"])):
        problem = f"{subnet['SubnetId']} has no route to an internet gateway"
        if order.rental.nat_gateway:
            raise Refusal(UNSUPPORTED, problem, "With --nat-gateway, name a public --subnet.")
        raise Refusal(
            UNSUPPORTED,
            problem,
            "Name a public --subnet, or use private addresses with --jump-host or --proxy-command,",
            "or with --private-ip over a VPN.",
        )


def _may_be_public(route: Any) -> bool:
    """A firewall's endpoint or interface may stand between a public subnet and the gateway."""
    gateway = route.get("GatewayId", "")
    is_endpoint = gateway.startswith("vpce-") and "DestinationCidrBlock" in route
    others = route.keys() & {"NetworkInterfaceId", "CarrierGatewayId", "LocalGatewayId"}
    return route.get("State") != "blackhole" and bool(
        gateway.startswith("igw-") or is_endpoint or others
    )


def _check_groups(api: Api, order: LaunchRequest) -> None:
    """The user's groups are never changed."""
    names, region = order.rental.security_group, order.offer.region
    groups = _groups(api, region, filters({"group-id": names}))
    if unknown := set(names) - {group["GroupId"] for group in groups}:
        raise UsageError(f"--security-group: there is no {min(unknown)} in {region}")
    vpc = zone_subnet(api, order)["VpcId"]
    if outside := [group["GroupId"] for group in groups if group["VpcId"] != vpc]:
        raise UsageError(f"{outside[0]} is not in {vpc}, the subnet's VPC", "Name its --subnet.")
    if not order.rental.proxy_command and not any(map(_admits_ssh, groups)):
        raise UsageError(f"no rule of {', '.join(names)} lets SSH in", "Open TCP port 22.")
    ways = ["ingress", "egress"] if order.fabric or order.is_cluster else []
    if closed := [way for way in ways if not _admits_members(groups, way, order.fabric)]:
        fix = "--protocol all --source-group"
        why = "EFA traffic has no IP address, so no rule for a range covers it."
        raise UsageError(
            f"{', '.join(names)} must allow all traffic to the group itself "
            f"({' and '.join(closed)}), or the workers will hang",
            why if order.fabric else "",
            *(
                f"aws ec2 authorize-security-group-{way} --region {region} "
                f"--group-id {names[0]} {fix} {names[0]}"
                for way in closed
            ),
        )


def _admits_ssh(group: Any) -> bool:
    for rule in group["IpPermissions"]:
        with suppress(KeyError):
            is_tcp = rule["IpProtocol"] in ("tcp", "6")
            if rule["IpProtocol"] == "-1" or (is_tcp and rule["FromPort"] <= 22 <= rule["ToPort"]):
                return True
    return False


def _admits_members(groups: Sequence[Any], way: str, is_efa: bool) -> bool:
    """The workers need TCP, and the watchdogs UDP: without it a quiet machine would seem idle."""
    ids = {group["GroupId"] for group in groups}
    key = "IpPermissionsEgress" if way == "egress" else "IpPermissions"
    protocols = set()
    for rule in (rule for group in groups for rule in group.get(key, [])):
        to_members = ids & {pair["GroupId"] for pair in rule.get("UserIdGroupPairs", [])}
        is_wide = rule.get("FromPort", 0) <= 1024 and rule.get("ToPort", 65535) in (-1, 65535)
        has_range = rule.get("IpRanges") or rule.get("PrefixListIds")
        if is_wide and (to_members or (has_range and not is_efa)):
            protocols.add(rule["IpProtocol"])
    return "-1" in protocols or (not is_efa and protocols >= {"tcp", "udp"})
