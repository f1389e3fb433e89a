"""The IAM policies of the roles that `gpulaunch init` makes."""

from collections.abc import Sequence

from ..rented import tags, volumes
from ..rented.roles import Document

_READS = (
    *("ec2:DescribeAccountAttributes", "ec2:DescribeAddresses", "ec2:DescribeCapacityReservations"),
    *("ec2:DescribeImages", "ec2:DescribeInstances", "ec2:DescribeInstanceTopology"),
    *("ec2:DescribeInstanceTypeOfferings", "ec2:DescribeInstanceTypes", "ec2:DescribeRegions"),
    *("ec2:DescribePlacementGroups", "ec2:DescribeRouteTables", "ec2:DescribeSecurityGroups"),
    *("ec2:DescribeSpotPriceHistory", "ec2:DescribeSubnets", "ec2:DescribeVolumes"),
    *("ec2:DescribeNatGateways", "ec2:DescribeVpcEndpoints", "ec2:DescribeVpcs"),
    *("pricing:GetProducts", "servicequotas:GetServiceQuota"),
)
# What each action makes. The request must give all of that the owner's tag.
_CREATES = {
    "ec2:RunInstances": ("instance", "volume", "network-interface", "spot-instances-request"),
    "ec2:AllocateAddress": ("elastic-ip",),
    "ec2:CreatePlacementGroup": ("placement-group",),
    "ec2:CreateSecurityGroup": ("security-group",),
    "ec2:CreateRouteTable": ("route-table",),
    "ec2:CreateSubnet": ("subnet",),
    "ec2:CreateVpcEndpoint": ("vpc-endpoint",),
    "ec2:CreateNatGateway": ("natgateway",),
}
# What each of those may build on, whoever's it is.
_PARENTS = {
    "ec2:RunInstances": (
        *("image", "snapshot", "subnet", "security-group", "placement-group", "key-pair"),
        "capacity-reservation",
    ),
    "ec2:CreateSecurityGroup": ("vpc",),
    "ec2:CreateRouteTable": ("vpc",),
    "ec2:CreateSubnet": ("vpc",),
    "ec2:CreateVpcEndpoint": ("vpc",),
    "ec2:CreateNatGateway": ("vpc", "subnet"),
}
# Allowed only on what has the owner's tag.
_CHANGES = (
    *("ec2:StartInstances", "ec2:StopInstances", "ec2:TerminateInstances", "ec2:GetConsoleOutput"),
    *("ec2:AssociateAddress", "ec2:DisassociateAddress", "ec2:ReleaseAddress"),
    *("ec2:AuthorizeSecurityGroupEgress", "ec2:AuthorizeSecurityGroupIngress"),
    *("ec2:ModifyNetworkInterfaceAttribute", "ec2:DeleteSecurityGroup", "ec2:DeletePlacementGroup"),
    *("ec2:AttachVolume", "ec2:DeleteVolume"),
    *("ec2:AssociateRouteTable", "ec2:CreateRoute", "ec2:ReplaceRoute", "ec2:DeleteRouteTable"),
    *("ec2:DeleteSubnet", "ec2:DeleteVpcEndpoints", "ec2:DeleteNatGateway"),
    *("ec2:CreateVpcEndpoint", "ec2:CreateNatGateway"),  # For their route table and their address.
)
_EFS_READS = (
    *("elasticfilesystem:DescribeFileSystems", "elasticfilesystem:DescribeMountTargets"),
    "elasticfilesystem:DescribeMountTargetSecurityGroups",
    *("ec2:DescribeNetworkInterfaces", "ec2:DescribeNetworkInterfaceAttribute"),
)
_EFS_CHANGES = (
    "elasticfilesystem:CreateMountTarget",
    "elasticfilesystem:ModifyMountTargetSecurityGroups",
)
# For a disk under the account's own KMS key. Without them, a launch succeeds and the machine ends.
_DISK_KEYS = (
    *("kms:CreateGrant", "kms:Decrypt", "kms:DescribeKey"),
    *("kms:GenerateDataKeyWithoutPlaintext", "kms:ReEncrypt*"),
)
_WRITES = ("s3:PutObject", "s3:PutObjectAcl", "s3:DeleteObject", "s3:AbortMultipartUpload")
_EC2 = "ec2.amazonaws.com"


def trust() -> Document:
    """Let instances, and nothing else, have the role."""
    return _policy({"Effect": "Allow", "Principal": {"Service": _EC2}, "Action": "sts:AssumeRole"})


