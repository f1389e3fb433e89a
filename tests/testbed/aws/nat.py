"""Subnets, route tables, NAT gateways and S3 endpoints that a caller makes.

A machine in a subnet whose route table has no internet gateway takes no connection from outside
the VPC. It reaches the laptop, which stands for the internet, only while that table leads to an
available NAT gateway. Each such machine then shows its own source address, not the gateway's.
"""

import json
from ipaddress import ip_network

from ..cloud import Refusal
from .common import invalid, new_id, requested_tags, tag_list

_ANYWHERE = "0.0.0.0/0"
_NOT_FOUND = {
    "subnet": "InvalidSubnetID.NotFound",
    "rtb": "InvalidRouteTableID.NotFound",
    "nat": "NatGatewayNotFound",
}
_ALIVE = ("pending", "available", "deleting")
# Each with its unit and a made-up price. The last two are what a careless query also gets.
_USAGE = {
    "NatGateway-Hours": ("Hrs", 0.25),
    "NatGateway-Bytes": ("GB", 0.125),
    "NatGateway-Prvd-Gbps": ("Gbps-hrs", 4),
    "RegionalNatGateway-Hours": ("Hrs", 2),
}


class Nat:
    nat_price, nat_gb_price = _USAGE["NatGateway-Hours"][1], _USAGE["NatGateway-Bytes"][1]

    def __init__(self):
        self.route_tables, self.nat_gateways, self.endpoints = {}, {}, {}  # By id.
        self.nat_delay = 0.3  # Seconds for which a gateway is pending, and later deleting.
        self.nat_quota = 5  # In each zone.
        self.nat_failures = []  # The code and message with which each of the next ones fails.
        self._made_subnets, self._made_by_token = {}, {}

    def find(self, region, id):
        known = self.route_tables | self.nat_gateways | self.endpoints
        if id in known and known[id]["region"] == region:
            return known[id]
        return super().find(region, id)

    def other_leftovers(self):
        gateways = [id for id, row in self.nat_gateways.items() if row["State"] in _ALIVE]
        made = [*self._made_subnets, *self.route_tables, *self.endpoints, *gateways]
        return super().other_leftovers() + made

    # Subnets.

    def api_create_subnet(self, call):
        params, subnets = call.params, self.subnets(call.region)
        tags = requested_tags(params, "subnet")["subnet"]
        block, vpc = ip_network(params["CidrBlock"]), self._vpc(call)
        if not (16 <= block.prefixlen <= 28 and block.subnet_of(ip_network(vpc["CidrBlock"]))):
            raise Refusal("InvalidSubnet.Range", f"The CIDR '{block}' is invalid.")
        if any(block.overlaps(ip_network(other["CidrBlock"])) for other in subnets.values()):
            message = f"The CIDR '{block}' conflicts with another subnet"
            raise Refusal("InvalidSubnet.Conflict", message)
        if params["AvailabilityZone"] not in self.regions[call.region]:
            raise invalid("Invalid value for availabilityZone.")
        id = self.made(new_id("subnet"))
        subnets[id] = self._made_subnets[id] = {
            **{key: params[key] for key in ("VpcId", "CidrBlock", "AvailabilityZone")},
            "SubnetId": id,
            "State": "available",
            "AvailableIpAddressCount": block.num_addresses - 5,
            "DefaultForAz": False,
            "MapPublicIpOnLaunch": False,
            "Tags": tag_list(tags),
        }
        return {"Subnet": subnets[id]}

    def api_describe_subnets(self, call):
        rows = super().api_describe_subnets(call)["Subnets"]
        return {"Subnets": [row for row in rows if not self.lags(row["SubnetId"])]}

    def api_delete_subnet(self, call):
        """Its association with a route table goes with it."""
        id = self._known(call, "SubnetId")["SubnetId"]
        if id in self.subnets_in_use():
            message = f"The subnet '{id}' has dependencies and cannot be deleted."
            raise Refusal("DependencyViolation", message)
        del self.subnets(call.region)[id], self._made_subnets[id]
        if table := self._table_of(id):
            table["Associations"] = [a for a in table["Associations"] if a["SubnetId"] != id]

    def subnets_in_use(self):
        """Those with a network interface. A terminated machine has one until it has gone."""
        gateways = [row for row in self.nat_gateways.values() if row["State"] in _ALIVE]
        return {row["SubnetId"] for row in (*self.interfaces.values(), *gateways)}

    # Route tables.

    def api_create_route_table(self, call):
        tags = requested_tags(call.params, "route-table")["route-table"]
        vpc = self._vpc(call)
        local = {"DestinationCidrBlock": vpc["CidrBlock"], "GatewayId": "local", "State": "active"}
        row = {"VpcId": vpc["VpcId"], "Associations": [], "Routes": [local]}
        table = self._replayed(call) or self._add(
            call, self.route_tables, "rtb", "RouteTableId", row, tags
        )
        return {"RouteTable": table}

    def api_describe_route_tables(self, call):
        own = self._rows(call, self.route_tables, "RouteTableIds", {"vpc-id": "VpcId"})
        return {"RouteTables": super().api_describe_route_tables(call)["RouteTables"] + own}

    def api_associate_route_table(self, call):
        table, subnet = self._known(call, "RouteTableId"), self._known(call, "SubnetId")
        if (present := self._table_of(subnet["SubnetId"])) and present is not table:
            message = "the specified association conflicts with an existing association"
            raise Refusal("Resource.AlreadyAssociated", message)
        if not present:
            link = {"RouteTableAssociationId": new_id("rtbassoc"), "Main": False}
            table["Associations"].append(link | {"SubnetId": subnet["SubnetId"]})
            self._reroute()
        [link] = [a for a in table["Associations"] if a["SubnetId"] == subnet["SubnetId"]]
        return {"AssociationId": link["RouteTableAssociationId"]}

    def api_create_route(self, call):
        table, destination = self._known(call, "RouteTableId"), call.params["DestinationCidrBlock"]
        id = call.params["NatGatewayId"]
        if self.nat_gateways.get(id, {}).get("State") not in ("pending", "available"):
            message = f"The nat gateway ID '{id}' does not exist"
            raise Refusal("InvalidNatGatewayID.NotFound", message)
        others = [r for r in table["Routes"] if r.get("DestinationCidrBlock") != destination]
        if call.action == "CreateRoute" and others != table["Routes"]:
            message = f"The route identified by {destination} already exists."
            raise Refusal("RouteAlreadyExists", message)
        if call.action == "ReplaceRoute" and others == table["Routes"]:
            raise invalid(
                f"There is no route defined for '{destination}'. Use CreateRoute instead."
            )
        route = {"DestinationCidrBlock": destination, "NatGatewayId": id, "State": "active"}
        table["Routes"] = [*others, route]
        self._reroute()
        return {"Return": True}

    api_replace_route = api_create_route

    def api_delete_route_table(self, call):
        table = self._known(call, "RouteTableId")
        id = table["RouteTableId"]
        if table["Associations"] or any(id in e["RouteTableIds"] for e in self.endpoints.values()):
            message = f"The routeTable '{id}' has dependencies and cannot be deleted."
            raise Refusal("DependencyViolation", message)
        del self.route_tables[id]

    # NAT gateways.

    def api_create_nat_gateway(self, call):
        """An address that is in use is accepted, and the gateway then fails."""
        if earlier := self._replayed(call):
            return {"NatGateway": earlier}
        tags = requested_tags(call.params, "natgateway")["natgateway"]
        subnet = self._known(call, "SubnetId")
        address = self.get(call.region, call.params["AllocationId"])
        zone = subnet["AvailabilityZone"]
        alive = [row for row in self.nat_gateways.values() if row["State"] in _ALIVE]
        if sum(row["zone"] == zone for row in alive) >= self.nat_quota:
            message = f"Performing this operation would exceed the limit of {self.nat_quota}"
            raise Refusal("NatGatewayLimitExceeded", message)
        row = {key: subnet[key] for key in ("SubnetId", "VpcId")}
        row |= {"State": "pending", "zone": zone}
        row["NatGatewayAddresses"] = [{key: address[key] for key in ("AllocationId", "PublicIp")}]
        gateway = self._add(call, self.nat_gateways, "nat", "NatGatewayId", row, tags)
        failure = self.nat_failures.pop(0) if self.nat_failures else None
        if "AssociationId" in address:
            text = f"Elastic IP address {address['AllocationId']} is already associated"
            failure = "Resource.AlreadyAssociated", text
        elif not failure:
            address |= {"AssociationId": new_id("eipassoc"), "gateway": gateway["NatGatewayId"]}
            address["NetworkInterfaceId"] = new_id("eni")
        self.later(self.nat_delay, self._end_pending, gateway, failure)
        return {"NatGateway": gateway}

    def api_describe_nat_gateways(self, call):
        """Those that have failed or are deleted stay listed."""
        call.params["Filters"] = call.params.get("Filter", [])
        rows = self._rows(call, self.nat_gateways, "NatGatewayIds", {"state": "State"})
        return self.page(call, "NatGateways", lambda: rows)

    def api_delete_nat_gateway(self, call):
        gateway = self._known(call, "NatGatewayId")
        if gateway["State"] in ("pending", "available"):
            gateway["State"] = "deleting"
            self.later(self.nat_delay, self._end_deleting, gateway)
        return {"NatGatewayId": gateway["NatGatewayId"]}

    def api_release_address(self, call):
        self._refuse_if_of_a_gateway("AllocationId", call)
        return super().api_release_address(call)

    def api_disassociate_address(self, call):
        self._refuse_if_of_a_gateway("AssociationId", call)
        return super().api_disassociate_address(call)

    def api_get_products(self, call):
        terms = {entry["Field"]: entry["Value"] for entry in call.params.get("Filters", [])}
        if terms.get("productFamily") != "NAT Gateway":
            return super().api_get_products(call)
        prefix = "" if terms["regionCode"] == "us-east-1" else "RGN1-"
        rows = [_product(prefix + usage, *price) for usage, price in _USAGE.items()]
        return {"FormatVersion": "aws_v1", **self.page(call, "PriceList", lambda: rows, (1, 100))}

    # Endpoints.

    def api_create_vpc_endpoint(self, call):
        params = call.params
        if earlier := self._replayed(call):
            return {"VpcEndpoint": earlier}
        tags = requested_tags(params, "vpc-endpoint")["vpc-endpoint"]
        if params.get("VpcEndpointType", "Gateway") != "Gateway":
            raise NotImplementedError("only gateway endpoints are simulated")
        if params["ServiceName"] != f"com.amazonaws.{call.region}.s3":
            raise Refusal("InvalidServiceName", "The Vpc Endpoint Service does not exist")
        tables = []
        for id in params["RouteTableIds"]:
            if id not in self.route_tables or self.lags(id):
                raise Refusal("InvalidRouteTableId.NotFound", f"{id} does not exist")
            tables.append(self.route_tables[id])
        if any("DestinationPrefixListId" in route for t in tables for route in t["Routes"]):
            raise Refusal("RouteAlreadyExists", "The route table has a route for the prefix list")
        row = {key: params[key] for key in ("ServiceName", "RouteTableIds")}
        row |= {"VpcId": self._vpc(call)["VpcId"], "State": "available"}
        endpoint = self._add(call, self.endpoints, "vpce", "VpcEndpointId", row, tags)
        route = {"DestinationPrefixListId": "pl-s3", "GatewayId": endpoint["VpcEndpointId"]}
        for table in tables:
            table["Routes"].append(route | {"State": "active"})
        return {"VpcEndpoint": endpoint}

    def api_describe_vpc_endpoints(self, call):
        rows = self._rows(call, self.endpoints, "VpcEndpointIds", {})
        return self.page(call, "VpcEndpoints", lambda: rows)

    def api_delete_vpc_endpoints(self, call):
        """What cannot be deleted is named in a reply that succeeds."""
        failures = []
        for id in call.params["VpcEndpointIds"]:
            if not self.endpoints.pop(id, None):
                error = {"Code": "InvalidVpcEndpoint.NotFound", "Message": f"{id} does not exist"}
                failures.append({"ResourceId": id, "Error": error})
            for table in self.route_tables.values():
                table["Routes"] = [r for r in table["Routes"] if r.get("GatewayId") != id]
        return {"Unsuccessful": failures}

    # The machines' traffic.

    def assign_public_address(self, instance):
        if instance.host:
            details = instance.details
            is_routed = any(self._has_way_out(i["SubnetId"]) for i in details["interfaces"][:1])
            if is_routed and "nat_address" not in details:
                details["nat_address"] = self.public_address()
            instance.host.nat_address = details["nat_address"] if is_routed else None
        super().assign_public_address(instance)

    def is_private_subnet(self, id):
        return bool(self._table_of(id)) or super().is_private_subnet(id)

    def _has_way_out(self, subnet):
        routes = (self._table_of(subnet) or {"Routes": []})["Routes"]
        ids = [r["NatGatewayId"] for r in routes if r.get("DestinationCidrBlock") == _ANYWHERE]
        return any(
            gateway["State"] in ("available", "deleting")
            and not self.is_private_subnet(gateway["SubnetId"])
            for gateway in map(self.nat_gateways.get, ids)
        )

    def _reroute(self):
        for instance in self.living():
            self.assign_public_address(instance)

    def _end_pending(self, gateway, failure):
        with self.lock:
            if gateway["State"] == "pending" and failure:
                gateway |= {"FailureCode": failure[0], "FailureMessage": failure[1]}
                self._end(gateway, "failed")
            elif gateway["State"] == "pending":
                gateway["State"] = "available"
                self._reroute()

    def _end_deleting(self, gateway):
        with self.lock:
            self._end(gateway, "deleted")

    def _end(self, gateway, state):
        """Its address stays allocated, and its routes stay, leading nowhere."""
        gateway["State"], id = state, gateway["NatGatewayId"]
        for address in self.addresses.values():
            if address.get("gateway") == id:
                del address["gateway"]
                self.dissociate(address)
        for route in (route for table in self.route_tables.values() for route in table["Routes"]):
            if route.get("NatGatewayId") == id:
                route["State"] = "blackhole"
        self._reroute()

    def _refuse_if_of_a_gateway(self, key, call):
        if any("gateway" in a and a[key] == call.params[key] for a in self.addresses.values()):
            message = "You do not have permission to access the specified resource."
            raise Refusal("AuthFailure", message)

    def _table_of(self, subnet):
        for table in self.route_tables.values():
            if any(link["SubnetId"] == subnet for link in table["Associations"]):
                return table
        return None

    def _vpc(self, call):
        return self._moto(call.region, "DescribeVpcs", VpcIds=[call.params["VpcId"]])["Vpcs"][0]

    def _known(self, call, key):
        id = call.params[key]
        if not (found := self.find(call.region, id)) or self.lags(id):
            raise Refusal(_NOT_FOUND[id.split("-")[0]], f"The ID '{id}' does not exist")
        return found

    def _replayed(self, call):
        """What an earlier request with this token has made."""
        params, made = self._made_by_token.get(_token(call), (call.params, None))
        if params != call.params:
            raise Refusal("IdempotentParameterMismatch", "The token had other parameters.")
        return made

    def _add(self, call, table, prefix, key, row, tags):
        id = self.made(new_id(prefix))
        table[id] = {key: id, **row, "Tags": tag_list(tags), "region": call.region}
        if "ClientToken" in call.params:
            self._made_by_token[_token(call)] = call.params, table[id]
        return table[id]


def _token(call):
    return call.region, call.action, call.params.get("ClientToken")


def _product(usage, unit, price):
    dimension = {"unit": unit, "pricePerUnit": {"USD": f"{price:.10f}"}}
    terms = {"OnDemand": {"SKU.TERM": {"priceDimensions": {"SKU.TERM.RATE": dimension}}}}
    product = {"productFamily": "NAT Gateway", "attributes": {"usagetype": usage}}
    return json.dumps({"product": product, "terms": terms})
