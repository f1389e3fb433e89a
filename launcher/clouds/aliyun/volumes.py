"""Cloud disks and NAS."""

import hashlib
import json
import secrets
from collections.abc import Mapping

from ...errors import CloudError
from ..base import Observer
from ..rented.service import FileSystem, Recipe, Volume, step
from ..rented.volumes import ATTACHED, BUSY, EACH_MACHINE, FREE, SET_TAG, making, until
from .api import BUSY as BUSY_CODES
from .api import Api, ApiError, Item, flatten, items, tag_list, tags_of
from .requests import least_disk

_STATES = {"Available": FREE, "In_use": ATTACHED}
_NFS = "vers=3,nolock,proto=tcp,rsize=1048576,wsize=1048576,hard,timeo=600,retrans=2,noresvport"
_NAS_BUSY = ("OperationDenied.InvalidState", "VolumeStatusForbidOperation", *BUSY_CODES)


class AliyunStorage:
    """One region's cloud disks and NAS as a `Storage`."""

    def __init__(self, api: Api) -> None:
        self._api = api

    def preview_attach(self, disk: str) -> list[Item]:
        return [self._step("AttachDisk", _attachment(disk, "<instance>"), EACH_MACHINE)]

    def preview_share(self, owner: str, tags: Mapping[str, str]) -> list[Item]:
        system = _new_file_system(owner, "<the machines' zone>", "<token>", tags)
        target = _new_target("<file system>", "<VPC>", "<vSwitch>")
        return [
            self._step("CreateFileSystem", system, "on first use of the region"),
            self._step("CreateMountTarget", target, "on first use of the VPC"),
        ]

    def volumes(self, tags: Mapping[str, str]) -> list[Volume]:
        found = self._api.by_token("ecs:DescribeDisks", {"Tag": tag_list(tags)}, "Disks", "Disk")
        return list(map(_volume, found))

    def create_volume(self, recipe: Recipe, tags: Mapping[str, str], token: str) -> str:
        request = {
            "ZoneId": recipe.zone,
            "SnapshotId": recipe.snapshot,
            # Or the snapshot's, if that is more.
            "Size": max(recipe.size or 0, least_disk(recipe.is_fast)),
            "DiskName": f"gpulaunch-{recipe.name}",
            "DiskCategory": "cloud_essd",
            "PerformanceLevel": "PL2" if recipe.is_fast else "PL1",
            "Encrypted": recipe.is_encrypted or None,
            "ClientToken": token,
            "Tag": tag_list(tags),
        }
        return str(self._api.call("ecs:CreateDisk", request)["DiskId"])

    def attach(self, volume: Volume, instance: str) -> None:
        self._api.call("ecs:AttachDisk", _attachment(volume.id, instance))

    def delete_volume(self, volume: Volume) -> None:
        self._delete("ecs:DeleteDisk", {"DiskId": volume.id})

    def file_systems(self, owner: str) -> list[FileSystem]:
        return [
            FileSystem(item["FileSystemId"], item["Status"].lower(), item.get("MeteredSize", 0))
            for item in self._file_systems(owner)
        ]

    def share(
        self, owner: str, instance: str, tags: Mapping[str, str], observer: Observer
    ) -> tuple[str, str]:
        reply = self._api.call("ecs:DescribeInstances", {"InstanceIds": json.dumps([instance])})
        if not (found := items(reply, "Instances", "Instance")):
            raise CloudError(f"{instance} is gone")
        network = found[0]["VpcAttributes"]
        system = self._file_system(owner, found[0]["ZoneId"], tags, observer)

        def look() -> list[Item]:
            found = [t for t in self._targets(system) if t["VpcId"] == network["VpcId"]]
            return sorted(found, key=lambda target: target["Status"] != "Active")

        if not look():  # One serves all zones of a VPC.
            request = _new_target(system, network["VpcId"], network["VSwitchId"])
            self._api.call("nas:CreateMountTarget", request, busy=_NAS_BUSY)
        active = until("the mount target", lambda: _in(look(), "Active"), observer)
        return f"{active['MountTargetDomain']}:/", _NFS

    def delete_file_system(self, id: str) -> None:
        for target in self._targets(id):
            request = {"FileSystemId": id, "MountTargetDomain": target["MountTargetDomain"]}
            self._delete("nas:DeleteMountTarget", request)
        until(f"the mount targets of {id} to go", lambda: not self._targets(id), Observer())
        self._delete("nas:DeleteFileSystem", {"FileSystemId": id})

    def _step(self, action: str, request: Item, when: str) -> Item:
        return step(action, {"RegionId": self._api.region, **flatten(request)}, when)

    def _file_system(
        self, owner: str, zone: str, tags: Mapping[str, str], observer: Observer
    ) -> str:
        """If two launchers race and make one each, both use the older."""
        if not self._file_systems(owner):
            observer.say(making("aliyun", self._api.region))
            self._create_file_system(owner, zone, tags)

        def look() -> Item | None:
            return _in(self._file_systems(owner)[:1], "Running")

        return str(until("the file system", look, observer)["FileSystemId"])

    def _create_file_system(self, owner: str, zone: str | None, tags: Mapping[str, str]) -> None:
        """Make it in the machines' zone. If that is refused, the service chooses one."""
        request = _new_file_system(owner, zone, secrets.token_hex(16), tags)
        try:
            self._api.call("nas:CreateFileSystem", request)
        except ApiError as error:
            if not zone or error.in_doubt or error.is_denial:
                raise
            self._create_file_system(owner, None, tags)

    def _file_systems(self, owner: str) -> list[Item]:
        query = {"FileSystemType": "standard"}
        found = self._api.by_number("nas:DescribeFileSystems", query, "FileSystems", "FileSystem")
        own = [item for item in found if item.get("Description") == _description(owner)]
        return sorted(own, key=lambda item: (item["CreateTime"], item["FileSystemId"]))

    def _targets(self, system: str) -> list[Item]:
        query = {"FileSystemId": system}
        return self._api.by_number("nas:DescribeMountTargets", query, "MountTargets", "MountTarget")

    def _delete(self, action: str, request: Item) -> None:
        try:
            self._api.call(action, request, busy=_NAS_BUSY)
        except ApiError as error:
            if not error.code.endswith(".NotFound"):
                raise


