"""A job's private subnets, with a NAT gateway to the internet and an endpoint for S3.

There is one route table, one gateway with its elastic address and one endpoint, and a subnet for
each zone that the job has tried. Each step looks for its thing by tags before it makes one, so any
launcher can carry on where another was killed.
"""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from ipaddress import IPv4Network
from typing import Any

from ...errors import CloudError, UsageError
from ...formatting import duration_text
from ...timeouts import settle_seconds
from ..billing import NAT_GATEWAY
from ..rented import tags
from ..rented.service import LaunchRequest, NatPrices, Resource, step
from ..rented.timing import tries
from . import instances, network, offers, quotas, requests
from .api import Api, filters, tag_filters, tags_of

_ENDPOINT, _SUBNET, _ROUTE_TABLE = "S3 endpoint", "subnet", "route table"
_ENDED = ("deleted", "failed")
_SLOWEST = 10  # Times the lag of a listing. A gateway commonly takes a minute or two.
_PREFIXES = range(22, 29)  # A subnet has 1,024 addresses if the VPC has the room, or at least 16.
_RESERVED_ADDRESSES = 5
_JUST_MADE = (
    *("InvalidRouteTableID.NotFound", "InvalidRouteTableId.NotFound", "InvalidSubnetID.NotFound"),
    *("InvalidAllocationID.NotFound", "InvalidNatGatewayID.NotFound"),
)


