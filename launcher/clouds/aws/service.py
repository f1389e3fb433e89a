"""EC2 as a `Service`."""

import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ...errors import CloudError, UsageError
from ...spec.images import ImageEntry
from ...spec.rental import Rental
from .. import keys
from ..handover import Key
from ..rented import tags, topology
from ..rented.service import (
    Expiry,
    Finding,
    Identity,
    Image,
    Instance,
    InstanceType,
    LaunchRequest,
    NatGateways,
    NoRoomInGroup,
    Offer,
    Refusal,
    Resource,
    Roles,
    Unanswered,
    step,
    try_action,
)
from . import instances, nat, network, offers, profiles, quotas, requests, tag_rules
from .api import UNKNOWN_PROFILE, Api, tag_list
from .catalog import IMAGES, RETIRED, TYPES
from .requests import Placement
from .volumes import AwsStorage

_FIRST_REGION = "us-east-1"  # For questions about the account, when no region is set.
# Session names that SDKs make up anew for each process, or that name a machine.
_NO_NAME = re.compile(r"(botocore-session-|aws-[\w-]*sdk[\w-]*-|s-)?\d{9,}|i-[0-9a-f]{8,}")
_JUST_MADE = ("InvalidGroup.NotFound", "InvalidPlacementGroup.Unknown", UNKNOWN_PROFILE)


