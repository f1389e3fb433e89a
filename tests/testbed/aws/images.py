"""Machine images, and the public parameters that name the current Deep Learning ones."""

import hashlib

from ..cloud import Image, Refusal
from .backend import ACCOUNT
from .common import filtered

AMAZON, CANONICAL = "898082745236", "099720109477"

_PARAMETER = "/aws/service/deeplearning/ami/x86_64/{}/latest/ami-id"
_UBUNTU_PARAMETER = (
    "/aws/service/canonical/ubuntu/server/24.04/stable/current/amd64/hvm/ebs-gp3/ami-id"
)
_UBUNTU_NAME = "ubuntu/images/hvm-ssd-gp3/ubuntu-noble-24.04-amd64-server"
_FAMILIES = {
    f"base-oss-nvidia-driver-gpu-ubuntu-{ubuntu}": (
        f"Deep Learning Base OSS Nvidia Driver GPU AMI (Ubuntu {ubuntu})"
    )
    for ubuntu in ("22.04", "24.04")
} | {
    f"oss-nvidia-driver-gpu-pytorch-{torch}-ubuntu-{ubuntu}": (
        f"Deep Learning OSS Nvidia Driver AMI GPU PyTorch {torch} (Ubuntu {ubuntu})"
    )
    for torch, ubuntu in {
        "2.10": "24.04",
        "2.12": "24.04",
        "2.13": "26.04",
        "2.14": "26.04",
    }.items()
}
_FILTERS = {
    "name": "Name",
    "image-id": "ImageId",
    "state": "State",
    "architecture": "Architecture",
    "owner-id": "OwnerId",
    "owner-alias": "ImageOwnerAlias",
    "root-device-type": "RootDeviceType",
}


class Images:
    def __init__(self):
        self.images = {region: {} for region in self.regions}  # Descriptions, by id.
        self.parameters = {region: {} for region in self.regions}  # Values, by name.
        for date in ("2026-09-01", "2026-10-01"):
            self.publish_images(date)
        for region in self.regions:
            for name in _FAMILIES.values():
                # Anybody can publish an image under any name.
                self.add_image(region, f"{name} 20261111", "2026-11-11", owner="666666666666")

    def publish_images(self, date):
        """A new release of every Deep Learning image, to which the parameters then lead."""
        for region in self.regions:
            for slug, name in _FAMILIES.items():
                name = f"{name} {date.replace('-', '')}"
                id = self.add_image(region, name, date, AMAZON, Image(pytorch="pytorch" in slug))
                self.parameters[region][_PARAMETER.format(slug)] = id
                if slug.startswith("base"):
                    id = self.add_image(region, name.replace("Base", "ARM64 Base"), date, AMAZON)
                    self.images[region][id]["Architecture"] = "arm64"
                    self.parameters[region][_PARAMETER.replace("x86_64", "arm64").format(slug)] = id
            name = f"{_UBUNTU_NAME}-{date.replace('-', '')}"
            id = self.add_image(region, name, date, CANONICAL, size=8)
            self.parameters[region][_UBUNTU_PARAMETER] = id

    def remove_images(self, region):
        self.images[region].clear()
        self.parameters[region].clear()

    def add_image(
        self,
        region,
        name,
        date="2026-01-01",
        owner=ACCOUNT,
        contents=None,
        root="/dev/sda1",
        size=45,
    ):
        id = "ami-0" + hashlib.sha256(f"{region} {name} {owner}".encode()).hexdigest()[:16]
        disk = {"VolumeSize": size, "VolumeType": "gp3", "DeleteOnTermination": True}
        self.images[region][id] = {
            "ImageId": id,
            "Name": name,
            "OwnerId": owner,
            "ImageOwnerAlias": "amazon" if owner == AMAZON else None,
            "Public": owner != ACCOUNT,
            "CreationDate": f"{date}T00:00:00.000Z",
            "State": "available",
            "Architecture": "x86_64",
            "RootDeviceType": "ebs",
            "RootDeviceName": root,
            "BlockDeviceMappings": [
                {"DeviceName": "/dev/sdb", "VirtualName": "ephemeral0"},
                {"DeviceName": root, "Ebs": disk},
            ],
            "contents": contents or Image(),
        }
        return id

    def image(self, region, id):
        if not id.startswith("ami-"):
            raise Refusal("InvalidAMIID.Malformed", f'Invalid id: "{id}" (expecting "ami-...")')
        if id not in self.images[region]:
            raise Refusal("InvalidAMIID.NotFound", f"The image id '[{id}]' does not exist")
        return self.images[region][id]

    def api_describe_images(self, call):
        ids = call.params.get("ImageIds") or sorted(self.images[call.region])
        rows = [self.image(call.region, id) for id in ids]
        if owners := {ACCOUNT if o == "self" else o for o in call.params.get("Owners", [])}:
            rows = [row for row in rows if owners & {row["OwnerId"], row["ImageOwnerAlias"]}]
        rows = filtered(rows, call.params, _FILTERS)
        paged = call.params.keys() & {"MaxResults", "NextToken"}
        return self.page(call, "Images", lambda: rows) if paged else {"Images": rows}

    def api_get_parameter(self, call):
        name = call.params["Name"]
        if name not in self.parameters[call.region]:
            raise Refusal("ParameterNotFound")
        value = self.parameters[call.region][name]
        return {"Parameter": {"Name": name, "Type": "String", "Value": value, "Version": 1}}
