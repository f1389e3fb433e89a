"""Alibaba Cloud as a `Service`."""

import base64
import re
import time
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from ...errors import CloudError, UsageError
from ...spec.images import ImageEntry
from ...spec.rental import Rental
from .. import keys
from ..handover import Key
from ..rented.access import new_pair
from ..rented.service import (
    Expiry,
    Finding,
    Identity,
    Image,
    Instance,
    InstanceType,
    LaunchRequest,
    NatGateways,
    Offer,
    Refusal,
    Resource,
    Roles,
    step,
    try_action,
)
from ..rented.tags import of_owner
from . import credentials, dry_runs, instances, network, offers, quotas, requests, tag_rules
from .api import Api, flatten, items, tag_list
from .catalog import IMAGES, TYPES
from .volumes import AliyunStorage

_ANY_REGION = "cn-hangzhou"  # For what every region answers alike.
_LARGEST_ORDER = 100


class AliyunService:
    """Alibaba Cloud's ECS as a `Service`."""

    name = "aliyun"
    title = "Alibaba Cloud"
    fabric_name = "eRDMA"
    region_form = r"[a-z]+(?:-(?:[a-z]{2,}|\d+))+"
    region_example = "cn-hangzhou"
    key_kind = "rsa"
    power_off_ends_billing = False
    can_stop_spot = True
    has_topology = False
    catalog: Sequence[InstanceType] = TYPES
    retired: Mapping[str, str] = {}
    default_type = "ecs.gn7i-c8g1.2xlarge"
    imagenet_type = "ecs.gn7e-c16g1.32xlarge"
    controller_types: Sequence[str] = (
        "ecs.e-c1m1.large",
        "ecs.e-c1m2.large",
        "ecs.u1-c1m2.large",
        "ecs.g7.large",
    )
    has_shared_group = False
    images: Sequence[ImageEntry] = IMAGES
    nat_gateways: NatGateways | None = None

    def __init__(self) -> None:
        self._credentials = credentials.Credentials()

    def is_configured(self) -> bool:
        try:
            return credentials.current_profile() is not None
        except UsageError:
            return True  # Badly, which the first call will say.

    def default_region(self) -> str | None:
        zone = credentials.default_zone()
        return credentials.default_region() or (self.region_of(zone) if zone else None)

    def variables(self, region: str, role: str) -> dict[str, str]:
        return {"ALIBABA_CLOUD_REGION_ID": region, credentials.ROLE_VARIABLE: role}

    def region_of(self, zone: str) -> str:
        """Return a zone's region. Zones are written as cn-beijing-h or as ap-southeast-1a."""
        return re.sub(r"(-|(?<=\d))[a-z]$", "", zone)

    def root_disk(self, rental: Rental, image: Image) -> int:
        return requests.disk_size(rental, image)

    def check_tags(self, rental: Rental) -> None:
        tag_rules.check(rental)

    def preview_requests(self, order: LaunchRequest) -> list[dict[str, Any]]:
        _check_settings(order)
        rental = order.rental
        steps = []

        def add(action: str, parameters: Mapping[str, Any], when: str = "") -> None:
            flat = {"RegionId": order.offer.region, **flatten(parameters)}
            steps.append(step(action, flat, when))

        is_ours = not rental.subnet and not rental.security_group
        if is_ours:
            add("CreateVpc", requests.vpc(order, "<token>"), "on first use of the region")
        if not rental.security_group:
            add("CreateSecurityGroup", requests.group(order, "<VPC>", "<token>"))
            add("AuthorizeSecurityGroup", requests.ssh_rules(order, "<security group>"))
        if is_ours:
            switch = requests.switch(order, "<VPC>", "<first free block>", "<token>")
            add("CreateVSwitch", switch, "on first use of the zone")
        if not rental.key_pair:
            add("ImportKeyPair", requests.key_pair(order))
        switch_id = rental.subnet[0] if len(rental.subnet) == 1 else "<vSwitch>"
        placement = requests.Placement(switch_id, rental.security_group or ["<security group>"])
        request = requests.instances(order, placement, time.time())
        unknown = {"UserData": order.user_data, "HttpTokens": "<required, if the image can>"}
        if order.fabric:
            unknown["NetworkOptions.EnableJumboFrame"] = "<true, if the type can>"
        if (cards := requests.interface_count(order)) > 1:
            for number in range(1, cards + 1):
                unknown[f"NetworkInterface.{number}.QueuePairNumber"] = "<its share of the type's>"
        add("RunInstances", request | unknown)
        return steps

    def storage(self, region: str) -> AliyunStorage:
        return AliyunStorage(self._api(region))

    def roles(self) -> Roles:
        from .roles import AliyunRoles

        return AliyunRoles(self._api)

    def identity(self, region: str | None) -> Identity:
        reply = self._api(region).call("sts:GetCallerIdentity", {})
        keys.note_account(self.name, str(reply["AccountId"]))
        # As in acs:ram::123:user/alice. The account's own key and a role name no person.
        kind, _, name = reply.get("Arn", "").rpartition(":")[2].partition("/")
        return Identity(str(reply["AccountId"]), name if kind == "user" else None)

    def current_key(self) -> Key:
        return self._credentials.key(self._api(None).region)

    def key_expiry(self) -> Expiry | None:
        return credentials.expiry()

    def regions(self) -> list[str]:
        reply = self._api(None).call("ecs:DescribeRegions", {})
        return [region["RegionId"] for region in items(reply, "Regions", "Region")]

    def instance_types(self, region: str, names: Sequence[str]) -> list[InstanceType]:
        return offers.instance_types(self._api(region), names)

    def offers(
        self, region: str, types: Sequence[InstanceType], spot: bool, rental: Rental
    ) -> list[Offer]:
        api = self._api(region)
        switches = network.users_switches(api, rental)
        found = offers.find_offers(api, types, spot, rental)
        if switches is not None:
            return [each for each in found if any(s["ZoneId"] == each.zone for s in switches)]
        zone = "" if rental.zone or rental.reservation else credentials.default_zone()
        return [each for each in found if self.region_of(zone) != region or each.zone == zone]

    def find_image(self, region: str, source: str, owner: str) -> Image | None:
        return offers.find_image(self._api(region), source, owner)

    def check(self, order: LaunchRequest) -> None:
        _check_settings(order)
        api = self._api(order.offer.region)
        network.check(api, order)
        network.check_key_pair(api, order.rental.key_pair)
        quotas.check(api, order)
        offers.check_stock(api, order)
        offers.check_image(api, order)

    def instances(self, region: str, tags: Mapping[str, str]) -> list[Instance]:
        return instances.with_tags(self._api(region), tags)

    def resources(self, region: str, tags: Mapping[str, str]) -> list[Resource]:
        return network.resources(self._api(region), tags)

    def topology(self, region: str, ids: Sequence[str]) -> dict[str, list[str]]:
        return {}

    def console_output(self, region: str, instance: str) -> str:
        reply = self._api(region).call("ecs:GetInstanceConsoleOutput", {"InstanceId": instance})
        return base64.b64decode(reply.get("ConsoleOutput") or "").decode(errors="replace")

    def diagnose(self, order: LaunchRequest) -> list[Finding]:
        api = self._api(order.offer.region)
        ours = of_owner(order.owner)
        vpc = requests.vpc(order, "")
        return [
            try_action("listing instances", lambda: instances.with_tags(api, ours)),
            try_action("listing networks", lambda: network.resources(api, ours)),
            try_action("making a network", lambda: dry_runs.send(api, "vpc:CreateVpc", vpc)),
            _try_renting(api, order),
            *quotas.findings(api, order),
            try_action("stock", lambda: offers.check_stock(api, order), "not known to be sold out"),
        ]

    def prepare(self, order: LaunchRequest) -> dict[str, Any]:
        api = self._api(order.offer.region)
        disk = offers.disk_category(api, order)
        is_hardened = offers.takes_metadata_tokens(api, order.image.id)
        erdma = offers.erdma_options(api, order)
        placement = requests.Placement(*network.ensure(api, order), disk, is_hardened, *erdma)
        if not order.rental.key_pair:
            network.import_key(api, order)
        return flatten(requests.instances(order, placement, time.time()))

    def launch(self, region: str, request: Mapping[str, Any]) -> list[str]:
        api = self._api(region)
        try:
            return instances.launch(api, request)
        except Refusal as refusal:
            raise quotas.explained(api, refusal, request) from None

    def assign_public_ip(self, running: Sequence[Instance]) -> dict[str, str]:
        ids = [instance.id for instance in running]
        return instances.public_addresses(self._api(running[0].region), ids) if ids else {}

    def allow_ssh(self, order: LaunchRequest, instances: Sequence[Instance]) -> None:
        network.allow_ssh(self._api(order.offer.region), order)

    def mark_released(self, region: str, name: str, tags: Mapping[str, str]) -> None:
        """Import a key pair, whose private half nobody keeps."""
        public = new_pair(self.key_kind).public
        request = {"KeyPairName": name, "PublicKeyBody": public, "Tag": tag_list(tags)}
        try:
            self._api(region).call("ecs:ImportKeyPair", request)
        except CloudError as error:
            if error.code != "KeyPair.AlreadyExist":
                raise

    def tag(self, region: str, instance: str, tags: Mapping[str, str]) -> None:
        request = {"ResourceType": "instance", "ResourceId": [instance], "Tag": tag_list(tags)}
        self._api(region).call("ecs:TagResources", request)

    def start(self, region: str, ids: Sequence[str]) -> None:
        instances.start(self._api(region), ids)

    def stop(self, region: str, ids: Sequence[str]) -> None:
        instances.stop(self._api(region), ids)

    def terminate(self, region: str, ids: Sequence[str]) -> list[str]:
        return instances.terminate(self._api(region), ids)

    def set_expiry(self, region: str, ids: Sequence[str], when: float | None) -> None:
        instances.set_expiry(self._api(region), ids, when)

    def delete(self, resource: Resource) -> bool:
        return network.delete(self._api(resource.region), resource)

    def _api(self, region: str | None) -> Api:
        chosen = region or self.default_region() or _ANY_REGION
        return Api(chosen, partial(keys.signed, self.name, self._credentials, chosen))


