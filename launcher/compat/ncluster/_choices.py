"""Where machines come from, and which: the user's options, else the script's, else the config."""

import os
import re
from collections.abc import Mapping
from typing import Any

from ...clouds import registry
from ...clouds.rented import requirements
from ...spec import settings
from ...spec.document import Value
from ...spec.rental import PAID_CLOUDS, Rental
from ...spec.settings import Settings
from .._session import Refused, session
from . import ncluster_globals
from .util import is_set

GENERIC_SMALL_IMAGE = "amzn2-ami-hvm-2.0.20190612-x86_64-gp2"
GENERIC_SMALL_INSTANCE = "t3.micro"
EFA_TYPES = ("c5n.18xlarge", "i3en.24xlarge", "p3dn.24xlarge")

# As ncluster had it, with the prices of 2019. Scripts read it; gpulaunch does not go by it.
INSTANCE_INFO = {
    name: {"cost": cost, "gpus": gpus, "gpu_mem_gb": memory}
    for name, cost, gpus, memory in [
        ("p3.2xlarge", 3.06, 1, 16),
        ("p3.8xlarge", 12.24, 4, 16),
        ("p3.16xlarge", 24.48, 8, 16),
        ("p3dn.24xlarge", 31.212, 8, 32),
        ("c5.18xlarge", 3.06, None, None),
        ("c5n.18xlarge", 3.888, None, None),
        ("c5d.9xlarge", 1.728, None, None),
        ("c5d.18xlarge", 3.456, None, None),
        ("m4.2xlarge", 0.40, None, None),
        ("r5.large", 0.126, None, None),
        ("t2.nano", 0.005, None, None),
    ]
}

_SPOT_KEYWORDS = ("spot", "use_spot", "preemptible")
_BACKENDS = ("aws", "aliyun", "local")
_ALIYUN_DISK_SIZE = 500  # What the fork gave the system disk, beside a data disk.


def check_backend(name: str) -> str:
    if name not in _BACKENDS:
        raise Refused(f"there is no backend called {name!r}", f"There are: {', '.join(_BACKENDS)}.")
    return name


def dialect() -> str:
    """Return the backend that the script was written for, wherever it runs."""
    return _named_backend() or ncluster_globals._default_backend


def cloud() -> str:
    """Return the cloud to use. It is local only if someone says so, as scripts call sudo."""
    users = settings.resolve(session.options).get("cloud")
    is_firm = {"cloud", "hosts"} & session.options.keys() or os.environ.get("GPULAUNCH_CLOUD")
    return str(users if is_firm else _named_backend() or users or dialect())


def get_region() -> str | None:
    """Return the region: `--region` on any cloud, since scripts check it against a list."""
    if region := _users_settings().get("region"):
        return str(region[0])
    if cloud() == "local":
        return "local"
    if zone := get_zone():
        return _region_of(zone)
    default = registry.service(_provider()).default_region()
    return default or ("us-east-1" if _provider() == "aws" else None)


def get_zone() -> str | None:
    if zone := _users_settings().get("zone"):
        return str(zone[0])
    return "local" if cloud() == "local" else None