def _attachment(disk: str, instance: str) -> Item:
    return {"DiskId": disk, "InstanceId": instance, "DeleteWithInstance": False}


def _new_file_system(owner: str, zone: str | None, token: str, tags: Mapping[str, str]) -> Item:
    return {
        "FileSystemType": "standard",
        "ProtocolType": "NFS",
        "StorageType": "Performance",
        "ZoneId": zone,
        "EncryptType": 1,
        "Description": _description(owner),
        "Tag": tag_list(tags),
        "ClientToken": token,
    }


def _new_target(system: str, vpc: str, switch: str) -> Item:
    where = {"NetworkType": "Vpc", "VpcId": vpc, "VSwitchId": switch}
    return {"FileSystemId": system, "AccessGroupName": "DEFAULT_VPC_GROUP_NAME", **where}


def _description(owner: str) -> str:
    """An owner's name may have characters that a description may not."""
    return f"gpulaunch-{hashlib.sha256(owner.encode()).hexdigest()[:16]}"


def _in(found: list[Item], status: str) -> Item | None:
    return next((item for item in found if item["Status"] == status), None)


def _volume(item: Item) -> Volume:
    return Volume(
        id=item["DiskId"],
        name=tags_of(item).get(SET_TAG, ""),
        zone=item["ZoneId"],
        size=item["Size"],
        state=_STATES.get(item["Status"], BUSY),
        holder=item.get("InstanceId") or "",
        snapshot=item.get("SourceSnapshotId") or "",
        serial=item.get("SerialNumber") or item["DiskId"].removeprefix("d-"),
    )