class AwsNatGateways:
    """EC2's `NatGateways`."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def needs_addresses(self, order: LaunchRequest) -> bool:
        return requests.needs_addresses(order)

    def free_addresses(self, region: str) -> int | None:
        quota = quotas.address_quota(self._api, region)
        return quota.free if quota else None

    def prices(self, region: str) -> NatPrices:
        found = {}
        terms = {"productFamily": "NAT Gateway", "regionCode": region}
        with suppress(CloudError, KeyError, ValueError):  # They are unknown, which is no error.
            for product in offers.products(self._api, terms):
                usage = product["product"]["attributes"]["usagetype"]
                usage = re.sub(r"^.*-(?=NatGateway)", "", usage)  # A region's code may come first.
                found[usage] = max(offers.on_demand_prices(product), default=None)
        return NatPrices(found.get("NatGateway-Hours"), found.get("NatGateway-Bytes"))

    def preview_requests(self, order: LaunchRequest) -> list[dict[str, Any]]:
        public = order.rental.subnet[0] if len(order.rental.subnet) == 1 else "<the zone's subnet>"
        table, subnet = "<route table>", requests.PRIVATE_SUBNET
        block = "<a free range of the VPC>"
        return [
            step("CreateRouteTable", requests.create_route_table(order, "<vpc>")),
            step("CreateSubnet", requests.create_subnet(order, "<vpc>", block, public)),
            step("AssociateRouteTable", {"RouteTableId": table, "SubnetId": subnet}),
            step("CreateVpcEndpoint", requests.create_s3_endpoint(order, "<vpc>", table)),
            step("AllocateAddress", requests.allocate_nat_address(order)),
            step("CreateNatGateway", requests.create_nat_gateway(order, public, "<address>")),
            step("CreateRoute", requests.route_to_nat(table, "<NAT gateway>")),
        ]

    def addresses(self, region: str, wanted: Mapping[str, str]) -> list[Resource]:
        return instances.addresses(self._api, region, {**wanted, **tags.OF_NAT})

    def make(
        self, order: LaunchRequest, before_billing: Callable[[], None], waiting: Callable[[], None]
    ) -> None:
        try:
            _Builder(self._api, order).make(before_billing, waiting)
        except CloudError as error:
            if not error.code.endswith("LimitExceeded") or error.code == "RequestLimitExceeded":
                raise
            remedy = "Delete what earlier jobs have left with `gpulaunch gc`, or raise that quota."
            raise CloudError(str(error), remedy, code=error.code) from None


class _Builder:
    """Finds or makes each part of the network for one order. What bills comes last."""

    def __init__(self, api: Api, order: LaunchRequest) -> None:
        self._api, self._order = api, order
        self._region = order.offer.region
        self._tags = {tags.JOB_ID: order.job_id, **tags.OF_NAT}
        self._public = network.zone_subnet(api, order)
        self._vpc = self._public["VpcId"]

    def make(self, before_billing: Callable[[], None], waiting: Callable[[], None]) -> None:
        table = self._route_table()
        name, subnet = table["RouteTableId"], self._subnet()
        if subnet not in {link.get("SubnetId") for link in table.get("Associations", [])}:
            self._call("ec2:AssociateRouteTable", {"RouteTableId": name, "SubnetId": subnet})
        if not any("DestinationPrefixListId" in route for route in table["Routes"]):
            request = requests.create_s3_endpoint(self._order, self._vpc, name)
            self._unless("RouteAlreadyExists", "ec2:CreateVpcEndpoint", request)
        before_billing()
        route = requests.route_to_nat(name, self._gateway(waiting))
        is_there = any(route["NatGatewayId"] == r.get("NatGatewayId") for r in table["Routes"])
        if not (is_there or self._unless("RouteAlreadyExists", "ec2:CreateRoute", route)):
            self._call("ec2:ReplaceRoute", route)  # It led to a gateway that has been deleted.

    def _route_table(self) -> Any:
        # A launcher that was killed may have left one that was not yet listed, and has no subnet.
        if found := _route_tables(self._api, self._region, self._tags):
            return max(found, key=lambda table: len(table.get("Associations", [])))
        request = requests.create_route_table(self._order, self._vpc)
        return self._call("ec2:CreateRouteTable", request)["RouteTable"]

    def _subnet(self) -> str:
        """Return the job's subnet in the zone, once it is listed."""
        api, order = self._api, self._order
        is_made = False
        for _ in tries(settle_seconds()):
            if subnet := network.private_subnet(api, order):
                return subnet
            if not is_made:
                public = self._public["SubnetId"]
                request = requests.create_subnet(order, self._vpc, self._free_block(), public)
                # Another job may take the range first, or this request may have been sent twice.
                is_made = self._unless("InvalidSubnet.Conflict", "ec2:CreateSubnet", request)
        raise CloudError(f"AWS does not list a subnet for {order.job} in {order.offer.zone}")

    def _free_block(self) -> str:
        api, region, wanted = self._api, self._region, filters({"vpc-id": self._vpc})
        [vpc] = api.pages(region, "ec2:DescribeVpcs", "Vpcs", Filters=wanted)
        subnets = api.pages(region, "ec2:DescribeSubnets", "Subnets", Filters=wanted)
        taken = [subnet["CidrBlock"] for subnet in subnets if subnet.get("CidrBlock")]
        # Twice the job, so that all of its machines can be replaced while they are still ending.
        if block := free_block(vpc["CidrBlock"], taken, 2 * self._order.count):
            return block
        raise UsageError(
            f"--nat-gateway: {self._vpc} has no free range for another subnet",
            "Delete what earlier jobs have left with `gpulaunch gc`, or name a --subnet elsewhere.",
        )

    def _gateway(self, waiting: Callable[[], None]) -> str:
        """Return the job's gateway, once it is available.

        An address serves only one gateway, so a second one that is asked for fails, at no cost.
        """
        asked = None
        for _ in tries(_SLOWEST * settle_seconds()):
            listed = _gateways(self._api, self._region, self._tags)
            living = [gateway for gateway in listed if gateway["State"] not in _ENDED]
            for gateway in living:
                if gateway["State"] == "available":
                    return str(gateway["NatGatewayId"])
            if not (living or asked):
                public, address = self._public["SubnetId"], self._address()
                request = requests.create_nat_gateway(self._order, public, address)
                asked = self._call("ec2:CreateNatGateway", request)["NatGateway"]["NatGatewayId"]
            for gateway in listed:
                if gateway["NatGatewayId"] == asked and not living:
                    why = gateway.get("FailureMessage") or f"it is {gateway['State']}"
                    raise CloudError(f"AWS could not make the NAT gateway {asked}: {why}")
            waiting()
        limit = duration_text(_SLOWEST * settle_seconds())
        raise CloudError(f"the NAT gateway of {self._order.job} is not available after {limit}")

    def _address(self) -> str:
        api, region = self._api, self._region
        if found := instances.addresses(api, region, self._tags):
            return max(found, key=lambda address: address.in_use).id
        request = requests.allocate_nat_address(self._order)
        return str(instances.allocate(api, region, request, self._tags)["AllocationId"])

    def _call(self, action: str, request: dict[str, Any]) -> Any:
        return self._api.call(self._region, action, request, lag=_JUST_MADE)

    def _unless(self, code: str, action: str, request: dict[str, Any]) -> bool:
        """Send a request. Returns False if it is refused with this code."""
        try:
            self._call(action, request)
        except CloudError as error:
            if error.code != code:
                raise
            return False
        return True


def free_block(vpc: str, taken: Iterable[str], machines: int) -> str | None:
    """Return the highest range of a VPC that no subnet has, as its users fill it from below."""
    whole, used = IPv4Network(vpc), [IPv4Network(block) for block in taken]
    for prefix in _PREFIXES:
        if prefix > whole.prefixlen and 2 ** (32 - prefix) - _RESERVED_ADDRESSES >= machines:
            for block in reversed(list(whole.subnets(new_prefix=prefix))):
                if not any(map(block.overlaps, used)):
                    return str(block)
    return None


