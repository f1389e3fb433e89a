"""Subnets and security groups. moto keeps them; this adds what it does not check."""

import re

from ..cloud import Refusal, Rule
from . import backend
from .common import filtered, invalid, requested_tags

_GROUP_TEXT = re.compile(r"[a-zA-Z0-9 ._\-:/()#,@\[\]+=&;{}!$*]{1,255}")
_GROUP_FILTERS = {"group-name": "GroupName", "group-id": "GroupId", "vpc-id": "VpcId"}
_SUBNET_FILTERS = {
    "subnet-id": "SubnetId",
    "vpc-id": "VpcId",
    "state": "State",
    "availability-zone": "AvailabilityZone",
    "default-for-az": "DefaultForAz",
    "defaultForAz": "DefaultForAz",
    "map-public-ip-on-launch": "MapPublicIpOnLaunch",
}


class Network:
    PLAIN_MOTO = ("ImportKeyPair", "DescribeKeyPairs", "DeleteKeyPair")

    def __init__(self):
        self.private_subnets = set()
        self._subnets, self._groups, self._without_default = {}, {}, set()

    def subnets(self, region):
        """Their descriptions, by id. A region is set up when it is first used."""
        if region not in self._subnets:
            backend.reset(region)
            found = backend.call(region, "DescribeSubnets")["Subnets"]
            zones = self.regions[region]
            self._subnets[region] = {
                s["SubnetId"]: s for s in found if s["AvailabilityZone"] in zones
            }
        return self._subnets[region]

    def groups(self, region):
        if region not in self._groups:
            found = self._moto(region, "DescribeSecurityGroups")["SecurityGroups"]
            self._groups[region] = {group["GroupId"]: group for group in found}
        return self._groups[region]

    def add_private_subnet(self, zone):
        """One that the laptop cannot reach, even at an elastic address."""
        region = self.region_of(zone)
        vpc = next(iter(self.subnets(region).values()))["VpcId"]
        block = f"172.31.{128 + 16 * len(self.private_subnets)}.0/20"
        made = self._moto(region, "CreateSubnet", VpcId=vpc, CidrBlock=block, AvailabilityZone=zone)
        id = made["Subnet"]["SubnetId"]
        self._subnets[region][id] = made["Subnet"] | {"State": "available"}
        self.private_subnets.add(id)
        return id

    def is_private_subnet(self, id):
        return id in self.private_subnets

    def remove_default_vpc(self, region):
        """The network stays, as one that the user made."""
        self._without_default.add(region)
        for subnet in self.subnets(region).values():
            subnet["DefaultForAz"] = False

    def subnet(self, region, id):
        if id not in self.subnets(region):
            raise Refusal("InvalidSubnetID.NotFound", f"The subnet ID '{id}' does not exist")
        return self.subnets(region)[id]

    def group(self, region, id):
        if id not in self.groups(region) or self.lags(id):
            raise Refusal("InvalidGroup.NotFound", f"The security group '{id}' does not exist")
        return self.groups(region)[id]

    def rules(self, instance):
        found = []
        for id in instance.groups:
            for rule in self.groups(instance.region)[id]["IpPermissions"]:
                named = {pair["GroupId"] for pair in rule.get("UserIdGroupPairs", [])}
                sources = [entry["CidrIp"] for entry in rule.get("IpRanges", [])]
                sources += [i.private_ip for i in self.instances.values() if named & {*i.groups}]
                protocol = {"-1": "all", "6": "tcp", "17": "udp"}.get(rule["IpProtocol"])
                ports = rule.get("FromPort", 0), rule.get("ToPort", 65535)
                found += [
                    Rule(source, protocol or rule["IpProtocol"], *ports) for source in sources
                ]
        return found

    def api_describe_vpcs(self, call):
        rows = self._moto(call.region, "DescribeVpcs", VpcIds=call.params.get("VpcIds", []))["Vpcs"]
        if call.region in self._without_default:
            rows = [row | {"IsDefault": False} for row in rows]
        paths = {"is-default": "IsDefault", "isDefault": "IsDefault", "vpc-id": "VpcId"}
        return {"Vpcs": filtered(rows, call.params, {**paths, "state": "State"})}

    def api_describe_subnets(self, call):
        ids = call.params.get("SubnetIds") or self.subnets(call.region)
        rows = [self.subnet(call.region, id) for id in ids]
        return {"Subnets": filtered(rows, call.params, _SUBNET_FILTERS)}

    def api_describe_route_tables(self, call):
        """The main table leads to the internet gateway, and each private subnet's to a NAT."""
        subnets = self.subnets(call.region)
        vpc = next(iter(subnets.values()))["VpcId"]
        tables = [({"Main": True}, {"GatewayId": "igw-0"})]
        for id in self.private_subnets & subnets.keys():
            tables.append(({"Main": False, "SubnetId": id}, {"NatGatewayId": "nat-0"}))
        local = {"DestinationCidrBlock": "172.31.0.0/16", "GatewayId": "local", "State": "active"}
        default = {"DestinationCidrBlock": "0.0.0.0/0", "State": "active"}
        rows = [
            {"VpcId": vpc, "Associations": [association], "Routes": [local, default | target]}
            for association, target in tables
        ]
        return {"RouteTables": filtered(rows, call.params, {"vpc-id": "VpcId"})}

    def api_describe_security_groups(self, call):
        if "GroupNames" in call.params:
            return self._moto(call.region, call.action, **call.params)
        rows = [self.group(call.region, id) for id in call.params.get("GroupIds", [])]
        rows = rows or [row for id, row in self.groups(call.region).items() if not self.lags(id)]
        return {"SecurityGroups": filtered(rows, call.params, _GROUP_FILTERS)}

    def api_create_security_group(self, call):
        params = call.params
        requested_tags(params, "security-group")
        texts = params["GroupName"], params["Description"]
        if not all(map(_GROUP_TEXT.fullmatch, texts)) or texts[0].startswith("sg-"):
            raise invalid("Invalid security group name or description.")
        if "VpcId" not in params and call.region in self._without_default:
            raise Refusal("VPCIdNotSpecified", "No default VPC for this user")
        params.setdefault("VpcId", next(iter(self.subnets(call.region).values()))["VpcId"])
        result = self.change_groups(call)
        self.made(result["GroupId"])
        return result

    def api_delete_security_group(self, call):
        id = self.group(call.region, call.params["GroupId"])["GroupId"]
        if any(id in i.groups and i.state != "terminated" for i in self.instances.values()):
            raise Refusal("DependencyViolation", f"resource {id} has a dependent object")
        return self.change_groups(call)

    def api_authorize_security_group_ingress(self, call):
        """One rule that exists already fails the whole call, and none of the others is added."""
        group = self.group(call.region, call.params["GroupId"])
        present = group["IpPermissions" + "Egress" * call.action.endswith("Egress")]
        if _flat(present) & _flat(call.params.get("IpPermissions", [])):
            raise Refusal("InvalidPermission.Duplicate", "The specified rule already exists")
        return self.change_groups(call)

    api_authorize_security_group_egress = api_authorize_security_group_ingress

    def api_revoke_security_group_ingress(self, call):
        self.group(call.region, call.params["GroupId"])
        return self.change_groups(call)

    api_revoke_security_group_egress = api_revoke_security_group_ingress

    def api_modify_network_interface_attribute(self, call):
        """The groups that are named replace the interface's own."""
        id = call.params["NetworkInterfaceId"]
        if not (interface := self.interfaces.get(id)):
            raise Refusal("InvalidNetworkInterfaceID.NotFound", f"'{id}' does not exist")
        groups = [self.group(call.region, each) for each in call.params["Groups"]]
        interface["Groups"] = [{key: g[key] for key in ("GroupId", "GroupName")} for g in groups]
        instance = self.instances[interface["instance"]]
        if interface is instance.details["interfaces"][0]:
            instance.groups = call.params["Groups"]
        self.update_network()

    def change_groups(self, call):
        result = self._moto(call.region, call.action, **call.params)
        self._groups.pop(call.region, None)
        self.update_network()
        return result

    def _moto(self, region, action, **params):
        self.subnets(region)
        return backend.call(region, action, **params)


def _flat(permissions):
    return {
        (rule["IpProtocol"], *ports, source.get("CidrIp") or source.get("GroupId"))
        for rule in permissions
        for ports in [() if rule["IpProtocol"] == "-1" else (rule["FromPort"], rule["ToPort"])]
        for source in rule.get("IpRanges", []) + rule.get("UserIdGroupPairs", [])
    }