def _check_settings(order: LaunchRequest) -> None:
    rental = order.rental
    if order.count > _LARGEST_ORDER:
        raise UsageError(
            f"Alibaba Cloud rents at most {_LARGEST_ORDER} machines at a time, not {order.count}",
            f"Bring up {_LARGEST_ORDER}, then ask for more under the same name.",
        )
    if (rental.disk_size or 0) > requests.LARGEST_DISK:
        raise UsageError(
            f"a system disk on Alibaba Cloud holds at most {requests.LARGEST_DISK} GiB, "
            f"not {rental.disk_size}"
        )
    if rental.private_ip and not (rental.is_proxied or rental.subnet or rental.security_group):
        raise UsageError(
            "--private-ip needs your own network: no VPN leads to the one that gpulaunch makes",
            "Name a vSwitch with --subnet.",
        )
    if not rental.bandwidth and not rental.is_private:
        raise UsageError(
            "with a bandwidth of 0 the machines get no public address",
            "Set `private_ip`, `jump_host` or `proxy_command`, or a bandwidth from 1 to 100.",
        )


def _try_renting(api: Api, order: LaunchRequest) -> Finding:
    subject = "renting"
    try:
        if not dry_runs.rent(api, order):
            return Finding(subject, None, "not denied; a full dry run needs a job's network")
    except CloudError as error:
        return Finding(subject, False, str(error))
    return Finding(subject, True, "the service's own dry run passed")
