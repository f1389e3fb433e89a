"""RunInstances."""

import base64
import gzip
import time

from ..cloud import Call, Instance, Refusal
from . import checks
from .backend import ACCOUNT
from .common import clash, invalid, new_id, requested_tags, tag_list


class Launching:
    def __init__(self):
        self.instance_profiles = {"trainer"}
        # The documentation leaves these three open, so a test can have either.
        self.replay_of_terminated_fails = False
        self.efa_only_keeps_public_address = False
        self.equal_launch_indexes = False
        self.is_on_free_plan = False
        self.are_placement_groups_full = False  # Those that have a machine already.
        self._tokens = {}

    def add_instance(self, tags, stranger=True, **params):
        """One that the test launches itself. A stranger's gets no host."""
        request = {"InstanceType": self.small, "MinCount": 1, "MaxCount": 1}
        request["ImageId"] = next(iter(self.images[self.region]))
        request["TagSpecifications"] = [{"ResourceType": "instance", "Tags": tag_list(tags)}]
        with self.lock:
            return self._run(Call("RunInstances", self.region, request | params), stranger)[0]

    def api_run_instances(self, call):
        checks.request(call.params)
        params, token = call.params, call.params.get("ClientToken")
        scope = (call.region, self.zone_of(call), token)
        if token and scope in self._tokens and not params.get("DryRun"):
            earlier, instances = self._tokens[scope]
            if earlier != params:
                raise Refusal("IdempotentParameterMismatch", "The token had other parameters.")
            if self.replay_of_terminated_fails and not all(i.living for i in instances):
                raise Refusal("IdempotentInstanceTerminated", "The instance has been terminated.")
            return self.describe_reservation(instances)
        instances = self._run(call)
        self._tokens[scope] = params, instances
        return self.describe_reservation(instances)

    def zone_of(self, call):
        parts = [call.params, *call.params.get("NetworkInterfaces", [])]
        named = [part["SubnetId"] for part in parts if "SubnetId" in part]
        zones = {self.subnet(call.region, id)["AvailabilityZone"] for id in named}
        zones |= {call.params.get("Placement", {}).get("AvailabilityZone")} - {None}
        if len(zones) > 1 or zones - {*self.regions[call.region]}:
            raise invalid(f"Invalid availability zone, or subnets of another: {sorted(zones)}")
        return next(iter(zones), None)

    def _run(self, call, stranger=False):
        params, type = call.params, call.params.get("InstanceType", "m1.small")
        if type not in self.types:
            raise invalid(f"Invalid value '{type}' for InstanceType.")
        facts, image = self.types[type].facts, self.image(call.region, params["ImageId"])
        if image["Architecture"] not in facts["ProcessorInfo"]["SupportedArchitectures"]:
            raise invalid("The architecture of the instance type does not match that of the AMI.")
        market, max_price = checks.market(params, facts)
        kinds = ["instance", "volume", "network-interface"]
        tags = requested_tags(params, *kinds, *["spot-instances-request"] * (market == "spot"))
        disks = checks.disks(params, image)
        zone = self.zone_of(call) or self.regions[call.region][0]
        interfaces = [self._place(call.region, zone, i) for i in checks.interfaces(params, facts)]
        details = {
            "request": params,
            "reservation_id": new_id("r"),
            "placement": self._placement(call, zone, facts),
            "profile": self._profile(params),
            "reserved": self._reservation(call, type, zone, market),
            "wants_address": self._wants_address(call.region, interfaces),
            "root_device": image["RootDeviceName"],
        }
        self.stop_if_dry(call)
        if self.is_on_free_plan and not facts["FreeTierEligible"]:
            raise clash("The specified instance type is not eligible for Free Tier.")
        group = details["placement"]
        if self.are_placement_groups_full and group and self.members(call.region, group):
            raise self.error("capacity")
        shutdown = params.get("InstanceInitiatedShutdownBehavior", "stop")
        common = {
            "image": image["contents"],
            "user_data": _text(params.get("UserData", "")),
            "groups": interfaces[0]["Groups"],
            "on_shutdown": "terminate" if market == "spot" else shutdown,
            "tokens_required": params.get("MetadataOptions", {}).get("HttpTokens") == "required",
            "stranger": stranger,
        }
        instances = []
        for index in range(self._count(params, zone, market, max_price, details["reserved"])):
            instance = Instance(new_id("i"), call.region, zone, type, market, "", **common)
            instance.tags, instance.details = dict(tags["instance"]), details | {"index": index}
            self._attach(instance, interfaces, disks, tags)
            instances.append(instance)
        self.launch(instances)
        return instances

    def _count(self, params, zone, market, max_price, reservation):
        least, most, type = params["MinCount"], params["MaxCount"], params["InstanceType"]
        if not reservation:
            self.check_launch(type, zone, market, least, max_price)
            region = self.region_of(zone)
            free = self.quota(type, region, market) - self.vcpus_in_use(type, region, market)
            return min(most, self.stock(type, zone, market), free // self.types[type].vcpus)
        if reservation["AvailableInstanceCount"] < least:
            raise Refusal("ReservationCapacityExceeded", "The reservation has too little capacity.")
        count = min(most, reservation["AvailableInstanceCount"])
        reservation["AvailableInstanceCount"] -= count
        return count

    def _place(self, region, zone, interface):
        """The interface with its subnet and groups, which are the default ones if it names none."""
        subnets = self.subnets(region).values()
        usual = [
            s["SubnetId"] for s in subnets if s["DefaultForAz"] and s["AvailabilityZone"] == zone
        ]
        if not (interface.get("SubnetId") or usual):
            raise Refusal("VPCIdNotSpecified", "No default VPC for this user")
        subnet = self.subnet(region, interface.get("SubnetId") or usual[0])
        groups = [self.group(region, id) for id in interface.get("Groups", [])]
        groups = groups or [g for g in self.groups(region).values() if g["GroupName"] == "default"]
        ids = [group["GroupId"] for group in groups if group.get("VpcId") == subnet["VpcId"]]
        if not ids:
            raise Refusal("InvalidParameter", "The group and the subnet are of different networks.")
        return interface | {"SubnetId": subnet["SubnetId"], "Groups": ids}

    def _wants_address(self, region, interfaces):
        ignored = ["efa-only"] if self.efa_only_keeps_public_address else []
        if sum(interface["InterfaceType"] not in ignored for interface in interfaces) > 1:
            return False
        usual = self.subnet(region, interfaces[0]["SubnetId"])["MapPublicIpOnLaunch"]
        return interfaces[0].get("AssociatePublicIpAddress", usual)

    def _placement(self, call, zone, facts):
        if not (name := call.params.get("Placement", {}).get("GroupName")):
            return None
        strategy = self.placement_group(call.region, name)["Strategy"]
        if strategy not in facts["PlacementGroupInfo"]["SupportedStrategies"]:
            raise clash(f"The instance type does not support {strategy} placement groups.")
        if strategy == "cluster" and any(i.zone != zone for i in self.members(call.region, name)):
            raise invalid(f"The placement group '{name}' is in use in another Availability Zone.")
        return name

    def _profile(self, params):
        if not (given := params.get("IamInstanceProfile")):
            return None
        prefix = f"arn:aws:iam::{ACCOUNT}:instance-profile/"
        arn = given.get("Arn") or prefix + given["Name"]
        if len(given) > 1 or arn not in {prefix + name for name in self.instance_profiles}:
            problem = f"Value ({arn}) for parameter iamInstanceProfile.name is invalid."
            raise invalid(f"{problem} Invalid IAM Instance Profile name")
        return {"Arn": arn, "Id": "AIPATEST"}

    def _reservation(self, call, type, zone, market):
        wish = call.params.get("CapacityReservationSpecification", {})
        if not (target := wish.get("CapacityReservationTarget")):
            if market in ("capacity-block", checks.INTERRUPTIBLE):
                raise invalid(f"The market type {market} needs a reservation as its target.")
            return None
        found = self.get(call.region, target["CapacityReservationId"])
        fitting = "capacity-block" if found["ReservationType"] == "capacity-block" else "on-demand"
        fitting = checks.INTERRUPTIBLE if found.get("Interruptible") else fitting
        placement = call.params.get("Placement", {})
        group = found.get("PlacementGroupArn", "").partition("/")[2]
        if placement.get("Tenancy", "default") != found["Tenancy"]:
            raise invalid("The tenancy does not match the Capacity Reservation.")
        if group and placement.get("GroupName") != group:
            raise invalid("The placement group does not match the Capacity Reservation.")
        if (type, zone, market) != (found["InstanceType"], found["AvailabilityZone"], fitting):
            raise invalid("The type, zone or market does not match the Capacity Reservation.")
        if found["State"] != "active":
            raise invalid(f"The Capacity Reservation is {found['State']}, not active.")
        return found

    def _attach(self, instance, interfaces, disks, tags):
        instance.details["interfaces"] = [
            self._new_interface(instance, wish, tags["network-interface"]) for wish in interfaces
        ]
        instance.private_ip = instance.details["interfaces"][0]["PrivateIpAddress"]
        instance.details["volumes"] = []
        for device, disk in disks.items():
            facts = {k: v for k, v in disk.items() if k in ("VolumeType", "Iops", "Throughput")}
            facts |= {"Encrypted": disk.get("Encrypted", False), "State": "in-use"}
            volume = self.add_volume(instance.zone, tags["volume"], disk["VolumeSize"], **facts)
            link = {"InstanceId": instance.id, "VolumeId": volume["VolumeId"], "Device": device}
            volume["Attachments"] = [link | {"DeleteOnTermination": disk["DeleteOnTermination"]}]
            instance.details["volumes"].append(volume)

    def _new_interface(self, instance, wish, tags):
        subnet, id = self.subnet(instance.region, wish["SubnetId"]), new_id("eni")
        names = {id: self.groups(instance.region)[id]["GroupName"] for id in wish["Groups"]}
        interface = self.interfaces[id] = {
            "NetworkInterfaceId": id,
            "InterfaceType": wish["InterfaceType"],
            "SubnetId": subnet["SubnetId"],
            "VpcId": subnet["VpcId"],
            "Status": "in-use",
            "Groups": [{"GroupId": id, "GroupName": name} for id, name in names.items()],
            "Attachment": {
                **{key: wish[key] for key in ("DeviceIndex", "NetworkCardIndex")},
                "DeleteOnTermination": wish.get("DeleteOnTermination", True),
                "AttachTime": time.time(),
            },
            "Tags": tag_list(tags),
            "region": instance.region,
            "instance": instance.id,
        }
        if wish["InterfaceType"] != "efa-only":
            interface["PrivateIpAddress"] = self.private_address(subnet["CidrBlock"])
        return interface


def _text(encoded):
    data = base64.b64decode(encoded)
    return (gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).decode()
