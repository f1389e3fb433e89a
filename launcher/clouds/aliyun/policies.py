"""The RAM policies of the roles that `gpulaunch init` makes."""

from collections.abc import Mapping, Sequence

from ..rented import tags, volumes
from ..rented.roles import Document
from .requests import network_tags

_READS = (
    *("ecs:DescribeAccountAttributes", "ecs:DescribeAvailableResource", "ecs:DescribeDisks"),
    *("ecs:DescribeCapacityReservations", "ecs:DescribeImages", "ecs:DescribeInstances"),
    *("ecs:DescribeInstanceTypes", "ecs:DescribeKeyPairs", "ecs:DescribePrice"),
    *("ecs:DescribeRegions", "ecs:DescribeSecurityGroupAttribute", "ecs:DescribeSecurityGroups"),
    *("ecs:DescribeSpotPriceHistory", "vpc:DescribeVpcs", "vpc:DescribeVSwitches"),
    "quotas:ListProductQuotas",
)
# The request must have the owner's tag. Never TagResources: the role could then take any machine.
_CREATES = ("ecs:RunInstances", "ecs:CreateSecurityGroup", "vpc:CreateVpc", "vpc:CreateVSwitch")
# Allowed only on what has the owner's tag. A call for several may be judged as the call for one.
_CHANGES = (
    *("ecs:StartInstances", "ecs:StopInstances", "ecs:DeleteInstances"),
    *("ecs:StartInstance", "ecs:StopInstance", "ecs:DeleteInstance"),
    *("ecs:ModifyInstanceAutoReleaseTime", "ecs:TagResources", "ecs:GetInstanceConsoleOutput"),
    *("ecs:AuthorizeSecurityGroup", "ecs:DeleteSecurityGroup", "ecs:AttachDisk", "vpc:DeleteVpc"),
    "vpc:CreateVSwitch",  # It is judged for its VPC too.
)
_SHARED_FS = (
    *("nas:CreateFileSystem", "nas:CreateMountTarget"),
    *("nas:DescribeFileSystems", "nas:DescribeMountTargets"),
)
_WRITES = ("oss:PutObject", "oss:PutObjectAcl", "oss:DeleteObject", "oss:AbortMultipartUpload")
_ECS = "ecs.aliyuncs.com"


def trust() -> Document:
    """Let instances, and nothing else, have the role."""
    principal = {"Service": [_ECS]}
    return _policy({"Effect": "Allow", "Principal": principal, "Action": "sts:AssumeRole"})


def jobs(owner: str) -> Document:
    spellings = sorted({owner, network_tags({tags.OWNER: owner})[0]["Value"]})
    return _policy(
        _allow(_READS),
        _allow(_CREATES, equal={f"acs:RequestTag/{tags.OWNER}": spellings}),
        _allow(_CHANGES, equal={f"acs:ResourceTag/{tags.OWNER}": spellings}),
        _allow(["ecs:AttachDisk"], equal={f"acs:ResourceTag/{volumes.OWNER_TAG}": owner}),
        # RAM cannot test the tags of a key pair.
        _allow(["ecs:ImportKeyPair"]),
        _allow(["ecs:DeleteKeyPairs"], ["acs:ecs:*:*:keypair/gpulaunch-*"]),
    )


def passing(role: str) -> Document:
    return _policy(_allow(["ram:PassRole"], [_arn(role)], {"acs:Service": _ECS}))


def lookup(role: str) -> Document:
    return _policy(_allow(["ram:GetRole"], [_arn(role)]))


def bucket(name: str, folder: str, may_write: bool) -> Document:
    arn = f"acs:oss:*:*:{name}"
    objects = [f"{arn}/{folder}", f"{arn}/{folder}/*"] if folder else [f"{arn}/*"]
    actions = ["oss:GetObject", *_WRITES] if may_write else ["oss:GetObject"]
    return _policy(_allow(["oss:ListObjects"], [arn]), _allow(actions, objects))


def shared_fs(owner: str) -> Document:
    """It holds for all owners' file systems, which are told apart by description, not by tag."""
    return _policy(_allow(_SHARED_FS))


def _arn(role: str) -> str:
    """`role` is as for --role. Its ARN has the name in lower case."""
    return f"acs:ram:*:*:role/{role.rpartition('/')[2].lower()}"


def _allow(
    actions: Sequence[str], on: Sequence[str] = ("*",), equal: Mapping[str, object] | None = None
) -> Document:
    statement: Document = {"Effect": "Allow", "Action": list(actions), "Resource": list(on)}
    return {**statement, "Condition": {"StringEquals": equal}} if equal else statement


def _policy(*statements: Document) -> Document:
    return {"Version": "1", "Statement": list(statements)}
