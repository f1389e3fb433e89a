"""EBS volumes and EFS."""

import hashlib
from collections.abc import Mapping
from typing import Any

from ...errors import CloudError
from ..base import Observer
from ..rented.service import FileSystem, Recipe, Unanswered, Volume, step
from ..rented.volumes import ATTACHED, BUSY, EACH_MACHINE, FREE, OWNER_TAG, SET_TAG, making, until
from .api import Api, tag_filters, tag_list, tags_of
from .network import lasting_subnet
from .requests import FASTEST_LOADING, fast_disk

_DEVICE, _XEN_DEVICE = "/dev/sdf", "/dev/xvdf"
_STATES = {"available": FREE, "in-use": ATTACHED}
_NFS = "nfsvers=4.1,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport"
_MOST_GROUPS = 5


class AwsStorage:
    """One region's EBS and EFS as a `Storage`."""

    def __init__(self, api: Api, region: str) -> None:
        self._api = api
        self._region = region

    def preview_attach(self, disk: str) -> list[dict[str, Any]]:
        return [step("AttachVolume", _attachment(disk, "<instance>"), EACH_MACHINE)]

    def preview_share(self, owner: str, tags: Mapping[str, str]) -> list[dict[str, Any]]:
        system = _new_file_system(owner, "<a digest of the owner and the VPC>", tags)
        target = _new_target("<file system>", "<the machines' subnet>", ["<their groups>"])
        groups = {"MountTargetId": "<mount target>", "SecurityGroups": ["<its groups, and theirs>"]}
        return [
            step("CreateFileSystem", system, "on first use of the VPC"),
            step("CreateMountTarget", target, "on first use of the zone"),
            step("ModifyMountTargetSecurityGroups", groups, "if it is not in the machines' groups"),
        ]

    def volumes(self, tags: Mapping[str, str]) -> list[Volume]:
        query = tag_filters(tags)
        found = self._api.pages(self._region, "ec2:DescribeVolumes", "Volumes", Filters=query)
        return [_volume(item) for item in found if not item["State"].startswith("delet")]

    def create_volume(self, recipe: Recipe, tags: Mapping[str, str], token: str) -> str:
        named = tag_list({"Name": recipe.name, **tags})
        request = {
            "AvailabilityZone": recipe.zone,
            "SnapshotId": recipe.snapshot,
            "VolumeType": "gp3",
            "Encrypted": True,
            "ClientToken": token,
            "TagSpecifications": [{"ResourceType": "volume", "Tags": named}],
            **({"Size": recipe.size} if recipe.size else {}),
            **(fast_disk(recipe.size) if recipe.is_fast else {}),
        }
        if recipe.is_fast:
            quick = {**request, "VolumeInitializationRate": FASTEST_LOADING}
            try:
                return str(self._api.call(self._region, "ec2:CreateVolume", quick)["VolumeId"])
            except Unanswered:
                raise
            except CloudError:
                # A region limits the sum of the rates. Any other cause shows again below, and the
                # same token keeps that from making a second disk.
                pass
        return str(self._api.call(self._region, "ec2:CreateVolume", request)["VolumeId"])

    def attach(self, volume: Volume, instance: str) -> None:
        self._api.call(self._region, "ec2:AttachVolume", _attachment(volume.id, instance))

    def delete_volume(self, volume: Volume) -> None:
        self._unless("InvalidVolume.NotFound", "ec2:DeleteVolume", VolumeId=volume.id)

    def file_systems(self, owner: str) -> list[FileSystem]:
        reply = self._efs("DescribeFileSystems")
        found = []
        while True:
            found += reply["FileSystems"]
            if not reply.get("NextMarker"):
                break
            reply = self._efs("DescribeFileSystems", Marker=reply["NextMarker"])
        return [
            FileSystem(item["FileSystemId"], item["LifeCycleState"], item["SizeInBytes"]["Value"])
            for item in found
            if tags_of(item).get(OWNER_TAG) == owner and item["LifeCycleState"] != "deleted"
        ]

    def share(
        self, owner: str, instance: str, tags: Mapping[str, str], observer: Observer
    ) -> tuple[str, str]:
        found = self._api.call(self._region, "ec2:DescribeInstances", {"InstanceIds": [instance]})
        machine = found["Reservations"][0]["Instances"][0]
        system = self._file_system(owner, machine["VpcId"], tags, observer)
        target = self._target(system, machine, observer)
        # Its name would take a minute and a half more to resolve, and needs the VPC's own DNS.
        return f"{target['IpAddress']}:/", _NFS

    def delete_file_system(self, id: str) -> None:
        for target in self._targets(id):
            action = "elasticfilesystem:DeleteMountTarget"
            self._unless("MountTargetNotFound", action, MountTargetId=target["MountTargetId"])
        until(f"the mount targets of {id} to go", lambda: not self._targets(id), Observer())
        self._unless("FileSystemNotFound", "elasticfilesystem:DeleteFileSystem", FileSystemId=id)

    def _file_system(
        self, owner: str, vpc: str, tags: Mapping[str, str], observer: Observer
    ) -> str:
        """A file system serves one VPC. The token keeps racing launchers from making two."""
        token = f"gpulaunch-{hashlib.sha256(f'{owner} {vpc}'.encode()).hexdigest()[:32]}"

        def look() -> Any:
            return self._efs("DescribeFileSystems", CreationToken=token)["FileSystems"]

        if not look():
            observer.say(making("aws", self._region))
            request = _new_file_system(owner, token, tags)
            self._unless("FileSystemAlreadyExists", "elasticfilesystem:CreateFileSystem", **request)
        return str(until("the file system", lambda: _ready(look()), observer)["FileSystemId"])

    def _target(self, system: str, machine: Any, observer: Observer) -> Any:
        """A zone has one. It joins the machines' groups, whose members reach each other."""
        zone = machine["Placement"]["AvailabilityZone"]
        groups = [group["GroupId"] for group in machine["SecurityGroups"]]

        def look() -> Any:
            return [t for t in self._targets(system) if t["AvailabilityZoneName"] == zone]

        if not look():
            subnet = lasting_subnet(self._api, self._region, machine["SubnetId"])
            request = _new_target(system, subnet, groups)
            self._unless("MountTargetConflict", "elasticfilesystem:CreateMountTarget", **request)
        target = until(f"the mount target in {zone}", lambda: _ready(look()), observer)
        name = {"MountTargetId": target["MountTargetId"]}
        has = self._efs("DescribeMountTargetSecurityGroups", **name)["SecurityGroups"]
        if not set(groups) <= set(has):
            if len(wanted := sorted({*has, *groups})) > _MOST_GROUPS:
                raise CloudError(
                    f"{target['MountTargetId']} cannot join over {_MOST_GROUPS} security groups",
                    f"Give the job one of those that it is in: --security-group {has[0]}",
                )
            self._efs("ModifyMountTargetSecurityGroups", **name, SecurityGroups=wanted)
        return target

    def _targets(self, system: str) -> list[Any]:
        found = self._efs("DescribeMountTargets", FileSystemId=system)["MountTargets"]
        return [target for target in found if target["LifeCycleState"] != "deleted"]

    def _efs(self, action: str, **parameters: Any) -> Any:
        return self._api.call(self._region, f"elasticfilesystem:{action}", parameters)

    def _unless(self, code: str, action: str, **parameters: Any) -> None:
        try:
            self._api.call(self._region, action, parameters)
        except CloudError as error:
            if error.code != code:
                raise


