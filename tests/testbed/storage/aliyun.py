"""Cloud disks from snapshots, and NAS."""

import time

from ..aliyun import SimulatedAliyun, wire
from ..aliyun.wire import require
from .disks import Disks


class AliyunWithStorage(Disks, SimulatedAliyun):
    NETWORK_MODEL = "Alibaba Cloud Elastic Block Storage"
    CREATE_DISK, ATTACH_DISK = "CreateDisk", "AttachDisk"

    def __init__(self, bed, boot=True):
        super().__init__(bed, boot)
        self.set_up_disks()
        self.disks, self.targets = {}, {}
        self.has_nas = True  # An account has to turn it on.
        self.zones_without_nas = set()
        self.actions = self.actions | {
            "ecs:CreateDisk": self._create_disk,
            "ecs:DescribeDisks": self._describe_disks,
            "ecs:AttachDisk": self._attach_disk,
            "ecs:DeleteDisk": self._delete_disk,
            "nas:CreateFileSystem": self._create_file_system,
            "nas:DescribeFileSystems": self._describe_file_systems,
            "nas:DeleteFileSystem": self._delete_file_system,
            "nas:CreateMountTarget": self._create_target,
            "nas:DescribeMountTargets": self._describe_targets,
            "nas:DeleteMountTarget": self._delete_target,
        }

    def __exit__(self, *problem):
        super().__exit__(*problem)
        self.close_disks()

    def data_disks(self):
        """The instance that holds each, or None."""
        return {id: disk["InstanceId"] or None for id, disk in self.disks.items()}

    def tags_by_resource(self, region):
        disks = {f"disk/{id}": _tags_of(disk) for id, disk in self.disks.items()}
        return super().tags_by_resource(region) | disks

    def serial_of(self, id):
        return id.removeprefix("d-")

    def attached_to(self, instance):
        held = [disk for disk in self.disks.values() if disk["InstanceId"] == instance.id]
        return [(disk["DiskId"], disk["SourceSnapshotId"]) for disk in held]

    def state_changed(self, instance):
        super().state_changed(instance)
        if instance.state == "running":
            self.plug_all(instance)
        for id, _ in self.attached_to(instance) if instance.state == "terminated" else ():
            self.disks[id] |= {"InstanceId": "", "Status": "Available"}
            if self.disks[id]["DeleteWithInstance"]:
                del self.disks[id]

    def _create_disk(self, region, p):
        require(p["SnapshotId"] in self.snapshots, "InvalidSnapshotId.NotFound", status=404)
        require(p["ZoneId"] in region.zones, "InvalidZoneId.NotFound", status=404)
        id, size = wire.new_id("d"), max(int(p["Size"]), 200)  # The snapshot's, if that is more.
        require(p["PerformanceLevel"] != "PL2" or size >= 461, "InvalidDiskSize.NotSupported")
        self.disks[id] = {
            "DiskId": id,
            "ZoneId": p["ZoneId"],
            "Size": size,
            "Status": "Creating",
            "Encrypted": p.flag("Encrypted"),
            "InstanceId": "",
            "SourceSnapshotId": p["SnapshotId"],
            "SerialNumber": self.serial_of(id),
            "Tags": wire.tag_list(p.tags()),
        }
        return {"DiskId": id}

    def _describe_disks(self, region, p):
        found = [
            disk
            for disk in self.disks.values()
            if disk["ZoneId"] in region.zones
            if p.matches(disk, _tags_of(disk))
        ]
        return wire.page(p, _ripen(found, "Creating", "Available"), "Disks", "Disk")

    def _attach_disk(self, region, p):
        disk, instance = self.disks[p["DiskId"]], self.instances[p["InstanceId"]]
        require(disk["Status"] == "Available", "IncorrectDiskStatus", status=403)
        require(disk["ZoneId"] == instance.zone, "ResourcesNotInSameZone", status=403)
        disk |= {"Status": "In_use", "InstanceId": instance.id}
        disk["DeleteWithInstance"] = p.flag("DeleteWithInstance")
        self.plug_volume(instance, disk["DiskId"], disk["SourceSnapshotId"])
        return {}

    def _delete_disk(self, region, p):
        require(self.disks[p["DiskId"]]["Status"] == "Available", "DiskStillAttached", status=403)
        del self.disks[p["DiskId"]]
        return {}

    def _create_file_system(self, region, p):
        require(p["ProtocolType"] == "NFS" and p["StorageType"], "InvalidParameter")
        require(p.get("ZoneId") not in self.zones_without_nas, "InvalidAZone.NotFound", status=404)
        id = wire.new_id("fs")[3:]
        facts = {"FileSystemId": id, "Status": "Pending", "MeteredSize": 0, "RegionId": region.name}
        self.file_systems[id] = {**p, **facts, "CreateTime": wire.time_text(time.time())}
        return {"FileSystemId": id}

    def _describe_file_systems(self, region, p):
        require(self.has_nas, "User.Disabled", "The account has not opened the service.", 403)
        found = [s for s in self.file_systems.values() if s["RegionId"] == region.name]
        return wire.page(p, _ripen(found, "Pending", "Running"), "FileSystems", "FileSystem")

    def _delete_file_system(self, region, p):
        require(not self._targets_of(p), "OperationDenied.MountTargetNotEmpty", status=403)
        del self.file_systems[p["FileSystemId"]]
        return {}

    def _create_target(self, region, p):
        is_ready = self.file_systems[p["FileSystemId"]]["Status"] == "Running"
        require(is_ready, "OperationDenied.InvalidState", status=403)
        require(region.switches[p["VSwitchId"]]["VpcId"] == p["VpcId"], "InvalidParameter")
        require(p["AccessGroupName"] and p["NetworkType"] == "Vpc", "InvalidParameter")
        name = f"{wire.new_id(p['FileSystemId'])}.{region.name}.nas.aliyuncs.com"
        self.targets[name] = {**p, "MountTargetDomain": name, "Status": "Pending"}
        return {"MountTargetDomain": name}

    def _describe_targets(self, region, p):
        found = _ripen(self._targets_of(p), "Pending", "Active")
        return wire.page(p, found, "MountTargets", "MountTarget")

    def _delete_target(self, region, p):
        del self.targets[p["MountTargetDomain"]]
        return {}

    def _targets_of(self, p):
        return [t for t in self.targets.values() if t["FileSystemId"] == p["FileSystemId"]]


def _tags_of(disk):
    return {tag["TagKey"]: tag["TagValue"] for tag in disk["Tags"]["Tag"]}


def _ripen(things, before, after):
    """Each is listed once as being made."""
    shown = [dict(thing) for thing in things]
    for thing in things:
        thing["Status"] = after if thing["Status"] == before else thing["Status"]
    return shown
