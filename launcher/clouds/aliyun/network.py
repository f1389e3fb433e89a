"""Where machines are put: the VPC, vSwitches, security groups and key pairs.

The owner's VPC and vSwitches are shared by jobs. Those that the user names are never changed.
"""

import ipaddress
import json
import secrets
from collections.abc import Callable, Mapping, Sequence

from ...errors import CloudError, UsageError
from ...spec.rental import Rental
from ..rented import tags
from ..rented.service import CAPACITY, LaunchRequest, Refusal, Resource
from ..rented.timing import tries
from . import requests
from .api import Api, ApiError, Item, items, refusals, tag_list, tags_of

KEY_PAIR, GROUP, SWITCH, VPC = "key pair", "security group", "vSwitch", "VPC"

_SWITCH_PREFIX = 21
_RESERVED_ADDRESSES = 4
_READY_SECONDS = 120
# Another launcher took the block, or removed what was unused a moment ago.
_OVERTAKEN = ("InvalidCidrBlock.Overlapped", "InvalidVpcId.NotFound")


def ensure(api: Api, order: LaunchRequest) -> tuple[str, list[str]]:
    """Find or make the vSwitch and the security groups for an order."""
    for _ in range(5):
        try:
            return _ensure(api, order)
        except ApiError as error:
            if not error.code.startswith(_OVERTAKEN):
                raise
    return _ensure(api, order)


def any_placement(api: Api, order: LaunchRequest) -> requests.Placement | None:
    """Return a network that exists already and would do for a dry run."""
    ours = {"Tag": requests.network_tags(tags.of_owner(order.owner))}
    switch = _users_switch(api, order) or _roomiest(_switches(api, ours), order)
    if not switch:
        return None
    groups = order.rental.security_group or [
        group["SecurityGroupId"] for group in _groups(api, {"VpcId": switch["VpcId"]})[:1]
    ]
    return requests.Placement(switch["VSwitchId"], groups) if groups else None


def allow_ssh(api: Api, order: LaunchRequest) -> None:
    """Bring the rules of the job's own security group up to date."""
    for group in _groups(api, {"Tag": tag_list(requests.job_tags(order))}):
        api.call("ecs:AuthorizeSecurityGroup", requests.ssh_rules(order, group["SecurityGroupId"]))


def import_key(api: Api, order: LaunchRequest) -> None:
    try:
        api.call("ecs:ImportKeyPair", requests.key_pair(order))
    except ApiError as error:
        if error.code != "KeyPair.AlreadyExist":
            raise


def users_switches(api: Api, rental: Rental) -> list[Item] | None:
    """Return the vSwitches that the settings allow, or None if the network is left to us."""
    if not rental.subnet and not rental.security_group:
        return None
    named = {"SecurityGroupIds": json.dumps(list(rental.security_group))}
    groups = _groups(api, named) if rental.security_group else []
    query = {"VpcId": groups[0]["VpcId"]} if groups and not rental.subnet else {}
    listed = _switches(api, query)
    found = [item for item in listed if item["VSwitchId"] in rental.subnet or query]
    if not found and len(rental.region) > 1:
        return []  # They are in another of the regions.
    known = {item["VSwitchId"] for item in found} | {item["SecurityGroupId"] for item in groups}
    wanted = [*rental.security_group, *(rental.subnet if len(rental.region) < 2 else ())]
    if missing := [id for id in wanted if id not in known]:
        raise UsageError(
            f"{api.region} has no {', '.join(missing)}",
            "`subnet` takes ids of vSwitches, and `security_group` ids of security groups.",
        )
    if len(vpcs := {item["VpcId"] for item in [*found, *groups]}) > 1:
        raise UsageError(
            "the vSwitches and security groups must be in one VPC",
            f"They are in {', '.join(sorted(vpcs))}.",
        )
    return found