def _attachment(volume: str, instance: str) -> dict[str, Any]:
    return {"VolumeId": volume, "InstanceId": instance, "Device": _DEVICE}


def _new_file_system(owner: str, token: str, tags: Mapping[str, str]) -> dict[str, Any]:
    return {
        "CreationToken": token,
        "Encrypted": True,
        "ThroughputMode": "elastic",  # An empty one would otherwise be slow.
        "Tags": tag_list({OWNER_TAG: owner, "Name": f"gpulaunch-{owner}", **tags}),
    }


def _new_target(system: str, subnet: str, groups: list[str]) -> dict[str, Any]:
    return {"FileSystemId": system, "SubnetId": subnet, "SecurityGroups": groups}


def _ready(found: list[Any]) -> Any:
    return next((item for item in found if item["LifeCycleState"] == "available"), None)


def _volume(item: Any) -> Volume:
    holders = [attachment["InstanceId"] for attachment in item.get("Attachments", [])]
    return Volume(
        id=item["VolumeId"],
        name=tags_of(item).get(SET_TAG, ""),
        zone=item["AvailabilityZone"],
        size=item["Size"],
        state=_STATES.get(item["State"], BUSY),
        holder=holders[0] if holders else "",
        snapshot=item.get("SnapshotId", ""),
        serial=item["VolumeId"].replace("-", ""),
        device=_XEN_DEVICE,
    )