class AwsService:
    """Amazon EC2 as a `Service`."""

    name = "aws"
    title = "AWS"
    fabric_name = "EFA"
    region_form = r"[a-z]{2,4}(?:-[a-z]+)+-\d+"
    region_example = "us-east-1"
    key_kind = "ed25519"
    power_off_ends_billing = True
    can_stop_spot = False
    has_topology = True
    catalog: Sequence[InstanceType] = TYPES
    retired: Mapping[str, str] = RETIRED
    default_type = "g6.xlarge"
    imagenet_type = "p4d.24xlarge"
    controller_types: Sequence[str] = ("t3.small", "t3a.small", "t3.medium", "m5.large")
    has_shared_group = True
    images: Sequence[ImageEntry] = IMAGES

    def __init__(self) -> None:
        self._api = Api()
        self.nat_gateways: NatGateways | None = nat.AwsNatGateways(self._api)

    def is_configured(self) -> bool:
        variables = (
            *("AWS_ACCESS_KEY_ID", "AWS_PROFILE", "AWS_WEB_IDENTITY_TOKEN_FILE"),
            *("AWS_CONTAINER_CREDENTIALS_RELATIVE_URI", "AWS_CONTAINER_CREDENTIALS_FULL_URI"),
        )
        return any(map(os.environ.get, variables)) or any(map(os.path.exists, profiles.files()))

    def default_region(self) -> str | None:
        if region := os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION"):
            return region
        return profiles.region()

    def variables(self, region: str, role: str) -> dict[str, str]:
        return {"AWS_REGION": region}  # The SDK finds the role by itself.

    def region_of(self, zone: str) -> str:
        if not (found := re.match(rf"({self.region_form})[a-z-]", zone)):
            raise UsageError(f"{zone!r} is not a zone of AWS", "Zones have names like us-east-1a.")
        return found[1]

    def root_disk(self, rental: Rental, image: Image) -> int:
        return requests.disk_size(rental, image)

    def check_tags(self, rental: Rental) -> None:
        tag_rules.check(rental)

    def preview_requests(self, order: LaunchRequest) -> list[dict[str, Any]]:
        rental = order.rental
        steps = []
        groups = rental.security_group or ["<security group>"]
        if not rental.security_group:
            group = ("CreateSecurityGroup", requests.create_security_group(order, "<vpc>"))
            for action, parameters in [group, *requests.rules(order, groups[0])]:
                steps.append(step(action, parameters, "on first use"))
        if name := requests.placement_group_name(order):
            steps.append(step("CreatePlacementGroup", requests.create_placement_group(order, name)))
        subnet = rental.subnet[0] if len(rental.subnet) == 1 else "<the zone's subnet>"
        subnet = requests.PRIVATE_SUBNET if rental.nat_gateway else subnet
        order = replace(order, image=replace(order.image, root_device="<the image's root device>"))
        launch = requests.run_instances(order, Placement(subnet, groups, name))
        steps.append(step("RunInstances", launch))
        if topology.matters(order.offer.type, order.count):
            index = {"Resources": ["<instance>"], "Tags": tag_list({tags.INDEX: "<its number>"})}
            steps.append(step("CreateTags", index, "for each machine that its topology renumbers"))
        if requests.needs_addresses(order):
            when = "for each machine that runs with no public address"
            address = requests.allocate_address(
                {"Name": order.job, **order.tags}, "<instance>", order.offer.zone
            )
            association = requests.associate_address("<address>", "<its interface>")
            steps += [
                step("AllocateAddress", address, when),
                step("AssociateAddress", association, when),
            ]
        return steps

    def storage(self, region: str) -> AwsStorage:
        return AwsStorage(self._api, region)

    def roles(self) -> Roles:
        from .roles import AwsRoles

        return AwsRoles(self._api, self._home())

    def identity(self, region: str | None) -> Identity:
        caller = self._api.call(region or self._home(), "sts:GetCallerIdentity")
        keys.note_account(self.name, caller["Account"])
        kind, *path = caller["Arn"].split(":", 5)[5].split("/")
        is_named = path and not (kind == "assumed-role" and _NO_NAME.fullmatch(path[-1]))
        return Identity(caller["Account"], path[-1].replace(",", "_") if is_named else None)

    def current_key(self) -> Key:
        return self._api.key(self._home())

    def key_expiry(self) -> Expiry | None:
        return self._api.key_expiry(self._home())

    def regions(self) -> list[str]:
        found = self._api.call(self._home(), "ec2:DescribeRegions")["Regions"]
        return sorted(region["RegionName"] for region in found)

    def instance_types(self, region: str, names: Sequence[str]) -> list[InstanceType]:
        return offers.instance_types(self._api, region, names)

    def offers(
        self, region: str, types: Sequence[InstanceType], spot: bool, rental: Rental
    ) -> list[Offer]:
        return offers.find_offers(self._api, region, types, spot, rental)

    def find_image(self, region: str, source: str, owner: str) -> Image | None:
        return offers.find_image(self._api, region, source, owner)

    def check(self, order: LaunchRequest) -> str:
        network.check(self._api, order)
        return quotas.check(self._api, order)

    def instances(self, region: str, tags: Mapping[str, str]) -> list[Instance]:
        return instances.with_tags(self._api, region, tags)

    def resources(self, region: str, tags: Mapping[str, str]) -> list[Resource]:
        others = instances.resources(self._api, region, tags)
        return nat.with_network(self._api, region, tags, others)

    def topology(self, region: str, ids: Sequence[str]) -> dict[str, list[str]]:
        return instances.topology(self._api, region, ids)

    def console_output(self, region: str, instance: str) -> str:
        return instances.console_output(self._api, region, instance)

    def diagnose(self, order: LaunchRequest) -> list[Finding]:
        api = self._api
        region = order.offer.region
        placement = network.placement(api, order, make=False)
        trials = {"RunInstances": requests.run_instances(order, placement)}
        if not placement.groups:
            vpc = network.subnets(api, region, order.rental)[0]["VpcId"]
            trials["CreateSecurityGroup"] = requests.create_security_group(order, vpc)
        if name := requests.placement_group_name(order):
            trials["CreatePlacementGroup"] = requests.create_placement_group(order, name)
        if requests.needs_addresses(order):
            trials["AllocateAddress"] = requests.allocate_address(
                order.tags, "none", order.offer.zone
            )
        own = tags.of_owner(order.owner)
        return [
            try_action("network", lambda: network.check(api, order)),
            try_action(
                "listing", lambda: (self.instances(region, own), self.resources(region, own))
            ),
            *(self._dry_run(region, action, request) for action, request in trials.items()),
            *quotas.findings(api, order),
        ]

    def prepare(self, order: LaunchRequest) -> dict[str, Any]:
        return requests.run_instances(order, network.placement(self._api, order))

    def launch(self, region: str, request: Mapping[str, Any]) -> list[str]:
        api = self._api
        try:
            reply = self._run_instances(region, request)
        except Refusal as refusal:
            if refusal.code in quotas.VCPU_REFUSALS:
                raise quotas.explain(api, region, request, refusal) from None
            if refusal.code == "InsufficientInstanceCapacity" and requests.has_own_group(request):
                raise NoRoomInGroup(refusal.kind, str(refusal), code=refusal.code) from None
            raise
        return [instance["InstanceId"] for instance in reply["Instances"]]

    def _run_instances(self, region: str, request: Mapping[str, Any]) -> Any:
        def send(fields: Mapping[str, Any]) -> Any:
            api = self._api
            return api.call(region, "ec2:RunInstances", dict(fields), lag=_JUST_MADE, once=True)

        try:
            return send(request)
        except Unanswered:
            raise
        except CloudError as error:
            # A region limits the sum of its disks' loading rates, and a Local Zone has none.
            if "initialization" not in str(error).lower():
                raise
        return send(requests.without_loading_rate(request))

    def assign_public_ip(self, running: Sequence[Instance]) -> dict[str, str]:
        return instances.public_addresses(self._api, running)

    def allow_ssh(self, order: LaunchRequest, instances: Sequence[Instance]) -> None:
        network.regroup(self._api, order, instances)

    def mark_released(self, region: str, name: str, tags: Mapping[str, str]) -> None:
        """Make an empty placement group, which needs no network."""
        tagged = [{"ResourceType": "placement-group", "Tags": tag_list(tags)}]
        request = {"GroupName": name, "Strategy": "cluster", "TagSpecifications": tagged}
        try:
            self._api.call(region, "ec2:CreatePlacementGroup", request)
        except CloudError as error:
            if not error.code.endswith(".Duplicate"):
                raise

    def tag(self, region: str, instance: str, tags: Mapping[str, str]) -> None:
        request = {"Resources": [instance], "Tags": tag_list(tags)}
        self._api.call(region, "ec2:CreateTags", request, lag=[instances.NOT_FOUND])

    def start(self, region: str, ids: Sequence[str]) -> None:
        request = {"InstanceIds": list(ids)}
        self._api.call(region, "ec2:StartInstances", request, lag=["IncorrectInstanceState"])

    def stop(self, region: str, ids: Sequence[str]) -> None:
        request = {"InstanceIds": list(ids)}
        self._api.call(region, "ec2:StopInstances", request, lag=["IncorrectInstanceState"])

    def terminate(self, region: str, ids: Sequence[str]) -> list[str]:
        return instances.terminate(self._api, region, ids)

    def set_expiry(self, region: str, ids: Sequence[str], when: float | None) -> None:
        """Do nothing. EC2 needs no expiry, since each machine's watchdog powers it off."""

    def delete(self, resource: Resource) -> bool:
        if tags.NAT in resource.tags:
            return nat.delete(self._api, resource)
        return instances.delete(self._api, resource)

    def _home(self) -> str:
        return self.default_region() or _FIRST_REGION

    def _dry_run(self, region: str, action: str, request: dict[str, Any]) -> Finding:
        request = {**request, "DryRun": True}
        return try_action(action, lambda: self._api.call(region, f"ec2:{action}", request))