def jobs(owner: str) -> Document:
    made = dict.fromkeys(kind for kinds in _CREATES.values() for kind in kinds)
    is_owners = {"StringEquals": {f"aws:ResourceTag/{tags.OWNER}": owner}}
    keeps_owner = {"ForAllValues:StringNotEquals": {"aws:TagKeys": [tags.OWNER]}}
    while_creating = {"ec2:CreateAction": [action.partition(":")[2] for action in _CREATES]}
    return _policy(
        _allow(_READS),
        _allow(["ssm:GetParameter"], ["arn:*:ssm:*::parameter/aws/service/*"]),
        _allow(list(_CREATES), _arns(*made), StringEquals={f"aws:RequestTag/{tags.OWNER}": owner}),
        *(_allow([action], _arns(*kinds)) for action, kinds in _PARENTS.items()),
        _allow(["ec2:CreateTags"], StringEquals=while_creating),
        _allow(["ec2:CreateTags"], **is_owners, **keeps_owner),
        _allow(_CHANGES, **is_owners),
        _allow(["ec2:AttachVolume"], StringEquals={f"aws:ResourceTag/{volumes.OWNER_TAG}": owner}),
        _first_use_of("spot.amazonaws.com"),
        _keys_through("ec2", _DISK_KEYS),
    )


def passing(role: str) -> Document:
    """`role` is as for --role. The profile and the role in it are taken to have one name."""
    name = role.rpartition("/")[2]
    arns = [f"arn:*:iam::*:role/{name}", f"arn:*:iam::*:role/*/{name}"]
    return _policy(_allow(["iam:PassRole"], arns, StringEquals={"iam:PassedToService": _EC2}))


def lookup(role: str) -> Document:
    return _policy(_allow(["iam:GetInstanceProfile"], [f"arn:*:iam::*:instance-profile/{role}"]))


def bucket(name: str, folder: str, may_write: bool) -> Document:
    """Listing is for the whole bucket: without it, S3 calls a missing object forbidden."""
    arn = f"arn:*:s3:::{name}"
    objects = [f"{arn}/{folder}", f"{arn}/{folder}/*"] if folder else [f"{arn}/*"]
    actions = ["s3:GetObject", *_WRITES] if may_write else ["s3:GetObject"]
    keys = ["kms:Decrypt", "kms:GenerateDataKey"] if may_write else ["kms:Decrypt"]
    return _policy(
        _allow(["s3:ListBucket"], [arn]), _allow(actions, objects), _keys_through("s3", keys)
    )


def shared_fs(owner: str) -> Document:
    tag = volumes.OWNER_TAG
    while_creating = {"elasticfilesystem:CreateAction": "CreateFileSystem"}
    return _policy(
        _allow([*_EFS_READS, "ec2:CreateNetworkInterface"]),
        _allow(
            ["elasticfilesystem:CreateFileSystem"], StringEquals={f"aws:RequestTag/{tag}": owner}
        ),
        _allow(["elasticfilesystem:TagResource"], StringEquals=while_creating),
        _allow(_EFS_CHANGES, StringEquals={f"aws:ResourceTag/{tag}": owner}),
        # A mount target's interface has no tags. Only EFS may change it for us.
        _allow(["ec2:ModifyNetworkInterfaceAttribute"], Bool={"aws:ViaAWSService": "true"}),
        _first_use_of("elasticfilesystem.amazonaws.com"),
    )


def _keys_through(service: str, actions: Sequence[str]) -> Document:
    """Allow the use of KMS keys only by this service, for a request that is allowed anyway."""
    return _allow(actions, StringLike={"kms:ViaService": f"{service}.*.amazonaws.com"})


def _first_use_of(service: str) -> Document:
    return _allow(["iam:CreateServiceLinkedRole"], StringEquals={"iam:AWSServiceName": service})


def _arns(*kinds: str) -> list[str]:
    return [f"arn:*:ec2:*:*:{kind}/*" for kind in kinds]


def _allow(actions: Sequence[str], on: Sequence[str] = ("*",), /, **conditions: object) -> Document:
    statement: Document = {"Effect": "Allow", "Action": list(actions), "Resource": list(on)}
    return {**statement, "Condition": conditions} if conditions else statement


def _policy(*statements: Document) -> Document:
    return {"Version": "2012-10-17", "Statement": list(statements)}