def with_network(
    api: Api, region: str, wanted: Mapping[str, str], others: Sequence[Resource]
) -> list[Resource]:
    """Return the other resources with these tags, and the parts of NAT networks among them.

    The route table is made first and deleted last, and the address outlasts its gateway. So with
    neither there is nothing to look for, and other jobs need no further permissions.
    """
    wanted = {**wanted, **tags.OF_NAT}
    addresses = [replace(r, in_use=False) for r in others if tags.NAT in r.tags]
    try:
        tables = _route_tables(api, region, wanted)
    except CloudError as error:
        if addresses or error.code != "UnauthorizedOperation":
            raise
        tables = []
    if not (addresses or tables):
        return list(others)

    def parts(kind: str, key: str, items: Iterable[Any]) -> Iterator[Resource]:
        for item in items:
            if item.get("State", "").lower() not in _ENDED:
                yield Resource(kind, item[key], region, tags_of(item), bills=kind == NAT_GATEWAY)

    query = tag_filters(wanted)
    endpoints = api.pages(region, "ec2:DescribeVpcEndpoints", "VpcEndpoints", Filters=query)
    subnets = api.pages(region, "ec2:DescribeSubnets", "Subnets", Filters=query)
    return [
        *parts(NAT_GATEWAY, "NatGatewayId", _gateways(api, region, wanted)),
        *addresses,
        *(resource for resource in others if tags.NAT not in resource.tags),
        *parts(_ENDPOINT, "VpcEndpointId", endpoints),
        *parts(_SUBNET, "SubnetId", subnets),
        *parts(_ROUTE_TABLE, "RouteTableId", tables),
    ]


def delete(api: Api, resource: Resource) -> bool:
    """Delete a part of a NAT network. Returns False if it is still in use."""
    region, name = resource.region, resource.id
    if resource.kind == NAT_GATEWAY:
        return _delete_gateway(api, region, name)
    if resource.kind == _ENDPOINT:
        return _delete_endpoint(api, region, name)
    if resource.kind == _SUBNET:
        return instances.try_deleting(api, region, "ec2:DeleteSubnet", {"SubnetId": name})
    if resource.kind == _ROUTE_TABLE:
        return instances.try_deleting(api, region, "ec2:DeleteRouteTable", {"RouteTableId": name})
    return _release_address(api, resource)


def _delete_gateway(api: Api, region: str, name: str) -> bool:
    """Wait until it has gone, since its address cannot be released before."""
    try:
        api.call(region, "ec2:DeleteNatGateway", {"NatGatewayId": name})
        for _ in tries(_SLOWEST * settle_seconds()):
            found = api.pages(
                region, "ec2:DescribeNatGateways", "NatGateways", NatGatewayIds=[name]
            )
            if all(gateway["State"] in _ENDED for gateway in found):
                return True
    except CloudError as error:
        if error.code != "NatGatewayNotFound":
            raise
        return True
    return False


def _release_address(api: Api, address: Resource) -> bool:
    """EC2 refuses that as if the credentials were bad while a gateway has the address."""
    region, wanted = address.region, {tags.JOB_ID: address.tags.get(tags.JOB_ID, ""), **tags.OF_NAT}
    if not any(a.in_use for a in instances.addresses(api, region, wanted) if a.id == address.id):
        request = {"AllocationId": address.id}
        return instances.try_deleting(api, region, "ec2:ReleaseAddress", request)
    for gateway in _gateways(api, region, wanted):  # One that was too new to be listed before.
        if gateway["State"] in ("pending", "available"):
            _delete_gateway(api, region, gateway["NatGatewayId"])
    return False


def _delete_endpoint(api: Api, region: str, name: str) -> bool:
    reply = api.call(region, "ec2:DeleteVpcEndpoints", {"VpcEndpointIds": [name]})
    for failure in reply.get("Unsuccessful", []):
        code, text = failure["Error"]["Code"], failure["Error"]["Message"]
        if not code.endswith(".NotFound"):
            raise CloudError(f"AWS refused to delete {name}: {code}: {text}", code=code)
    return True


def _route_tables(api: Api, region: str, wanted: Mapping[str, str]) -> list[Any]:
    return api.pages(region, "ec2:DescribeRouteTables", "RouteTables", Filters=tag_filters(wanted))


def _gateways(api: Api, region: str, wanted: Mapping[str, str]) -> list[Any]:
    # This one action calls its list of filters Filter.
    return api.pages(region, "ec2:DescribeNatGateways", "NatGateways", Filter=tag_filters(wanted))
