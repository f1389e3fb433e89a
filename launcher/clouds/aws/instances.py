"""What a job has in EC2: instances, elastic addresses, groups and unattached disks."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

from ...errors import CloudError
from ...parallel import in_parallel
from ...timeouts import settle_seconds
from ..base import RUNNING, STARTING, STOPPED
from ..rented import tags
from ..rented.service import GONE, STOPPING, Instance, Resource, Unanswered
from ..rented.timing import tries
from . import requests
from .api import DENIED, Api, filters, tag_filters, tags_of

NOT_FOUND = "InvalidInstanceID.NotFound"

_STATES = {"pending": STARTING, "running": RUNNING, "stopping": STOPPING, "stopped": STOPPED}
_ADDRESS, _DISK = "elastic address", "disk"
_PLACEMENT_GROUP, _SECURITY_GROUP = "placement group", "security group"
_DELETIONS = {
    _ADDRESS: ("ReleaseAddress", "AllocationId"),
    _DISK: ("DeleteVolume", "VolumeId"),
    _PLACEMENT_GROUP: ("DeletePlacementGroup", "GroupName"),
    _SECURITY_GROUP: ("DeleteSecurityGroup", "GroupId"),
}
_IN_USE = ("DependencyViolation", "InUse")
_GONE = (".NotFound", ".Unknown")
_KEY = (
    "Often the disk's KMS key is the cause. Check that it is enabled and that you may use it, "
    "for the image and for the account's default EBS encryption."
)
# What to do if a machine has ended for a reason that would be the same in every zone.
_ACCOUNT_FAULTS = {
    "Client.InternalError": _KEY,
    "Client.InvalidKMSKey.InvalidState": _KEY,
    "Client.InvalidSnapshot.NotFound": "The image's snapshot is gone. Choose another --image.",
    "Client.VolumeLimitExceeded": "Delete disks, lower --disk-size, or ask for a higher EBS quota.",
}


def with_tags(api: Api, region: str, wanted: Mapping[str, str]) -> list[Instance]:
    found = api.pages(region, "ec2:DescribeInstances", "Reservations", Filters=tag_filters(wanted))
    return [_instance(region, fields) for group in found for fields in group["Instances"]]


def topology(api: Api, region: str, ids: Sequence[str]) -> dict[str, list[str]]:
    found = []
    for start in range(0, len(ids), 100):
        batch = list(ids[start : start + 100])
        found += api.pages(region, "ec2:DescribeInstanceTopology", "Instances", InstanceIds=batch)
    return {item["InstanceId"]: item.get("NetworkNodes", []) for item in found}


def console_output(api: Api, region: str, instance: str) -> str:
    """Return the latest output. Types from before Nitro have only what was last posted."""
    action = "ec2:GetConsoleOutput"
    try:
        reply = api.call(region, action, {"InstanceId": instance, "Latest": True}, once=True)
    except CloudError as error:
        if error.code != "UnsupportedOperation":
            raise
        reply = api.call(region, action, {"InstanceId": instance}, once=True)
    return str(reply.get("Output", ""))  # The SDK has decoded it.


def terminate(api: Api, region: str, ids: Sequence[str]) -> list[str]:
    """Terminate them. One id that EC2 does not know fails the whole call, so those are left out."""
    left = list(ids)
    known = []
    while left:
        batch = left[:1000]
        try:
            api.call(region, "ec2:TerminateInstances", {"InstanceIds": batch})
            known += batch
        except CloudError as error:
            batch = _unknown(api, region, batch, error)
            if not batch:
                raise
        left = [name for name in left if name not in batch]
    return known


def public_addresses(api: Api, hidden: Sequence[Instance]) -> dict[str, str]:
    """Give each an elastic address. Returns the addresses by instance."""
    region = hidden[0].region
    job = {tags.JOB_ID: hidden[0].tags[tags.JOB_ID]}
    # A launcher that was killed may have got some already.
    there = {tags_of(a).get(tags.HOLDER): a for a in _addresses(api, region, job)}
    by_id = {instance.id: instance for instance in hidden}

    def attach(name: str) -> str:
        instance = by_id[name]
        wish = requests.allocate_address(instance.tags, name, instance.zone)
        address = there.get(name) or allocate(api, region, wish, {tags.HOLDER: name})
        interface = instance.details["interface"]
        lag = ("InvalidAllocationID.NotFound", "InvalidNetworkInterfaceID.NotFound", NOT_FOUND)
        request = requests.associate_address(address["AllocationId"], interface)
        api.call(region, "ec2:AssociateAddress", request, lag=lag)
        return str(address["PublicIp"])

    return in_parallel(list(by_id), attach)


def addresses(api: Api, region: str, wanted: Mapping[str, str]) -> list[Resource]:
    return [
        Resource(
            _ADDRESS,
            item["AllocationId"],
            region,
            tags_of(item),
            bills=True,
            holder=tags_of(item).get(tags.HOLDER, ""),
            in_use=bool(item.get("AssociationId")),
            details={"association": item.get("AssociationId")},
        )
        for item in _addresses(api, region, wanted)
    ]


def resources(api: Api, region: str, wanted: Mapping[str, str]) -> list[Resource]:
    query = tag_filters(wanted)
    found = addresses(api, region, wanted)
    loose = [*query, *filters({"status": "available"})]
    for item in api.pages(region, "ec2:DescribeVolumes", "Volumes", Filters=loose):
        found.append(Resource(_DISK, item["VolumeId"], region, tags_of(item), bills=True))
    for item in api.pages(region, "ec2:DescribePlacementGroups", "PlacementGroups", Filters=query):
        found.append(Resource(_PLACEMENT_GROUP, item["GroupName"], region, tags_of(item)))
    for item in api.pages(region, "ec2:DescribeSecurityGroups", "SecurityGroups", Filters=query):
        found.append(Resource(_SECURITY_GROUP, item["GroupId"], region, tags_of(item)))
    return found


def delete(api: Api, resource: Resource) -> bool:
    region = resource.region
    action, key = _DELETIONS[resource.kind]
    if association := resource.details.get("association"):
        with suppress(CloudError):  # Its machine's end may have done so. If not, the release says.
            api.call(region, "ec2:DisassociateAddress", {"AssociationId": association})
    return try_deleting(api, region, f"ec2:{action}", {key: resource.id})


def try_deleting(api: Api, region: str, action: str, request: dict[str, Any]) -> bool:
    """Return whether the thing is gone, or False if it is still in use."""
    try:
        api.call(region, action, request)
    except CloudError as error:
        if not error.code.endswith((*_IN_USE, *_GONE)):
            raise
        return error.code.endswith(_GONE)
    return True


def ended(fields: Any) -> float | None:
    """Return when an instance, as EC2 describes it, began to stop or terminate."""
    when = re.search(r"\((\d{4}-\d\d-\d\d [\d:]{8})", fields.get("StateTransitionReason", ""))
    return datetime.fromisoformat(f"{when[1]}Z").timestamp() if when else None


def _unknown(api: Api, region: str, ids: Sequence[str], error: CloudError) -> list[str]:
    """Return those of the instances that a request failed on because EC2 does not know them."""
    if error.code == NOT_FOUND:
        return [name for name in ids if re.search(rf"\b{re.escape(name)}\b", str(error))]
    if error.code != DENIED:
        return []
    living = set()
    for start in range(0, len(ids), 100):
        query = filters({"instance-id": ids[start : start + 100]})
        for group in api.pages(region, "ec2:DescribeInstances", "Reservations", Filters=query):
            living |= {i["InstanceId"] for i in group["Instances"] if i["State"]["Name"] in _STATES}
    return [name for name in ids if name not in living]


def allocate(api: Api, region: str, request: dict[str, Any], its_tags: Mapping[str, str]) -> Any:
    """Allocate an address. That takes no token, so with no answer it is first looked for."""
    with suppress(Unanswered):
        return api.call(region, "ec2:AllocateAddress", request, once=True)
    for _ in tries(settle_seconds()):
        if found := _addresses(api, region, its_tags):
            return found[0]
    return api.call(region, "ec2:AllocateAddress", request, once=True)


def _addresses(api: Api, region: str, wanted: Mapping[str, str]) -> list[Any]:
    return api.pages(region, "ec2:DescribeAddresses", "Addresses", Filters=tag_filters(wanted))


def _instance(region: str, fields: Any) -> Instance:
    def slot(interface: Any) -> tuple[int, int]:
        attachment = interface.get("Attachment", {})
        return attachment.get("NetworkCardIndex", 0), attachment.get("DeviceIndex", 0)

    primary: Any = min(fields.get("NetworkInterfaces", []), key=slot, default={})
    return Instance(
        id=fields["InstanceId"],
        region=region,
        zone=fields["Placement"]["AvailabilityZone"],
        type=fields["InstanceType"],
        state=_STATES.get(fields["State"]["Name"], GONE),
        tags=tags_of(fields),
        position=fields["AmiLaunchIndex"],
        created=fields["LaunchTime"].timestamp(),
        spot=fields.get("InstanceLifecycle") == "spot",
        image=fields["ImageId"],
        private_address=fields.get("PrivateIpAddress", ""),
        public_address=fields.get("PublicIpAddress", ""),
        reason=fields.get("StateReason", {}).get("Message", ""),
        ended=ended(fields),
        remedy=_ACCOUNT_FAULTS.get(fields.get("StateReason", {}).get("Code"), ""),
        details={"interface": primary.get("NetworkInterfaceId"), "vpc": fields.get("VpcId")},
        network=fields.get("VpcId", ""),
    )