def check(api: Api, order: LaunchRequest) -> None:
    """Check the user's groups, or a wrong one shows only as a time-out on machines that bill."""
    switch, ids = _users_switch(api, order), order.rental.security_group
    if not switch or not ids:
        return
    groups = [_attributes(api, id) for id in ids]
    rules = [
        rule
        for group in groups
        for rule in items(group, "Permissions", "Permission")
        if rule["Policy"].lower() == "accept"
    ]
    # A jump host in the same group needs no rule.
    if not order.rental.is_proxied and not any(_opens(rule, "TCP", 22, 22) for rule in rules):
        raise UsageError(f"no rule of {', '.join(ids)} lets SSH in", "Allow TCP port 22.")
    # The workers need TCP, and the watchdogs UDP: without it a quiet machine would seem idle.
    inner = [rule for rule in rules if _admits(rule, ids, switch["CidrBlock"])]
    is_open_inside = any(group.get("InnerAccessPolicy") == "Accept" for group in groups) or all(
        any(_opens(rule, protocol, 1024, 65535) for rule in inner) for protocol in ("TCP", "UDP")
    )
    if order.is_cluster and not is_open_inside:
        raise UsageError(
            f"machines in {', '.join(ids)} cannot reach each other",
            f"Use a basic security group, or allow all traffic from {switch['CidrBlock']}.",
        )


def check_key_pair(api: Api, name: str) -> None:
    if name and not _key_pairs(api, {"KeyPairName": name}):
        raise UsageError(f'{api.region} has no key pair "{name}"')


def resources(api: Api, wanted: Mapping[str, str]) -> list[Resource]:
    query = {"Tag": tag_list(wanted)}

    def resource(kind: str, id: str, item: Item, in_use: bool = False) -> Resource:
        return Resource(kind, id, api.region, tags_of(item), in_use=in_use)

    found = [resource(KEY_PAIR, key["KeyPairName"], key) for key in _key_pairs(api, query)]
    for group in _groups(api, {**query, "IsQueryEcsCount": True}):
        found.append(resource(GROUP, group["SecurityGroupId"], group, bool(group.get("EcsCount"))))
    if wanted.keys() & {tags.JOB, tags.JOB_ID, tags.CONTROLLER_ID}:
        return found
    query = {"Tag": requests.network_tags(wanted)}
    switches = _switches(api, query)
    found += [resource(SWITCH, item["VSwitchId"], item, _is_used(item)) for item in switches]
    used = {item["VpcId"] for item in switches if _is_used(item)}
    return found + [resource(VPC, v["VpcId"], v, v["VpcId"] in used) for v in _vpcs(api, query)]


def delete(api: Api, resource: Resource) -> bool:
    action, parameters = {
        KEY_PAIR: ("ecs:DeleteKeyPairs", {"KeyPairNames": f'["{resource.id}"]'}),
        GROUP: ("ecs:DeleteSecurityGroup", {"SecurityGroupId": resource.id}),
        SWITCH: ("vpc:DeleteVSwitch", {"VSwitchId": resource.id}),
        VPC: ("vpc:DeleteVpc", {"VpcId": resource.id}),
    }[resource.kind]
    try:
        api.call(action, parameters)
    except ApiError as error:
        if error.code.startswith("DependencyViolation"):
            return False
        if not error.code.endswith(".NotFound"):
            raise
    return True


def _ensure(api: Api, order: LaunchRequest) -> tuple[str, list[str]]:
    if own := _users_switch(api, order):
        if order.rental.security_group:
            return own["VSwitchId"], list(order.rental.security_group)
        groups = _groups(api, {"Tag": tag_list(requests.job_tags(order)), "VpcId": own["VpcId"]})
        return own["VSwitchId"], [_group(api, order, own["VpcId"], groups)]
    # A race can leave an owner two VPCs. A job that grows stays in the one that it began in.
    groups = _groups(api, {"Tag": tag_list(requests.job_tags(order))})
    vpc = groups[0]["VpcId"] if groups else _vpc(api, order)
    group = _group(api, order, vpc, groups)
    return _switch(api, order, vpc), [group]


def _vpc(api: Api, order: LaunchRequest) -> str:
    query = {"Tag": requests.network_tags(tags.of_owner(order.owner))}
    if not (found := _vpcs(api, query)):
        made = api.call("vpc:CreateVpc", requests.vpc(order, _token()))["VpcId"]
        _wait(f"VPC {made}", lambda: _vpcs(api, {"VpcId": made}))
        found = _vpcs(api, query)
        if not found or found[0]["VpcId"] == made:
            return str(made)
        delete(api, Resource(VPC, made, api.region, {}))
    return str(found[0]["VpcId"])


