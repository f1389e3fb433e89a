"""EBS volumes from snapshots, and EFS."""

import json
import re
from urllib.parse import parse_qsl, urlsplit

from ..aws import SimulatedAws, checks, wire
from ..aws.common import new_id, requested_tags, tag_dict
from ..cloud import Call, Refusal
from ..cloud.http import Reply
from .disks import Disks

_EFS = "elasticfilesystem"


class AwsWithStorage(Disks, SimulatedAws):
    NETWORK_MODEL = "Amazon Elastic Block Store"
    CREATE_DISK, ATTACH_DISK = "CreateVolume", "AttachVolume"

    def __init__(self, bed, boot=True):
        super().__init__(bed, boot)
        self.set_up_disks()
        self.targets, self._tokens_of_volumes = {}, {}

    def __exit__(self, *problem):
        super().__exit__(*problem)
        self.close_disks()

    def data_disks(self):
        """The instance that holds each, or None."""
        own = (disk for disk in self.volumes.values() if disk.get("SnapshotId") in self.snapshots)
        return {d["VolumeId"]: next((a["InstanceId"] for a in d["Attachments"]), None) for d in own}

    def serial_of(self, id):
        return id.replace("-", "")

    def attached_to(self, instance):
        ids = [id for id, holder in self.data_disks().items() if holder == instance.id]
        return [(id, self.volumes[id]["SnapshotId"]) for id in ids]

    def state_changed(self, instance):
        super().state_changed(instance)
        if instance.state == "running":
            self.plug_all(instance)

    def api_create_volume(self, call):
        p = call.params
        if p["SnapshotId"] not in self.snapshots:
            raise Refusal(
                "InvalidSnapshot.NotFound", f"The snapshot '{p['SnapshotId']}' does not exist."
            )
        if p["AvailabilityZone"] not in self.regions[call.region]:
            raise Refusal("InvalidZone.NotFound", "The zone does not exist.")
        if p["ClientToken"] not in self._tokens_of_volumes:
            tags, size = requested_tags(p, "volume")["volume"], p.get("Size", 200)
            checks.disk_bounds(p | {"VolumeSize": size})
            volume = self.add_volume(p["AvailabilityZone"], tags, size, SnapshotId=p["SnapshotId"])
            self._tokens_of_volumes[p["ClientToken"]] = volume
        return self._tokens_of_volumes[p["ClientToken"]]

    def api_attach_volume(self, call):
        volume = self.get(call.region, call.params["VolumeId"])
        instance = self.instance(call.region, call.params["InstanceId"])
        if volume["Attachments"]:
            raise Refusal("VolumeInUse", f"{volume['VolumeId']} is already attached to an instance")
        if volume["AvailabilityZone"] != instance.zone:
            raise Refusal("InvalidVolume.ZoneMismatch", "The volume is in another zone.")
        volume["State"] = "in-use"
        volume["Attachments"] = [call.params | {"DeleteOnTermination": False}]
        instance.details["volumes"].append(volume)
        self.plug_volume(instance, volume["VolumeId"], volume["SnapshotId"])
        return volume["Attachments"][0]

    def parse(self, request):
        """EFS speaks REST: botocore's model says which action a path is."""
        region, service = wire._SCOPE.search(request.headers["Authorization"]).groups()
        if service != _EFS:
            return super().parse(request)
        url, model = urlsplit(request.path), wire._model("efs")
        for action in model.operation_names:
            http = model.operation_model(action).http
            found = re.fullmatch(
                re.sub(r"\{(\w+)\}", r"(?P<\1>[^/]+)", http["requestUri"]), url.path
            )
            if found and http["method"] == request.method:
                params = found.groupdict() | dict(parse_qsl(url.query))
                return Call(
                    action, region, params | json.loads(request.body or "{}"), _EFS, request
                )
        raise NotImplementedError(request.path)

    def refuse(self, call, refusal):
        if call.service != _EFS:
            return super().refuse(call, refusal)
        body = json.dumps({"ErrorCode": refusal.code, "Message": refusal.message}).encode()
        return Reply(refusal.status, body, {"x-amzn-ErrorType": refusal.code})

    def _needs(self, call):
        """EFS is judged by a file system's tags."""
        if call.service != _EFS:
            yield from super()._needs(call)
            return
        action, p = f"{_EFS}:{call.action}", call.params
        id = self.targets.get(p.get("MountTargetId"), p).get("FileSystemId")
        held = tag_dict(self.file_systems.get(id, {}).get("Tags"))
        context = {f"aws:ResourceTag/{key}": value for key, value in held.items()}
        context |= {f"aws:RequestTag/{k}": v for k, v in tag_dict(p.get("Tags")).items()}
        yield action, "*", context
        if call.action == "CreateFileSystem":
            yield f"{_EFS}:TagResource", "*", {f"{_EFS}:CreateAction": call.action}

    def api_create_file_system(self, call):
        if self.api_describe_file_systems(call)["FileSystems"]:
            raise Refusal("FileSystemAlreadyExists", "That token has been used.", 409)
        id = new_id("fs")
        facts = {"FileSystemId": id, "LifeCycleState": "creating", "SizeInBytes": {"Value": 6144}}
        self.file_systems[id] = call.params | facts | {"region": call.region}
        return self.file_systems[id]

    def api_describe_file_systems(self, call):
        found = [s for s in self.file_systems.values() if s["region"] == call.region]
        token = call.params.get("CreationToken")
        return {"FileSystems": _ripen(s for s in found if token in (None, s["CreationToken"]))}

    def api_delete_file_system(self, call):
        if self._targets_of(call):
            raise Refusal("FileSystemInUse", "It has mount targets.", 409)
        del self.file_systems[call.params["FileSystemId"]]
        return {}

    def subnets_in_use(self):
        return super().subnets_in_use() | {target["SubnetId"] for target in self.targets.values()}

    def api_create_mount_target(self, call):
        subnet = self.get(call.region, call.params["SubnetId"])
        if self.file_systems[call.params["FileSystemId"]]["LifeCycleState"] != "available":
            raise Refusal("IncorrectFileSystemLifeCycleState", "It is not available.", 409)
        zone, id = subnet["AvailabilityZone"], new_id("fsmt")
        if any(target["AvailabilityZoneName"] == zone for target in self._targets_of(call)):
            raise Refusal("MountTargetConflict", "The zone has a mount target.", 409)
        facts = {"MountTargetId": id, "LifeCycleState": "creating", "AvailabilityZoneName": zone}
        facts["IpAddress"] = self.private_address(subnet["CidrBlock"])
        self.targets[id] = call.params | facts
        return self.targets[id]

    def api_describe_mount_targets(self, call):
        return {"MountTargets": _ripen(self._targets_of(call))}

    def api_describe_mount_target_security_groups(self, call):
        return {"SecurityGroups": self.targets[call.params["MountTargetId"]]["SecurityGroups"]}

    def api_modify_mount_target_security_groups(self, call):
        self.targets[call.params["MountTargetId"]].update(call.params)
        return {}

    def api_delete_mount_target(self, call):
        del self.targets[call.params["MountTargetId"]]
        return {}

    def _targets_of(self, call):
        return [
            t for t in self.targets.values() if t["FileSystemId"] == call.params["FileSystemId"]
        ]


def _ripen(things):
    """Each is listed once as being made."""
    shown = []
    for thing in things:
        shown.append(dict(thing))
        thing["LifeCycleState"] = "available"
    return shown