def for_job(
    instance_type: str, image_name: str, keywords: Mapping[str, Any], is_job: bool = False
) -> Settings:
    """Return the settings of new machines. Of the script's keywords, only ncluster's are read."""
    where = cloud()
    instance_type = instance_type or os.environ.get("NCLUSTER_INSTANCE", "")
    image_name = image_name or os.environ.get("NCLUSTER_IMAGE", "")
    is_spot = any(map(keywords.get, _SPOT_KEYWORDS))
    asked = {
        "instance_type": None if "gpus" in session.options else instance_type,
        "image": None if image_name == GENERIC_SMALL_IMAGE else image_name,
        "disk_size": _disk_size(keywords.get("disk_size")),
        "spot": is_spot or is_set("NCLUSTER_PREEMPTIBLE"),
        "fast_disk": is_set("NCLUSTER_AWS_FAST_ROOTDISK"),
        "login": os.environ.get("NCLUSTER_SSH_USERNAME"),
        "efa": is_set("NCLUSTER_AWS_EFA"),
    }
    if dialect() == "local":
        asked = {}  # The local backend ignored them, so they may well be nonsense.
    stated = {key: value for key, value in asked.items() if value}
    # To say no is a choice too, and beats the config.
    if asked and any(keywords.get(key) is not None for key in _SPOT_KEYWORDS):
        stated.setdefault("spot", False)
    chosen = _resolve(stated)
    if asked.get("disk_size") == 0 and "disk_size" not in session.options:
        chosen.pop("disk_size", None)
    if refuses_shared_files(keywords) and "shared_fs" not in session.options:
        chosen.pop("shared_fs", None)
    if where in PAID_CLOUDS and not {"instance_type", "gpus"} & chosen.keys():
        if where == "aliyun":
            raise Refused("an instance type is needed", "Name one, or pass --instance-type.")
        chosen["instance_type"] = (GENERIC_SMALL_INSTANCE,)
    if where in PAID_CLOUDS and not {"region", "zone"} & chosen.keys():
        chosen["region"] = tuple(filter(None, [get_region()]))
    if is_job and set(chosen.get("instance_type", "?")) <= set(EFA_TYPES):
        chosen.setdefault("efa", True)
    return chosen


def refuses_shared_files(keywords: Mapping[str, Any]) -> bool:
    is_off = ncluster_globals.should_disable_nas() or keywords.get("disable_nas")
    return bool(is_off or is_set("NCLUSTER_AWS_NOEFS"))


def owner() -> str:
    """Return whose the machines are, as their tags say."""
    service = registry.service("aws")
    return requirements.owner(service, Rental.of(_users_settings()), service.identity(get_region()))


def gpus_in_2019(instance_type: str) -> int:
    return int(INSTANCE_INFO.get(instance_type, {}).get("gpus") or 0)


def _named_backend() -> str | None:
    name = ncluster_globals._backend or os.environ.get("NCLUSTER_BACKEND")
    return check_backend(name) if name else None


def _provider() -> str:
    """Whose variables name the region and the zone."""
    if (where := cloud()) in PAID_CLOUDS:
        return where
    return "aliyun" if dialect() == "aliyun" else "aws"


def _users_settings() -> Settings:
    return _resolve({})


def _resolve(asked: Mapping[str, Any]) -> Settings:
    given = settings.arguments(**asked)
    if "hosts" not in session.options:
        given["cloud"] = Value.of(cloud(), "the backend")
    given |= session.options
    variable = "ALIYUN_DEFAULT_ZONE" if _provider() == "aliyun" else "NCLUSTER_ZONE"
    zone = os.environ.get(variable)
    chosen = settings.resolve(given)
    if not zone or cloud() == "local" or _is_users("zone"):
        return chosen
    if _is_users("region"):
        return chosen | ({"zone": (zone,)} if _region_of(zone) in chosen["region"] else {})
    default = os.environ.get("AWS_DEFAULT_REGION")
    if variable == "NCLUSTER_ZONE" and default and default != _region_of(zone):
        raise Refused(f"NCLUSTER_ZONE is {zone}, which is not in AWS_DEFAULT_REGION, {default}")
    return chosen | {"zone": (zone,), "region": (_region_of(zone),)}


def _is_users(key: str) -> bool:
    return key in session.options or bool(os.environ.get(f"GPULAUNCH_{key.upper()}"))


def _disk_size(size: Any) -> Any:
    """There are no data disks, so the root disk makes room for one."""
    data = os.environ.get("ALIYUN_DATA_DISK_SIZE", "")
    if not data or dialect() != "aliyun":
        return size
    if not re.fullmatch("[0-9]+", data):
        raise Refused(f"ALIYUN_DATA_DISK_SIZE must be a number of GB, not {data!r}")
    session.note(f"There is no data disk: the root disk gets {data} GB more instead.")
    return int(size or _ALIYUN_DISK_SIZE) + int(data)


def _region_of(zone: str) -> str:
    return registry.service(_provider()).region_of(zone)
