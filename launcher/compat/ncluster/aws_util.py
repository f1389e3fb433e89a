"""ncluster's AWS helpers. boto3 is loaded when one of them needs it."""

import getpass
import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from ...clouds import registry
from ...clouds.rented import tags
from ...errors import UsageError
from .._session import Refused, session
from . import _choices, ncluster_globals
from ._choices import get_region
from ._choices import get_zone as get_zone

_READ_ONLY = re.compile(r"Describe|Get|List")


def get_session(region: str | None = None) -> Any:
    """In a dry run its clients only read."""
    import boto3

    from ...clouds.aws import profiles

    made = boto3.Session(botocore_session=profiles.open_session(region or get_region()))
    if session.listing is not None:
        made.events.register("before-parameter-build", _refuse_change)
    return made


def get_ec2_resource(region: str | None = None) -> Any:
    return get_session(region).resource("ec2")


def get_ec2_client() -> Any:
    return get_session().client("ec2")


def get_efs_client() -> Any:
    return get_session().client("efs")


def get_account_number() -> str:
    """Scripts only record it, so where AWS is not in use it is the cloud's name."""
    if session.listing is not None:
        return "<account>"
    if (cloud := _choices.cloud()) != "aws":
        return cloud
    return str(get_session().client("sts").get_caller_identity()["Account"])


def get_account_name() -> str:
    """The account's alias. It is empty if there is none, or no permission to ask."""
    if session.listing is not None or _choices.cloud() != "aws":
        return ""
    iam = get_session().client("iam")
    try:
        return str(next(iter(iam.list_account_aliases()["AccountAliases"]), ""))
    except iam.exceptions.ClientError as error:
        if "AccessDenied" not in error.response["Error"]["Code"]:
            raise
        return ""


def get_zones() -> list[str]:
    zones = get_ec2_client().describe_availability_zones()["AvailabilityZones"]
    return [zone["ZoneName"] for zone in zones if zone["State"] == "available"]


def set_zone(zone: str) -> None:
    os.environ["NCLUSTER_ZONE"] = zone


def get_username() -> str:
    return os.environ.get("USER") or getpass.getuser()


def get_prefix() -> str:
    return os.environ.get("NCLUSTER_PREFIX") or "ncluster"


def get_keypair_name() -> str:
    return f"{get_prefix()}-{get_username()}"


def get_keypair_fn() -> str:
    """Where ncluster kept its key. gpulaunch makes no such file: each job has a key of its own."""
    name = f"{get_keypair_name()}-{get_account_number()}-{get_region()}.pem"
    return os.path.expanduser(f"~/.ncluster/{name}")


def get_name(tags_or_instance_or_id: Any) -> str:
    found = tags_or_instance_or_id
    # The Name tag of gpulaunch's machines is their job's, which scripts would not recognise.
    key = found if isinstance(found, str) else getattr(found, "id", "")
    if key in ncluster_globals._names:
        return ncluster_globals._names[key]
    if isinstance(found, str):
        found = get_ec2_resource().Instance(found)
    listed = getattr(found, "tags", found)
    return str({tag["Key"]: tag["Value"] for tag in listed}.get("Name", "")) if listed else "noname"


def create_name_tags(name: str) -> list[dict[str, str]]:
    return [{"Key": "Name", "Value": name}]


def is_good_response(response: Mapping[str, Any]) -> bool:
    return bool(200 <= response["ResponseMetadata"]["HTTPStatusCode"] < 300)


def instance_supports_efa(instance_type: str) -> bool:
    current = [kind.name for kind in registry.service("aws").catalog if kind.fabric]
    return instance_type in (*_choices.EFA_TYPES, *current)


def instance_supports_100gbps_network(instance_type: str) -> bool:
    return instance_type == "p3dn.24xlarge"


def lookup_image(wildcard: str) -> Any:
    """Among the account's images and Amazon's: anyone can publish one with any name."""
    named = [{"Name": "name", "Values": [wildcard]}]
    images = get_ec2_resource().images.filter(Owners=["self", "amazon"], Filters=named)
    return _only(list(images), f"images of yours or Amazon's match {wildcard!r}")


def lookup_instances(
    fragment: str = "",
    *,
    verbose: bool = True,
    states: Sequence[str] = ("running",),
    limit_to_current_user: bool = False,
) -> list[Any]:
    """Newest first. A fragment in single quotes must be the whole name."""
    filters = [{"Name": "instance-state-name", "Values": list(states)}]
    if limit_to_current_user:
        filters.append({"Name": f"tag:{tags.OWNER}", "Values": [_choices.owner()]})
    is_exact = len(fragment) > 1 and fragment[0] == fragment[-1] == "'"
    found = [
        instance
        for instance in get_ec2_resource().instances.filter(Filters=filters)
        if (get_name(instance) == fragment[1:-1] if is_exact else fragment in get_name(instance))
    ]
    return sorted(found, key=lambda instance: instance.launch_time, reverse=True)


def lookup_instance(fragment: str, states: Sequence[str] = ("running", "stopped")) -> Any:
    return _only(lookup_instances(fragment, states=states), f"instances match {fragment!r}")


def get_aws_username(instance: Any) -> str:
    if name := os.environ.get("NCLUSTER_SSH_USERNAME"):
        return name
    return "ec2-user" if re.search("amzn|amazon|al20", instance.image.name.lower()) else "ubuntu"


def get_efs_mount_command() -> str:
    """For the file system that ncluster made. That of --shared-fs is another."""
    listed = get_efs_client().describe_file_systems()["FileSystems"]
    ours = [system for system in listed if system.get("Name") == get_prefix()]
    found = _only(ours, f"file systems are called {get_prefix()}")
    server = f"{found['FileSystemId']}.efs.{get_region()}.amazonaws.com"
    return f"sudo mkdir -p /ncluster && sudo mount -t nfs -o nfsvers=4.1,hard {server}:/ /ncluster"


def _only(found: Sequence[Any], what: str) -> Any:
    if len(found) != 1:
        raise Refused(f"{len(found)} {what}, and exactly one must")
    return found[0]


def _refuse_change(model: Any, **_: Any) -> None:
    if not _READ_ONLY.match(model.name):
        raise UsageError(f"the script asks AWS for {model.name}, which a dry run does not send")