def _switch(api: Api, order: LaunchRequest, vpc: str) -> str:
    existing = _switches(api, {"VpcId": vpc})
    if chosen := _roomiest(existing, order):
        id = chosen["VSwitchId"]
    else:
        block = _first_block([item["CidrBlock"] for item in existing])
        request = requests.switch(order, vpc, block, _token())
        with refusals():
            id = api.call("vpc:CreateVSwitch", request)["VSwitchId"]
    if not chosen or chosen["Status"] != "Available":
        _wait(f"vSwitch {id}", lambda: _switches(api, {"VSwitchId": id}))
    return str(id)


def _first_block(taken: list[str]) -> str:
    """Return the lowest free block, so that only one of two racing launchers can have it."""
    others = [ipaddress.IPv4Network(block) for block in taken]
    for block in ipaddress.IPv4Network(requests.VPC_BLOCK).subnets(new_prefix=_SWITCH_PREFIX):
        if not any(map(block.overlaps, others)):
            return str(block)
    raise Refusal(CAPACITY, "gpulaunch's VPC has no room for another vSwitch")


def _group(api: Api, order: LaunchRequest, vpc: str, found: list[Item]) -> str:
    made = found or [api.call("ecs:CreateSecurityGroup", requests.group(order, vpc, _token()))]
    # Even if it was found: the launcher that made it may have died before this.
    api.call("ecs:AuthorizeSecurityGroup", requests.ssh_rules(order, made[0]["SecurityGroupId"]))
    return str(made[0]["SecurityGroupId"])


def _wait(what: str, look: Callable[[], list[Item]]) -> None:
    for _ in tries(_READY_SECONDS):
        if any(item["Status"] == "Available" for item in look()):
            return
    raise CloudError(f"{what} did not become available in {_READY_SECONDS} s", "Try again.")


def _vpcs(api: Api, query: Item) -> list[Item]:
    found = api.by_number("vpc:DescribeVpcs", query, "Vpcs", "Vpc")
    return sorted(found, key=lambda item: (item["CreationTime"], item["VpcId"]))


def _switches(api: Api, query: Item) -> list[Item]:
    return api.by_number("vpc:DescribeVSwitches", query, "VSwitches", "VSwitch")


def _groups(api: Api, query: Item) -> list[Item]:
    return api.by_token("ecs:DescribeSecurityGroups", query, "SecurityGroups", "SecurityGroup")


def _key_pairs(api: Api, query: Item) -> list[Item]:
    return api.by_number("ecs:DescribeKeyPairs", query, "KeyPairs", "KeyPair")


def _is_used(switch: Item) -> bool:
    size = ipaddress.IPv4Network(switch["CidrBlock"]).num_addresses - _RESERVED_ADDRESSES
    return bool(switch["AvailableIpAddressCount"] < size)


def _token() -> str:
    """New each time: an old token would answer with the id of what has since been deleted."""
    return secrets.token_hex(16)


def _users_switch(api: Api, order: LaunchRequest) -> Item | None:
    if (allowed := users_switches(api, order.rental)) is None:
        return None
    if not (chosen := _roomiest(allowed, order)):
        raise Refusal(
            CAPACITY, f"no vSwitch of yours in {order.offer.zone} has room for {order.count} more"
        )
    return chosen


def _roomiest(candidates: Sequence[Item], order: LaunchRequest) -> Item | None:
    needed = order.count * requests.interface_count(order)
    fitting = [
        item
        for item in candidates
        if item["ZoneId"] == order.offer.zone and item["AvailableIpAddressCount"] >= needed
    ]
    return max(fitting, key=lambda item: item["AvailableIpAddressCount"], default=None)


def _attributes(api: Api, id: str) -> Item:
    query = {"SecurityGroupId": id, "Direction": "ingress", "MaxResults": 1000}
    return api.call("ecs:DescribeSecurityGroupAttribute", query)


def _opens(rule: Item, protocol: str, low: int, high: int) -> bool:
    """A port list is not looked into, and gets the benefit of the doubt."""
    if rule["IpProtocol"].upper() == "ALL" or rule.get("PortRangeListId"):
        return True
    first, last = map(int, rule["PortRange"].split("/"))
    return rule["IpProtocol"].upper() == protocol and first <= low and high <= last


def _admits(rule: Item, groups: Sequence[str], block: str) -> bool:
    if source := rule.get("SourceCidrIp"):
        return ipaddress.IPv4Network(block).subnet_of(ipaddress.IPv4Network(source, strict=False))
    return rule.get("SourceGroupId") in groups or bool(rule.get("SourcePrefixListId"))
